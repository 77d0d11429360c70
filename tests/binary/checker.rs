//! The checker must object to each kind of loss, or the rigs prove nothing.

use crate::support::history::{History, Model, Role};

/// A number that is set, or read with `None`.
#[derive(Clone, Debug, PartialEq)]
struct Cell(u32);

impl Model for Cell {
    type Action = Option<u32>;
    type Outcome = u32;

    fn apply(&mut self, action: &Option<u32>) -> u32 {
        self.0 = action.unwrap_or(self.0);
        self.0
    }
}

/// The pairs of values, each below 3, that two cells may hold after `events` and a crash.
fn allowed(events: impl Fn(&mut History<Cell>)) -> Vec<[u32; 2]> {
    let allows = |found: &[u32; 2]| {
        let mut history = History::new(vec![Cell(0); 2]);
        events(&mut history);
        history.recovered(&found.map(Cell)).is_ok()
    };
    (0..9).map(|both| [both / 3, both % 3]).filter(allows).collect()
}

fn exchange(history: &mut History<Cell>, role: Role, action: Option<u32>, reply: Option<u32>) {
    let ticket = history.send(role, 0, action);
    history.answer(ticket, reply);
}

#[test]
fn an_acknowledged_write_must_survive_and_an_unanswered_one_may() {
    let found = allowed(|history| {
        exchange(history, Role::Writer, Some(1), Some(1));
        history.send(Role::Writer, 0, Some(2));
    });
    assert_eq!(found, [[1, 0], [2, 0]]);
}

#[test]
fn a_write_that_was_read_must_survive() {
    for role in [Role::Writer, Role::Reader] {
        let found = allowed(|history| {
            history.send(Role::Writer, 0, Some(1));
            exchange(history, role, None, Some(1));
        });
        assert_eq!(found, [[1, 0]]);
    }
}

#[test]
fn a_refused_write_must_not_appear() {
    assert_eq!(allowed(|history| exchange(history, Role::Writer, Some(1), None)), [[0, 0]]);
}

#[test]
fn a_stale_read_and_a_request_out_of_turn_are_caught() {
    let stale = allowed(|history| {
        exchange(history, Role::Writer, Some(1), Some(1));
        exchange(history, Role::Reader, None, Some(0));
    });
    let overtaking = allowed(|history| {
        history.send(Role::Writer, 0, Some(1));
        exchange(history, Role::Writer, None, Some(0));
    });
    assert!(stale.is_empty() && overtaking.is_empty());
}

#[test]
fn a_transaction_is_whole_or_absent() {
    let found = allowed(|history| drop(history.send_transaction(vec![(0, Some(1)), (1, Some(2))])));
    assert_eq!(found, [[0, 0], [1, 2]]);
}

#[test]
fn a_copy_shows_one_moment() {
    let mut history = History::new(vec![Cell(0); 2]);
    let asked = history.now();
    exchange(&mut history, Role::Writer, Some(1), Some(1));
    history.send(Role::Writer, 1, Some(1));
    let allows = |found: [u32; 2]| history.copied(asked, &found.map(Cell)).is_ok();
    assert_eq!([[0, 0], [1, 0], [1, 1], [0, 1]].map(allows), [true, true, true, false]);
}
