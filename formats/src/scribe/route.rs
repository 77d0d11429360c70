//! From a category to the places where its messages go. A tree of stores becomes a list of leaves,
//! each of which follows the category at its own pace.

use std::path::{Path, PathBuf};
use std::time::Duration;

use sha1::{Digest, Sha1};

use super::bucket::Picker;
use super::files::{FileStore, Framing, path_name};
use super::stores::{Batching, NetworkStore, Rule, Secondary, Store, Stores};

/// For a store that is not in a buffer.
const RETRY_MAX: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileSink {
    pub store: FileStore,
    pub folder: PathBuf,
    pub base: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sink {
    File(FileSink),
    Network(NetworkStore),
    Null,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leaf {
    /// Names the leaf's offset in the stored state. It depends only on what the leaf takes and on
    /// where it puts that.
    pub key: u64,
    /// Each after the first is used only while those before it fail.
    pub sinks: Vec<Sink>,
    pub batching: Batching,
    pub retry_max: Duration,
    pub backlog_bytes_max: Option<u64>,
    /// The bucket that a message must fall in, at each bucket store above.
    filters: Vec<(Picker, u32)>,
    /// The spool of each buffer above, with the number of filters that its messages have passed.
    spools: Vec<(u32, usize)>,
}

/// Files that Scribe may have left behind: `<folder>/<base>_NNNNN`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spool {
    /// Marks its messages, which only the stores under its buffer take. Never 0.
    pub id: u32,
    /// As configured, before a category was added to it.
    pub root: PathBuf,
    pub folder: PathBuf,
    pub base: String,
    pub category: Vec<u8>,
    /// A record with the category comes before each message.
    pub has_categories: bool,
    is_cloned: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// Whether the built-in store keeps the category.
    pub is_kept: bool,
    pub leaves: Vec<Leaf>,
    pub spools: Vec<Spool>,
}

pub fn fingerprint(bytes: &[u8]) -> u128 {
    u128::from_le_bytes(*Sha1::digest(bytes).first_chunk().expect("SHA-1 has 20 bytes"))
}

impl Leaf {
    /// The message as this leaf stores it, if it does. `spool` is 0 for an ordinary message.
    #[inline]
    pub fn takes<'a>(&self, offset: u64, spool: u32, message: &'a [u8]) -> Option<&'a [u8]> {
        let passed = match spool {
            0 => 0,
            _ => self.spools.iter().find(|(id, _)| *id == spool)?.1,
        };
        (0..).zip(&self.filters).skip(passed).try_fold(
            message,
            |message, (depth, (picker, bucket))| {
                let (picked, stored) = picker.pick(message, offset.rotate_left(17 * depth));
                (picked == *bucket).then_some(stored)
            },
        )
    }

    pub fn message_bytes_max(&self) -> Option<u64> {
        self.files().filter_map(|file| file.store.framing.message_bytes_max()).min()
    }

    pub fn files(&self) -> impl Iterator<Item = &FileSink> {
        self.sinks
            .iter()
            .filter_map(|sink| if let Sink::File(file) = sink { Some(file) } else { None })
    }
}

/// What the stores above have decided.
#[derive(Clone)]
struct Walk<'a> {
    rule: &'a Rule,
    category: &'a [u8],
    host_name: &'a str,
    /// Each clone adds the category to a file's path.
    clones: usize,
    leaf: Leaf,
}

impl Walk<'_> {
    fn file(&self, store: &FileStore) -> FileSink {
        let name = path_name(self.category);
        let mut folder = store.path.clone();
        folder.extend(std::iter::repeat_n(&name, self.clones));
        let host_name = store.uses_host_name.then_some(self.host_name);
        folder.extend(host_name.or(store.sub_directory.as_deref()).map(|it| it.trim_matches('/')));
        let base = match (self.clones, &store.base) {
            (1.., _) => name,
            (0, Some(base)) => base.clone(),
            (0, None) => path_name(self.rule.label.as_bytes()),
        };
        FileSink { store: store.clone(), folder, base }
    }

    fn visit(mut self, store: &Store, route: &mut Route) {
        let sink = match store {
            Store::Builtin => return route.is_kept = true,
            Store::Null => Sink::Null,
            Store::File(file) => Sink::File(self.file(file)),
            Store::Network(network) => Sink::Network(network.clone()),
            Store::Multi(stores) => {
                return stores.iter().for_each(|store| self.clone().visit(store, route));
            }
            Store::Category(model) => {
                return Self { clones: self.clones + 1, ..self }.visit(model, route);
            }
            Store::Bucket(picker, stores) => {
                for (bucket, store) in (0..).zip(stores) {
                    let mut walk = self.clone();
                    walk.leaf.filters.push((*picker, bucket));
                    walk.visit(store, route);
                }
                return;
            }
            Store::Buffer { primary, secondary, retry_max } => {
                (self.leaf.retry_max, self.leaf.backlog_bytes_max) = (*retry_max, None);
                self.add_secondary(secondary, route);
                return self.visit(primary, route);
            }
        };
        self.leaf.sinks.insert(0, sink);
        route.leaves.push(self.leaf);
    }

    fn add_secondary(&mut self, secondary: &Secondary, route: &mut Route) {
        match secondary {
            Secondary::None => {}
            Secondary::Fallback(store) => {
                let mut other = Route::default();
                self.clone().visit(store, &mut other);
                self.leaf.sinks = other.leaves.pop().expect("a fallback is one store").sinks;
            }
            Secondary::Spool(store) => {
                let FileSink { folder, base, .. } = self.file(store);
                let id = fingerprint(folder.join(&base).as_os_str().as_encoded_bytes()) as u32 | 1;
                self.leaf.spools.push((id, self.leaf.filters.len()));
                route.spools.push(Spool {
                    id,
                    root: store.path.clone(),
                    folder,
                    base,
                    category: self.category.into(),
                    has_categories: self.rule.is_shared && !self.rule.is_template
                        || matches!(store.framing, Framing::Plain { has_category: true, .. }),
                    is_cloned: self.clones > 0,
                });
            }
        }
    }
}

