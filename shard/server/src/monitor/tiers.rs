//! What each tier of the logs holds, and what that costs.

use roundhouse_logs::Status;
use roundhouse_perf::monitor::Query::{Level, Rate, Ratio};
use roundhouse_perf::monitor::{Family, Figure, Page, Panel, Readings, Table};
use roundhouse_perf::report::Unit::{Bytes, Count, PerSecond, Share};

const TIER: &[&str] = &["tier"];

const BYTES: Family =
    Family::gauge("roundhouse_log_tier_bytes", TIER, "Logs in the tier, as stored.");
const PUTS: Family = Family::counter(
    "roundhouse_log_tier_puts_total",
    TIER,
    "Uploads and listings of the logs' bucket.",
);
const GETS: Family =
    Family::counter("roundhouse_log_tier_gets_total", TIER, "Downloads from the logs' bucket.");
const PRICE: Family = Family::gauge(
    "roundhouse_log_tier_monthly_price",
    TIER,
    "What the tier's bytes and requests cost a month, by logs.prices.",
);
const SSD_PRICE: Family = Family::gauge(
    "roundhouse_log_tier_monthly_ssd_price",
    TIER,
    "What the same bytes would cost on SSD.",
);
const MATCHES: Family = Family::gauge(
    "roundhouse_log_search_matches",
    &["search"],
    "Matches of a saved search in its period.",
);

pub fn read(status: &Status, readings: &mut Readings) {
    for tier in status.cost.tiers.iter().filter(|_| !status.categories.is_empty()) {
        let values =
            [tier.bytes as f64, tier.puts as f64, tier.gets as f64, tier.price, tier.ssd_price];
        for (family, value) in [&BYTES, &PUTS, &GETS, &PRICE, &SSD_PRICE].into_iter().zip(values) {
            readings.add(family, &[tier.name], value);
        }
    }
    for saved in &status.searches {
        saved
            .matches
            .iter()
            .for_each(|&count| readings.add(&MATCHES, &[&saved.search.name], count as f64));
    }
}

pub const PAGE: Page = Page {
    title: "Tiers",
    figures: &[
        Figure::new("Logs stored", Bytes, Level(&BYTES)),
        Figure::new("Price a month", Count, Level(&PRICE)),
        Figure::new("All on SSD", Count, Level(&SSD_PRICE)),
        Figure::new("Share of that", Share, Ratio(&Level(&PRICE), &Level(&SSD_PRICE))),
    ],
    panels: &[
        Panel::by("Stored", Bytes, Level(&BYTES), "tier", "Compressed, with indexes"),
        Panel::of(
            "Bucket requests",
            PerSecond,
            &[("PUT and LIST", Rate(&PUTS)), ("GET", Rate(&GETS))],
            "Moves upload; reads and searches download what the cache lacks",
        ),
        Panel::of(
            "Price a month",
            Count,
            &[("as stored", Level(&PRICE)), ("all on SSD", Level(&SSD_PRICE))],
            "In the currency of logs.prices: yuan, unless that is set",
        ),
    ],
    table: Table {
        by: "tier",
        columns: &[
            Figure::new("Stored", Bytes, Level(&BYTES)),
            Figure::new("PUTs", Count, Level(&PUTS)),
            Figure::new("GETs", Count, Level(&GETS)),
            Figure::new("Price a month", Count, Level(&PRICE)),
            Figure::new("On SSD", Count, Level(&SSD_PRICE)),
        ],
        when_empty: "No log is stored yet. Once some are, `[[logs.policy]]` moves them to cheaper tiers.",
    },
};
