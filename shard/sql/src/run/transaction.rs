//! Transactions and named savepoints.

use std::cell::RefCell;

use foldhash::HashMap;
use roundhouse_formats::{Result, refuse};
use roundhouse_spaces::data::{Data, Savepoint};

use crate::limits::SAVEPOINTS_MAX;
use crate::syntax::Control;

const NAME_BYTES_MAX: usize = 256;

/// Keeps all the writes of `work` or none.
pub fn atomically<T>(data: &dyn Data, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if data.in_transaction() {
        let before = data.savepoint()?;
        // If going back fails, the whole transaction is over, and the first error says why.
        return work().inspect_err(|_| drop(data.rollback_to(before)));
    }
    data.begin()?;
    let outcome = work().inspect_err(|_| data.rollback())?;
    data.commit().map(|()| outcome)
}

/// Each session's savepoints, oldest first. Its streams and fibers have a transaction each, and
/// one that ends outside SQL leaves its savepoints here until their room is needed.
#[derive(Default)]
pub struct Savepoints(RefCell<HashMap<u64, Vec<(String, Savepoint)>>>);

impl Savepoints {
    pub fn end_session(&self, session: u64) {
        self.0.borrow_mut().remove(&session);
    }

    pub(super) fn run(&self, data: &dyn Data, session: u64, control: &Control) -> Result<()> {
        match (control, data.in_transaction()) {
            (Control::Start, true) => refuse!(ACTIVE_TRANSACTION, "A transaction is already open"),
            (Control::Start, false) => data.begin(),
            (Control::Commit | Control::Rollback, false) => {
                refuse!(SQL_EXECUTE, "There is no open transaction to end")
            }
            (_, false) => refuse!(NO_TRANSACTION, "Savepoints need an open transaction"),
            (Control::Commit, true) => data.commit(),
            (Control::Rollback, true) => {
                data.rollback();
                Ok(())
            }
            (Control::Savepoint(name), true) => self.add(session, name, data.savepoint()?),
            (Control::Release(name), true) => {
                self.unwind(session, name, data.savepoint()?, false).map(drop)
            }
            (Control::RollbackTo(name), true) => {
                data.rollback_to(self.unwind(session, name, data.savepoint()?, true)?)
            }
        }
    }

    fn add(&self, session: u64, name: &str, now: Savepoint) -> Result<()> {
        crate::limits::check("length of a savepoint's name", name.len(), NAME_BYTES_MAX)?;
        let mut sessions = self.0.borrow_mut();
        let points = sessions.entry(session).or_default();
        points.retain(|(known, point)| point.transaction != now.transaction || known != name);
        if points.len() == SAVEPOINTS_MAX {
            match points.iter().position(|(_, point)| point.transaction != now.transaction) {
                Some(oldest) => points.remove(oldest),
                None => refuse!(SQL_EXECUTE, "A transaction can have {SAVEPOINTS_MAX} savepoints"),
            };
        }
        points.push((name.to_owned(), now));
        Ok(())
    }

    /// Finds a savepoint and forgets those after it, and itself too unless it is to be kept.
    fn unwind(&self, session: u64, name: &str, now: Savepoint, keep: bool) -> Result<Savepoint> {
        let mut sessions = self.0.borrow_mut();
        let points = sessions.entry(session).or_default();
        let is_ours = |point: &Savepoint| point.transaction == now.transaction;
        let Some(at) = points.iter().position(|(known, point)| is_ours(point) && known == name)
        else {
            refuse!(NO_SUCH_SAVEPOINT, "There is no savepoint '{name}'")
        };
        let found = points[at].1;
        points.extract_if(at + usize::from(keep).., |(_, point)| is_ours(point)).for_each(drop);
        Ok(found)
    }
}
