//! Numbers messages, gathers them into calls, and bounds how much is unacknowledged.

use std::collections::{BTreeMap, HashMap, HashSet};

use roundhouse_formats::scribe::{Entry, LogCall, Origin};
use roundhouse_formats::stored::tail::{Batch, Change, Run, Span};

use crate::records::Cutter;
use crate::sender::Call;

/// What one checkpoint write covers, at full speed.
const TURN_BYTES: usize = 768 << 10;
const LONG_FRAME_BYTES: usize = TURN_BYTES + (16 << 10);
const WINDOW_BYTES: usize = 6 << 20;
/// The window plus the calls of categories that the server refuses, which others need not await.
const HELD_BYTES_MAX: usize = 24 << 20;
/// While a category has this many, its lines gather in their files and then share a call.
const CALLS_PER_CATEGORY_MAX: usize = 8;

struct Draft {
    call: LogCall,
    runs: Vec<Run>,
}

struct Pending {
    category: String,
    bytes: usize,
    logs: Vec<u64>,
}

#[derive(Default)]
struct Load {
    calls: usize,
    bytes: usize,
}

#[derive(Default)]
pub struct Outbox {
    producer: u128,
    next_number: u64,
    next_id: u64,
    drafts: BTreeMap<String, Draft>,
    draft_bytes: usize,
    pending: HashMap<u64, Pending>,
    pending_bytes: usize,
    loads: HashMap<String, Load>,
    refused: HashSet<String>,
    acknowledged: Vec<u64>,
    /// Long frames that are used again while calls follow each other, since new pages cost faults.
    spares: Vec<Vec<u8>>,
}

impl Outbox {
    pub fn new(producer: u128, next_number: u64, next_id: u64) -> Self {
        Self { producer, next_number, next_id, ..Self::default() }
    }

    pub fn is_turn_full(&self) -> bool {
        self.draft_bytes >= TURN_BYTES
    }

    pub fn has_room(&self) -> bool {
        let refused = self.refused.iter().filter_map(|category| self.loads.get(category));
        let moving = self.pending_bytes - refused.map(|load| load.bytes).sum::<usize>();
        moving < WINDOW_BYTES && self.pending_bytes < HELD_BYTES_MAX
    }

    pub fn takes(&self, category: &str) -> bool {
        !self.refused.contains(category)
            && self.loads.get(category).is_none_or(|load| load.calls < CALLS_PER_CATEGORY_MAX)
    }

    pub fn has_drafts(&self) -> bool {
        !self.drafts.is_empty()
    }

    pub fn has_acknowledged(&self) -> bool {
        !self.acknowledged.is_empty()
    }

    pub fn pending_count(&self) -> usize {
        self.pending.len()
    }

    pub fn pending_logs(&self) -> HashSet<u64> {
        self.pending.values().flat_map(|pending| &pending.logs).copied().collect()
    }

    /// `cut` emits messages and returns how many bytes they took up, and `spans` says where those
    /// bytes are. `backlog` is how many may follow.
    pub fn add(
        &mut self,
        category: &str,
        cutter: &Cutter,
        backlog: u64,
        spans: impl FnOnce(usize) -> Vec<Span>,
        cut: impl FnOnce(&mut dyn FnMut(&[u8]) -> bool) -> usize,
    ) -> usize {
        let (name, mut draft) = self.drafts.remove_entry(category).unwrap_or_else(|| {
            let is_long = backlog > TURN_BYTES as u64 && self.draft_bytes == 0;
            let long = || self.spares.pop().unwrap_or_else(|| Vec::with_capacity(LONG_FRAME_BYTES));
            let frame = is_long.then(long).unwrap_or_default();
            let origin = Origin { producer: Some(self.producer), follows: false };
            (category.into(), Draft { call: LogCall::reusing(frame, origin), runs: Vec::new() })
        });
        let (first, before) = (self.next_number, draft.call.bytes());
        let full_at = before + TURN_BYTES.saturating_sub(self.draft_bytes);
        let taken = cut(&mut |message| {
            let (category, number) = (category.as_bytes(), self.next_number);
            draft.call.push(Entry { category, message, number });
            self.next_number += 1;
            draft.call.bytes() < full_at
        });
        if taken > 0 {
            self.draft_bytes += draft.call.bytes() - before;
            draft.runs.push(Run { first, format: cutter.format().clone(), spans: spans(taken) });
        }
        if !draft.runs.is_empty() {
            self.drafts.insert(name, draft);
        }
        taken
    }

    /// Ends the turn. The calls may be sent once the change is durable.
    pub fn seal(&mut self) -> (Change, Vec<Call>) {
        let acknowledged = std::mem::take(&mut self.acknowledged);
        let mut change =
            Change { next_number: self.next_number, acknowledged, ..Change::default() };
        let mut calls = Vec::new();
        for (category, Draft { call, runs }) in std::mem::take(&mut self.drafts) {
            let batch = Batch { id: self.next_id, producer: self.producer, category, runs };
            self.next_id += 1;
            calls.push(self.expect(&batch, call));
            change.batches.push(batch);
        }
        self.draft_bytes = 0;
        (change, calls)
    }

    /// Counts a call as unacknowledged.
    pub fn expect(&mut self, batch: &Batch, call: LogCall) -> Call {
        let (frame, category) = (call.finish(), batch.category.clone());
        let bytes = frame.capacity();
        let logs = batch.runs.iter().flat_map(|run| &run.spans).map(|span| span.log).collect();
        let load = self.loads.entry(category.clone()).or_default();
        (load.calls, load.bytes) = (load.calls + 1, load.bytes + bytes);
        self.pending_bytes += bytes;
        self.pending.insert(batch.id, Pending { category: category.clone(), bytes, logs });
        Call { id: batch.id, category, frame }
    }

    pub fn acknowledge(&mut self, Call { id, frame, .. }: Call) {
        let Pending { category, bytes, .. } = self.pending.remove(&id).expect("it was sealed here");
        self.acknowledged.push(id);
        self.pending_bytes -= bytes;
        if self.pending.is_empty() {
            self.spares.clear();
        } else if frame.capacity() == LONG_FRAME_BYTES
            && self.spares.len() < WINDOW_BYTES / TURN_BYTES
        {
            self.spares.push(frame);
        }
        self.refused.remove(&category);
        let load = self.loads.get_mut(&category).expect("it was counted when sealed");
        (load.calls, load.bytes) = (load.calls - 1, load.bytes - bytes);
        if load.calls == 0 {
            self.loads.remove(&category);
        }
    }

    /// The server keeps refusing this category. That ends with its next acknowledgement.
    pub fn refuse(&mut self, category: String) {
        self.refused.insert(category);
    }
}
