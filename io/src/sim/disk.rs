//! The tree of names, as a reader sees it and as the device holds it.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path};

use fastrand::Rng;
use nix::errno::Errno;

use super::file::Contents;
use crate::{Access, Flush};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Node {
    File(usize),
    Dir(usize),
}

type Names = BTreeMap<String, Node>;

/// Gives a node its one name in a folder, or takes that away. So a rename is never half done.
#[derive(Clone)]
struct Naming {
    node: Node,
    name: Option<String>,
}

impl Naming {
    fn apply(self, names: &mut Names) {
        names.retain(|_, node| *node != self.node);
        names.extend(self.name.map(|name| (name, self.node)));
    }
}

#[derive(Clone, Default)]
struct Dir {
    cached: Names,
    durable: Names,
    unsynced: Vec<(u64, Naming)>,
}

#[derive(Clone)]
pub(super) struct Disk {
    pub files: Vec<Contents>,
    /// The first is both the root and the working folder.
    dirs: Vec<Dir>,
    /// Counts changes. A sync covers those that were made before it started.
    pub stamp: u64,
    pub block_bytes: usize,
    pub capacity_bytes: u64,
}

fn names_in(path: &Path) -> impl Iterator<Item = String> {
    let names = path.components().filter(|part| matches!(part, Component::Normal(_)));
    names.map(|name| name.as_os_str().to_string_lossy().into())
}

impl Disk {
    pub fn new(block_bytes: usize) -> Self {
        let dirs = vec![Dir::default()];
        Self { files: Vec::new(), dirs, stamp: 0, block_bytes, capacity_bytes: u64::MAX }
    }

    fn dir(&self, path: &Path) -> io::Result<usize> {
        names_in(path).try_fold(0, |dir, name| match self.dirs[dir].cached.get(&name) {
            Some(Node::Dir(inner)) => Ok(*inner),
            Some(Node::File(_)) => Err(Errno::ENOTDIR.into()),
            None => Err(Errno::ENOENT.into()),
        })
    }

    /// The folder that holds `path`, the name in it, and what has that name.
    fn place(&self, path: &Path) -> io::Result<(usize, String, Option<Node>)> {
        let (parent, name) = path.parent().zip(names_in(path).last()).ok_or(Errno::EINVAL)?;
        let dir = self.dir(parent)?;
        let node = self.dirs[dir].cached.get(&name).copied();
        Ok((dir, name, node))
    }

    fn name(&mut self, dir: usize, node: Node, name: Option<String>) {
        self.stamp += 1;
        let (dir, naming) = (&mut self.dirs[dir], Naming { node, name });
        naming.clone().apply(&mut dir.cached);
        dir.unsynced.push((self.stamp, naming));
    }

    fn size(&self, node: Node) -> u64 {
        match node {
            Node::File(file) => self.files[file].cached.len() as u64,
            Node::Dir(dir) => self.dirs[dir].cached.values().map(|&node| self.size(node)).sum(),
        }
    }

    pub fn used_bytes(&self) -> u64 {
        self.size(Node::Dir(0))
    }

    pub fn free_bytes(&self) -> u64 {
        self.capacity_bytes.saturating_sub(self.used_bytes())
    }

    pub fn need_room(&self, bytes: usize) -> io::Result<()> {
        if self.free_bytes() < bytes as u64 { Err(Errno::ENOSPC.into()) } else { Ok(()) }
    }

    pub fn open(&mut self, path: &Path, access: Access) -> io::Result<usize> {
        match self.place(path)? {
            (_, _, Some(Node::Dir(_))) => Err(Errno::EISDIR.into()),
            (_, _, Some(Node::File(file))) => {
                if access == Access::Create {
                    self.stamp += 1;
                    self.files[file].cut(self.stamp, 0);
                }
                Ok(file)
            }
            (dir, name, None) if access == Access::Create => {
                self.need_room(1)?;
                let file = self.files.len();
                self.files.push(Contents::default());
                self.name(dir, Node::File(file), Some(name));
                Ok(file)
            }
            _ => Err(Errno::ENOENT.into()),
        }
    }

    pub fn write(&mut self, file: usize, at: usize, bytes: &[u8], flush: Flush) -> io::Result<()> {
        self.need_room((at + bytes.len()).saturating_sub(self.files[file].cached.len()))?;
        self.stamp += 1;
        match flush {
            Flush::Now => self.files[file].write_through(at, bytes),
            Flush::Later => self.files[file].write(self.stamp, at, bytes),
        }
        Ok(())
    }

    pub fn make_dir(&mut self, path: &Path) -> io::Result<()> {
        if self.dir(path).is_ok() {
            return Ok(());
        }
        self.make_dir(path.parent().ok_or(Errno::EINVAL)?)?;
        let (parent, name, None) = self.place(path)? else { return Err(Errno::EEXIST.into()) };
        self.need_room(1)?;
        self.dirs.push(Dir::default());
        self.name(parent, Node::Dir(self.dirs.len() - 1), Some(name));
        Ok(())
    }

    pub fn list(&self, path: &Path) -> io::Result<Vec<(String, u64)>> {
        let names = &self.dirs[self.dir(path)?].cached;
        Ok(names.iter().map(|(name, &node)| (name.clone(), self.size(node))).collect())
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let ((source, _, node), (target, name, _)) = (self.place(from)?, self.place(to)?);
        let node = node.ok_or(Errno::ENOENT)?;
        self.name(target, node, Some(name));
        if source != target {
            self.name(source, node, None);
        }
        Ok(())
    }

    pub fn remove(&mut self, path: &Path) -> io::Result<()> {
        match self.place(path)? {
            (dir, _, Some(file @ Node::File(_))) => self.name(dir, file, None),
            (_, _, Some(Node::Dir(_))) => return Err(Errno::EISDIR.into()),
            (_, _, None) => return Err(Errno::ENOENT.into()),
        }
        Ok(())
    }

    pub fn sync_dir(&mut self, path: &Path, stamp: u64) -> io::Result<()> {
        let dir = self.dir(path)?;
        let Dir { durable, unsynced, .. } = &mut self.dirs[dir];
        for (_, naming) in unsynced.extract_if(.., |(made, _)| *made <= stamp) {
            naming.apply(durable);
        }
        Ok(())
    }

    pub fn cut_power(&mut self, random: &mut Rng) {
        for Dir { cached, durable, unsynced } in &mut self.dirs {
            for (_, naming) in unsynced.drain(..).filter(|_| random.bool()) {
                naming.apply(durable);
            }
            cached.clone_from(durable);
        }
        for file in &mut self.files {
            file.lose_unsynced(self.block_bytes, random);
        }
    }
}
