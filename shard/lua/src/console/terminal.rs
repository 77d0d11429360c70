//! The editor of `console.start`. It has a thread of its own, so that fibers run while it waits.

use std::cell::RefCell;
use std::ffi::{CStr, c_int};
use std::io;
use std::sync::mpsc;

use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};

use super::editor::{Editor, Typed};
use crate::runtime::fibers;
use crate::{Native, Outcome, Stack};

pub const NATIVES: &[(&CStr, Native)] = &[
    (c"read_line", |stack| with_terminal(|terminal| terminal.read_line(stack))),
    (c"remember", |stack| {
        let statement = stack.text(1).unwrap_or_default();
        with_terminal(|terminal| terminal.order(Order::Remember(statement)).map(|()| 0))
    }),
];

enum Order {
    Read { prompt: String },
    Remember(String),
}

enum Report {
    Done(io::Result<Typed>),
    Complete(String, mpsc::Sender<Vec<String>>),
}

/// Each order is answered before the next, so neither channel holds more than one message.
struct Terminal {
    orders: mpsc::Sender<Order>,
    reports: UnboundedReceiver<Report>,
}

thread_local!(static TERMINAL: RefCell<Option<Terminal>> = const { RefCell::new(None) });

fn with_terminal(work: impl FnOnce(&mut Terminal) -> Outcome) -> Outcome {
    let mut terminal = TERMINAL.take().map_or_else(Terminal::open, Ok)?;
    let outcome = work(&mut terminal);
    TERMINAL.set(Some(terminal));
    outcome
}

impl Terminal {
    fn open() -> Outcome<Self> {
        let ((orders, inbox), (outbox, reports)) = (mpsc::channel(), unbounded());
        let thread = std::thread::Builder::new().spawn(move || {
            if let Err(error) = edit(&inbox, &outbox) {
                drop(outbox.unbounded_send(Report::Done(Err(error))));
            }
        });
        thread.map_err(|error| error.to_string())?;
        Ok(Self { orders, reports })
    }

    /// Sends an order that leads to no completion, and waits until it is carried out.
    fn order(&mut self, order: Order) -> Outcome<()> {
        drop(self.orders.send(order));
        self.next_report().map(drop)
    }

    fn next_report(&mut self) -> Outcome<Report> {
        Ok(fibers().block_on(self.reports.next()).ok_or("the terminal is gone")?)
    }

    /// Takes a prompt and a function that lists completions. Returns a line, `false` after Ctrl-C,
    /// or nothing at the end of the input.
    fn read_line(&mut self, stack: Stack) -> Outcome {
        drop(self.orders.send(Order::Read { prompt: stack.text(1).unwrap_or_default() }));
        loop {
            match self.next_report()? {
                Report::Complete(word, answer) => drop(answer.send(completions(stack, &word))),
                Report::Done(Ok(Typed::Line(line))) => return stack.return_bytes(line),
                Report::Done(Ok(Typed::End)) => return Ok(0),
                Report::Done(Ok(Typed::Interrupt)) => {
                    stack.push_bool(false);
                    return Ok(1);
                }
                Report::Done(Err(error)) => return Err(error.to_string().into()),
            }
        }
    }
}

fn completions(stack: Stack, word: &str) -> Vec<String> {
    stack.push_copy(2);
    stack.push_bytes(word);
    let is_list = stack.try_call(1, 1) && stack.kind(-1) == mlua::ffi::LUA_TTABLE;
    let item = |number| {
        stack.get_item(-1, number as c_int);
        let word = stack.text(-1);
        stack.pop(1);
        word
    };
    let words = (1..=if is_list { stack.len(-1) } else { 0 }).filter_map(item).collect();
    stack.pop(1);
    words
}

fn edit(orders: &mpsc::Receiver<Order>, reports: &UnboundedSender<Report>) -> io::Result<()> {
    let mut editor = Editor::new(|word: &str| {
        let (answer, words) = mpsc::channel();
        drop(reports.unbounded_send(Report::Complete(word.into(), answer)));
        words.recv().unwrap_or_default()
    })?;
    for order in orders {
        let typed = match order {
            Order::Read { prompt } => editor.read(&prompt),
            Order::Remember(statement) => {
                editor.remember(&statement);
                Ok(Typed::End)
            }
        };
        drop(reports.unbounded_send(Report::Done(typed)));
    }
    Ok(())
}
