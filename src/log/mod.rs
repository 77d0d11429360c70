//! `roundhouse log`

mod export;
mod search;
mod tiers;

use std::ffi::OsString;
use std::io::{Read, Write, stdin, stdout};
use std::os::unix::ffi::OsStringExt;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::tuple;
use roundhouse_io::client::Client;
use roundhouse_logs::text::{Format, Printer, lines, without_bom};
use roundhouse_logs::{Page, Query, Start};

use crate::connect::Target;

const SEND_BYTES: usize = 1 << 20;
/// No server takes a larger one.
const MESSAGE_BYTES_MAX: usize = 256 << 20;
const RETRY_AFTER: Duration = Duration::from_millis(200);
const FOLLOW_WAIT: Duration = Duration::from_secs(10);

#[derive(clap::Subcommand)]
pub enum Args {
    /// Store messages: the arguments, or else the lines of standard input
    Send(Send),
    /// Print a category's messages
    Read(Reading),
    /// Find messages by words, phrases, regular expressions and JSON fields, in all tiers
    Search(search::Args),
    /// Write messages to compressed files in a folder or a bucket
    Export(export::Args),
    /// Move messages between tiers now
    Move(tiers::Move),
    /// Take in the cold logs that another server left in the bucket
    Attach(tiers::Attach),
    /// List the categories, with their offsets, backlogs and consumers
    List {
        #[command(flatten)]
        target: Target,
        /// Print one JSON array, with sizes in bytes
        #[arg(long)]
        json: bool,
    },
    /// Delete a category's old messages from the built-in store, in all tiers
    Trim {
        category: OsString,
        /// An offset, `end`, a time such as 2026-03-09T14:05Z, or an age such as 30d
        #[arg(long, value_name = "OFFSET|TIME")]
        before: Start,
        #[command(flatten)]
        target: Target,
    },
    /// Forget a consumer's offset
    Forget {
        category: OsString,
        consumer: OsString,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(clap::Args)]
pub struct Send {
    category: OsString,
    messages: Vec<OsString>,
    /// Send all of standard input as one message, byte for byte
    #[arg(long, conflicts_with = "messages")]
    whole: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Reading {
    category: OsString,
    /// An offset, `end`, a time such as 2026-03-09T14:05Z, or an age such as 15m [default: the oldest]
    #[arg(long, visible_alias = "since", value_name = "OFFSET|TIME")]
    from: Option<Start>,
    /// Go on from where this name left off, and keep its offset on the server
    #[arg(long, value_name = "NAME")]
    consumer: Option<OsString>,
    /// Wait for new messages
    #[arg(long, short)]
    follow: bool,
    /// Stop after this many messages
    #[arg(long, value_name = "COUNT")]
    limit: Option<u64>,
    /// Print a JSON object a line, with each message's offset and time
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

fn call(client: &mut Client, function: &str, arguments: &Value) -> Result<Value> {
    let mut values = client.call(&format!("roundhouse.log.{function}"), arguments)?;
    values.pop().context("the server's reply is empty")
}

fn read_page(client: &mut Client, query: &Query) -> Result<Page> {
    let page = Page::from_value(call(client, "read", &query.to_value())?);
    page.context("the server's reply is not a page of messages")
}

pub fn run(args: Args) -> Result<()> {
    match args {
        Args::Send(args) => send(args),
        Args::Read(args) => read(args),
        Args::Search(args) => search::run(args),
        Args::Export(args) => export::run(args),
        Args::Move(args) => tiers::start_move(args),
        Args::Attach(args) => tiers::attach(args),
        Args::List { target, json } => {
            let list = call(&mut target.connect()?, "list", &tuple![])?;
            let text = if json {
                serde_json::to_string(&list)? + "\n"
            } else {
                crate::status::rows(&list)
            };
            Ok(write!(stdout(), "{text}")?)
        }
        Args::Trim { category, before, target } => {
            let arguments = tuple![category.into_vec(), before.to_value()];
            let offset = call(&mut target.connect()?, "trim", &arguments)?;
            Ok(writeln!(stdout(), "deleted the messages before offset {offset}")?)
        }
        Args::Forget { category, consumer, target } => {
            let arguments = tuple![category.into_vec(), consumer.into_vec(), Value::Nil];
            call(&mut target.connect()?, "commit", &arguments).map(drop)
        }
    }
}

fn send(Send { category, messages, whole, target }: Send) -> Result<()> {
    let (mut client, category, mut stored) = (target.connect()?, category.into_vec(), 0);
    let mut store = |messages: Vec<Value>| {
        let (count, arguments) = (messages.len(), tuple![&category[..], messages]);
        for attempt in 0.. {
            let taken = call(&mut client, "send", &arguments);
            if taken.with_context(|| format!("stopped after {stored} messages"))?.as_bool()
                == Some(true)
            {
                break;
            }
            if attempt == 0 {
                eprintln!("the server takes no messages in this category now; retrying");
            }
            std::thread::sleep(RETRY_AFTER);
        }
        stored += count;
        Ok(())
    };
    if !messages.is_empty() {
        return store(messages.into_iter().map(|message| message.into_vec().into()).collect());
    }
    let (mut input, mut buffer, mut is_first) = (Vec::new(), vec![0; SEND_BYTES], true);
    loop {
        // Whatever has come is sent, so lines from a slow program do not wait.
        let len = stdin().read(&mut buffer).context("cannot read standard input")?;
        let line_end = buffer[..len].iter().rposition(|&byte| byte == b'\n').filter(|_| !whole);
        let ready =
            if len == 0 { Some(input.len()) } else { line_end.map(|at| input.len() + at + 1) };
        input.extend_from_slice(&buffer[..len]);
        ensure!(input.len() <= MESSAGE_BYTES_MAX, "a message is longer than 256 MiB");
        let Some(ready) = ready else { continue };
        if whole {
            return store(vec![input.into()]);
        }
        let text = if std::mem::take(&mut is_first) {
            without_bom(&input[..ready])
        } else {
            &input[..ready]
        };
        if !text.is_empty() {
            store(lines(text).map(Value::from).collect())?;
        }
        if len == 0 {
            return Ok(());
        }
        input.drain(..ready);
    }
}

fn read(args: Reading) -> Result<()> {
    let (category, consumer) = (args.category.into_vec(), args.consumer.map(OsString::into_vec));
    let start = args.from.or(consumer.clone().map(Start::Consumer)).unwrap_or(Start::Offset(0));
    let wait = if args.follow { FOLLOW_WAIT } else { Duration::ZERO };
    let (mut client, mut query) =
        (args.target.connect()?, Query { category: category.clone(), start, wait });
    // The next page travels while this one is printed.
    let (sender, pages) = mpsc::sync_channel(1);
    let fetcher = std::thread::spawn(move || -> Result<()> {
        let (mut end, mut left) = (u64::MAX, args.limit.unwrap_or(u64::MAX));
        loop {
            let page = read_page(&mut client, &query)?;
            end = if args.follow { end } else { end.min(page.end) };
            let next = page.next.min(page.from.saturating_add(left)).min(end.max(page.from));
            (query.start, left) = (Start::Offset(next), left - (next - page.from));
            if sender.send((page, next)).is_err() || next >= end || left == 0 {
                return Ok(());
            }
        }
    });
    let mut committer =
        consumer.map(|name| args.target.connect().map(|it| (it, name))).transpose()?;
    let format = if args.json { Format::Json } else { Format::Lines };
    let (mut printer, mut text, mut committed) = (Printer::new(format), Vec::new(), None);
    for (page, next) in pages {
        text.clear();
        page.print(next, &mut printer, &mut text)?;
        stdout().write_all(&text).and_then(|()| stdout().flush())?;
        if let Some((client, name)) =
            committer.as_mut().filter(|_| next <= page.end && page.end > 0)
            && committed.replace(next) != Some(next)
        {
            call(client, "commit", &tuple![&category[..], &name[..], next])?;
        }
    }
    fetcher.join().expect("a panic ends the process")
}
