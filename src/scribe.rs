//! The options of `serve` for the log collector.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use roundhouse_formats::config::{Address, Addresses, Config, Networks};
use roundhouse_formats::scribe::Stores;
use roundhouse_server::{LogOptions, LogPort};

const DEFAULT_PORT: u16 = 1463;

#[derive(clap::Args)]
#[group(id = "scribe-options")]
pub struct Args {
    /// Where Scribe's protocol listens [default: 127.0.0.1:1463, or the port in --scribe-conf]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_SCRIBE")]
    scribe: Option<Addresses>,
    /// A scribe.conf whose stores take the log messages; SIGHUP reads it again
    #[arg(long, value_name = "FILE", env = "ROUNDHOUSE_SCRIBE_CONF")]
    scribe_conf: Option<PathBuf>,
    /// The networks that may use protocols with no login, such as 10.0.0.0/8 [default: only loopback]
    #[arg(long, value_name = "NETWORKS", env = "ROUNDHOUSE_ALLOW")]
    allow: Option<Networks>,
}

impl Args {
    /// `config` was read from `config_file`. Its `allow` is left as it is in force.
    pub fn resolve(self, config: &mut Config, config_file: Option<&Path>) -> Result<LogOptions> {
        let absolute = |path: Option<&Path>| path.map(std::path::absolute).transpose();
        let scribe_conf = absolute(self.scribe_conf.as_deref().or(config.scribe_conf.as_deref()))?;
        ensure!(
            scribe_conf.is_none() || config.logs.stores == Stores::default(),
            "log stores and their settings come from --scribe-conf or from [logs], not from both"
        );
        let config_file = absolute(config_file)?;
        let read_stores = move || read_stores(scribe_conf.as_deref(), config_file.as_deref());
        config.logs.stores = read_stores()?;
        config.allow = self.allow.or(config.allow.take());
        let allow = config.allow.clone().unwrap_or_default();
        // As in Scribe, the file's port is on every interface, once anyone else is allowed.
        let host = if config.logs.stores.port.is_some() && !allow.is_empty() {
            "0.0.0.0"
        } else {
            "127.0.0.1"
        };
        let usual =
            Address::Tcp(format!("{host}:{}", config.logs.stores.port.unwrap_or(DEFAULT_PORT)));
        let addresses = self.scribe.or(config.scribe.take()).map_or(vec![usual], |given| given.0);
        Ok(LogOptions {
            config: config.logs.clone(),
            ports: addresses.into_iter().map(|it| LogPort::scribe(it, allow.clone())).collect(),
            read_stores: Arc::new(move || read_stores().map_err(|error| format!("{error:#}"))),
            opened: Arc::default(),
        })
    }
}

fn read_stores(scribe_conf: Option<&Path>, config_file: Option<&Path>) -> Result<Stores> {
    let Some(path) = scribe_conf.or(config_file) else { return Ok(Stores::default()) };
    let read = || match scribe_conf {
        // Only comments are likely to be in another encoding, and they are skipped.
        Some(_) => Ok(Stores::parse_scribe_conf(&String::from_utf8_lossy(&std::fs::read(path)?))?),
        None => crate::serve::read_config(path).map(|config| config.logs.stores),
    };
    let stores = read().with_context(|| path.display().to_string())?;
    stores.warnings.iter().for_each(|warning| tracing::warn!("{}: {warning}", path.display()));
    Ok(stores)
}
