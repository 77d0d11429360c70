//! The requests of one connection that await their replies, which may come in any order.

use std::collections::VecDeque;

use super::requests::Request;

#[derive(Clone, Copy, Debug, Default)]
pub struct Pending {
    pub request: Request,
    /// When it was sent or, at a fixed rate, when it should have been.
    pub since_ns: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    /// The sync that the reply must carry: how often the slot changed hands, then its position.
    sync: u64,
    pending: Pending,
}

/// Taking a slot and freeing it each add this, so a repeated reply never matches.
const GENERATION: u64 = 1 << 32;

#[derive(Clone, Debug, Default)]
pub struct Window {
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// The syncs in the order sent, for a protocol whose replies carry none.
    pub line: VecDeque<u64>,
}

impl Window {
    pub fn in_flight(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Returns the sync to send the request under.
    #[inline(always)]
    pub fn open(&mut self, pending: Pending) -> u64 {
        let at = self.free.pop().map_or(self.slots.len(), |at| at as usize);
        if at == self.slots.len() {
            self.slots.push(Slot { sync: at as u64, pending });
        }
        let slot = &mut self.slots[at];
        *slot = Slot { sync: slot.sync.wrapping_add(GENERATION), pending };
        slot.sync
    }

    /// The sync whose low half is `slot`.
    #[inline(always)]
    pub fn sync_of(&self, slot: u64) -> Option<u64> {
        self.slots.get(slot as usize).map(|slot| slot.sync)
    }

    /// Returns the request that was sent under `sync`, unless none is waiting.
    #[inline(always)]
    pub fn close(&mut self, sync: u64) -> Option<Pending> {
        let slot = self.slots.get_mut(sync as u32 as usize)?;
        if slot.sync != sync || sync & GENERATION == 0 {
            return None;
        }
        slot.sync = sync.wrapping_add(GENERATION);
        self.free.push(sync as u32);
        Some(slot.pending)
    }
}
