//! The options of `serve` for memcached and for the 2011 protocol.

use anyhow::{Result, ensure};
use roundhouse_formats::config::{Addresses, Config, CoreList, ItemSpaces};
use roundhouse_formats::memcached::item::SPACES_MAX;
use roundhouse_io::executor;
use roundhouse_server::{Front, FrontPort};

const ITEM_SPACES_MIN: u32 = 16;
/// What an item's tuple takes beside its value, at most.
const ITEM_OVERHEAD_BYTES: u64 = 512;

#[derive(clap::Args)]
#[group(id = "fronts")]
pub struct Args {
    /// Where memcached's text and binary protocols listen [default: off]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_MEMCACHED")]
    memcached: Option<Addresses>,
    /// At the memory limit, drop little-used memcached items instead of refusing new ones
    #[arg(long, env = "ROUNDHOUSE_MEMCACHED_EVICT", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    memcached_evict: Option<bool>,
    /// Where the protocol of Tarantool 1.4 and 1.5 listens [default: off]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_LEGACY")]
    legacy: Option<Addresses>,
    /// The user whose rights its clients have [default: guest]
    #[arg(long, value_name = "NAME", env = "ROUNDHOUSE_LEGACY_USER")]
    legacy_user: Option<String>,
}

impl Args {
    /// Also declares the spaces for memcached's items.
    pub fn resolve(self, config: &mut Config) -> Result<Vec<FrontPort>> {
        let (file, allow) = (&config.memcached, config.allow.clone().unwrap_or_default());
        let ports = |flag: Option<Addresses>, file: &Option<Addresses>, front: Front| {
            let addresses = flag.or(file.clone()).into_iter().flat_map(|given| given.0);
            let port = |address| FrontPort { address, allow: allow.clone(), front: front.clone() };
            Vec::from_iter(addresses.map(port))
        };
        let value_bytes_max = file.max_item_size.0;
        let mut all =
            ports(self.memcached, &file.listen, Front::memcached(value_bytes_max as usize));
        if all.is_empty() {
            ensure!(self.memcached_evict.is_none(), "--memcached-evict needs --memcached");
        } else {
            ensure!(
                value_bytes_max + ITEM_OVERHEAD_BYTES <= config.max_tuple_size.0,
                "max_tuple_size must be at least {ITEM_OVERHEAD_BYTES} bytes above max_item_size"
            );
            let cpus =
                config.cores.clone().map_or_else(executor::allowed_cpus, |CoreList(it)| Ok(it));
            let cores = cpus?.len() as u32;
            config.declarations.items = Some(ItemSpaces {
                count: file.spaces,
                usual_count: ITEM_SPACES_MIN.next_multiple_of(cores).min(SPACES_MAX),
                evict: self.memcached_evict.unwrap_or(file.evict),
            });
        }
        let user = self.legacy_user.as_deref().unwrap_or(&config.legacy.user);
        let legacy = ports(self.legacy, &config.legacy.listen, Front::Legacy(user.into()));
        ensure!(self.legacy_user.is_none() || !legacy.is_empty(), "--legacy-user needs --legacy");
        all.extend(legacy);
        Ok(all)
    }
}
