//! Giving each category the stores that the configuration names, at a start and at a reload.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use roundhouse_formats::scribe::{Route, Stores};
use roundhouse_formats::stored::category::{Cursor, Life, Standing};
use roundhouse_formats::stored::journal::Note;
use roundhouse_formats::stored::messages::Position;
use roundhouse_io::log::NoRoom;

use crate::Collector;
use crate::category::{Category, merged};
use crate::follow::{Follower, Plan};
use crate::settings::{owner, shown};

/// A store that takes longer over its batch may write that batch to its old and its new place.
const PAUSE_TIME_MAX: Duration = Duration::from_secs(5);

/// The standing of a category that ends at `end` and is to have the stores `keys`. A new store
/// starts at the end, unless it takes over from one that is gone. A backlog that no store takes
/// over stays in the built-in store, and is returned too.
fn rebound(
    old: &Standing,
    end: Position,
    keys: &[u64],
    keeps: bool,
    life: u128,
) -> (Standing, Option<u64>) {
    let gone = old.cursors.iter().filter(|cursor| !keys.contains(&cursor.key));
    let start = gone.map(|cursor| cursor.position).fold(end, Position::min);
    let known = |key: &u64| old.cursors.iter().find(|cursor| cursor.key == *key);
    let cursor =
        |key| known(key).cloned().unwrap_or(Cursor { key: *key, position: start, intent: None });
    let cursors: Vec<_> = keys.iter().map(cursor).collect();
    let orphaned =
        Some(start.offset).filter(|_| start < end && keys.iter().all(|key| known(key).is_some()));

    let mut wanted: Vec<_> = old.kept.iter().map(|it| it.start..it.end.min(end.offset)).collect();
    wanted.extend(orphaned.map(|first| first..end.offset));
    wanted.extend(keeps.then_some(end.offset..u64::MAX));

    let mut lives = old.lives.clone();
    if lives.last().is_none_or(|last| last.id != life) {
        lives.retain(|earlier| earlier.first < end.offset);
        lives.push(Life { first: end.offset, id: life });
    }
    let slowest = cursors.iter().map(|cursor| cursor.position.offset).min();
    let started = lives.partition_point(|life| slowest.is_none_or(|it| life.first <= it));
    lives.drain(..started.saturating_sub(slowest.is_some().into()));
    (Standing { kept: merged(wanted), cursors, lives }, orphaned)
}

impl Collector {
    pub(crate) fn route(&self, name: &[u8]) -> Route {
        self.stores.borrow().route(name, &self.shared.settings.host_name)
    }

    /// Notes what the configuration asks of a category. It takes effect once it is bound.
    pub(crate) fn plan(&self, category: &Category) {
        let Route { is_kept, leaves, spools } = self.route(&category.name);
        let (mut state, spools) = (category.state.borrow_mut(), spools.iter().map(|it| it.id));
        let spools: Rc<[u32]> = spools.collect();
        let old = std::mem::take(&mut state.followers);
        for leaf in leaves {
            // One that is in the middle of a batch must stay the only one with its cursor.
            let running = old.iter().find(|follower| follower.key == leaf.key);
            let plan = Plan::new(self, leaf, spools.clone());
            state.followers.push(match running {
                Some(follower) => follower.replanned(plan),
                None => Follower::new(plan),
            });
        }
        (state.wants_keeping, state.is_bound) = (is_kept, false);
    }

    #[inline]
    pub(crate) fn try_bind(self: &Rc<Self>, category: &Rc<Category>) -> Result<(), NoRoom> {
        if category.state.borrow().is_bound { Ok(()) } else { self.bind(category) }
    }

    fn bind(self: &Rc<Self>, category: &Rc<Category>) -> Result<(), NoRoom> {
        if self.is_passive() {
            return Err(NoRoom::Full("this server does not lead".into()));
        }
        let state = category.state.borrow();
        let keys: Vec<_> = state.followers.iter().map(|follower| follower.key).collect();
        let (standing, orphaned) =
            rebound(&state.standing, state.tail.end, &keys, state.wants_keeping, self.shared.life);
        let has_changed = standing != state.standing;
        drop(state);
        if has_changed {
            self.try_note(category, &Note::Standing(standing))?;
        }
        if let Some(offset) = orphaned {
            let name = shown(&category.name);
            tracing::warn!(
                "a store of {name} is gone; its backlog stays in the built-in store, from offset {offset}"
            );
        }
        let mut state = category.state.borrow_mut();
        state.held.retain(|(key, _)| keys.contains(key));
        state.is_bound = true;
        drop(state);
        self.start_followers(category);
        Ok(())
    }

    /// Plans all categories now, and binds them in the background, as the journal has room.
    pub(crate) async fn bind_all(self: &Rc<Self>) {
        if self.is_passive() {
            return;
        }
        let stores = self.stores.borrow().clone();
        self.each_category(async |category| self.plan(category)).await;
        let is_ours = |name: &&str| owner(name.as_bytes(), self.shared.settings.cores) == self.id();
        for name in stores.exact_names().filter(is_ours) {
            let category = self.find_or_add(name.as_bytes());
            category.state.borrow().followers.iter().for_each(|it| it.has_chores.set(true));
        }
        let this = self.clone();
        self.spawn(async move {
            let bind = async |category: &Rc<Category>| {
                while this.with_room(|| this.try_bind(category)).await.is_err() {
                    this.journal_moved.notified().await;
                }
                this.start_followers(category);
            };
            this.each_category(bind).await;
            Ok(())
        });
    }

    pub(crate) async fn reload(self: &Rc<Self>, stores: Arc<Stores>) {
        self.pause_followers(PAUSE_TIME_MAX).await;
        self.stores.replace(stores);
        self.following.forget_destinations();
        self.bind_all().await;
        self.following.is_paused.set(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::category::is_needed;

    #[test]
    fn no_change_of_stores_gives_up_a_message_that_was_kept_or_not_yet_delivered() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut standing, mut end) = (Standing::default(), 0);
            let at = |offset| Position { offset, bytes: offset };
            for _ in 0..20 {
                let keys: Vec<u64> = (0..3).filter(|_| random.bool()).collect();
                let keeps = keys.is_empty() || random.bool();
                let life = random.u128(..3);
                let (next, _) = rebound(&standing, at(end), &keys, keeps, life);
                for offset in (0..end).filter(|&it| is_needed(&standing, it..it + 1)) {
                    assert!(is_needed(&next, offset..offset + 1), "seed {seed}: {offset}");
                }
                for cursor in &next.cursors {
                    assert!(next.lives[0].first <= cursor.position.offset, "seed {seed}");
                }
                assert_eq!(rebound(&next, at(end), &keys, keeps, life).0, next, "seed {seed}");
                (standing, end) = (next, end + random.u64(..4));
                for cursor in &mut standing.cursors {
                    cursor.position = at(random.u64(cursor.position.offset..=end));
                }
            }
        }
    }
}
