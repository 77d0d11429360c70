//! Insert, replace, update, upsert and delete. A write makes every check, then is logged, and only
//! then changes the space, so nothing is ever undone.

use roundhouse_formats::definition::{SpaceDef, is_system_space};
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::{Pack, Reader, Token};
use roundhouse_formats::stored::change::{Change, SequenceState};
use roundhouse_formats::{Code, Error, Result, refuse, scalar, update};

use super::{Space, Stream};
use crate::index::Index;
use crate::key::{Probe, seek_field};
use crate::tuples::Handle;

/// A write that has passed every check.
pub struct Write<'a> {
    pub def: &'a SpaceDef,
    pub old: Option<&'a [u8]>,
    pub change: Change<'a>,
    /// The state of the space's sequence, if that is not logged yet.
    pub sequence: Option<SequenceState>,
}

pub trait Journal {
    /// The position up to which the log is committed.
    fn committed(&self) -> u64;
    /// Whether its writes are final, so that others may be made beside them.
    #[inline(always)]
    fn is_final(&self) -> bool {
        false
    }
    /// Sees each write before it is checked against other tuples. An error stops it.
    #[inline(always)]
    fn preview(&mut self, _old: Option<&[u8]>, _new: Option<&[u8]>) -> Result<()> {
        Ok(())
    }
    /// Numbers and logs a write, and returns the position that replies wait for, or 0. An error
    /// leaves the space as it was.
    fn record(&mut self, stream: &mut Stream, write: Write<'_>) -> Result<u64>;
}

impl Space {
    /// Carries out a request of any kind but select, and returns the tuple to answer with.
    #[inline]
    pub fn write<'a>(
        &mut self,
        request_kind: u64,
        request: &SpaceRequest<'a>,
        journal: &mut impl Journal,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Option<&'a [u8]>> {
        scratch.clear();
        if self.recency.is_some() && request_kind != kind::DELETE && journal.is_final() {
            self.make_room(request.tuple.len() + request.ops.len(), journal)?;
        }
        match request_kind {
            kind::INSERT | kind::REPLACE => {
                self.put(request.tuple, request_kind == kind::REPLACE, journal, scratch).map(Some)
            }
            kind::UPDATE => self.update(request, journal, scratch),
            kind::UPSERT => self.upsert(request, journal, scratch).map(|()| None),
            kind::DELETE => self.delete(request, journal, scratch),
            _ => unreachable!("request kind {request_kind} is not a write"),
        }
    }