impl Stores {
    /// A category that no rule matches, or that has no name, stays in the built-in store.
    pub fn route(&self, category: &[u8], host_name: &str) -> Route {
        let patterns = || self.rules.iter().flat_map(|rule| &rule.patterns).map(String::as_str);
        let is_prefix = |pattern: &&str| {
            pattern.strip_suffix('*').is_some_and(|prefix| category.starts_with(prefix.as_bytes()))
        };
        let exact = patterns().find(|pattern| pattern.as_bytes() == category);
        let winner = exact.or_else(|| patterns().filter(is_prefix).min()).unwrap_or("default");
        let wins =
            |rule: &&Rule| !category.is_empty() && rule.patterns.iter().any(|it| it == winner);
        let mut route = self.route_by(self.rules.iter().filter(wins), category, host_name);
        route.is_kept |= route.leaves.is_empty();
        route
    }

    fn route_by<'a>(
        &self,
        rules: impl Iterator<Item = &'a Rule>,
        category: &[u8],
        host_name: &str,
    ) -> Route {
        let mut route = Route::default();
        for rule in rules {
            let leaf = Leaf {
                key: 0,
                sinks: Vec::new(),
                batching: rule.batching,
                retry_max: RETRY_MAX,
                backlog_bytes_max: self.queue_bytes_max,
                filters: Vec::new(),
                spools: Vec::new(),
            };
            Walk { rule, category, host_name, clones: rule.is_template.into(), leaf }
                .visit(&rule.store, &mut route);
        }
        let mut keys = std::collections::HashSet::new();
        for leaf in &mut route.leaves {
            leaf.key = key_of(leaf);
            while !keys.insert(leaf.key) {
                leaf.key = leaf.key.wrapping_add(1);
            }
        }
        // Where a store writes its own files, they must never be taken for a spool and deleted.
        let files: Vec<_> = route.leaves.iter().flat_map(Leaf::files).collect();
        let is_written =
            |it: &Spool| files.iter().any(|file| file.folder == it.folder && file.base == it.base);
        route.spools.retain(|spool| !is_written(spool));
        route
    }

    /// The categories whose files Scribe opens at its start.
    pub fn exact_names(&self) -> impl Iterator<Item = &str> {
        let patterns = self.rules.iter().flat_map(|rule| &rule.patterns).map(String::as_str);
        patterns.filter(|pattern| *pattern != "default" && !pattern.ends_with('*'))
    }

    /// The spools whose place is known, and the folders that may hold a spool for each category.
    pub fn spools(&self, host_name: &str) -> (Vec<Spool>, Vec<PathBuf>) {
        let of = |rule: &Rule| self.route_by([rule].into_iter(), rule.label.as_bytes(), host_name);
        let (cloned, known): (Vec<_>, _) =
            self.rules.iter().flat_map(|rule| of(rule).spools).partition(|spool| spool.is_cloned);
        let roots: std::collections::BTreeSet<_> = cloned.into_iter().map(|it| it.root).collect();
        (known, roots.into_iter().collect())
    }

    /// The spools of the category whose folder in `root` is `name`.
    pub fn spools_in(&self, root: &Path, name: &str, host_name: &str) -> Vec<Spool> {
        let mut spools = self.route(name.as_bytes(), host_name).spools;
        spools.retain(|spool| spool.is_cloned && spool.root == root);
        spools
    }
}

fn key_of(leaf: &Leaf) -> u64 {
    let mut text = match &leaf.sinks[0] {
        Sink::File(file) => format!("file {}", file.folder.join(&file.base).display()),
        Sink::Network(network) => {
            network.servers.iter().fold("network".into(), |text, server| format!("{text} {server}"))
        }
        Sink::Null => "null".into(),
    };
    for (picker, bucket) in &leaf.filters {
        text += &format!(" {bucket}/{}", picker.count);
    }
    fingerprint(text.as_bytes()) as u64
}
