//! The rows and the journal as tables of MySQL, MariaDB or TiDB. A third table's one row is the
//! journal's end, which every commit locks first.

use std::fmt;

use mysql::prelude::Queryable;
use mysql::{Conn, Error, OptsBuilder, SslOpts};

use super::{
    ANSWER_TIME_MAX, COMMITS_KEPT, COMMITS_PER_PAGE, Commit, Connection, Login, Outcome, Position,
    ROWS_PER_PAGE, Refusal, Row,
};

/// Access to the database, the server or a table is denied, or the database is unknown.
const MISTAKES: [u16; 4] = [1044, 1045, 1142, 1049];
const NO_SUCH_TABLE: u16 = 1146;
const NULL_REFUSED: u16 = 1048;

pub struct Server {
    connection: Conn,
    name: String,
}

fn code<T>(outcome: &Result<T, Error>) -> Option<u16> {
    if let Err(Error::MySqlError(error)) = outcome { Some(error.code) } else { None }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::MySqlError(it) if MISTAKES.contains(&it.code) => Self::Denied(it.message),
            other => Self::Failed(other.to_string()),
        }
    }
}

/// A literal that no setting can make mean anything else.
struct Hex<'a>(&'a [u8]);

impl fmt::Display for Hex<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digit = |bits: u8| char::from(b"0123456789abcdef"[usize::from(bits & 15)]);
        write!(
            out,
            "x'{}'",
            String::from_iter(self.0.iter().flat_map(|&it| [digit(it >> 4), digit(it)]))
        )
    }
}

impl Server {
    pub fn connect(Login { url, name, authorities }: &Login, host: &str) -> Result<Self, Refusal> {
        let (host, port) = host.rsplit_once(':').expect("an address has been given a port");
        crate::tls::install_provider();
        let options = OptsBuilder::new()
            .ip_or_hostname(Some(host.trim_matches(['[', ']'])))
            .tcp_port(port.parse().expect("the port has been checked"))
            .user(Some(&url.user))
            .pass(Some(&url.password.0))
            .db_name(Some(&url.database))
            .ssl_opts(
                authorities.clone().map(|path| SslOpts::default().with_root_cert_path(Some(path))),
            )
            .prefer_socket(false)
            .tcp_connect_timeout(Some(ANSWER_TIME_MAX))
            .read_timeout(Some(ANSWER_TIME_MAX))
            .write_timeout(Some(ANSWER_TIME_MAX));
        let mut server = Self { connection: Conn::new(options)?, name: name.clone() };
        // A client that stops between a refused commit and its rollback holds up the others until
        // the server hangs up on it.
        server
            .run("SET SESSION sql_mode = 'STRICT_ALL_TABLES', autocommit = 1, wait_timeout = 10")?;
        match server.connection.query_first::<u64, _>(format!("SELECT number FROM `{name}_end`")) {
            missing if matches!(missing, Ok(None)) || code(&missing) == Some(NO_SUCH_TABLE) => {
                server.make_tables()?
            }
            found => drop(found?),
        }
        Ok(server)
    }

    /// Runs statements up to the first that fails.
    fn run(&mut self, statements: &str) -> Result<(), Error> {
        let mut results = self.connection.query_iter(statements)?;
        while let Some(mut result) = results.iter() {
            result.try_for_each(|row| row.map(drop))?;
        }
        Ok(())
    }

    fn make_tables(&mut self) -> Result<(), Error> {
        let name = self.name.clone();
        let tables = [
            ("rows", "name VARBINARY(300) PRIMARY KEY, value MEDIUMBLOB NOT NULL"),
            (
                "journal",
                "number BIGINT PRIMARY KEY, tag VARBINARY(16) NOT NULL, record MEDIUMBLOB NOT NULL",
            ),
            ("end", "id INT PRIMARY KEY, number BIGINT NOT NULL, tag VARBINARY(16) NOT NULL"),
        ];
        for (table, columns) in tables {
            self.run(&format!(
                "CREATE TABLE IF NOT EXISTS `{name}_{table}` ({columns}) ENGINE = InnoDB"
            ))?;
        }
        self.run(&format!("INSERT IGNORE INTO `{name}_end` VALUES (0, 0, '')"))
    }

    /// One round trip. If the journal has gone on, the first statement fails, and stops the rest.
    fn commit(&mut self, seen: &Position, commit: &Commit) -> Result<(), Error> {
        let (name, number) = (&self.name, seen.number + 1);
        let (old_tag, tag, record) = (Hex(&seen.tag), Hex(&commit.tag), Hex(&commit.record));
        let mut text = format!(
            "BEGIN; UPDATE `{name}_end` SET tag = IF(tag = {old_tag}, {tag}, NULL), number = {number} WHERE id = 0; \
             INSERT INTO `{name}_journal` VALUES ({number}, {tag}, {record}); "
        );
        if number > COMMITS_KEPT {
            text +=
                &format!("DELETE FROM `{name}_journal` WHERE number = {}; ", number - COMMITS_KEPT);
        }
        if !commit.puts.is_empty() {
            let rows =
                commit.puts.iter().map(|(key, value)| format!("({}, {})", Hex(key), Hex(value)));
            text +=
                &format!("REPLACE INTO `{name}_rows` VALUES {}; ", Vec::from_iter(rows).join(", "));
        }
        if !commit.deletions.is_empty() {
            let keys = Vec::from_iter(commit.deletions.iter().map(|key| Hex(key).to_string()));
            text += &format!("DELETE FROM `{name}_rows` WHERE name IN ({}); ", keys.join(", "));
        }
        self.run(&(text + "COMMIT"))
    }
}

impl Connection for Server {
    fn exchange(&mut self, seen: &Position, commit: Option<&Commit>) -> Result<Outcome, Refusal> {
        match commit.map(|commit| self.commit(seen, commit)) {
            Some(refused) if code(&refused) == Some(NULL_REFUSED) => self.run("ROLLBACK")?,
            Some(outcome) => return Ok(outcome.map(|()| Outcome::Committed)?),
            None => {}
        }
        let name = &self.name;
        let query = format!(
            "SELECT number, tag, NULL FROM `{name}_end` UNION ALL \
             SELECT number, tag, record FROM `{name}_journal` WHERE number > ? AND number <= ?"
        );
        let rows: Vec<(u64, Vec<u8>, Option<Vec<u8>>)> =
            self.connection.exec(query, (seen.number, seen.number + COMMITS_PER_PAGE))?;
        let (mut newest, mut following) = (Position::default(), Vec::new());
        for (number, tag, record) in rows {
            match record {
                Some(record) => following.push((Position { number, tag }, record)),
                None => newest = Position { number, tag },
            }
        }
        following.sort_by_key(|(position, _)| position.number);
        Ok(Outcome::Found { newest, following })
    }

    fn rows_after(&mut self, key: &[u8]) -> Result<Vec<Row>, Refusal> {
        let (name, key) = (&self.name, Hex(key));
        let query = format!(
            "SELECT name, value FROM `{name}_rows` WHERE name > {key} ORDER BY name LIMIT {ROWS_PER_PAGE}"
        );
        Ok(self.connection.query(query)?)
    }
}
