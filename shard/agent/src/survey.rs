//! Lists the files that the rules name, each with the files that it was rotated into.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::FileType;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use roundhouse_alerts::Problem;
use roundhouse_formats::stored::tail::FileId;

use crate::names::{self, Generation};
use crate::rules::{Rule, Step};
use crate::source::Facts;

const LINKS_MAX: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub path: PathBuf,
    /// As the folder lists it, which on some file systems is not what `stat` says.
    pub inode: u64,
    /// `None` for the live file.
    pub generation: Option<Generation>,
    /// A pattern matches this very name.
    pub is_named: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub rule: usize,
    /// The path that the rule matched: the live file, or a link to it.
    pub origin: PathBuf,
    /// In order of path.
    pub members: Vec<Member>,
}

#[derive(Default)]
pub struct Survey {
    /// By the path of the live file, which need not exist.
    pub families: BTreeMap<PathBuf, Listing>,
    pub problems: Vec<Problem>,
    folders: BTreeMap<PathBuf, Folder>,
}

struct Folder {
    facts: Option<Facts>,
    entries: Rc<[Entry]>,
}

struct Entry {
    name: OsString,
    inode: u64,
    kind: FileType,
}

struct Walk<'a> {
    survey: Survey,
    rules: &'a [Rule],
    is_family: &'a dyn Fn(&Path) -> bool,
    /// The agent's own folder.
    state: FileId,
    taken: HashSet<PathBuf>,
    links: Vec<(usize, PathBuf)>,
}

impl Survey {
    /// A file belongs to the first rule that matches it.
    pub fn take(rules: &[Rule], state: FileId, is_family: &dyn Fn(&Path) -> bool) -> Self {
        let (survey, taken, links) = Default::default();
        let mut walk = Walk { survey, rules, is_family, state, taken, links };
        for (number, rule) in rules.iter().enumerate() {
            let mut folders = BTreeSet::new();
            walk.expand("/".into(), &rule.folders, &mut folders);
            folders.iter().for_each(|folder| walk.gather(number, folder, &rule.name, None));
        }
        for (rule, link) in std::mem::take(&mut walk.links) {
            if let Some((folder, name)) = target(&link) {
                walk.gather(rule, &folder, &Step::Exact(name.into()), Some(&link));
            }
        }
        let mut survey = walk.survey;
        for listing in survey.families.values_mut() {
            listing.members.sort_by(|a, b| a.path.cmp(&b.path));
        }
        survey.folders.values_mut().for_each(|folder| folder.entries = Rc::default());
        survey
    }

    pub fn folder_count(&self) -> usize {
        self.folders.len()
    }

    pub fn is_stale(&self) -> bool {
        self.folders.iter().any(|(path, folder)| Facts::at(path).ok() != folder.facts)
    }
}

impl Walk<'_> {
    fn list(&mut self, path: &Path) -> Rc<[Entry]> {
        let Survey { folders, problems, .. } = &mut self.survey;
        let folder = folders.entry(path.into()).or_insert_with(|| {
            let facts = Facts::at(path).ok();
            let entry = |entry: std::fs::DirEntry| {
                let kind = entry.file_type().ok()?;
                Some(Entry { name: entry.file_name(), inode: entry.ino(), kind })
            };
            let entries = match path.read_dir() {
                Ok(_) if facts.is_some_and(|facts| facts.id == self.state) => Rc::default(),
                Ok(entries) => entries.map_while(Result::ok).filter_map(entry).collect(),
                Err(error) => {
                    if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) {
                        problems.push(Problem::new(path.display(), error));
                    }
                    Rc::default()
                }
            };
            Folder { facts, entries }
        });
        folder.entries.clone()
    }

    fn expand(&mut self, folder: PathBuf, steps: &[Step], found: &mut BTreeSet<PathBuf>) {
        match steps {
            [] => drop(found.insert(folder)),
            [Step::Exact(name), rest @ ..] => self.expand(folder.join(name), rest, found),
            [step, rest @ ..] => {
                let descends = matches!(step, Step::Descend);
                for entry in self.list(&folder).iter().filter(|entry| step.matches(&entry.name)) {
                    // `**` follows no link, as one could lead in a circle.
                    if entry.kind.is_dir() || entry.kind.is_symlink() && !descends {
                        let steps = if descends { steps } else { rest };
                        self.expand(folder.join(&entry.name), steps, found);
                    }
                }
                if descends {
                    self.expand(folder, rest, found);
                }
            }
        }
    }

    /// Adds the files of `folder` that `pattern` matches, and their rotated files.
    fn gather(&mut self, number: usize, folder: &Path, pattern: &Step, link: Option<&Path>) {
        let rule = &self.rules[number];
        let here = self.list(folder);
        let names: HashSet<&OsStr> = here.iter().map(|entry| &*entry.name).collect();
        let archive = rule.rotated_in.as_ref().map(|archive| folder.join(archive));
        for place in [Some(folder), archive.as_deref()].into_iter().flatten() {
            for entry in self.list(place).iter() {
                let is_named = place == folder && pattern.matches(&entry.name);
                let rotated = names::readings(&entry.name).into_iter().find(|reading| {
                    let base = OsStr::from_bytes(&reading.base);
                    let is_sure = || names.contains(base) || (self.is_family)(&folder.join(base));
                    pattern.matches(base) && (!reading.is_doubtful || !is_named || is_sure())
                });
                let base = match &rotated {
                    Some(rotated) => folder.join(OsStr::from_bytes(&rotated.base)),
                    None if is_named => folder.join(&entry.name),
                    None => continue,
                };
                let path = place.join(&entry.name);
                if rule.excludes(&path) || rule.excludes(&base) || !self.taken.insert(path.clone())
                {
                    continue;
                }
                if entry.kind.is_file() {
                    let origin = link.unwrap_or(&base).into();
                    let listing = Listing { rule: number, origin, members: Vec::new() };
                    let generation = rotated.map(|rotated| rotated.generation);
                    let member = Member { path, inode: entry.inode, generation, is_named };
                    self.survey.families.entry(base).or_insert(listing).members.push(member);
                } else if entry.kind.is_symlink() && is_named {
                    self.links.push((number, path));
                } else if is_named && !entry.kind.is_dir() && matches!(pattern, Step::Exact(_)) {
                    let problem = Problem::new(path.display(), "it is not a regular file");
                    self.survey.problems.push(problem);
                }
            }
        }
    }
}

/// The folder and name that a link leads to. That file is absent for a moment of each rotation.
fn target(link: &Path) -> Option<(PathBuf, OsString)> {
    let follow = |path: &PathBuf| Some(path.parent()?.join(path.read_link().ok()?));
    let end = std::iter::successors(Some(link.to_owned()), follow).take(LINKS_MAX).last()?;
    Some((end.parent()?.canonicalize().ok()?, end.file_name()?.into()))
}
