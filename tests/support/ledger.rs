//! What log senders sent and what they heard, kept outside the server, and the check against it.

use std::collections::{BTreeMap, HashSet};

use fastrand::Rng;

/// The first half of them number their messages, and repeat a call until it is taken.
pub const SENDERS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Unknown,
    Taken,
    Refused,
}

#[derive(Clone)]
pub struct Batch {
    pub sender: usize,
    pub producer: Option<u128>,
    /// Each message with its category and its number.
    pub entries: Vec<(&'static str, Vec<u8>, u64)>,
}

pub struct Ledger {
    random: Rng,
    pub categories: &'static [&'static str],
    /// By sender and number.
    fates: [Vec<(&'static str, Fate)>; SENDERS],
    unanswered: [Option<Batch>; SENDERS],
    /// What readers were shown, by category and offset.
    shown: BTreeMap<(&'static str, u64), Vec<u8>>,
    pub taken_calls: u64,
    pub refused_calls: u64,
}

fn message(category: &str, sender: usize, number: u64) -> Vec<u8> {
    let mut random = Rng::with_seed(number * 8 + sender as u64);
    let len = if random.u8(..40) == 0 { 3000 } else { 150 };
    let filler: String = (0..random.usize(..len)).map(|_| random.char('a'..='e')).collect();
    format!("{category} {sender} {number} {filler}\n").into()
}

impl Ledger {
    pub fn new(seed: u64, categories: &'static [&'static str]) -> Self {
        let (fates, unanswered, shown) = Default::default();
        let random = Rng::with_seed(seed);
        Self { random, categories, fates, unanswered, shown, taken_calls: 0, refused_calls: 0 }
    }

    pub fn next_call(&mut self, sender: usize) -> Batch {
        if let Some(batch) = &self.unanswered[sender] {
            return batch.clone();
        }
        let (mut entries, fates) = (Vec::new(), &mut self.fates[sender]);
        for _ in 0..self.random.usize(1..4) {
            let category = self.categories[self.random.usize(..self.categories.len())];
            for _ in 0..self.random.usize(1..6) {
                fates.push((category, Fate::Unknown));
                let number = fates.len() as u64;
                entries.push((category, message(category, sender, number), number));
            }
        }
        let producer = (sender < SENDERS / 2).then_some(1 + sender as u128);
        let batch = Batch { sender, producer, entries };
        self.unanswered[sender] = producer.map(|_| batch.clone());
        batch
    }

    pub fn hear(&mut self, batch: &Batch, is_taken: bool) {
        *if is_taken { &mut self.taken_calls } else { &mut self.refused_calls } += 1;
        // An earlier attempt at the same call may have been stored.
        if !is_taken && batch.producer.is_some() {
            return;
        }
        self.unanswered[batch.sender] = None;
        for (_, _, number) in &batch.entries {
            self.fates[batch.sender][*number as usize - 1].1 =
                if is_taken { Fate::Taken } else { Fate::Refused };
        }
    }

    pub fn show(&mut self, category: &'static str, offset: u64, message: &[u8]) {
        let earlier = self.shown.entry((category, offset)).or_insert_with(|| message.into());
        assert!(earlier == message, "{category} changed at offset {offset}");
    }

    /// Each message is one that was sent and not refused, and they are in each sender's order.
    #[track_caller]
    pub fn check_part(&self, category: &str, stored: &[Vec<u8>]) -> HashSet<(usize, u64)> {
        let mut last = [0; SENDERS];
        let identify = |stored: &Vec<u8>| {
            let text = String::from_utf8_lossy(stored);
            let word = |at| text.split(' ').nth(at)?.parse::<u64>().ok();
            let (sender, number) = word(1).zip(word(2)).unwrap_or_else(|| panic!("{text:?}"));
            let sender = sender as usize;
            assert!(*stored == message(category, sender, number), "{category} has {text:?}");
            assert!(self.fates[sender][number as usize - 1].1 != Fate::Refused, "refused: {text}");
            let before = std::mem::replace(&mut last[sender], number);
            assert!(before < number, "{category}: {number} of sender {sender} follows {before}");
            (sender, number)
        };
        stored.iter().map(identify).collect()
    }

    #[track_caller]
    pub fn check_complete(&self, category: &str, found: &HashSet<(usize, u64)>) {
        for (sender, fates) in self.fates.iter().enumerate() {
            for (number, _) in (1..).zip(fates).filter(|(_, it)| **it == (category, Fate::Taken)) {
                assert!(found.contains(&(sender, number)), "{category} lost {number} of {sender}");
            }
        }
    }

    /// `stored` is the whole category.
    #[track_caller]
    pub fn check(&self, category: &'static str, stored: &[Vec<u8>]) {
        self.check_complete(category, &self.check_part(category, stored));
        for ((_, offset), shown) in self.shown.range((category, 0)..(category, u64::MAX)) {
            assert!(stored.get(*offset as usize) == Some(shown), "{category} took back {offset}");
        }
    }
}

/// Stores of every local kind for [`CATEGORIES`], with small files under `out`.
pub fn scribe_conf(out: &str) -> String {
    let file = |folder: &str| {
        format!("type=file\nfile_path={out}/{folder}\nmax_size=9000\ncreate_symlink=no\n")
    };
    let (both, alone, shared) = (file("both"), file("alone"), file("shared"));
    format!(
        "new_thread_per_category=no\n\
         <store>\ncategory=both\ntarget_write_size=1\ntype=multi\n\
         <store0>\ntype=builtin\n</store0>\n<store1>\n{both}</store1>\n</store>\n\
         <store>\ncategory=alone\ntarget_write_size=2000\n{alone}write_meta=yes\nadd_newlines=1\n</store>\n\
         <store>\ncategory=shared*\ntarget_write_size=1\n{shared}</store>\n"
    )
}

pub const CATEGORIES: &[&str] = &["kept", "kept2", "both", "alone", "shared1", "shared22"];
pub const KEPT: [&str; 3] = ["kept", "kept2", "both"];

impl Ledger {
    /// Checks what [`scribe_conf`] wrote. `files` gives a folder's files, in the order of their names.
    pub fn check_files(&self, files: impl Fn(&str) -> Vec<Vec<u8>>) {
        let lines = |text: &[u8]| -> Vec<Vec<u8>> {
            let lines = text.split_inclusive(|&byte| byte == b'\n');
            lines.filter(|line| line.len() > 1).map(Vec::from).collect()
        };
        self.check("both", &lines(&files("both").concat()));

        let shared = lines(&files("shared").concat());
        let (first, second): (Vec<_>, _) =
            shared.into_iter().partition(|line| line.starts_with(b"shared1 "));
        self.check("shared1", &first);
        self.check("shared22", &second);

        let (alone, mut messages) = (files("alone"), Vec::new());
        for (number, file) in alone.iter().enumerate() {
            messages.extend(lines(file));
            if number + 1 < alone.len() {
                let meta = String::from_utf8(messages.pop().unwrap()).unwrap();
                let names_next = meta.ends_with(&format!("/alone_{:05}\n", number + 1));
                assert!(meta.starts_with("scribe_meta<new_logfile>: ") && names_next, "{meta}");
            }
        }
        self.check("alone", &messages);
    }
}
