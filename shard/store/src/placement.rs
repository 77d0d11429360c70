//! Where a space is, and its hand-over between its home and the first core.
//!
//! Requests always pass through the home core, which relays them while the space is lent. A space
//! moves only when all its changes are durable, so no log holds a change whose predecessor could
//! still be lost.

use std::rc::Rc;

use roundhouse_spaces::Space;

use crate::Core;
use crate::core::{FIRST, State};

pub(crate) enum Place {
    Here(Box<Space>),
    /// Here, but requests wait.
    Leaving(Box<Space>),
    /// At home: the first core has it.
    Lent,
    /// At home: it is on its way back, and requests wait.
    Returning,
}

impl Place {
    pub fn space(&mut self) -> Option<&mut Space> {
        match self {
            Self::Here(space) | Self::Leaving(space) => Some(space),
            Self::Lent | Self::Returning => None,
        }
    }
}

impl State {
    /// A space that is known to be on this core.
    pub fn space(&mut self, id: u32) -> &mut Space {
        self.places.get_mut(&id).and_then(Place::space).expect("the space is on this core")
    }

    pub fn install(&mut self, space: Box<Space>) {
        self.upkeep.watch(&space);
        self.places.insert(space.def().id, Place::Here(space));
    }

    /// Makes requests to a space on this core wait.
    pub fn detain(&mut self, id: u32) {
        let Some(Place::Here(space) | Place::Leaving(space)) = self.places.remove(&id) else {
            unreachable!("the space is on this core")
        };
        self.places.insert(id, Place::Leaving(space));
    }
}

impl Core {
    /// Takes a space out of this core once its changes are durable, leaving `instead`.
    pub(crate) async fn release(&self, id: u32, instead: Option<Place>) -> Box<Space> {
        self.until(|state| (!state.reserved.contains(&id)).then(|| state.detain(id))).await;
        let position = self.state.borrow_mut().space(id).last_position();
        self.durable(position).await;
        self.wake();
        let places = &mut self.state.borrow_mut().places;
        let Some(Place::Leaving(mut space)) = places.remove(&id) else {
            unreachable!("it was detained")
        };
        places.extend(instead.map(|place| (id, place)));
        space.leave_log();
        space
    }

    /// Brings a space from its home to this core, which is the first. Returns whether it exists.
    pub(crate) async fn borrow_space(&self, id: u32, home: usize) -> bool {
        self.call(home, async move |core| {
            if !matches!(core.state.borrow().places.get(&id), Some(Place::Here(_))) {
                return false;
            }
            let space = core.release(id, Some(Place::Lent)).await;
            // Sent before any request can be relayed, so it arrives before them.
            core.run_on(FIRST, |first| first.state.borrow_mut().install(space));
            true
        })
        .await
    }

    /// Sends a space from this core, which is the first, to its home.
    pub(crate) async fn return_space(&self, id: u32, home: usize) {
        // The answer comes after every request that was relayed.
        self.call(home, async move |core| {
            drop(core.state.borrow_mut().places.insert(id, Place::Returning))
        })
        .await;
        let space = self.release(id, None).await;
        let recalled = self.state.borrow_mut().stalled.recall(id);
        self.run_on(home, move |core| {
            let state = &mut *core.state.borrow_mut();
            state.install(space);
            state.stalled.resume(recalled);
        });
    }

    /// Runs a slice of `work` on a space wherever it is, and also returns the core that had it.
    /// `None` means that the space was dropped.
    pub(crate) async fn visit<T, W>(
        self: &Rc<Self>,
        id: u32,
        home: usize,
        mut work: W,
    ) -> Option<(T, usize)>
    where
        T: Send + 'static,
        W: FnOnce(&mut Space) -> T + Send + 'static,
    {
        let attempt = async move |core: &Self, work: W| {
            // A reserved space may hold writes that are yet to be undone.
            core.until(|state| (!state.reserved.contains(&id)).then_some(())).await;
            match core.state.borrow_mut().places.get_mut(&id) {
                Some(Place::Here(space) | Place::Leaving(space)) => {
                    Ok(Some((core.slice(|| work(space)), core.id())))
                }
                Some(Place::Lent | Place::Returning) => Err((work, FIRST)),
                None if core.id() == home => Ok(None),
                None => Err((work, home)),
            }
        };
        let mut at = self.id();
        loop {
            let attempted = if at == self.id() {
                attempt(self, work).await
            } else {
                self.call(at, async move |core| attempt(&core, work).await).await
            };
            match attempted {
                Ok(result) => return result,
                Err(onward) => (work, at) = onward,
            }
        }
    }
}
