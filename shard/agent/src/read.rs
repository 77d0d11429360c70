//! Reads a family's logs in order, and decides when an unfinished record has waited long enough.

use roundhouse_formats::stored::tail::Span;

use crate::Waits;
use crate::family::Family;
use crate::outbox::Outbox;
use crate::records::End;
use crate::stream::{Place, Stream, Trouble};

const CHUNK_BYTES: usize = 128 << 10;

pub struct Reader<'a> {
    pub outbox: &'a mut Outbox,
    pub buffer: &'a mut Vec<u8>,

    pub waits: Waits,
    /// How many more gzipped files may be opened. Each takes memory while it is read.
    pub unpackers: usize,
}

#[derive(PartialEq, Eq)]
enum Step {
    Took,
    /// This log has no more for this round.
    Done,
    /// Later logs must wait for this one.
    Blocked,
}

impl Reader<'_> {
    /// Takes one chunk, and returns whether there was any.
    pub fn read(&mut self, family: &mut Family) -> bool {
        let mut at = 0;
        while at < family.streams.len() {
            let stream = &family.streams[at];
            if !stream.has_unread() || stream.log.offset >= stream.limit {
                at += 1;
                continue;
            }
            let step = self.step(&family.category, &mut family.streams[at..]);
            let stream = &mut family.streams[at];
            if stream.is_packed() && !stream.has_unread() {
                stream.source = None;
            }
            match step {
                Ok(Step::Took) => return true,
                Ok(Step::Blocked) => return false,
                Ok(Step::Done) => at += 1,
                Err(trouble) => {
                    family.meet(at, trouble);
                    return false;
                }
            }
        }
        family.is_in_round = false;
        false
    }

    fn step(&mut self, category: &str, streams: &mut [Stream]) -> Result<Step, Trouble> {
        let stream = &mut streams[0];
        if stream.is_packed() && stream.source.is_none() {
            let Some(left) = self.unpackers.checked_sub(1) else { return Ok(Step::Blocked) };
            self.unpackers = left;
        }
        if stream.held_at.is_some() && stream.place != Place::Live {
            stream.poll()?;
        }
        if stream.held_at != Some(stream.log.size) {
            // The live file is read only to its limit: what lies beyond may follow a late line of
            // an older file.
            let end = if stream.place == Place::Live { stream.limit } else { stream.log.size };
            for len in [CHUNK_BYTES, stream.cutter.window_bytes()] {
                let (offset, end) = (stream.log.offset, end.min(stream.log.size));
                let len = end.saturating_sub(offset).min(len as u64) as usize;
                self.buffer.resize(self.buffer.len().max(len), 0);
                let len = stream.read(offset, &mut self.buffer[..len])?;
                let (log, backlog) = (stream.log.id, end.saturating_sub(offset));
                let spans = |taken| vec![Span { log, from: offset, to: offset + taken as u64 }];
                let bytes = &self.buffer[..len];
                let taken = self.outbox.add(category, &stream.cutter, backlog, spans, |emit| {
                    stream.cutter.cut(bytes, End::Open, emit)
                });
                if taken > 0 {
                    stream.advance(taken as u64);
                    return Ok(Step::Took);
                } else if offset + len as u64 >= end.min(stream.log.size) {
                    break;
                }
            }
            (stream.held_at, stream.is_bare) = (Some(end.min(stream.log.size)), false);
        }
        self.finish_record(category, streams)
    }

    /// The first log ends in an unfinished line, or in a record that more lines may join.
    fn finish_record(&mut self, category: &str, streams: &mut [Stream]) -> Result<Step, Trouble> {
        let stream = &streams[0];
        let wait = if stream.place == Place::Live { Step::Done } else { Step::Blocked };
        if !stream.has_unread() {
            return Ok(Step::Done);
        } else if stream.held_at != Some(stream.log.size) {
            return Ok(wait);
        }
        let cutter = stream.cutter.clone();
        let may_join =
            cutter.is_multiline() && streams[1..].iter().any(|it| it.log.offset < it.limit);
        let is_timed_out =
            |stream: &Stream| cutter.is_multiline() && stream.quiet() >= self.waits.flush;
        if !may_join && !self.is_closed(stream) && (!is_timed_out(stream) || stream.is_bare) {
            return Ok(wait);
        }

        let (mut bytes, mut parts, mut end) = (Vec::new(), Vec::new(), End::Open);
        for (at, stream) in streams.iter_mut().enumerate() {
            if at > 0 {
                if stream.is_missing() || stream.log.offset >= stream.limit {
                    continue;
                } else if stream.log.offset > stream.begin
                    || stream.cutter.format() != cutter.format()
                {
                    end = End::Final;
                    break;
                }
                cutter.close_line(&mut bytes);
            }
            let (before, offset) = (bytes.len(), stream.log.offset);
            let known = if at == 0 { stream.log.size } else { stream.limit };
            let len = (known - offset).min(cutter.window_bytes() as u64) as usize;
            stream.append(offset, len, &mut bytes)?;

            parts.push((at, before..bytes.len()));
            let is_all = offset + (bytes.len() - before) as u64 >= stream.log.size;
            end = match is_all {
                true if self.is_closed(stream)
                    && (is_timed_out(stream) || !cutter.is_multiline()) =>
                {
                    End::Final
                }
                true if is_timed_out(stream) => End::Record,
                _ => End::Open,
            };
            let is_finished = cutter.ends_a_line(&bytes) || self.is_closed(stream);
            if !may_join || !is_all || !is_finished || bytes.len() >= cutter.window_bytes() {
                break;
            }
        }

        let shares = |taken: usize| {
            let begun = parts.iter().filter(move |(_, range)| range.start < taken);
            begun.map(move |(at, range)| (*at, (range.end.min(taken) - range.start) as u64))
        };
        let span = |(at, len): (usize, u64)| {
            let (log, from) = (streams[at].log.id, streams[at].log.offset);
            Span { log, from, to: from + len }
        };
        let spans = |taken| shares(taken).map(span).collect();
        let taken = self.outbox.add(category, &cutter, 0, spans, |emit| {
            cutter.cut(&bytes, end, |record| {
                emit(record);
                false
            })
        });
        shares(taken).for_each(|(at, len)| streams[at].advance(len));
        if taken == 0 {
            streams[0].is_bare = end == End::Record;
            // The newer log may have grown, and only a new round shows that.
            streams[1..]
                .iter_mut()
                .for_each(|stream| stream.limit = stream.limit.min(stream.log.offset));
            return Ok(if may_join { Step::Done } else { wait });
        }
        Ok(Step::Took)
    }

    /// Whether nothing more will be written to it.
    fn is_closed(&self, stream: &Stream) -> bool {
        let is_over = stream.place != Place::Live || stream.is_packed();
        stream.is_packed() && !stream.is_cut || is_over && stream.quiet() >= self.waits.rotate
    }
}
