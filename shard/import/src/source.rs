//! Reading from the Tarantool.

use std::time::Duration;

use anyhow::Result;
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::replication::{self, Row, Vclock};
use roundhouse_formats::iproto::reply::Reply;
use roundhouse_io::client::{Client, ClientError};

use crate::Connect;

/// An idle source sends a heartbeat every second, unless it was configured otherwise.
const SILENCE_MAX: Duration = Duration::from_secs(60);
/// Bad configuration (a relay that is not gone yet), no connection, timeout, system, loading.
const PASSING_CODES: [u32; 5] = [59, 77, 78, 115, 116];

/// A new connection on which `request` was sent.
pub fn ask(connect: Connect<'_>, request: &[u8]) -> Result<Client> {
    let mut source = connect()?;
    source.set_timeout(Some(SILENCE_MAX)).map_err(ClientError::from)?;
    source.send(request)?;
    Ok(source)
}

pub fn next_row(source: &mut Client) -> Result<Row<'_>, ClientError> {
    let frame = source.receive_frame()?;
    let row = Row::decode(frame)?;
    if row.kind & kind::ERROR != 0
        && let Some(error) = Reply::decode(frame)?.error()
    {
        return Err(error.into());
    }
    Ok(row)
}

pub fn present_vclock(connect: Connect<'_>) -> Result<Vclock> {
    Ok(next_row(&mut ask(connect, &replication::vote())?)?.ballot_vclock()?)
}

/// Whether connecting again may help.
pub fn may_pass(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(ClientError::Connection(_)) => true,
        Some(ClientError::Refused(error)) => PASSING_CODES.contains(&error.code().0),
        _ => false,
    }
}
