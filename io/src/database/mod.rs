//! Ordered keys in a database that many machines share, with a journal of the commits that made
//! them. A commit succeeds only for a client that has seen all earlier ones.

mod mysql;
mod roundhouse;

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use roundhouse_formats::config::{DatabaseUrl, Engine};

use crate::bucket::{Attempt, Refusal};

/// A client that falls further behind than this must read all rows again.
pub const COMMITS_KEPT: u64 = 100_000;
const COMMITS_PER_PAGE: u64 = 64;
const ROWS_PER_PAGE: usize = 2000;
/// After this long a connection counts as dead.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(30);

/// A commit's place in the journal. The default is the place before the first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub number: u64,
    /// At most 16 bytes that no other commit has.
    pub tag: Vec<u8>,
}

pub type Row = (Vec<u8>, Vec<u8>);

#[derive(Debug)]
pub struct Commit {
    pub tag: Vec<u8>,
    /// What the journal keeps of it.
    pub record: Vec<u8>,
    pub puts: Vec<Row>,
    pub deletions: Vec<Vec<u8>>,
}

#[derive(Debug)]
pub enum Outcome {
    Committed,
    /// Nothing was written. `following` is the start of what the journal still has after the
    /// caller's position.
    Found {
        newest: Position,
        following: Vec<(Position, Vec<u8>)>,
    },
}

/// One attempt at each request. A commit that has failed may have been made all the same.
pub trait Database {
    /// Makes `commit` if the journal ends at `seen`. Otherwise says what has come since.
    fn exchange(&self, seen: Position, commit: Option<Arc<Commit>>) -> Attempt<Outcome>;
    /// Some rows after `key`, in order; none only if there are no more.
    fn rows_after(&self, key: Vec<u8>) -> Attempt<Vec<Row>>;
}

/// The same on one connection, blocking.
trait Connection {
    fn exchange(&mut self, seen: &Position, commit: Option<&Commit>) -> Result<Outcome, Refusal>;
    fn rows_after(&mut self, key: &[u8]) -> Result<Vec<Row>, Refusal>;
}

pub struct Login {
    pub url: DatabaseUrl,
    /// The tables' names start with this, which holds only letters, digits, `-` and `_`.
    pub name: String,
    /// Asks for TLS, with a certificate from these authorities.
    pub authorities: Option<PathBuf>,
}

/// Connects when it must, to each of the hosts in turn.
struct Line {
    login: Login,
    connection: Option<Box<dyn Connection>>,
    dialled: usize,
}

impl Line {
    fn attempt<T>(
        &mut self,
        request: impl FnOnce(&mut dyn Connection) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut connection = self.connection.take().map_or_else(|| self.dial(), Ok)?;
        let answer = request(&mut *connection)?;
        self.connection = Some(connection);
        Ok(answer)
    }

    fn dial(&mut self) -> Result<Box<dyn Connection>, Refusal> {
        let DatabaseUrl { engine, hosts, .. } = &self.login.url;
        let host = &hosts[self.dialled % hosts.len()];
        self.dialled += 1;
        Ok(match engine {
            Engine::Roundhouse => Box::new(roundhouse::Server::connect(&self.login, host)?),
            Engine::Mysql => Box::new(mysql::Server::connect(&self.login, host)?),
        })
    }
}

type Job = Box<dyn FnOnce(&mut Line) + Send>;

/// Its requests run one at a time, on a thread of their own. Callers bound how many wait.
struct Remote(mpsc::Sender<Job>);

/// Sends no request. The first one makes the tables, if they are missing.
pub fn connect(login: Login) -> std::io::Result<Rc<dyn Database>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    std::thread::Builder::new().name("database".into()).spawn(move || {
        let mut line = Line { login, connection: None, dialled: 0 };
        jobs.into_iter().for_each(|job| job(&mut line));
    })?;
    Ok(Rc::new(Remote(sender)))
}

impl Remote {
    fn attempt<T: Send + 'static>(
        &self,
        request: impl FnOnce(&mut dyn Connection) -> Result<T, Refusal> + Send + 'static,
    ) -> Attempt<T> {
        let (done, answer) = oneshot::channel();
        let job: Job = Box::new(|line| drop(done.send(line.attempt(request))));
        self.0.send(job).expect("the thread lasts as long as its sender");
        answer.map(|answer| answer.expect("the thread finishes its jobs")).boxed_local()
    }
}

impl Database for Remote {
    fn exchange(&self, seen: Position, commit: Option<Arc<Commit>>) -> Attempt<Outcome> {
        self.attempt(move |connection| connection.exchange(&seen, commit.as_deref()))
    }

    fn rows_after(&self, key: Vec<u8>) -> Attempt<Vec<Row>> {
        self.attempt(move |connection| connection.rows_after(&key))
    }
}
