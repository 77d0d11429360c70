//! The rows and the journal as two spaces of a Roundhouse server.

use roundhouse_formats::msgpack::Value;
use roundhouse_formats::{Code, tuple};

use super::{
    ANSWER_TIME_MAX, COMMITS_KEPT, COMMITS_PER_PAGE, Commit, Connection, Login, Outcome, Position,
    ROWS_PER_PAGE, Refusal, Row,
};
use crate::client::{Client, ClientError};

pub struct Server {
    client: Client,
    function: String,
}

impl From<ClientError> for Refusal {
    fn from(error: ClientError) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Server {
    pub fn connect(Login { url, name, authorities }: &Login, host: &str) -> Result<Self, Refusal> {
        let denied = |error: &dyn std::error::Error| Refusal::Denied(error.to_string());
        let mut client = match authorities {
            None => Client::connect(host)?,
            Some(path) => Client::connect_tls(
                host,
                crate::tls::client(path, None).map_err(|it| denied(&it))?,
            )?,
        };
        client.set_timeout(Some(ANSWER_TIME_MAX)).map_err(ClientError::from)?;
        match client.login(&url.user, &url.password.0) {
            Err(ClientError::Refused(error)) => return Err(denied(&error)),
            outcome => outcome?,
        }
        Ok(Self { client, function: name.clone() })
    }

    fn call(&mut self, arguments: &Value) -> Result<Vec<Value>, Refusal> {
        match self.client.call(&self.function, arguments) {
            Err(ClientError::Refused(error)) if error.code() == Code::NO_SUCH_PROC => {
                let settings =
                    tuple![&*self.function, COMMITS_KEPT, COMMITS_PER_PAGE, ROWS_PER_PAGE];
                self.client.eval(include_str!("roundhouse.lua"), &settings)?;
                Ok(self.client.call(&self.function, arguments)?)
            }
            answer => Ok(answer?),
        }
    }
}

/// The items of a list of tuples, each as `read` takes it.
fn each<T>(list: &Value, read: impl Fn(&Value) -> Option<T>) -> Option<Vec<T>> {
    list.as_array()?.iter().map(read).collect()
}

fn bytes(value: &Value) -> Option<Vec<u8>> {
    value.as_slice().map(Vec::from)
}

fn position(tuple: &Value) -> Option<Position> {
    Some(Position { number: tuple[0].as_u64()?, tag: bytes(&tuple[1])? })
}

fn foreign() -> Refusal {
    Refusal::Denied("something else has the name of this volume's function or spaces".into())
}

impl Connection for Server {
    fn exchange(&mut self, seen: &Position, commit: Option<&Commit>) -> Result<Outcome, Refusal> {
        let mut arguments = vec![seen.number.into(), seen.tag[..].into()];
        if let Some(Commit { tag, record, puts, deletions }) = commit {
            let puts = puts.iter().map(|(key, value)| tuple![&key[..], &value[..]]).collect();
            let deletions = deletions.iter().map(|key| Value::from(&key[..])).collect();
            arguments.extend([
                tag[..].into(),
                record[..].into(),
                Value::Array(puts),
                Value::Array(deletions),
            ]);
        }
        let answer = self.call(&Value::Array(arguments))?;
        if answer.is_empty() {
            return Ok(Outcome::Committed);
        }
        let answer = Value::Array(answer);
        let following = each(&answer[2], |entry| position(entry).zip(bytes(&entry[2])));
        let (newest, following) = position(&answer).zip(following).ok_or_else(foreign)?;
        Ok(Outcome::Found { newest, following })
    }

    fn rows_after(&mut self, key: &[u8]) -> Result<Vec<Row>, Refusal> {
        let answer = Value::Array(self.call(&tuple![key])?);
        each(&answer[0], |row| bytes(&row[0]).zip(bytes(&row[1]))).ok_or_else(foreign)
    }
}
