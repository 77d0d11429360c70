//! Sending one lane to one member: from memory while it keeps up, and from the disk otherwise.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{Either, select};
use roundhouse_formats::replication::{Id, Kind, LaneId, Term};
use roundhouse_io::log::{LogReader, seek};
use roundhouse_io::process::uptime;
use roundhouse_io::{Io, yield_now};

use crate::Hub;
use crate::inbound::{Accepted, SILENCE_MAX};
use crate::lane::{Lane, Next};
use crate::link::Link;
use crate::trouble::{Outcome, Trouble, refused, within};

/// Reading the disk yields to the core after this much.
const SLICE_BYTES: usize = 256 << 10;

struct Shipper<'a> {
    io: &'a Io,
    hub: &'a Hub,
    link: &'a mut Link<Accepted>,
    member: Id,
    term: Term,
    id: LaneId,
    /// While this server writes the lane.
    live: Option<Arc<Lane>>,
    offset: u64,
}

pub(crate) async fn serve(
    io: &Io,
    hub: &Hub,
    link: &mut Link<Accepted>,
    member: Id,
    (term, id): (Term, LaneId),
    offset: u64,
) -> Outcome {
    let (end, live) = {
        let mut state = hub.state();
        let end = state.current().history.era(term).and_then(|era| era.ends.get(&id).copied());
        let lanes = state.roster().map(|roster| &roster.lanes).filter(|lanes| lanes.term == term);
        (end, lanes.and_then(|lanes| lanes.by_id.get(&id).cloned()))
    };
    let Some(end) = end.filter(|&end| offset <= end) else {
        return refused("it never had what this server asks to go on from");
    };
    let mut shipper = Shipper { io, hub, link, member, term, id, live: live.clone(), offset };
    if let Some(lane) = live {
        lane.note_stored(member, offset);
        return shipper.keep_up(&lane).await;
    }
    while shipper.offset < end {
        shipper.send_from_disk().await?;
    }
    // Closing with unread input would reset the connection, and lose what is on its way.
    loop {
        within(io, SILENCE_MAX, shipper.take_stored()).await?;
    }
}

impl Shipper<'_> {
    async fn take_stored(&mut self) -> Outcome {
        let offset = self.link.receive(Kind::Stored).await?.try_into().map(u64::from_le_bytes);
        let offset = offset.ok().filter(|&offset| offset <= self.offset);
        let offset = offset.ok_or_else(|| "it claims more than it was sent".to_owned())?;
        self.live.iter().for_each(|lane| lane.note_stored(self.member, offset));
        Ok(())
    }

    async fn send(&mut self, payload: &[u8]) -> Outcome {
        self.link.send(Kind::Bytes, payload).await?;
        self.offset += payload.len() as u64;
        while let Some(taken) = self.take_stored().now_or_never() {
            taken?;
        }
        Ok(())
    }

    async fn keep_up(&mut self, lane: &Lane) -> Outcome {
        let mut watch = self.io.sleep(SILENCE_MAX);
        loop {
            let offset = self.offset;
            let next = poll_fn(|context| lane.poll_next(offset, context));
            let event = match select(pin!(self.take_stored()), select(next, &mut watch)).await {
                Either::Left((taken, _)) => taken.map(|()| None)?,
                Either::Right((Either::Left((next, _)), _)) => Some(Some(next)),
                Either::Right((Either::Right(_), _)) => Some(None),
            };
            match event {
                None => {}
                Some(Some(Next::Payload(payload))) => self.send(&payload).await?,
                Some(Some(Next::OnDisk)) => self.send_from_disk().await?,
                Some(Some(Next::Closed)) => return Ok(()),
                Some(None) if self.is_heard_from() => watch = self.io.sleep(SILENCE_MAX),
                Some(None) => return Err(Trouble::Silence),
            }
        }
    }

    fn is_heard_from(&self) -> bool {
        let mut state = self.hub.state();
        let replica = state.roster().and_then(|roster| roster.replicas.get(&self.member));
        replica
            .and_then(|it| it.heard.as_ref())
            .is_some_and(|(time, _)| uptime() < *time + SILENCE_MAX)
    }

    /// Sends the rest of the log that holds the next offset.
    async fn send_from_disk(&mut self) -> Outcome {
        let folder = self.hub.folder(self.id);
        let (mut manifest, end) = folder.manifest_with(|| self.live.as_ref()?.end()).await;
        for log in &mut manifest.logs {
            log.end = log.end.or(end.filter(|(id, _)| *id == log.id).map(|(_, end)| end));
        }
        let lane = (self.term.0, self.id.number);
        let found = seek(self.io, folder, &manifest.logs, lane, self.offset).await?;
        let (log, from) = found.ok_or(Trouble::Trimmed)?;
        let (mut reader, first, mut read_bytes) =
            (LogReader::new(self.io, folder, log, from), self.offset, 0);
        while let Some(batch) = reader.next().await? {
            let skipped = batch.origin.and_then(|(_, start)| self.offset.checked_sub(start));
            let payload = batch.payload.get(skipped.ok_or(Trouble::Trimmed)? as usize..);
            if let Some(payload @ [_, ..]) = payload {
                self.send(payload).await?;
            }
            read_bytes += batch.payload.len();
            if read_bytes >= SLICE_BYTES {
                read_bytes = 0;
                yield_now().await;
            }
        }
        if self.offset > first { Ok(()) } else { Err(Trouble::Trimmed) }
    }
}
