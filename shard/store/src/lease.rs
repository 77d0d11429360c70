//! The spaces that the first core has borrowed. One stays while it is pinned or in use, and goes
//! home once it has been neither for a while.

use std::time::Duration;

use roundhouse_io::Fault;

use crate::Core;
use crate::core::{FIRST, State};
use crate::placement::Place;

const IDLE_TIME: Duration = Duration::from_millis(100);

pub(crate) struct Lease {
    home: usize,
    pins: u32,
    /// A procedure has used the space since the last look.
    wanted: bool,
    /// It is on its way here, or home.
    moving: bool,
}

impl State {
    /// Whether a procedure can use the space right now. If so, it stays for a while.
    #[inline]
    pub fn claim(&mut self, id: u32) -> bool {
        let settled = self.leases.get_mut(&id).is_none_or(|lease| {
            lease.wanted = true;
            !lease.moving
        });
        settled && matches!(self.places.get(&id), Some(Place::Here(_)))
    }

    /// Adds or takes a pin on a space that is here.
    pub fn set_pinned(&mut self, id: u32, pinned: bool) {
        if let Some(lease) = self.leases.get_mut(&id) {
            lease.pins = if pinned { lease.pins + 1 } else { lease.pins.saturating_sub(1) };
        }
    }

    /// Pins a space that was just made here.
    pub fn lease_new(&mut self, id: u32, home: usize) {
        self.leases.extend(
            (home != FIRST).then_some((id, Lease { home, pins: 1, wanted: false, moving: false })),
        );
    }
}

impl Core {
    /// Keeps a space on this core, the first, until [`unpin`](Self::unpin). Returns false if there
    /// is no such space.
    pub(crate) async fn pin(&self, id: u32) -> bool {
        let home = self.until(|state| match (state.leases.get_mut(&id), state.places.get(&id)) {
            (Some(Lease { moving: true, .. }), _) | (_, Some(Place::Leaving(_))) => None,
            (Some(lease), _) => {
                lease.pins += 1;
                Some(Err(true))
            }
            (None, here) if here.is_some() || state.catalog.home(id) == FIRST => {
                Some(Err(here.is_some()))
            }
            (None, _) => {
                let home = state.catalog.home(id);
                state.leases.insert(id, Lease { home, pins: 1, wanted: false, moving: true });
                Some(Ok(home))
            }
        });
        let exists = match home.await {
            Ok(home) => self.borrow_space(id, home).await,
            Err(exists) => return exists,
        };
        self.wake();
        let leases = &mut self.state.borrow_mut().leases;
        match leases.get_mut(&id) {
            Some(lease) if exists => lease.moving = false,
            _ => drop(leases.remove(&id)),
        }
        exists
    }

    /// `wanted` says that a procedure is about to use the space.
    pub(crate) async fn unpin(&self, id: u32, wanted: bool) {
        self.state.borrow_mut().set_pinned(id, false);
        if wanted {
            self.state.borrow_mut().claim(id);
        }
        self.wake();
        self.end_lease_if_idle(id).await;
    }

    async fn end_lease_if_idle(&self, id: u32) {
        let home = {
            let State { leases, reserved, .. } = &mut *self.state.borrow_mut();
            let idle = |lease: &&mut Lease| {
                lease.pins == 0 && !lease.wanted && !lease.moving && !reserved.contains(&id)
            };
            let Some(lease) = leases.get_mut(&id).filter(idle) else { return };
            lease.moving = true;
            lease.home
        };
        self.return_space(id, home).await;
        self.state.borrow_mut().leases.remove(&id);
        self.wake();
    }

    pub(crate) async fn end_idle_leases(&self) -> Result<(), Fault> {
        loop {
            self.until(|state| state.leases.values().any(|lease| lease.pins == 0).then_some(()))
                .await;
            let mut ids: Vec<_> = self.state.borrow().leases.keys().copied().collect();
            ids.sort_unstable();
            self.state.borrow_mut().leases.values_mut().for_each(|lease| lease.wanted = false);
            self.io.sleep(IDLE_TIME).await;
            for id in ids {
                self.end_lease_if_idle(id).await;
            }
        }
    }
}
