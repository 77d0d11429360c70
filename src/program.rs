//! What `serve` and `run` hand to Lua: the steps to take, and the defaults of `box.cfg`.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::ensure;
use roundhouse_formats::config::{Config, CoreList, Size, Time};
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::tuple;
use roundhouse_io::{executor, process};
use roundhouse_server::Options;

#[derive(Default)]
pub struct Program {
    defaults: BTreeMap<&'static str, Value>,
    fixed: Vec<&'static str>,
    steps: Vec<Value>,
    arguments: Vec<Value>,
    script_at: usize,
}

pub fn bytes(text: impl AsRef<OsStr>) -> Value {
    text.as_ref().as_bytes().into()
}

impl Program {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let memory_bytes = match config.memory {
            Some(Size(bytes)) => bytes,
            None => process::memory_bytes()? / 4 * 3,
        };
        let defaults = BTreeMap::from([
            ("memtx_memory", (memory_bytes as f64).into()),
            ("memtx_max_tuple_size", config.max_tuple_size.0.into()),
            (
                "wal_mode",
                format!("{:?}", config.wal_mode.unwrap_or_default()).to_lowercase().into(),
            ),
            ("checkpoint_interval", config.snapshot.interval.0.as_secs_f64().into()),
            ("lua_time_limit", config.lua.time_limit.0.as_secs_f64().into()),
            ("lua_memory", (config.lua.memory.0 as f64).into()),
        ]);
        Ok(Self { defaults, arguments: vec![bytes(std::env::current_exe()?)], ..Self::default() })
    }

    pub fn set_default(&mut self, option: &'static str, value: impl AsRef<OsStr>) {
        self.defaults.insert(option, bytes(value));
    }

    /// Keeps `box.cfg` from changing an option.
    pub fn fix(&mut self, option: &'static str) {
        self.fixed.push(option);
    }

    pub fn add_step(&mut self, kind: &str, argument: impl AsRef<OsStr>) {
        self.steps.push(tuple![kind, bytes(argument)]);
    }

    pub fn set_arguments(&mut self, script: &OsStr, arguments: &[OsString]) {
        self.script_at = self.arguments.len();
        self.arguments.push(bytes(script));
        self.arguments.extend(arguments.iter().map(bytes));
    }

    /// The options of a script, which `serve` adds to.
    pub fn into_options(self, config: Config) -> anyhow::Result<Options> {
        let admin_password = std::env::var_os("ROUNDHOUSE_ADMIN_PASSWORD")
            .map(|password| password.into_string().unwrap_or_default());
        ensure!(
            admin_password.as_deref() != Some(""),
            "ROUNDHOUSE_ADMIN_PASSWORD is empty, or is not UTF-8"
        );
        let defaults = self.defaults.into_iter().map(|(name, value)| (name.into(), value));
        let program = Value::Map(vec![
            ("defaults".into(), Value::Map(defaults.collect())),
            ("fixed".into(), self.fixed.into_iter().collect()),
            ("steps".into(), self.steps.into()),
            ("arguments".into(), self.arguments.into()),
            ("script_at".into(), self.script_at.into()),
        ]);
        let delay = config.wal_fsync_delay.map(|Time(delay)| delay);
        Ok(Options {
            program,
            is_service: false,
            logs: None,
            replication: None,
            fronts: Vec::new(),
            alerts: config.alerts,
            cpus: config.cores.map_or_else(executor::allowed_cpus, |CoreList(cpus)| Ok(cpus))?,
            listen_tls: Vec::new(),
            http: Vec::new(),
            http_tls: Vec::new(),
            http_hosts: config.http_hosts,
            mounts: config.mount,
            connections_max: config.max_connections,
            wal_fsync_delay: delay.filter(|delay| !delay.is_zero()),
            snapshot_log_bytes: config.snapshot.wal_size.0,
            declarations: config.declarations,
            admin_password,
        })
    }
}
