//! The address of the database that holds a shared volume's metadata.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Roundhouse,
    Mysql,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Password(pub String);

impl fmt::Debug for Password {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("...")
    }
}

/// It is shown without its password.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct DatabaseUrl {
    pub engine: Engine,
    pub user: String,
    pub password: Password,
    /// At least one `HOST:PORT`.
    pub hosts: Vec<String>,
    /// Only MySQL has one.
    pub database: String,
}

impl DatabaseUrl {
    fn read(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://")?;
        let (engine, usual_port) = match scheme.to_ascii_lowercase().as_str() {
            "roundhouse" => (Engine::Roundhouse, 3301),
            "mysql" => (Engine::Mysql, 3306),
            _ => return None,
        };
        let (login, place) = rest.rsplit_once('@')?;
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (hosts, database) = place.split_once('/').unwrap_or((place, ""));
        let with_port = |host: &str| {
            let host = host.trim();
            let (name, port) = match host.rsplit_once(':').filter(|_| !host.ends_with(']')) {
                Some((name, port)) => (name, port.parse::<u16>().ok()?),
                None => (host, usual_port),
            };
            (!name.is_empty()).then(|| format!("{name}:{port}"))
        };
        let hosts = hosts.split(',').map(with_port).collect::<Option<_>>()?;
        let is_whole = !user.is_empty() && database.is_empty() == (engine == Engine::Roundhouse);
        let (user, password, database) =
            (user.into(), Password(password.into()), database.to_owned());
        (is_whole && !database.contains(['/', '?'])).then_some(Self {
            engine,
            user,
            password,
            hosts,
            database,
        })
    }
}

impl FromStr for DatabaseUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::read(text).ok_or_else(|| {
            "a database is roundhouse://USER@HOST:PORT or mysql://USER@HOST:PORT/DATABASE; the \
             password goes in ROUNDHOUSE_META_PASSWORD"
                .into()
        })
    }
}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (user, hosts) = (&self.user, self.hosts.join(","));
        match self.engine {
            Engine::Roundhouse => write!(out, "roundhouse://{user}@{hosts}"),
            Engine::Mysql => write!(out, "mysql://{user}@{hosts}/{}", self.database),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_gets_its_ports_and_never_shows_its_password() {
        let url: DatabaseUrl =
            " MySQL://files:p@ss/:word@db, [::1],[::2]:4000/cold ".parse().unwrap();
        assert_eq!(url.password.0, "p@ss/:word");
        assert_eq!(url.to_string(), "mysql://files@db:3306,[::1]:3306,[::2]:4000/cold");
        assert!(!format!("{url:?}").contains("p@ss"));
        let bad = [
            "db:3301",
            "redis://a@db",
            "mysql://a@db",
            "roundhouse://db",
            "roundhouse://a@db/x",
            "roundhouse://a@db:x",
            "mysql://a@db/x?tls=1",
        ];
        assert!(bad.iter().all(|text| text.parse::<DatabaseUrl>().is_err()));
    }
}
