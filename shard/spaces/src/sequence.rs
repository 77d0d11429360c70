//! A sequence's value, shared by the spaces that draw from it.

use std::sync::{Mutex, MutexGuard};

use roundhouse_formats::definition::SequenceDef;
use roundhouse_formats::stored::change::SequenceState;
use roundhouse_formats::{Result, refuse};

/// Each space logs the state that it saw along with its insert. The lock is contended only when
/// spaces on different cores share a sequence.
pub struct Sequence(Mutex<(SequenceDef, SequenceState)>);

impl Sequence {
    pub fn new(def: SequenceDef, state: SequenceState) -> Self {
        Self(Mutex::new((def, state)))
    }

    fn lock(&self) -> MutexGuard<'_, (SequenceDef, SequenceState)> {
        self.0.lock().expect("no panic under this lock")
    }

    pub fn state(&self) -> SequenceState {
        self.lock().1
    }

    pub fn redefine(&self, def: SequenceDef) {
        self.lock().0 = def;
    }

    /// `None` starts the sequence over.
    pub fn set(&self, value: Option<i64>) -> SequenceState {
        advance(&mut self.lock().1, value)
    }

    /// Takes on a state that a leader has logged, unless it knows a later one.
    pub fn adopt(&self, state: SequenceState) {
        let own = &mut self.lock().1;
        *own = std::cmp::max_by_key(*own, state, |state| state.version);
    }

    pub fn next(&self) -> Result<(i64, SequenceState)> {
        let (def, state) = &mut *self.lock();
        let (first, rising) = if def.step > 0 { (def.min, true) } else { (def.max, false) };
        let value = match state.value {
            None => def.start,
            Some(last) if rising && last < def.min || !rising && last > def.max => first,
            Some(last) => match last
                .checked_add(def.step)
                .filter(|next| (def.min..=def.max).contains(next))
            {
                Some(next) => next,
                None if def.cycle => first,
                None => refuse!(SEQUENCE_OVERFLOW, "Sequence '{}' has no values left", def.name),
            },
        };
        Ok((value, advance(state, Some(value))))
    }

    /// Moves past a value that a client chose, so that it is never handed out.
    pub fn observe(&self, value: i64) -> SequenceState {
        let (def, state) = &mut *self.lock();
        let ahead =
            state.value.is_none_or(|last| if def.step > 0 { value > last } else { value < last });
        if ahead { advance(state, Some(value)) } else { *state }
    }
}

fn advance(state: &mut SequenceState, value: Option<i64>) -> SequenceState {
    state.version += 1;
    state.value = value;
    *state
}
