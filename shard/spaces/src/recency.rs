//! Choosing tuples to evict. A hand goes round the slots and takes one life from each tuple that it
//! passes. Using a tuple gives it new lives, and one with none left is evicted.

use crate::tuples::{Handle, Tuples};

/// A new tuple outlasts one pass, wherever the hand is.
const LIVES_WHEN_NEW: u8 = 1;
const LIVES_WHEN_USED: u8 = 3;

#[derive(Default)]
pub struct Recency {
    /// By page and slot.
    lives: Vec<Vec<u8>>,
    hand: (usize, usize),
}

impl Recency {
    #[inline]
    fn cell(&mut self, handle: Handle) -> Option<&mut u8> {
        self.lives.get_mut(handle.page())?.get_mut(handle.slot())
    }

    fn set(&mut self, tuples: &Tuples, handle: Handle, lives: u8) {
        if self.cell(handle).is_none() {
            self.lives.resize_with(self.lives.len().max(handle.page() + 1), Vec::new);
            self.lives[handle.page()].resize(tuples.slots(handle.page()), 0);
        }
        self.lives[handle.page()][handle.slot()] = lives;
    }

    #[inline(never)]
    pub fn note_read(&mut self, tuples: &Tuples, handle: Handle) {
        self.set(tuples, handle, LIVES_WHEN_USED);
    }

    #[inline(never)]
    pub fn note_write(&mut self, tuples: &Tuples, handle: Handle, replaces: bool) {
        self.set(tuples, handle, if replaces { LIVES_WHEN_USED } else { LIVES_WHEN_NEW });
    }

    pub fn note_move(&mut self, tuples: &Tuples, old: Handle, new: Handle) {
        let lives = self.cell(old).map_or(0, |lives| *lives);
        self.set(tuples, new, lives);
    }

    /// Moves the hand over up to `steps` slots, or until it has found `wanted` tuples to evict.
    pub fn take_unused(&mut self, tuples: &Tuples, mut steps: usize, wanted: usize) -> Vec<Handle> {
        let mut unused = Vec::new();
        // A second pass in one go would find the same tuples again.
        for _ in 0..tuples.pages() {
            let (page, from) = self.hand;
            let to = tuples.slots(page).min(from + steps);
            for handle in tuples.stored(page, from..to) {
                match self.cell(handle).filter(|lives| **lives > 0) {
                    Some(lives) => *lives -= 1,
                    None => unused.push(handle),
                }
                if unused.len() == wanted {
                    self.hand.1 = handle.slot() + 1;
                    return unused;
                }
            }
            let is_done = to == tuples.slots(page);
            self.hand = if is_done { ((page + 1) % tuples.pages(), 0) } else { (page, to) };
            steps = steps.saturating_sub(to.saturating_sub(from) + 1);
            if steps == 0 {
                break;
            }
        }
        unused
    }

    /// Frees a little of what is being thrown away, and returns how much.
    pub fn shed(&mut self) -> Option<usize> {
        self.lives.pop().map(|lives| lives.len())
    }
}
