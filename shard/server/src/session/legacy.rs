//! A connection of the 2011 protocol. Its frames go to the store as they are.

use roundhouse_formats::Code;
use roundhouse_formats::legacy::{Header, first_frame, kind};
use roundhouse_store::{Core, Replies};

use super::{SERVING_BYTES, Session, request_bytes_max};

impl Session {
    /// Returns how much of `input` it took.
    pub(super) fn take_legacy(&mut self, core: &Core, input: &[u8]) -> usize {
        let mut rest = input;
        loop {
            let skipped = self.unwanted_bytes.min(rest.len());
            (rest, self.unwanted_bytes) = (&rest[skipped..], self.unwanted_bytes - skipped);
            self.blocked = false;
            let Some(header) = Header::decode(rest) else { break };
            let (len, limit) = (header.frame_bytes(), request_bytes_max(core));
            if len > rest.len() && len <= limit {
                break;
            }
            self.blocked = self.must_wait()
                || match header.kind {
                    // It sees all that was sent before it, and the rest see it up to its first yield.
                    kind::CALL => self.outstanding_bytes > 0,
                    _ => self.unstarted_bytes > 0,
                };
            if self.blocked {
                break;
            }
            if len > limit {
                let cause = format!("A request of {len} bytes is over the limit of {limit}");
                let mut replies = Replies::default();
                header.refuse(&Code::TUPLE_TOO_LARGE.because(cause), &mut replies.tail);
                core.reply(&self.client, replies);
                self.unwanted_bytes = len;
                continue;
            }
            let serving = &rest[..rest.len().min(len.max(SERVING_BYTES))];
            let mut taken = 0;
            while let Some((Header { kind: kind::CALL, .. }, call)) = first_frame(&serving[taken..])
            {
                taken += call.len();
            }
            if taken > 0 {
                self.summon_procedures(core, &serving[..taken]);
            } else {
                taken = core.serve(&self.client, self.user, serving);
                self.outstanding_bytes += taken;
            }
            rest = &rest[taken..];
        }
        input.len() - rest.len()
    }
}
