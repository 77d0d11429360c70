//! IPROTO streams. A stream's requests run one after another in one fiber, which lives for as long
//! as it has requests or an open transaction.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use roundhouse_cores::Fiber;
use roundhouse_formats::Code;
use roundhouse_spaces::data::Data;
use roundhouse_store::Client;

use super::{Procedures, Request, no_fiber};

/// Keeps one connection from taking all the fibers.
const STREAMS_PER_SESSION_MAX: usize = 4096;

#[derive(Default)]
pub(super) struct Stream {
    requests: RefCell<VecDeque<Request>>,
    fiber: OnceCell<Rc<Fiber>>,
    /// The fiber waits for its next request.
    idle: Cell<bool>,
    ended: Cell<bool>,
}

impl Procedures {
    pub(super) fn add_to_stream(self: &Rc<Self>, request: Request) {
        let (session, id, fibers) =
            (request.batch.connection.client.id(), request.header.stream, &self.database.fibers);
        let mut all = self.streams.borrow_mut();
        let of_session = all.entry(session).or_default();
        if let Some(stream) = of_session.get(&id).cloned() {
            drop(all);
            stream.requests.borrow_mut().push_back(request);
            if stream.idle.get() {
                fibers.start(stream.fiber.get().expect("it was made with one").clone());
            }
            return;
        }
        if of_session.len() == STREAMS_PER_SESSION_MAX {
            let cause =
                format!("A connection may have at most {STREAMS_PER_SESSION_MAX} streams in use");
            return self.refuse(&request, &Code::ILLEGAL_PARAMS.because(cause));
        }
        let stream = Rc::new(Stream::default());
        let (procedures, own) = (self.clone(), stream.clone());
        match fibers.create(move || procedures.run_stream(&own, session, id)) {
            Ok(fiber) => {
                stream.requests.borrow_mut().push_back(request);
                stream.fiber.get_or_init(|| fiber.clone());
                of_session.insert(id, stream);
                drop(all);
                fibers.start(fiber);
            }
            Err(cause) => self.refuse(&request, &no_fiber(&cause)),
        }
    }

    fn run_stream(&self, stream: &Stream, session: u64, id: u64) {
        let (access, fibers) = (self.database.access(0, true), &self.database.fibers);
        loop {
            let next = stream.requests.borrow_mut().pop_front();
            if let Some(request) = next {
                while request.batch.connection.client.is_behind() {
                    fibers.suspend(Some(std::time::Duration::from_millis(1)));
                }
                access.set_user(request.user);
                self.serve(&access, &request);
            } else if access.in_transaction() && !stream.ended.get() {
                stream.idle.set(true);
                fibers.suspend(access.transaction_time_left());
                stream.idle.set(false);
            } else {
                break;
            }
        }
        if !stream.ended.get() {
            self.streams
                .borrow_mut()
                .get_mut(&session)
                .and_then(|of_session| of_session.remove(&id));
        }
        access.rollback();
    }

    /// Each stream finishes its requests, and then rolls back what is open.
    pub(super) fn end_streams(&self, client: &Client) {
        for stream in
            self.streams.borrow_mut().remove(&client.id()).unwrap_or_default().into_values()
        {
            stream.ended.set(true);
            stream
                .fiber
                .get()
                .filter(|_| stream.idle.get())
                .into_iter()
                .for_each(|fiber| self.database.fibers.wake(fiber));
        }
    }
}
