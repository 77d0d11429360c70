//! The `[logs]` table. Its stores are read by the code that reads a `scribe.conf`.

use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, de};

use super::{MIB, Policy, Prices, SavedSearch, Size, Tiers, positive_size};
use crate::scribe::Stores;

const CALL_SIZE_MAX: u64 = 256 * MIB;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [logs] table")]
pub struct Logs {
    /// Whether anyone who can connect may stop the server or have it reload.
    pub fb303_control: bool,
    #[serde(deserialize_with = "call_size")]
    pub max_message_size: Size,
    #[serde(deserialize_with = "call_size")]
    pub max_call_size: Size,
    pub max_categories: u32,
    #[serde(deserialize_with = "positive_size")]
    pub max_spool_size: Size,
    pub max_disk: Option<Size>,
    pub disk_reserve: Option<Size>,
    #[serde(deserialize_with = "positive_size")]
    pub memory: Size,
    pub tiers: Tiers,
    pub prices: Prices,
    pub(super) policy: Vec<toml::Spanned<Policy>>,
    pub(super) search: Vec<toml::Spanned<SavedSearch>>,
    #[serde(skip)]
    pub stores: Stores,
    store: InStores,
    max_msg_per_second: InStores,
    max_queue_size: InStores,
    max_conn: InStores,
    check_interval: InStores,
    new_thread_per_category: InStores,
}

impl Default for Logs {
    fn default() -> Self {
        Self {
            fb303_control: false,
            max_message_size: Size(16 * MIB),
            max_call_size: Size(64 * MIB),
            max_categories: 16384,
            max_spool_size: Size(64 << 30),
            max_disk: None,
            disk_reserve: None,
            memory: Size(256 * MIB),
            tiers: Tiers::default(),
            prices: Prices::default(),
            policy: Vec::new(),
            search: Vec::new(),
            stores: Stores::default(),
            store: InStores,
            max_msg_per_second: InStores,
            max_queue_size: InStores,
            max_conn: InStores,
            check_interval: InStores,
            new_thread_per_category: InStores,
        }
    }
}

/// A key whose value ends up in [`Logs::stores`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct InStores;

impl<'de> Deserialize<'de> for InStores {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        de::IgnoredAny::deserialize(input).map(|_| Self)
    }
}

fn call_size<'de, D: Deserializer<'de>>(input: D) -> Result<Size, D::Error> {
    let size = Some(positive_size(input)?).filter(|size| size.0 <= CALL_SIZE_MAX);
    size.ok_or_else(|| de::Error::custom("this size can be at most 256 MiB"))
}

/// Who may use a protocol that has no login. Loopback always may.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Networks(Vec<IpNet>);

impl Networks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn allows(&self, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        peer.is_loopback() || self.0.iter().any(|network| network.contains(&peer))
    }
}

impl FromStr for Networks {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let network = |item: &str| {
            (item.parse().or_else(|_| item.parse::<IpAddr>().map(IpNet::from)))
                .map_err(|_| format!("`{item}` is not a network, such as 10.0.0.0/8"))
        };
        let items = text.split(',').map(str::trim).filter(|item| !["", "[]"].contains(item));
        items.map(network).collect::<Result<_, _>>().map(Self)
    }
}
