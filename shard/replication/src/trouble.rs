//! Why a dealing with another member failed.

use std::pin::pin;
use std::time::Duration;

use futures::future::{Either, select};
use roundhouse_io::folder::Setback;
use roundhouse_io::{Fault, Io};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Trouble {
    #[error("it does not answer")]
    Silence,
    /// The connection was refused or closed, which shows that its machine can be reached.
    #[error("{0}")]
    Gone(String),
    #[error("{0}")]
    Refused(String),
    #[error("it no longer has the log that this server lacks")]
    Trimmed,
    /// The process must stop.
    #[error(transparent)]
    Fatal(Fault),
}

pub(crate) type Outcome<T = ()> = Result<T, Trouble>;

pub(crate) fn refused<T>(cause: impl Into<String>) -> Outcome<T> {
    Err(Trouble::Refused(cause.into()))
}

impl From<std::io::Error> for Trouble {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof => {
                Self::Gone(error.to_string())
            }
            _ => Self::Refused(error.to_string()),
        }
    }
}

impl From<String> for Trouble {
    fn from(cause: String) -> Self {
        Self::Refused(cause)
    }
}

impl From<Fault> for Trouble {
    fn from(fault: Fault) -> Self {
        Self::Refused(fault.to_string())
    }
}

impl From<Setback> for Trouble {
    fn from(setback: Setback) -> Self {
        match setback {
            Setback::Harmless(fault) => fault.into(),
            Setback::Fatal(fault) => Self::Fatal(fault),
        }
    }
}

impl Trouble {
    /// The text, for a task that goes on after all but a fatal fault.
    pub fn survive(self) -> Result<String, Fault> {
        match self {
            Self::Fatal(fault) => Err(fault),
            other => Ok(other.to_string()),
        }
    }
}

pub(crate) async fn within<T>(
    io: &Io,
    time: Duration,
    work: impl Future<Output = Outcome<T>>,
) -> Outcome<T> {
    let mut work = pin!(work);
    // A timer cannot be cancelled, so none is made for what needs no wait.
    match select(&mut work, pin!(async { io.sleep(time).await })).await {
        Either::Left((outcome, _)) => outcome,
        Either::Right(_) => Err(Trouble::Silence),
    }
}

/// Waits, in a core's task, for something that is checked on every turn.
pub(crate) async fn until<T>(mut check: impl FnMut() -> Option<T>) -> T {
    std::future::poll_fn(|_| check().map_or(std::task::Poll::Pending, std::task::Poll::Ready)).await
}
