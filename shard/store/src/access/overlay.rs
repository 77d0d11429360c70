//! An interactive transaction's private view of one space.
//!
//! Until it writes, it reads the space itself. After that, each statement first copies the stored
//! tuples that it could meet into a private twin of the space, and then runs there, on the same
//! code as any other. Every read is watched, and a change to what was read is a conflict.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use roundhouse_formats::Result;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::stored::snapshot::take_tuple;
use roundhouse_spaces::data::Found;
use roundhouse_spaces::{Reading, Space, Watch};

use super::{Access, FIBER_VIEW, Replacement};

pub(super) struct Overlay {
    watch: Arc<Watch>,
    pub twin: Box<Space>,
    /// Has a tuple for each stored one that the transaction has replaced or deleted.
    superseded: Box<Space>,
    has_writes: bool,
    change_in_count: i64,
}

impl Overlay {
    pub fn new(space: &mut Space, conflicted: Arc<AtomicBool>) -> Self {
        let (twin, superseded) = (Box::new(space.empty_twin()), Box::new(space.empty_twin()));
        Self {
            watch: space.watch(conflicted),
            twin,
            superseded,
            has_writes: false,
            change_in_count: 0,
        }
    }

    pub fn change_in_count(&self) -> i64 {
        self.watch.note_read_of_all();
        self.change_in_count
    }

    /// Copies stored tuples into the twin, and returns how many of them still stand.
    fn copy_in(&mut self, mut tuples: &[u8]) -> u64 {
        let mut standing = 0;
        while let Ok(tuple) = take_tuple(&mut tuples) {
            if !self.superseded.has_key_of(tuple) {
                standing += 1;
                if !self.twin.has_key_of(tuple) {
                    self.twin.force(tuple, Some(tuple));
                }
            }
        }
        standing
    }

    pub fn select(
        &mut self,
        access: &Access,
        request: &SpaceRequest<'_>,
        out: &mut Vec<u8>,
    ) -> Result<Found> {
        if !self.has_writes {
            return access.select_stored(request, None, Some(&self.watch), out);
        }
        let needed = request.offset.saturating_add(request.limit);
        let (mut stored, mut wider) =
            (Vec::new(), SpaceRequest { offset: 0, limit: needed, ..*request });
        loop {
            let found = access.select_stored(&wider, None, Some(&self.watch), &mut stored)?;
            if self.copy_in(&std::mem::take(&mut stored)) >= needed.into()
                || found.count < wider.limit
            {
                break;
            }
            wider.limit = wider.limit.saturating_mul(2);
        }
        let selected = self.twin.select_whole(
            request,
            &Reading { reader: FIBER_VIEW, committed: 0, visible: None, watch: None },
            out,
        )?;
        Ok(Found { count: selected.count, position: selected.position })
    }

    /// Copies in the stored tuple with this key. A key that is not valid is left for the write to
    /// refuse.
    pub fn fetch(&mut self, access: &Access, index: u32, key: &[u8]) {
        let (request, mut stored) =
            (SpaceRequest { index, key, limit: 1, ..Default::default() }, Vec::new());
        let reading =
            Reading { reader: FIBER_VIEW, committed: 0, visible: None, watch: Some(&self.watch) };
        let selected =
            access.state().space(self.twin.def().id).select_whole(&request, &reading, &mut stored);
        access.saw(selected.map_or(0, |selected| selected.seen));
        self.copy_in(&stored);
    }

    /// Copies in the stored tuples that `tuple` would replace or collide with.
    pub fn fetch_rivals(&mut self, access: &Access, tuple: &[u8]) {
        for (index, key) in self.twin.unique_keys(tuple).collect::<Vec<_>>() {
            self.fetch(access, index, &key);
        }
    }

    pub fn note_write(&mut self, stored: &Space, Replacement { old, new, .. }: Replacement<'_>) {
        self.has_writes = true;
        self.change_in_count += i64::from(new.is_some()) - i64::from(old.is_some());
        // The first write to a key finds the stored tuple, and those never collide with each other.
        if let Some(old) =
            old.filter(|old| !self.superseded.has_key_of(old) && stored.has_key_of(old))
        {
            self.superseded.force(old, Some(old));
        }
    }

    pub fn undo(&mut self, key_of: &[u8], old: Option<&[u8]>, new: Option<&[u8]>) {
        self.change_in_count -= i64::from(new.is_some()) - i64::from(old.is_some());
        self.twin.force(key_of, old);
    }
}
