//! What memcached and the 2011 protocol need a fiber for: calls, and writes that fire triggers.

use std::ops::Range;
use std::rc::Rc;

use roundhouse_formats::iproto::request::NamedRequest;
use roundhouse_formats::iproto::{Header, kind, split_frame};
use roundhouse_formats::legacy::{self, Types};
use roundhouse_formats::msgpack::Reader;
use roundhouse_formats::{Error, Result};
use roundhouse_store::{Access, Protocol};

use super::{Batch, Procedures, Request};

impl Batch {
    /// The frame at the offset `from`: its header, and where its body is. Another protocol's frame
    /// is all body.
    #[inline]
    pub(super) fn frame_at(&self, from: usize) -> Option<(Header, Range<usize>)> {
        let (protocol, frames) = (self.connection.client.protocol, &self.frames[from..]);
        let (kind, frame) = match protocol {
            Protocol::Iproto => {
                let (content, rest) = split_frame(frames).ok()??;
                let (header, body) = Header::decode(content).expect("the session has read it");
                let end = self.frames.len() - rest.len();
                return Some((header, end - body.len()..end));
            }
            _ if self.diverted => (kind::REPLACE, protocol.split(frames)?.0),
            _ => (kind::CALL_16, legacy::first_frame(frames)?.1),
        };
        Some((Header { kind, ..Header::default() }, from..from + frame.len()))
    }

    /// Whether its requests wait for their client to read. Replies that must leave in order cannot
    /// be read before these are made, and few writes are diverted at a time.
    #[inline]
    pub(super) fn is_held_back(&self) -> bool {
        let client = &self.connection.client;
        client.is_behind() && !matches!(client.protocol, Protocol::Memcached { .. })
    }
}

impl Procedures {
    /// Runs and answers a request, or refuses it with the error that is given in place of `access`.
    pub(super) fn serve_front(&self, access: Result<&Rc<Access>, Error>, request: &Request) {
        let (Batch { connection, since, diverted, .. }, frame) = (&*request.batch, request.body());
        if *diverted {
            let answer = |access| self.core().answer_diverted(&connection.client, frame, access);
            let mut replies = match &access {
                Ok(access) => self.in_session(connection, access, 0, || answer(Ok(&***access))),
                Err(error) => answer(Err(error.clone())),
            };
            replies.tally.since = *since;
            let seen = access.map_or(0, |access| access.seen());
            return self.core().reply_after(seen, &connection.client, replies);
        }
        let (header, mut reply) = (legacy::Header::decode(frame).expect("it is whole"), Vec::new());
        let outcome = access.and_then(|access| {
            self.in_request(access, request, || self.call_legacy(&header, frame, &mut reply))
        });
        self.reply(request, self.database.seen(), outcome.is_err(), |out| match outcome {
            Ok(()) => out.extend_from_slice(&reply),
            Err(error) => header.refuse(&error, out),
        });
    }

    /// The arguments are strings, and each result becomes a tuple.
    fn call_legacy(&self, header: &legacy::Header, frame: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let legacy::Request::Call { name, arguments } = legacy::Request::decode(header, frame)?
        else {
            unreachable!("the session sends only calls")
        };
        let (mut packed, mut results) = (Vec::new(), Vec::new());
        Types(None).pack_tuple(arguments, &mut packed)?;
        let call = NamedRequest { name, arguments: &packed };
        let count = self.lua()?.call_16(&self.core().catalog().schema, &call, &mut results)?;
        let mut tuples = Reader::new(&results);
        header.answer(out, |out| {
            (0..count).try_for_each(|_| Types(None).unpack_tuple(&mut tuples, out)).map(|()| count)
        })
    }
}