    #[inline]
    fn put<'a>(
        &mut self,
        tuple: &'a [u8],
        replace: bool,
        journal: &mut impl Journal,
        scratch: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        let (tuple, sequence) = if self.sequence.is_some() {
            self.auto_increment(tuple, scratch)?
        } else {
            (tuple, None)
        };
        self.check_tuple(tuple)?;
        let primary = self.index(0)?;
        let key = primary.order.probe_tuple(tuple);
        let old = primary.find(&self.tuples, &key).filter(|&old| self.is_live(old));
        journal.preview(old.map(|old| self.tuples.get(old)), Some(tuple))?;
        if old.is_some() && !replace {
            return Err(self.duplicate(primary, tuple));
        }
        self.store(&key, old, tuple, sequence, journal)?;
        Ok(tuple)
    }

    /// Fills a null in the sequence's field, or moves the sequence past the value that is there.
    fn auto_increment<'a>(
        &self,
        tuple: &'a [u8],
        scratch: &'a mut Vec<u8>,
    ) -> Result<(&'a [u8], Option<SequenceState>)> {
        let field = self.def.auto_increment.and_then(|auto| seek_field(tuple, auto.field));
        let (Some(sequence), Some(mut reader)) = (&self.sequence, field) else {
            return Ok((tuple, None));
        };
        let mut fields = Reader::new(tuple);
        let count = fields.array()?;
        let before = &fields.rest()[..fields.rest().len() - reader.rest().len()];
        let (tuple, state) = match reader.token()? {
            Token::Nil => {
                let (value, state) = sequence.next()?;
                (
                    &scratch
                        .pack_array(count)
                        .pack_raw(before)
                        .pack_int(value)
                        .pack_raw(reader.rest())[..],
                    state,
                )
            }
            Token::Uint(value) if value <= i64::MAX as u64 => {
                (tuple, sequence.observe(value as i64))
            }
            Token::Negative(value) => (tuple, sequence.observe(value)),
            _ => return Ok((tuple, None)),
        };
        Ok((tuple, Some(state).filter(|state| !self.stream.sequences.contains(state))))
    }

    #[inline]
    fn update<'a>(
        &mut self,
        request: &SpaceRequest<'_>,
        journal: &mut impl Journal,
        new: &'a mut Vec<u8>,
    ) -> Result<Option<&'a [u8]>> {
        let Some(old) = self.find_exact(request)? else { return Ok(None) };
        update::update(
            self.tuples.get(old),
            request.ops,
            request.index_base,
            &self.format.fields,
            new,
        )?;
        self.check_tuple(new)?;
        journal.preview(Some(self.tuples.get(old)), Some(new))?;
        let Some(key) = self.same_key(old, new) else {
            if self.indexes[0].conflicts(&self.tuples, new, None) {
                return Err(self.duplicate(&self.indexes[0], new));
            }
            refuse!(
                CANT_UPDATE_PRIMARY_KEY,
                "An update may not change the primary key of space '{}'",
                self.def.name
            );
        };
        self.store(&key, Some(old), new, None, journal)?;
        Ok(Some(new))
    }

    fn upsert(
        &mut self,
        request: &SpaceRequest<'_>,
        journal: &mut impl Journal,
        new: &mut Vec<u8>,
    ) -> Result<()> {
        self.check_tuple(request.tuple)?;
        let primary = self.index(0)?;
        let key = primary.order.probe_tuple(request.tuple);
        let Some(old) = primary.find(&self.tuples, &key).filter(|&old| self.is_live(old)) else {
            update::check(request.ops, request.index_base, &self.format.fields)?;
            journal.preview(None, Some(request.tuple))?;
            return self.store(&key, None, request.tuple, None, journal);
        };
        update::upsert(
            self.tuples.get(old),
            request.ops,
            request.index_base,
            &self.format.fields,
            new,
        )?;
        self.check_tuple(new)?;
        // As in Tarantool, an upsert that would change the primary key does nothing.
        let Some(key) = self.same_key(old, new) else { return Ok(()) };
        journal.preview(Some(self.tuples.get(old)), Some(new))?;
        self.store(&key, Some(old), new, None, journal)
    }

    fn delete<'a>(
        &mut self,
        request: &SpaceRequest<'_>,
        journal: &mut impl Journal,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Option<&'a [u8]>> {
        let Some(old) = self.find_exact(request)? else { return Ok(None) };
        journal.preview(Some(self.tuples.get(old)), None)?;
        self.remove(old, journal, scratch).map(Some)
    }

    /// Logs a delete and makes it. Returns a copy of the tuple in `scratch`, which was empty.
    pub(super) fn remove<'a>(
        &mut self,
        old: Handle,
        journal: &mut impl Journal,
        scratch: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        let (order, tuple) = (&self.indexes[0].order, self.tuples.get(old));
        scratch.extend_from_slice(tuple);
        order.pack_key(tuple, scratch);
        let (tuple, key) = scratch.split_at(tuple.len());
        let write =
            Write { def: &self.def, old: Some(tuple), change: Change::Delete(key), sequence: None };
        let position = journal.record(&mut self.stream, write)?;
        self.pending.forget_through(journal.committed());
        self.apply(&order.probe_tuple(tuple), Some(old), None, position);
        Ok(tuple)
    }

    #[inline]
    fn check_tuple(&self, tuple: &[u8]) -> Result<()> {
        if tuple.len() > self.limits.tuple_bytes_max {
            refuse!(
                TUPLE_TOO_LARGE,
                "A tuple of {} bytes is over max_tuple_size, which is {}",
                tuple.len(),
                self.limits.tuple_bytes_max
            );
        }
        self.format.check(tuple)
    }

    /// The primary key of an updated tuple, unless that differs from the old one's.
    #[inline]
    fn same_key<'a>(&self, old: Handle, new: &'a [u8]) -> Option<Probe<'a>> {
        let order = &self.indexes[0].order;
        Some(order.probe_tuple(new))
            .filter(|key| order.compare_values(self.tuples.get(old), key).is_eq())
    }

    /// The tuple with a whole key of a unique index.
    #[inline(always)]
    fn find_exact(&self, request: &SpaceRequest<'_>) -> Result<Option<Handle>> {
        let index = self.index(request.index)?;
        if !index.def.unique {
            refuse!(
                MORE_THAN_ONE_TUPLE,
                "Index '{}' is not unique, so a key may match more than one tuple",
                index.def.name
            );
        }
        let (given, wanted) = (Reader::new(request.key).array()? as usize, index.order.own_parts());
        if given != wanted {
            refuse!(EXACT_MATCH, "An exact match needs {wanted} key parts, but {given} were given");
        }
        let found = index.find(&self.tuples, &index.order.probe_key(request.key, false)?);
        Ok(found.filter(|&found| self.is_live(found)))
    }

    /// The tuple that a whole key of a unique index names, committed or not.
    pub fn get(&self, index: u32, key: &[u8]) -> Result<Option<&[u8]>> {
        Ok(self
            .find_exact(&SpaceRequest { index, key, ..SpaceRequest::default() })?
            .map(|handle| self.tuples.get(handle)))
    }

    /// As [`get`](Self::get), with the log position that a reply waits for.
    #[inline]
    pub fn get_seen(
        &mut self,
        index: u32,
        key: &[u8],
        committed: u64,
    ) -> Result<(Option<&[u8]>, u64)> {
        let found = self.find_exact(&SpaceRequest { index, key, ..SpaceRequest::default() })?;
        if let (Some(recency), Some(found)) = (&mut self.recency, found) {
            recency.note_read(&self.tuples, found);
        }
        let mut seen = 0;
        if self.pending.last() > committed {
            self.pending.forget_through(committed);
            let order = &self.index(index)?.order;
            seen = self.pending.of_key(order.fingerprint(&order.probe_key(key, false)?));
        }
        Ok((found.map(|handle| self.tuples.get(handle)), seen))
    }

    #[inline]
    fn store(
        &mut self,
        key: &Probe<'_>,
        old: Option<Handle>,
        new: &[u8],
        sequence: Option<SequenceState>,
        journal: &mut impl Journal,
    ) -> Result<()> {
        if self.deadlines.is_some() && (old.is_none() || self.indexes.len() > 1) {
            self.remove_expired_rivals(old, new, journal)?;
        }
        if let Some(index) =
            self.indexes[1..].iter().find(|index| index.conflicts(&self.tuples, new, old))
        {
            return Err(self.duplicate(index, new));
        }
        let old_tuple = old.map(|old| self.tuples.get(old));
        // System spaces are exempt, since truncating or dropping a space writes to them.
        if old_tuple.is_none_or(|old| old.len() < new.len()) && !is_system_space(self.def.id) {
            self.limits.memory.admit(new.len())?;
        }
        let write = Write { def: &self.def, old: old_tuple, change: Change::Put(new), sequence };
        let position = journal.record(&mut self.stream, write)?;
        self.pending.forget_through(journal.committed());
        self.apply(key, old, Some(new), position);
        Ok(())
    }

    #[cold]
    fn duplicate(&self, index: &Index, tuple: &[u8]) -> Error {
        duplicate(&self.def, index, tuple)
    }
}

pub(super) fn duplicate(space: &SpaceDef, index: &Index, tuple: &[u8]) -> Error {
    let mut key = Vec::new();
    index.order.pack_key(tuple, &mut key);
    let (index, space, key) = (&index.def.name, &space.name, scalar::describe(&key));
    Code::TUPLE_FOUND.because(format!(
        "Duplicate key exists in unique index '{index}' in space '{space}': {key}"
    ))
}
