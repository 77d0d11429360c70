//! Select: every iterator, offset, limit and pagination. One that outlasts a slice goes on over a
//! frozen view.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD as BASE64, Engine};
use roundhouse_formats::definition::{IndexKind, iterator};
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::Reader;
use roundhouse_formats::{Code, Result, refuse};

use super::{OpenView, Space};
use crate::deadlines::Moment;
use crate::index::{Index, Start, visit_prefetched};
use crate::key::Probe;
use crate::view::{View, ViewId};
use crate::watch::{Footprint, Watch};

const STEPS_PER_SLICE: usize = 1024;
/// A short select passes this many expired tuples before it needs a view.
const EXPIRED_STEPS: usize = 8;
const BYTES_PER_SLICE: usize = 256 << 10;
/// The most that the 32-bit length of a reply can describe, with room for its head.
const REPLY_BYTES_MAX: usize = (u32::MAX - (1 << 20)) as usize;

/// Who is selecting.
pub struct Reading<'a> {
    /// Names the view if one is needed. A reader has one select under way at a time.
    pub reader: ViewId,
    pub committed: u64,
    /// Hides tuples from this reader.
    pub visible: Option<&'a dyn Fn(&[u8]) -> bool>,
    /// Is told what was read.
    pub watch: Option<&'a Watch>,
}

#[derive(Default)]
pub struct Selected {
    pub count: u32,
    /// The log position that the reply waits for.
    pub seen: u64,
    /// How many tuples were walked over, as a measure of work.
    pub steps: usize,
    /// Tuples that follow those appended to the output.
    pub more: Vec<Vec<u8>>,
    /// Where the next page starts, if that was asked for and a tuple was found.
    pub position: Option<String>,
}

#[derive(Default)]
pub(super) struct Progress {
    to_skip: u32,
    count: u32,
    bytes: usize,
    /// The length of the last tuple that was taken.
    last_len: usize,
    finished: bool,
    pieces: Vec<Vec<u8>>,
}

/// A checked key and iterator.
struct Range<'a> {
    /// Has no parts if the whole index is wanted.
    key: Probe<'a>,
    /// Only tuples that match the key are wanted.
    equal: bool,
    inclusive: bool,
    reverse: bool,
}

impl<'a> Range<'a> {
    #[inline(always)]
    fn new(index: &Index, request: &SpaceRequest<'a>) -> Result<Self> {
        use iterator::*;
        let (given, wanted) = (Reader::new(request.key).array()? as usize, index.order.own_parts());
        let hashed = index.def.kind == IndexKind::Hash;
        if given > wanted {
            refuse!(KEY_PART_COUNT, "The key has {given} parts, but the index has {wanted}");
        }
        if hashed && given < wanted && !(given == 0 && matches!(request.iterator, ALL | GT)) {
            refuse!(
                PARTIAL_KEY,
                "A HASH index needs all {wanted} key parts, but {given} were given"
            );
        }
        let mut key = index.order.probe_key(request.key, true)?;
        match request.iterator {
            EQ | GT => {}
            ALL if hashed => key = index.order.probe_key(&[0x90], true)?,
            REQ | ALL | LT | LE | GE if !hashed => {}
            other => refuse!(
                UNSUPPORTED_INDEX_FEATURE,
                "Index '{}' does not support iterator {other}",
                index.def.name
            ),
        }
        let (equal, inclusive) = (
            given > 0 && matches!(request.iterator, EQ | REQ),
            !matches!(request.iterator, LT | GT),
        );
        Ok(Self { key, equal, inclusive, reverse: matches!(request.iterator, REQ | LT | LE) })
    }

    fn start(&self) -> Start<'_> {
        Start {
            probe: Some(&self.key).filter(|key| key.parts() > 0),
            inclusive: self.inclusive,
            reverse: self.reverse,
        }
    }

    /// Checks that a page can start after `after`.
    fn admits(&self, index: &Index, after: &Probe<'_>) -> bool {
        let standing = index.order.compare_probes(after, &self.key);
        let standing = if self.reverse { standing.reverse() } else { standing };
        self.key.parts() == 0
            || if standing.is_eq() { self.inclusive } else { standing.is_gt() && !self.equal }
    }
}

