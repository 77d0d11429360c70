//! Keeping each space's changes in order while its leader's lanes arrive side by side. A batch is
//! stored only once the changes before it in other lanes are applied, so a crash leaves no gap.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Mutex;
use std::task::{Context, Poll, Waker};

use foldhash::HashMap;
use roundhouse_formats::Result;
use roundhouse_formats::stored::change::{Change, Entry, Event, Span};
use roundhouse_spaces::schema::view_source;

use super::{decode, mismatch};
use crate::Core;
use crate::recovery::replay::locked;
use crate::schema_change::FIRST_IDENTITY;

/// One space's share of a batch.
pub(super) struct Part {
    pub identity: u64,
    pub id: u32,
    /// Of its changes.
    pub numbers: Range<u64>,
    spans: Vec<usize>,
}

/// A batch that may be stored, once [`Order::poll_admit`] has said so.
pub struct Admitted {
    pub payload: Vec<u8>,
    pub(super) lane: u32,
    /// Each with the place of its part.
    pub(super) spans: Vec<(Span, usize)>,
    pub(super) parts: Vec<Part>,
}

impl Admitted {
    pub fn parse(lane: u32, payload: Vec<u8>) -> Result<Self> {
        let (mut spans, mut parts) = (Vec::new(), Vec::new());
        let mut places = HashMap::default();
        for span in Span::all_in(&payload).map_err(mismatch)? {
            let (identity, first) = (span.run.space, span.run.first);
            let at = *places.entry(identity).or_insert_with(|| {
                parts.push(Part { identity, id: 0, numbers: first..first, spans: Vec::new() });
                parts.len() - 1
            });
            if parts[at].numbers.end != first {
                return Err(mismatch(format!("change {first} is out of turn")));
            }
            parts[at].numbers.end = first.saturating_add(span.count);
            parts[at].spans.push(spans.len());
            spans.push((span, at));
        }
        Ok(Self { payload, lane, spans, parts })
    }

    pub(super) fn has_system_spaces(&self) -> bool {
        self.parts.iter().any(|part| part.identity < FIRST_IDENTITY)
    }

    pub(super) fn changes_of(&self, part: &Part) -> Result<Vec<Change<'_>>> {
        let (mut all, mut more) = (Vec::new(), Vec::new());
        for &at in &part.spans {
            let into = if all.is_empty() { &mut all } else { &mut more };
            into.reserve(self.spans[at].0.count as usize);
            decode(&self.payload[self.spans[at].0.bytes.clone()], into)?;
            all.append(&mut more);
        }
        Ok(all)
    }

    /// The id of the space that `part` creates, if it does.
    fn created(&self, part: &Part) -> Option<u32> {
        let mut changes = &self.payload[self.spans[part.spans[0]].0.bytes.clone()];
        match Entry::take(&mut changes) {
            Ok(Entry::Change(Change::Event(Event::Define(outline)))) if part.numbers.start == 1 => {
                Some(outline.id)
            }
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
struct Progress {
    id: u32,
    /// That of the last change which was admitted.
    lane: u32,
    admitted: u64,
    applied: u64,
}

#[derive(Default)]
struct Table {
    /// By identity.
    spaces: HashMap<u64, Progress>,
    /// By lane.
    waiting: HashMap<u32, Waker>,
}

/// Shared by the lanes of one term.
pub struct Order(Mutex<Table>);

impl Order {
    /// Nothing may be being applied.
    pub async fn of(core: &Rc<Core>) -> Self {
        let (catalog, mut table) = (core.catalog(), Table::default());
        let ids = catalog.schema.spaces().map(|def| def.id).filter(|&id| view_source(id).is_none());
        let visits = ids.map(|id| {
            core.visit(id, catalog.home(id), move |space| {
                let number = space.stream.number;
                (space.stream.identity, Progress { id, lane: 0, admitted: number, applied: number })
            })
        });
        for visit in visits {
            table.spaces.extend(visit.await.map(|(entry, _)| entry));
        }
        Self(Mutex::new(table))
    }

    pub fn poll_admit(&self, batch: &mut Admitted, context: &Context<'_>) -> Poll<Result<()>> {
        let (table, lane) = (&mut *locked(&self.0), batch.lane);
        for at in 0..batch.parts.len() {
            let (part, first) = (&batch.parts[at], batch.parts[at].numbers.start);
            let id = match table.spaces.get(&part.identity) {
                Some(known) if first <= known.admitted => {
                    return Poll::Ready(Err(mismatch(format!("change {first} comes twice"))));
                }
                Some(known) => {
                    let before = if known.lane == lane { known.admitted } else { known.applied };
                    (first == before + 1).then_some(known.id)
                }
                None => batch.created(part),
            };
            let Some(id) = id else {
                table.waiting.insert(lane, context.waker().clone());
                return Poll::Pending;
            };
            batch.parts[at].id = id;
        }
        for Part { identity, id, numbers, .. } in &batch.parts {
            let applied = table.spaces.get(identity).map_or(0, |known| known.applied);
            let progress = Progress { id: *id, lane, admitted: numbers.end - 1, applied };
            table.spaces.insert(*identity, progress);
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn note_applied(&self, batch: &Admitted) {
        let table = &mut *locked(&self.0);
        for part in &batch.parts {
            table.spaces.entry(part.identity).and_modify(|it| it.applied = part.numbers.end - 1);
        }
        table.waiting.drain().for_each(|(_, waker)| waker.wake());
    }
}
