//! What the stored logs cost a month, at the configured prices.

use std::time::Duration;

use roundhouse_formats::stored::catalog::Home;

use crate::Logs;
use crate::settings::locked;

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, Default)]
pub struct TierCost {
    pub name: &'static str,
    pub bytes: u64,
    /// Since the start. A listing is priced as a PUT, and deleting is free.
    pub puts: u64,
    pub gets: u64,
    pub price: f64,
    /// That of the same bytes on SSD.
    pub ssd_price: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Cost {
    pub currency: String,
    /// Hot, warm and cold.
    pub tiers: [TierCost; 3],
}

impl Logs {
    pub fn cost(&self) -> Cost {
        let (prices, traffic) = (&self.0.settings.config.prices, *locked(&self.0.tiers.traffic));
        let mut bytes = [0; 3];
        locked(&self.0.tiers.catalog).packs().for_each(|it| bytes[it.home as usize] += it.bytes);
        let [near, far, cold] =
            [Home::DataFolder, Home::WarmPath, Home::Bucket].map(|it| bytes[it as usize]);
        let hot = self.0.segment_bytes.load(std::sync::atomic::Ordering::Relaxed);
        let (puts, gets) = (traffic.put.count + traffic.list.count, traffic.get.count);
        // Moves come in a daily rhythm, so a shorter run counts as a day.
        let days = self.0.started.elapsed().unwrap_or_default().max(DAY).div_duration_f64(DAY);
        let requests =
            (prices.put.times(puts as f64) + prices.get.times(gets as f64)) / 1e4 * 30.0 / days;
        let gb = |bytes: u64| bytes as f64 / 1e9;
        let tier = |name, bytes, price| TierCost {
            name,
            bytes,
            puts: 0,
            gets: 0,
            price,
            ssd_price: prices.ssd.times(gb(bytes)),
        };
        let tiers = [
            tier("hot", hot, prices.ssd.times(gb(hot))),
            tier("warm", near + far, prices.ssd.times(gb(near)) + prices.hdd.times(gb(far))),
            TierCost { puts, gets, ..tier("cold", cold, prices.bucket.times(gb(cold)) + requests) },
        ];
        Cost { currency: prices.currency.clone(), tiers }
    }
}