impl Progress {
    /// Takes the next tuple of the walk, and returns whether this slice goes on.
    #[inline]
    fn take(
        &mut self,
        tuple: &[u8],
        wanted: &Wanted<'_>,
        out: &mut Vec<u8>,
        slice_end: usize,
    ) -> bool {
        if wanted
            .must_equal
            .is_some_and(|key| wanted.index.order.compare_values(tuple, key).is_ne())
        {
            self.finished = true;
        } else if wanted.visible.is_some_and(|visible| !visible(tuple))
            || wanted.moment.is_some_and(|moment| moment.has_expired(tuple))
        {
        } else if self.to_skip > 0 {
            self.to_skip -= 1;
        } else {
            out.extend_from_slice(tuple);
            (self.count, self.bytes, self.last_len) =
                (self.count + 1, self.bytes + tuple.len(), tuple.len());
            self.finished = self.count == wanted.limit;
        }
        !self.finished && self.bytes < slice_end
    }
}

struct Wanted<'a> {
    index: &'a Index,
    must_equal: Option<&'a Probe<'a>>,
    visible: Option<&'a dyn Fn(&[u8]) -> bool>,
    moment: Option<Moment>,
    limit: u32,
}

impl Space {
    /// Appends the tuples that `request` selects to `out`. `None` means that it has used up a
    /// slice and appended nothing: the caller repeats the request later.
    pub fn select(
        &mut self,
        request: &SpaceRequest<'_>,
        reading: &Reading<'_>,
        out: &mut Vec<u8>,
    ) -> Result<Option<Selected>> {
        let range = Range::new(self.index(request.index)?, request)?;
        self.pending.forget_through(reading.committed);
        let index = self
            .indexes
            .iter()
            .find(|index| index.def.id == request.index)
            .expect("the range was made for it");
        let must_equal = Some(&range.key).filter(|_| range.equal);
        // Such a select never opens a view, which `get_each` could then leave behind.
        let one_at_most =
            range.equal && range.key.parts() == index.order.all_parts() && index.def.unique;
        let limit = if one_at_most { request.limit.min(1) } else { request.limit };
        let wanted =
            Wanted { index, must_equal, visible: reading.visible, moment: self.moment(), limit };

        if let Some(at) = self.views.iter().position(|open| open.id == reading.reader) {
            let OpenView { view, progress, .. } = &mut self.views[at];
            let (mut piece, slice_end) = (Vec::new(), progress.bytes + BYTES_PER_SLICE);
            let over = view.advance(index, &self.tuples, STEPS_PER_SLICE, |tuple| {
                progress.take(tuple, &wanted, &mut piece, slice_end)
            });
            progress.pieces.extend(Some(piece).filter(|piece| !piece.is_empty()));
            if !(over || progress.finished || progress.bytes > REPLY_BYTES_MAX) {
                return Ok(None);
            }
            let progress = self.views.swap_remove(at).progress;
            if progress.bytes > REPLY_BYTES_MAX {
                refuse!(ILLEGAL_PARAMS, "The reply would be over 4 GiB; select with a limit");
            }
            let position = position(
                index,
                request,
                &progress,
                progress.pieces.last().map_or(&[], |piece| piece),
            );
            return Ok(Some(Selected {
                count: progress.count,
                seen: self.pending.last(),
                steps: STEPS_PER_SLICE,
                more: progress.pieces,
                position,
            }));
        }

        let mut decoded = Vec::new();
        let after = self.page_start(index, request, &range, &mut decoded)?;
        let start = after.as_ref().map_or(range.start(), |after| Start {
            probe: Some(after),
            inclusive: false,
            ..range.start()
        });
        let spare = if wanted.moment.is_some() { EXPIRED_STEPS } else { 0 };
        let needed = request.offset as usize + limit as usize + spare;
        let steps = if reading.visible.is_some() {
            STEPS_PER_SLICE
        } else {
            needed.clamp(1, STEPS_PER_SLICE)
        };

        let handles = index.collect(&self.tuples, start, must_equal.map(|key| key.rank), steps);
        let mut progress = Progress {
            to_skip: request.offset,
            finished: request.limit == 0,
            ..Progress::default()
        };
        let (first_byte, mut last) = (out.len(), None);
        let walked_all = !progress.finished
            && visit_prefetched(&self.tuples, &handles, |_, tuple| {
                last = Some(tuple);
                progress.take(tuple, &wanted, out, BYTES_PER_SLICE)
            });
        if !(progress.finished || walked_all && handles.len() < steps) {
            progress
                .pieces
                .extend(Some(out.split_off(first_byte)).filter(|piece| !piece.is_empty()));
            reading.watch.into_iter().for_each(Watch::note_read_of_all);
            let view = View::ordered(index, range.reverse, last.map(<[u8]>::to_vec));
            self.views.push(OpenView { id: reading.reader, view, progress });
            return Ok(None);
        }

        let footprint = if range.equal && range.key.parts() == index.order.own_parts() {
            Footprint::Key(index.order.fingerprint(&range.key))
        } else {
            let (near_end, far_end) = if range.reverse { (u64::MAX, 0) } else { (0, u64::MAX) };
            let from = start.probe.map_or(near_end, |probe| probe.rank);
            let stop =
                last.filter(|_| progress.finished).map(|tuple| index.order.probe_tuple(tuple).rank);
            let to = must_equal.map(|key| key.rank).or(stop).unwrap_or(far_end);
            Footprint::Ranks(request.index, from.min(to)..=from.max(to))
        };
        reading.watch.into_iter().for_each(|watch| watch.note_read(&footprint));
        let seen =
            if self.pending.last() > reading.committed { self.pending.of(footprint) } else { 0 };
        let position = position(index, request, &progress, out);
        Ok(Some(Selected {
            count: progress.count,
            seen,
            steps: handles.len(),
            more: Vec::new(),
            position,
        }))
    }

