//! Putting a connection's replies back in the order of its requests, whichever cores made them and
//! whichever of them waited for the disk.

use foldhash::HashMap;
use roundhouse_store::{Replies, Stretch};

struct Parked {
    bytes: Vec<u8>,
    sent_bytes: usize,
    /// The next one is the last.
    stretches: Vec<Stretch>,
    request_bytes: usize,
}

#[derive(Default)]
pub struct Order {
    /// The number of the request whose reply is to leave next.
    pub next: u32,
    /// By the first number that each has left.
    parked: HashMap<u32, Parked>,
    pub parked_bytes: usize,
}

impl Order {
    /// Takes the replies in `arrived`, and leaves there all that may be sent now. Requests count as
    /// answered only then, which bounds what is parked.
    #[inline]
    pub fn exchange(&mut self, arrived: &mut Replies) {
        match arrived.stretches[..] {
            [] => return,
            [only] if only.first == self.next => self.next = only.end,
            [Stretch { first, .. }, ..] => {
                let Replies { tail, stretches, request_bytes, .. } = arrived;
                self.parked_bytes += tail.len();
                stretches.reverse();
                let parked = Parked {
                    bytes: std::mem::take(tail),
                    sent_bytes: 0,
                    stretches: std::mem::take(stretches),
                    request_bytes: std::mem::take(request_bytes),
                };
                self.parked.insert(first, parked);
            }
        }
        if !self.parked.is_empty() {
            self.release(arrived);
        }
    }

    fn release(&mut self, out: &mut Replies) {
        while let Some(mut parked) = self.parked.remove(&self.next) {
            let Stretch { end, bytes, .. } = parked.stretches.pop().expect("it is parked for one");
            out.tail.extend_from_slice(&parked.bytes[parked.sent_bytes..][..bytes]);
            (self.next, self.parked_bytes) = (end, self.parked_bytes - bytes);
            parked.sent_bytes += bytes;
            match parked.stretches.last() {
                Some(&Stretch { first, .. }) => drop(self.parked.insert(first, parked)),
                None => out.request_bytes += parked.request_bytes,
            }
        }
    }
}
