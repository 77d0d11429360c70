//! What each kind of request does in its fiber.

use std::rc::Rc;

use roundhouse_formats::iproto::reply::{ReplyTo, pack_position};
use roundhouse_formats::iproto::request::{NamedRequest, SpaceRequest, begin_timeout};
use roundhouse_formats::iproto::sql::{Source, SqlRequest};
use roundhouse_formats::iproto::{key, kind};
use roundhouse_formats::{Result, refuse};
use roundhouse_spaces::data::Data;
use roundhouse_store::{Access, Protocol};

use super::{Procedures, Request};

const BUILTIN: &[u8] = b"roundhouse.";

/// How the bytes that a request produced become its reply.
enum Answer {
    Silence,
    Empty,
    Features,
    /// They are this many values, and then a page position if the flag is set.
    Values(u32, bool),
    /// They are the whole body.
    Body,
}

impl Procedures {
    /// Runs a request in the current fiber, and answers it.
    pub(super) fn serve(&self, access: &Rc<Access>, request: &Request) {
        if request.batch.connection.client.protocol != Protocol::Iproto {
            return self.serve_front(Ok(access), request);
        }
        let (header, mut bytes) = (&request.header, Vec::with_capacity(256));
        let answer = self.in_request(access, request, || self.execute(access, request, &mut bytes));
        let is_lua = matches!(header.kind, kind::CALL | kind::CALL_16 | kind::EVAL);
        // The command line's calls see nothing of Lua's, and must be answered while commits stall.
        let is_builtin = || {
            NamedRequest::decode(key::FUNCTION, request.body())
                .is_ok_and(|call| call.name.starts_with(BUILTIN))
        };
        let seen = match self.database.seen() {
            seen if is_lua && (self.core().shared.role.check().is_ok() || !is_builtin()) => seen,
            _ => access.seen(),
        };
        let to = ReplyTo { sync: header.sync, schema_version: self.core().schema_version() };
        self.reply(request, seen, answer.is_err(), |out| match answer {
            Ok(Answer::Silence) => {}
            Ok(Answer::Features) => to.features(out),
            Ok(Answer::Empty) => to.empty(out),
            Ok(Answer::Body) => to.with_body(0, &bytes, out),
            Ok(Answer::Values(count, with_position)) => {
                out.extend_from_slice(&to.data_head(count, bytes.len(), with_position));
                out.extend_from_slice(&bytes);
            }
            Err(error) => to.error(&error, out),
        });
    }

    /// Does a request's work in its session. Only a stream may be left in a transaction.
    #[inline]
    pub(super) fn in_request<T>(
        &self,
        access: &Rc<Access>,
        request: &Request,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.in_session(&request.batch.connection, access, request.header.sync, || {
            let answer = work();
            if request.header.stream == 0 && access.in_transaction() {
                access.rollback();
                answer?;
                refuse!(FUNCTION_TX_ACTIVE, "Transaction is active at return from function");
            }
            answer
        })
    }

    fn execute(&self, access: &Rc<Access>, request: &Request, out: &mut Vec<u8>) -> Result<Answer> {
        let (header, body, session) =
            (&request.header, request.body(), request.batch.connection.session_id());
        let catalog = self.core().catalog();
        catalog.check_version(header, &self.core().shared)?;
        match header.kind {
            kind::SELECT => {
                let found = access.select(&SpaceRequest::decode(header.kind, body)?, out)?;
                found.position.iter().for_each(|position| pack_position(position.as_bytes(), out));
                Ok(Answer::Values(found.count, found.position.is_some()))
            }
            kind::INSERT..=kind::DELETE | kind::UPSERT => {
                access.write(header.kind, &SpaceRequest::decode(header.kind, body)?, out)?;
                Ok(Answer::Values((!out.is_empty()).into(), false))
            }
            kind::CALL | kind::CALL_16 => {
                let call = NamedRequest::decode(key::FUNCTION, body)?;
                let count = match self.lua.filter(|_| !call.name.starts_with(BUILTIN)) {
                    Some(lua) if header.kind == kind::CALL => lua.call(&catalog.schema, &call, out),
                    Some(lua) => lua.call_16(&catalog.schema, &call, out),
                    None => self.call_builtin(access, request, &call, out).map(|()| 1),
                };
                Ok(Answer::Values(count?, false))
            }
            kind::EVAL => {
                let eval = NamedRequest::decode(key::EXPRESSION, body)?;
                Ok(Answer::Values(self.lua()?.eval(&catalog.schema, &eval, out)?, false))
            }
            kind::ID if header.stream == 0 => self.identify(request).map(|()| Answer::Features),
            kind::WATCH | kind::UNWATCH if header.stream == 0 => {
                self.watch(request).map(|()| Answer::Silence)
            }
            kind::EXECUTE => {
                let SqlRequest { statement, binds } = SqlRequest::decode(body)?;
                self.sql.execute(&**access, session, statement, binds, out).map(|()| Answer::Body)
            }
            kind::PREPARE => match SqlRequest::decode(body)?.statement {
                Source::Text(text) => {
                    self.sql.prepare(&**access, session, text, out).map(|()| Answer::Body)
                }
                Source::Prepared(id) => self.sql.unprepare(session, id).map(|()| Answer::Empty),
            },
            kind::BEGIN..=kind::ROLLBACK if header.stream == 0 => {
                refuse!(
                    UNABLE_TO_PROCESS_OUT_OF_STREAM,
                    "Unable to process request type {} out of stream",
                    header.kind
                )
            }
            kind::BEGIN => access.begin_with_timeout(begin_timeout(body)?).map(|()| Answer::Empty),
            kind::COMMIT => access.commit().map(|()| Answer::Empty),
            kind::ROLLBACK => {
                access.rollback();
                Ok(Answer::Empty)
            }
            kind::PING | kind::NOP => Ok(Answer::Empty),
            other => refuse!(
                UNABLE_TO_PROCESS_IN_STREAM,
                "Unable to process request type {other} in stream"
            ),
        }
    }
}
