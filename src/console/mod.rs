//! `roundhouse console`

mod show;
mod statements;

use std::cell::RefCell;
use std::io::{BufRead, IsTerminal, Read, Write, stdin, stdout};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use roundhouse_formats::iproto::request::{self, NamedRequest};
use roundhouse_formats::iproto::{key, kind};
use roundhouse_formats::msgpack::{self, Value};
use roundhouse_formats::tuple;
use roundhouse_io::client::{Client, ClientError};
use roundhouse_lua::console::editor::{Editor, Typed};

use crate::connect::Target;
use statements::{Language, Statements};

const STATEMENT_BYTES_MAX: usize = 16 << 20;
/// In a stream, a transaction lasts from one statement to the next.
const STREAM: u64 = 1;
const RUN: &str = "return require('internal.console.tables')(...)";
const COMPLETE: &str = "return require('internal.console.complete')(...)";
const HELP: &str = "\
\\set language lua|sql        an SQL statement ends with ;
\\set output table|yaml|json
\\set delimiter [TEXT]        end statements only with TEXT
\\quit                        or Ctrl-D; Ctrl-C drops what was typed";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Run this instead of reading standard input; may be repeated
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    execute: Vec<String>,
    /// The language to start in
    #[arg(short, long, value_enum, ignore_case = true, default_value = "lua")]
    language: Language,
    /// How to show results
    #[arg(short, long, value_enum, ignore_case = true, default_value = "table")]
    output: Output,
    /// Print one JSON array of results per statement
    #[arg(long, conflicts_with = "output")]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Output {
    Table,
    Yaml,
    Json,
}

struct Console<'a> {
    client: &'a RefCell<Client>,
    statements: Statements,
    output: Output,
    has_quit: bool,
}

pub fn run(args: Args) -> Result<()> {
    let client = RefCell::new(args.target.connect()?);
    let mut console = Console {
        client: &client,
        statements: Statements::new(args.language),
        output: if args.json { Output::Json } else { args.output },
        has_quit: false,
    };
    if !args.execute.is_empty() {
        args.execute.iter().try_for_each(|text| console.run_script(text.as_bytes()))?;
    } else if stdin().is_terminal() {
        console.converse()?;
    } else {
        console.run_script(stdin().lock())?;
    }
    let in_transaction = console.eval("return box.is_in_txn()", &tuple![])?;
    ensure!(in_transaction != [true.into()], "a transaction was left open, and is rolled back");
    Ok(())
}

impl Console<'_> {
    /// Stops at the first error.
    fn run_script(&mut self, mut input: impl BufRead) -> Result<()> {
        for number in 1.. {
            let (mut line, place) = (String::new(), || format!("line {number}"));
            let mut bounded = (&mut input).take(STATEMENT_BYTES_MAX as u64 + 1);
            if self.has_quit || bounded.read_line(&mut line).with_context(place)? == 0 {
                break;
            }
            let line = line.strip_prefix('\u{feff}').unwrap_or(&line);
            self.add(line.trim_end_matches(['\r', '\n'])).with_context(place)?;
        }
        self.statements.take().map_or(Ok(()), |rest| self.run_statement(&rest))
    }

    fn converse(&mut self) -> Result<()> {
        let client = self.client;
        let mut editor = Editor::new(|word: &str| {
            // A lost connection is reported by the next statement.
            let reply = client.borrow_mut().eval(COMPLETE, &tuple![word]).unwrap_or_default();
            let words = reply.iter().filter_map(Value::as_array).flatten();
            words.filter_map(Value::as_str).map(String::from).collect()
        })?;
        eprintln!("Type \\help for the commands.");
        let mut typed = String::new();
        while !self.has_quit {
            let name =
                if typed.is_empty() { name_of(self.statements.language) } else { "...".into() };
            let entry = match editor.read(&format!("{name}> "))? {
                Typed::Line(entry) => entry,
                Typed::End => break,
                Typed::Interrupt => {
                    self.statements.take();
                    typed.clear();
                    continue;
                }
            };
            let outcome = entry.split('\n').try_for_each(|line| self.add(line));
            typed = typed + &entry + "\n";
            match outcome {
                Err(error) if error.is::<ClientError>() => return Err(error),
                Err(error) => {
                    self.statements.take();
                    eprintln!("error: {error}");
                }
                Ok(()) => {}
            }
            if self.statements.pending_bytes() == 0 {
                editor.remember(std::mem::take(&mut typed).trim_end());
            }
        }
        Ok(())
    }

    fn add(&mut self, line: &str) -> Result<()> {
        let pending = self.statements.pending_bytes();
        ensure!(
            pending + line.len() <= STATEMENT_BYTES_MAX,
            "a statement may be at most 16 MiB long"
        );
        match line.trim_start().strip_prefix('\\') {
            Some(command) if pending == 0 => self.run_command(command),
            _ => self.statements.add(line).iter().try_for_each(|text| self.run_statement(text)),
        }
    }

    fn run_command(&mut self, command: &str) -> Result<()> {
        let words: Vec<_> = command.split_whitespace().collect();
        let means = |at: usize, whole: &str| {
            words.get(at).is_some_and(|word| whole.starts_with(&word.to_lowercase()))
        };
        let value = words.get(2).copied().unwrap_or_default();
        let sets = |name| means(0, "set") && means(1, name) && words.len() <= 3;
        if means(0, "quit") {
            self.has_quit = true;
        } else if means(0, "help") {
            writeln!(stdout(), "{HELP}")?;
        } else if sets("language") {
            self.statements.language = choice(value)?;
        } else if sets("output") {
            self.output = choice(value)?;
        } else if sets("delimiter") {
            self.statements.delimiter = value.into();
        } else {
            bail!("there is no such command; try \\help");
        }
        Ok(())
    }

    fn run_statement(&self, text: &str) -> Result<()> {
        let arguments = tuple![text, name_of(self.statements.language), name_of(self.output)];
        for result in self.eval(RUN, &arguments)? {
            write!(stdout(), "{}", show::result(&result, self.output == Output::Json))?;
        }
        Ok(())
    }

    /// Only a failure of the connection is a [`ClientError`].
    fn eval(&self, lua: &str, arguments: &Value) -> Result<Vec<Value>> {
        const LOST: &str = "the connection to the server is lost";
        let body = NamedRequest { name: lua.as_bytes(), arguments: &msgpack::encode(arguments) };
        let mut frame = Vec::new();
        request::encode_in_stream(kind::EVAL, 0, STREAM, &mut frame, |out| {
            body.encode_body(key::EXPRESSION, out)
        });
        let mut client = self.client.borrow_mut();
        client.send(&frame).context(LOST)?;
        loop {
            let reply = client.receive().context(LOST)?;
            if let Some(refusal) = reply.error() {
                bail!(show::escaped(refusal.message().as_bytes(), false, &['\n']));
            }
            let values = Vec::<Value>::try_from(msgpack::decode(reply.data)?).unwrap_or_default();
            if reply.header.kind != kind::PUSH {
                return Ok(values);
            }
            for value in values {
                eprintln!("push: {}", show::escaped(value.to_string().as_bytes(), false, &[]));
            }
        }
    }
}

fn name_of(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

fn choice<T: ValueEnum>(name: &str) -> Result<T> {
    T::from_str(name, true).map_err(|_| {
        let names: Vec<_> = T::value_variants().iter().cloned().map(name_of).collect();
        anyhow!("the choices are {}", names.join(", "))
    })
}
