//! Syslog and plain lines over a connection. A sender that is too fast is not read for a while.

use std::sync::Arc;

use roundhouse_formats::inputs::Rejection;
use roundhouse_formats::inputs::frames::Splitter;
use roundhouse_logs::{Logs, Protocol, Request};

use super::LineInput;

const CALL_BYTES_MAX: usize = 256 << 10;

pub struct Stream {
    input: Arc<LineInput>,
    logs: Logs,
    splitter: Splitter,
    /// The last byte that the splitter took is left in the session, since a session with no input
    /// does not say that it has ended.
    left: usize,
    /// It is raised once the messages before it are stored.
    failure: Option<Rejection>,
}

impl Stream {
    pub fn new(input: Arc<LineInput>, logs: Logs) -> Self {
        let splitter = Splitter::new(input.framing, input.bytes_max(&logs));
        Self { input, logs, splitter, left: 0, failure: None }
    }
}

impl Protocol for Stream {
    fn decode(&mut self, input: &[u8], is_ended: bool) -> Option<(Request, usize)> {
        if let Some(failure) = &self.failure {
            return Some((Request::Fail(failure.to_string()), 0));
        }
        let bytes_max = CALL_BYTES_MAX.min(self.logs.call_bytes_max().div_ceil(4));
        let fresh = &input[self.left..input.len().min(self.left + bytes_max)];
        if fresh.is_empty() && !is_ended {
            return None;
        }
        let (mut call, mut name) =
            (self.logs.call(fresh.len() + fresh.len() / 32 + 512), Vec::new());
        let mut take =
            |message: &[u8]| call.push(self.input.category.category(message, &mut name), message);
        let outcome = match fresh {
            [] => self.splitter.finish(&mut take).map(|()| (self.left, 0)),
            _ => self.splitter.feed(fresh, &mut take).map(|fed| (self.left + fed - 1, 1)),
        };
        let used;
        (used, self.left) = outcome.unwrap_or_else(|failure| {
            self.failure = Some(failure);
            (0, 0)
        });
        Some((if call.count() == 0 { Request::Nothing } else { Request::Insist(call) }, used))
    }
}
