//! The options with which a command reaches a running server.

use std::path::PathBuf;

use anyhow::{Context, Result};
use roundhouse_formats::msgpack::Value;
use roundhouse_io::client::Client;
use roundhouse_loadgen::Endpoint;
use roundhouse_server::ADMIN_SOCKET;

use crate::serve::DEFAULT_DATA;

#[derive(clap::Args)]
pub struct Target {
    /// The data folder of a server on this machine [default: $ROUNDHOUSE_DATA, or ./roundhouse-data]
    #[arg(long, value_name = "DIR", conflicts_with_all = ["server", "password_file"])]
    data: Option<PathBuf>,
    /// Any other server; the password may be in ROUNDHOUSE_PASSWORD
    #[arg(long, value_name = "USER[:PASSWORD]@HOST:PORT")]
    server: Option<String>,
    /// A file whose first line is the password for --server
    #[arg(long, value_name = "FILE", requires = "server")]
    password_file: Option<PathBuf>,
}

impl Target {
    /// Whether the server shares this machine's files.
    pub fn is_local(&self) -> bool {
        self.server.is_none()
    }

    /// A connection that is logged in.
    pub fn connect(&self) -> Result<Client> {
        if let Some(server) = &self.server {
            return Endpoint::parse(server, &self.password()?).connect();
        }
        let data = self.data.clone().or_else(|| Some(std::env::var_os("ROUNDHOUSE_DATA")?.into()));
        let socket = data.unwrap_or_else(|| DEFAULT_DATA.into()).join(ADMIN_SOCKET);
        Client::connect_unix(&socket).with_context(|| {
            format!(
                "no server answers at {} (name another with --data or --server)",
                socket.display()
            )
        })
    }

    /// Calls a function that returns one value.
    pub fn call(&self, function: &str, arguments: &Value) -> Result<Value> {
        self.connect()?.call(function, arguments)?.pop().context("the server's reply is empty")
    }

    fn password(&self) -> Result<String> {
        let Some(path) = &self.password_file else {
            return Ok(std::env::var("ROUNDHOUSE_PASSWORD").unwrap_or_default());
        };
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let password = text.trim_start_matches('\u{feff}').lines().find(|line| !line.is_empty());
        Ok(password.with_context(|| format!("{} holds no password", path.display()))?.into())
    }
}
