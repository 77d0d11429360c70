//! The background task that removes expired tuples, and evicts at the memory limit.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::future::select;
use roundhouse_formats::Result;
use roundhouse_io::{Fault, yield_now};

use crate::Core;
use crate::core::State;
use crate::journal::LOG_BUSY;
use crate::placement::Place;

/// How soon an idle core notices that the others have filled the memory.
const EVICTION_TICK: Duration = Duration::from_millis(50);
const LOG_PAUSE: Duration = Duration::from_millis(1);

impl Core {
    pub(crate) async fn remove_tuples(self: Rc<Self>) -> Result<(), Fault> {
        let (clock, memory) = (&self.shared.limits.clock, self.shared.memory());
        loop {
            self.until(|state| (!state.upkeep.removing.is_empty()).then_some(())).await;
            let second = clock.now_ms() / 1000;
            let mut ids = Vec::new();
            if self.shared.progress().is_none() {
                ids.extend(&self.state.borrow().upkeep.removing);
            }
            // A new second may bring work to those that had none.
            while !ids.is_empty() && clock.now_ms() / 1000 == second {
                for id in std::mem::take(&mut ids) {
                    match self.remove_slice(id) {
                        Ok(true) => yield_now().await,
                        Err(error) if error.code() == LOG_BUSY => self.io.sleep(LOG_PAUSE).await,
                        // With a full disk they stay hidden until there is room.
                        Ok(false) | Err(_) => continue,
                    }
                    ids.push(id);
                }
            }
            // The clock may have been set back meanwhile.
            let left_ms = ((second + 1) * 1000).saturating_sub(clock.now_ms()).min(1000);
            let left = Duration::from_millis(left_ms);
            let (evicts, used) = (memory.evictable() > 0, memory.used());
            let tick = self.io.sleep(if evicts { left.min(EVICTION_TICK) } else { left });
            let has_grown = || evicts && memory.used() > used + memory.limit() / 256;
            select(tick, pin!(self.until(|_| has_grown().then_some(())))).await;
        }
    }

    /// Returns whether the space had anything to do. On a read-only server it has not.
    fn remove_slice(&self, id: u32) -> Result<bool> {
        let State { catalog, places, log, upkeep, .. } = &mut *self.state.borrow_mut();
        let space = match places.get_mut(&id) {
            Some(Place::Here(space)) if space.removes_tuples() => space,
            Some(Place::Leaving(_)) => return Ok(false),
            // It is watched again when it is back.
            _ => {
                upkeep.removing.remove(&id);
                return Ok(false);
            }
        };
        let (expires, evicts) = (space.has_expiry_due(), space.has_eviction_due());
        if !(expires || evicts) || catalog.check_writable(space.def()).is_err() {
            return Ok(false);
        }
        let outcome = self.slice(|| if evicts { space.evict(log) } else { space.expire(log) });
        upkeep.watch(space);
        outcome.map(|()| true)
    }
}
