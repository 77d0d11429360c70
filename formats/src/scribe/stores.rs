//! The stores that a configuration declares.

use std::cell::RefCell;
use std::time::Duration;

use toml::de::DeTable;

use super::bucket::{Picker, Spread};
use super::conf::Block;
use super::files::{FileStore, Framing, Rotation};
use super::scope::{Dialect, Result, Scope};
use crate::config::{Address, ConfigError};

const SECOND: Duration = Duration::from_secs(1);
const BUCKETS_MAX: u64 = 4096;
const TYPES: &str = "file, buffer, network, bucket, thriftfile, null, multi, category, multifile, thriftmultifile or builtin";
/// What `[logs]` shares with the top level of a `scribe.conf`.
const TOML_GLOBALS: [&str; 6] = [
    "store",
    "max_msg_per_second",
    "max_queue_size",
    "max_conn",
    "check_interval",
    "new_thread_per_category",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stores {
    pub(super) rules: Vec<Rule>,
    pub port: Option<u16>,
    pub messages_per_second_max: Option<u64>,
    /// The backlog at which a store with no buffer refuses senders.
    pub(super) queue_bytes_max: Option<u64>,
    pub connections_max: Option<u64>,
    pub check_interval: Duration,
    pub warnings: Vec<ConfigError>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Rule {
    /// Exact names, prefixes with their star, and `default`.
    pub patterns: Vec<String>,
    /// The name that files take unless they are cloned or named.
    pub label: String,
    pub is_shared: bool,
    pub is_template: bool,
    pub batching: Batching,
    pub store: Store,
}

/// A store writes once it has `bytes`, or a message has waited for `interval`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batching {
    pub bytes: u64,
    pub interval: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Store {
    Builtin,
    Null,
    File(FileStore),
    Network(NetworkStore),
    Buffer { primary: Box<Self>, secondary: Secondary, retry_max: Duration },
    Bucket(Picker, Vec<Self>),
    Multi(Vec<Self>),
    Category(Box<Self>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Secondary {
    None,
    /// Where Scribe would have spooled.
    Spool(FileStore),
    /// Takes what the primary cannot, for good.
    Fallback(Box<Store>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkStore {
    pub servers: Vec<Address>,
    /// Otherwise the first is preferred.
    pub is_shuffled: bool,
    pub timeout: Duration,
    /// A failure does not show in fb303's status.
    pub is_quiet: bool,
}

impl Default for Stores {
    fn default() -> Self {
        Self {
            rules: Vec::new(),
            port: None,
            messages_per_second_max: None,
            queue_bytes_max: None,
            connections_max: None,
            check_interval: 5 * SECOND,
            warnings: Vec::new(),
        }
    }
}

impl Stores {
    pub fn parse_scribe_conf(text: &str) -> Result<Self> {
        let mut warnings = Vec::new();
        Self::read(&Block::parse(text, &mut warnings)?, Dialect::Scribe, warnings)
    }

    /// Reads the stores in the `[logs]` table of a file that is known to be TOML.
    pub(crate) fn parse_toml(text: &str) -> Result<Self> {
        let (file, _) = DeTable::parse_recoverable(text);
        let Some(logs) = file.get_ref().get("logs").and_then(|logs| logs.get_ref().as_table())
        else {
            return Ok(Self::default());
        };
        let logs = logs
            .clone()
            .into_iter()
            .filter(|(name, _)| TOML_GLOBALS.contains(&&**name.get_ref()))
            .collect();
        let line_ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
        Self::read(&Block::from_toml("", 0, &logs, &line_ends), Dialect::Toml, Vec::new())
    }

    pub fn has_rules(&self) -> bool {
        !self.rules.is_empty()
    }

    fn read(block: &Block, dialect: Dialect, warnings: Vec<ConfigError>) -> Result<Self> {
        let (warnings, known) = (&RefCell::new(warnings), RefCell::default());
        let top = Scope { block, kind: "", outer: None, dialect, warnings, known };
        let clones = top.flag("new_thread_per_category", true)?;
        top.without_effect(&["num_thrift_server_threads"], "every core serves senders");
        let port = top.number("port")?.map(u16::try_from).transpose();
        let interval = top.time("check_interval", SECOND)?.unwrap_or(5 * SECOND);
        let mut stores = Self {
            port: port.map_err(|_| top.error("port", "a port is at most 65535"))?,
            messages_per_second_max: top.number("max_msg_per_second")?.filter(|&max| max > 0),
            queue_bytes_max: top.size("max_queue_size")?,
            connections_max: top.number("max_conn")?.filter(|&max| max > 0),
            check_interval: if interval.is_zero() { SECOND } else { interval },
            rules: block
                .blocks
                .iter()
                .map(|it| read_rule(&top, it, clones))
                .collect::<Result<_>>()?,
            warnings: Vec::new(),
        };
        top.finish()?;
        stores.warnings = warnings.take();
        stores.warnings.sort_by(|a, b| (a.line, &a.message).cmp(&(b.line, &b.message)));
        stores.warnings.dedup();
        Ok(stores)
    }
}

fn read_rule(top: &Scope<'_>, block: &Block, clones: bool) -> Result<Rule> {
    block.is_used.set(true);
    let text = |name| block.key(name).map(|key| key.value.as_str()).filter(|it| !it.is_empty());
    let (one, list) = (text("category"), text("categories"));
    let Some(label) = list.or(one) else {
        return Err(ConfigError::new(block.line, "a store needs `category` or `categories`"));
    };
    let patterns = one.into_iter().chain(list.into_iter().flat_map(str::split_whitespace));
    let is_shared = list.is_some() || label == "default" || label.ends_with('*');
    within(top, block, |scope| {
        scope.known.borrow_mut().extend(["category", "categories"]);
        if !scope.flag("must_succeed", true)? {
            scope.without_effect(&["must_succeed"], "an acknowledged message is never dropped");
        }
        let usual = if scope.dialect == Dialect::Toml { SECOND / 50 } else { SECOND };
        let interval = scope.time("max_write_interval", SECOND)?.filter(|it| !it.is_zero());
        Ok(Rule {
            patterns: patterns.map(String::from).collect(),
            label: label.strip_suffix('*').unwrap_or(label).into(),
            is_shared,
            is_template: is_shared && clones,
            batching: Batching {
                bytes: scope.size("target_write_size")?.unwrap_or(16384),
                interval: interval.unwrap_or(usual),
            },
            store: read_store(scope)?,
        })
    })
}

/// Runs `read` in the scope of the store that `block` declares.
fn within<T>(
    outer: &Scope<'_>,
    block: &Block,
    read: impl FnOnce(&Scope<'_>) -> Result<T>,
) -> Result<T> {
    let Some(kind) = block.key("type").map(|key| key.value.to_ascii_lowercase()) else {
        return Err(ConfigError::new(block.line, format!("a store needs a `type`: {TYPES}")));
    };
    let scope = outer.inner(block, &kind);
    let read = read(&scope)?;
    scope.finish().map(|()| read)
}

fn read_child(outer: &Scope<'_>, block: &Block) -> Result<Store> {
    within(outer, block, |scope| {
        let keys = ["target_write_size", "max_write_interval", "must_succeed"];
        for key in keys.iter().filter_map(|name| block.key(name)) {
            scope.warn(key.line, format!("`{}` has no effect inside another store", key.name));
        }
        read_store(scope)
    })
}

fn needed_child(scope: &Scope<'_>, name: &str) -> Result<Store> {
    let missing = || format!("this {} store needs a block named `{name}`", scope.kind);
    let block = scope.block.block(name);
    read_child(scope, block.ok_or_else(|| ConfigError::new(scope.block.line, missing()))?)
}

fn read_store(scope: &Scope<'_>) -> Result<Store> {
    Ok(match scope.kind {
        "builtin" => Store::Builtin,
        "null" => Store::Null,
        "file" | "thriftfile" => Store::File(read_file(scope)?),
        "multifile" | "thriftmultifile" => Store::Category(Store::File(read_file(scope)?).into()),
        "category" => Store::Category(needed_child(scope, "model")?.into()),
        "network" => Store::Network(read_network(scope)?),
        "buffer" => read_buffer(scope)?,
        "bucket" => read_bucket(scope)?,
        "multi" => read_multi(scope)?,
        kind => return Err(scope.error("type", format!("`{kind}` is not a store type: {TYPES}"))),
    })
}

fn read_file(scope: &Scope<'_>) -> Result<FileStore> {
    if let Some(kind) = scope.text("fs_type").filter(|kind| !kind.eq_ignore_ascii_case("std")) {
        let cause = format!("`fs_type={kind}` is not supported: mount it, and use `fs_type=std`");
        return Err(scope.error("fs_type", cause));
    }
    scope.without_effect(
        &["max_write_size", "flush_frequency_ms", "msg_buffer_size"],
        "each batch is written and synced whole",
    );
    let chunk_bytes = scope.size("chunk_size")?.filter(|&bytes| bytes > 0);
    if chunk_bytes.is_some_and(|bytes| bytes > 256 << 20) {
        return Err(scope.error("chunk_size", "`chunk_size` can be at most 256 MiB"));
    }
    let is_thrift = scope.kind.starts_with("thrift");
    let framing = if !is_thrift {
        let adds_newline = scope.numeric_flag("add_newlines")?;
        Framing::Plain {
            adds_newline,
            has_category: scope.flag("write_category", false)?,
            chunk_bytes,
        }
    } else if scope.numeric_flag("use_simple_file")? {
        Framing::BARE
    } else {
        Framing::Thrift { chunk_bytes: chunk_bytes.unwrap_or(16 << 20) }
    };
    if is_thrift {
        let keys = ["add_newlines", "write_category", "write_meta", "rotate_on_reopen"];
        scope.without_effect(&keys, "a thriftfile store has its own framing and files");
    }
    let path = scope.text("file_path").unwrap_or("/tmp");
    if path.starts_with("hdfs://") {
        return Err(scope.error("file_path", "`hdfs://` paths are not supported: mount it"));
    }
    Ok(FileStore {
        root: path.into(),
        path: path.into(),
        sub_directory: scope.text("sub_directory").map(String::from),
        uses_host_name: scope.flag("use_hostname_sub_directory", false)?,
        base: scope.text("base_filename").map(String::from),
        has_link: scope.flag("create_symlink", true)?,
        link_base: scope.text("base_symlink_name").map(String::from),
        bytes_max: Some(scope.size("max_size")?.unwrap_or(1_000_000_000)).filter(|&max| max > 0),
        rotation: read_rotation(scope)?,
        rotates_on_open: is_thrift || scope.flag("rotate_on_reopen", false)?,
        writes_meta: !is_thrift && scope.flag("write_meta", false)?,
        writes_stats: scope.flag("write_stats", false)?,
        framing,
    })
}

fn read_rotation(scope: &Scope<'_>) -> Result<Rotation> {
    let at_most = |name, default: u64, max: u64| match scope.number(name)?.unwrap_or(default) {
        number if number <= max => Ok(number as i8),
        _ => Err(scope.error(name, format!("`{name}` can be at most {max}"))),
    };
    let (hour, minute) = (at_most("rotate_hour", 1, 23)?, at_most("rotate_minute", 15, 59)?);
    let Some(key) = scope.key("rotate_period") else { return Ok(Rotation::Never) };
    let period = key.value.to_ascii_lowercase();
    let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 86400), ('w', 7 * 86400)];
    let with_unit = units.iter().find_map(|&(unit, each)| Some((period.strip_suffix(unit)?, each)));
    let (count, each) = with_unit.unwrap_or((&period, 1));
    Ok(match (period.as_str(), count.trim().parse::<u32>()) {
        ("never", _) => Rotation::Never,
        ("hourly", _) => Rotation::Hourly { minute },
        ("daily", _) => Rotation::Daily { hour, minute },
        (_, Ok(count @ 1..)) => Rotation::Every(Duration::from_secs(u64::from(count) * each)),
        _ => {
            let cause = format!("`{period}` is not never, hourly, daily, or a period such as 10m");
            scope.doubt(key.line, &cause, "it counts as never")?;
            Rotation::Never
        }
    })
}

fn read_network(scope: &Scope<'_>) -> Result<NetworkStore> {
    let lookups = ["smc_service", "dynamic_config_type"];
    scope.refuse(&lookups, "list the servers in `servers` instead")?;
    let lookup_options = ["service_options", "service_cache_timeout", "bucket_id"];
    scope.without_effect(&lookup_options, "servers are not looked up");
    if !scope.flag("use_conn_pool", true)? {
        scope.without_effect(&["use_conn_pool"], "connections are always pooled");
    }
    let (port, list_port) = (scope.number("remote_port")?, scope.number("list_default_port")?);
    let mut given = [("servers", None), ("service_list", list_port), ("remote_host", port)]
        .map(|(name, port)| Some((name, scope.text(name)?, port)))
        .into_iter();
    let Some((name, list, port)) = given.find_map(|given| given) else {
        let cause = "a network store needs `remote_host`, `service_list` or `servers`";
        return Err(scope.error("remote_host", cause));
    };
    let address = |item: &str| match (item.parse::<std::net::Ipv6Addr>(), port) {
        (Ok(_), Some(port)) => format!("[{item}]:{port}").parse(),
        _ if item.contains(':') => item.parse(),
        (_, Some(port)) => format!("{item}:{port}").parse(),
        (_, None) => Err(format!("`{item}` has no port")),
    };
    let servers = list.split([' ', '\t', ',']).filter(|item| !item.is_empty()).map(address);
    let servers: Vec<_> =
        servers.collect::<std::result::Result<_, _>>().map_err(|why| scope.error(name, why))?;
    if servers.is_empty() {
        return Err(scope.error(name, format!("`{name}` names no server")));
    }
    let timeout = scope.time("timeout", SECOND / 1000)?.filter(|time| !time.is_zero());
    Ok(NetworkStore {
        servers,
        is_shuffled: name == "service_list",
        timeout: timeout.unwrap_or(5 * SECOND),
        is_quiet: scope.flag("ignore_network_error", false)?,
    })
}

fn read_buffer(scope: &Scope<'_>) -> Result<Store> {
    scope.without_effect(
        &["buffer_send_rate", "flush_streaming", "buffer_bypass_max_ratio"],
        "a backlog is sent in order, as fast as it is taken",
    );
    scope.without_effect(
        &["retry_interval_range", "min_retry_interval", "max_random_offset"],
        "retries start after 0.1 s and slow down to the longest interval, with jitter",
    );
    let fixed = scope.time("retry_interval", SECOND)?;
    let adaptive = scope.time("max_retry_interval", SECOND)?;
    let retry_max = match scope.flag("adaptive_backoff", false)? {
        true => adaptive.unwrap_or(100 * SECOND),
        false => fixed.unwrap_or(300 * SECOND),
    };
    let primary = Box::new(needed_child(scope, "primary")?);
    let (is_replayed, block) = (scope.flag("replay_buffer", true)?, scope.block.block("secondary"));
    let line = block.map_or(scope.block.line, |block| block.line);
    let secondary = match block.map(|block| read_child(scope, block)).transpose()? {
        None if is_replayed => Secondary::None,
        None => return needed_child(scope, "secondary"),
        Some(store) if !is_replayed => {
            if !store.is_single() || primary.has_builtin() {
                let cause = "with `replay_buffer=no`, the secondary must be one file, network or null store, and the primary cannot be builtin";
                return Err(ConfigError::new(line, cause));
            }
            Secondary::Fallback(store.into())
        }
        Some(Store::File(file)) => {
            scope.warn(line, "a backlog waits in the data folder; files that Scribe left in this store are replayed, and none is added");
            Secondary::Spool(file)
        }
        Some(Store::Null) => {
            scope.warn(line, "a backlog waits in the data folder, and is not dropped");
            Secondary::None
        }
        Some(_) => {
            let cause = "a secondary that is replayed must be a file or null store";
            return Err(ConfigError::new(line, cause));
        }
    };
    Ok(Store::Buffer { primary, secondary, retry_max })
}

fn read_bucket(scope: &Scope<'_>) -> Result<Store> {
    let Some(count @ 1..=BUCKETS_MAX) = scope.number("num_buckets")? else {
        let cause = format!("a bucket store needs `num_buckets`, from 1 to {BUCKETS_MAX}");
        return Err(scope.error("num_buckets", cause));
    };
    let range = scope.number("bucket_range")?.unwrap_or(0);
    let spread = match scope.text("bucket_type").map(str::to_ascii_lowercase).as_deref() {
        Some("key_hash") => Spread::KeyHash,
        Some("key_modulo") => Spread::KeyModulo,
        Some("key_range") => Spread::KeyRange(range),
        Some("random") => Spread::Random,
        Some("context_log") | None => Spread::ContextLog,
        Some(other) => {
            let line = scope.error("bucket_type", "").line;
            scope.doubt(line, &format!("`{other}` is not a bucket type"), "context_log is used")?;
            Spread::ContextLog
        }
    };
    let delimiter = match scope.number("delimiter")?.unwrap_or(58) {
        byte @ 1..=255 => byte as u8,
        _ => {
            let line = scope.error("delimiter", "").line;
            scope.doubt(line, "`delimiter` is a byte value from 1 to 255", "58 (`:`) is used")?;
            b':'
        }
    };
    let removes_key = scope.flag("remove_key", false)?;
    if removes_key && spread == Spread::ContextLog {
        return Err(scope.error("remove_key", "`remove_key` cannot be used with context_log"));
    }
    let picker = Picker { spread, count: count as u32, delimiter, removes_key };
    let buckets = match scope.block.block("bucket") {
        Some(template) => buckets_like(scope, template, count)?,
        None => {
            let keys = ["bucket_subdir", "bucket_offset", "failure_bucket"];
            scope.refuse(&keys, "it needs one `bucket` block as a template")?;
            let child = |number| needed_child(scope, &format!("bucket{number}"));
            (0..=count).map(child).collect::<Result<_>>()?
        }
    };
    if buckets.iter().any(Store::has_builtin) {
        return Err(scope.error("type", "a builtin store takes whole categories, not buckets"));
    }
    Ok(Store::Bucket(picker, buckets))
}

fn buckets_like(scope: &Scope<'_>, template: &Block, count: u64) -> Result<Vec<Store>> {
    let (Store::File(file), Some(prefix)) =
        (read_child(scope, template)?, scope.text("bucket_subdir"))
    else {
        let cause = "a `bucket` template is a file or thriftfile store, and needs `bucket_subdir`";
        return Err(ConfigError::new(template.line, cause));
    };
    let (offset, failed) = (scope.number("bucket_offset")?, scope.text("failure_bucket"));
    let bucket = |number: u64| {
        let folder = match failed {
            Some(name) if number == 0 => name.into(),
            _ => format!("{prefix}{:03}", number.saturating_add(offset.unwrap_or(0))),
        };
        let path = file.path.join(folder.trim_start_matches('/'));
        Store::File(FileStore { path, ..file.clone() })
    };
    Ok((0..=count).map(bucket).collect())
}

fn read_multi(scope: &Scope<'_>) -> Result<Store> {
    if scope.text("report_success").is_some_and(|which| !which.eq_ignore_ascii_case("all")) {
        scope.without_effect(&["report_success"], "each store gets every message, at its own pace");
    }
    let block = |number: usize| scope.block.block(&format!("store{number}"));
    let blocks = (usize::from(block(0).is_none())..).map_while(block);
    match blocks.map(|block| read_child(scope, block)).collect::<Result<Vec<_>>>()? {
        stores if stores.is_empty() => needed_child(scope, "store0"),
        stores => Ok(Store::Multi(stores)),
    }
}

impl Store {
    pub(super) fn children(&self) -> &[Self] {
        match self {
            Self::Buffer { primary: inner, .. } | Self::Category(inner) => {
                std::slice::from_ref(inner)
            }
            Self::Bucket(_, stores) | Self::Multi(stores) => stores,
            _ => &[],
        }
    }

    fn has_builtin(&self) -> bool {
        *self == Self::Builtin || self.children().iter().any(Self::has_builtin)
    }

    /// Whether all its messages go to one place at a time.
    fn is_single(&self) -> bool {
        !matches!(self, Self::Builtin | Self::Bucket(..) | Self::Multi(_))
            && self.children().iter().all(Self::is_single)
    }
}