    /// Selects without stopping between slices, and appends every tuple to `out`.
    pub fn select_whole(
        &mut self,
        request: &SpaceRequest<'_>,
        reading: &Reading<'_>,
        out: &mut Vec<u8>,
    ) -> Result<Selected> {
        loop {
            if let Some(mut selected) = self.select(request, reading, out)? {
                selected.more.drain(..).for_each(|piece| out.extend_from_slice(&piece));
                return Ok(selected);
            }
        }
    }

    /// The place after which the request wants its page to start.
    fn page_start<'a>(
        &self,
        index: &Index,
        request: &SpaceRequest<'a>,
        range: &Range<'_>,
        key: &'a mut Vec<u8>,
    ) -> Result<Option<Probe<'a>>> {
        let invalid = || Code::ITERATOR_POSITION.because("Iterator position is invalid");
        if !request.after_tuple.is_empty() {
            index.order.pack_key(request.after_tuple, key);
        } else if request.after_position.is_empty() {
            return Ok(None);
        } else {
            BASE64.decode_vec(request.after_position, key).map_err(|_| invalid())?;
        }
        let whole =
            Reader::new(key).array().is_ok_and(|parts| parts as usize == index.order.all_parts());
        let after = index
            .order
            .probe_key(key, true)
            .ok()
            .filter(|after| whole && range.admits(index, after));
        after.map(Some).ok_or_else(invalid)
    }

    /// Every tuple in primary key order, committed or not. For small spaces: it takes no slices.
    pub fn all(&self) -> impl Iterator<Item = &[u8]> {
        let handles = self
            .indexes
            .first()
            .map(|primary| primary.collect_after(&self.tuples, None, false, usize::MAX));
        handles.into_iter().flatten().map(|handle| self.tuples.get(handle))
    }

    /// Closes the views whose index is gone. A long select then starts over.
    pub(super) fn close_orphaned_views(&mut self) {
        self.views.retain(|open| {
            self.indexes.iter().any(|index| Arc::ptr_eq(&index.order, &open.view.order))
        });
    }
}

/// The position of the last tuple taken, with which `output` ends.
fn position(
    index: &Index,
    request: &SpaceRequest<'_>,
    progress: &Progress,
    output: &[u8],
) -> Option<String> {
    (request.fetch_position && progress.count > 0).then(|| {
        let mut key = Vec::new();
        index.order.pack_key(&output[output.len() - progress.last_len..], &mut key);
        BASE64.encode(key)
    })
}
