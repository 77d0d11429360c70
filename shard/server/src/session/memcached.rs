//! A memcached connection: each command becomes a numbered frame for the space of its key.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use roundhouse_formats::memcached::item::{deadline_ms, space_number};
use roundhouse_formats::memcached::{Answer, Frame, Op, Parser};
use roundhouse_store::meters::Tally;
use roundhouse_store::{Client, Core, NO_SPACE, Replies};

use super::order::Order;
use super::stats::{Counted, Statistics};
use super::{SERVING_BYTES, Session};

/// What a core's connections share.
#[derive(Default)]
struct Workbench {
    frames: Vec<u8>,
    /// The ids of the items' spaces, in the schema of this store and version.
    spaces: Vec<u32>,
    schema: (u128, u32),
}

thread_local!(static WORKBENCH: RefCell<Workbench> = RefCell::default());

pub struct Memcached {
    parser: Parser,
    /// The number of the next command.
    number: u32,
    /// The frame of a flush or of `stats`, which waits for all commands before it.
    waiting: Option<Vec<u8>>,
    pub order: Order,
    statistics: Counted,
}

impl Memcached {
    pub fn new(statistics: Arc<Statistics>) -> Self {
        Self {
            parser: Parser::new(statistics.value_bytes_max),
            number: 0,
            waiting: None,
            order: Order::default(),
            statistics: Counted::new(statistics),
        }
    }

    /// Turns commands into frames until there are enough, or one that the next must wait for.
    /// Returns whether the client has quit.
    #[inline]
    fn translate(&mut self, input: &mut &[u8], bench: &mut Workbench) -> bool {
        while bench.frames.len() < SERVING_BYTES
            && let Some(command) = self.parser.next(input)
        {
            let space = match bench.spaces.len() as u32 {
                count @ 1.. if command.op.has_item() => {
                    bench.spaces[space_number(command.key, count) as usize]
                }
                _ => NO_SPACE,
            };
            let number = self.number;
            self.number = number.wrapping_add(1);
            if matches!(command.op, Op::Flush | Op::Stats) {
                Frame::encode(&command, space, number, self.waiting.insert(Vec::new()));
                break;
            }
            Frame::encode(&command, space, number, &mut bench.frames);
            if command.op == Op::Quit {
                return true;
            }
        }
        false
    }
}

impl Session {
    /// Returns how much of `input` it took.
    pub(super) fn take_commands(&mut self, core: &Rc<Core>, input: &[u8]) -> usize {
        WORKBENCH.with_borrow_mut(|bench| {
            let schema = (core.shared.folder.instance, core.schema_version());
            if std::mem::replace(&mut bench.schema, schema) != schema {
                let spaces = core.catalog().schema.item_spaces();
                bench.spaces = spaces.into_iter().map(|id| id.unwrap_or(NO_SPACE)).collect();
            }
            let mut rest = input;
            while self.take_some_commands(core, &mut rest, bench) {}
            input.len() - rest.len()
        })
    }

    /// Returns whether there may be more to take.
    fn take_some_commands(
        &mut self,
        core: &Core,
        input: &mut &[u8],
        bench: &mut Workbench,
    ) -> bool {
        let must_wait = self.must_wait();
        let memcached = self.memcached.as_mut().expect("it speaks memcached");
        if let Some(frame) = memcached.waiting.take_if(|_| self.outstanding_bytes == 0) {
            (self.exclusive, self.outstanding_bytes) = (true, frame.len());
            run_alone(core, self.client.clone(), memcached.statistics.share(), frame);
            return true;
        }
        self.blocked = memcached.waiting.is_some() || must_wait && !input.is_empty();
        if self.blocked || input.is_empty() {
            return false;
        }
        if memcached.translate(input, bench) {
            (*input, self.ended) = (&[], true);
        }
        let may_have_more = bench.frames.len() >= SERVING_BYTES || memcached.waiting.is_some();
        self.outstanding_bytes += core.serve(&self.client, self.user, &bench.frames);
        bench.frames.clear();
        bench.frames.shrink_to(32 * SERVING_BYTES);
        may_have_more
    }
}

/// Runs a flush or `stats` on the first core.
fn run_alone(origin: &Core, client: Arc<Client>, statistics: Arc<Statistics>, frame: Vec<u8>) {
    let since = origin.turn_began();
    origin.run_on(0, move |first| {
        let core = first.clone();
        first.spawn(async move {
            let command = Frame(&frame).command();
            let mut replies = Replies { tally: Tally::since(since), ..Replies::default() };
            let mut outcome = Ok(());
            if command.op == Op::Stats {
                statistics.answer(&core, &command, &mut replies.tail).await;
            } else {
                let delay = Some(command.exptime).filter(|&exptime| exptime > 0);
                let at_ms = delay.map_or(0, |exptime| deadline_ms(exptime, core.shared.now_ms()));
                outcome = core.flush_items(at_ms).await;
                statistics.note_flush();
                let answer = outcome.as_ref().map_or_else(Answer::Failed, |()| Answer::Done);
                command.answer(answer, &mut replies.tail);
            }
            let place = (Frame(&frame).number(), replies.tail.len());
            replies.note_answer(0, outcome.is_err(), frame.len(), Some(place));
            core.reply(&client, replies);
            Ok(())
        });
    });
}
