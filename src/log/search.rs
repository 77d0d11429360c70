//! `roundhouse log search`

use std::ffi::OsString;
use std::io::{Write, stdout};
use std::os::unix::ffi::OsStringExt;
use std::sync::mpsc;

use anyhow::{Context, Result, anyhow};
use roundhouse_formats::config::Time;
use roundhouse_formats::search::Conditions;
use roundhouse_logs::text::{Format, parse_time};
use roundhouse_logs::{Findings, Search, Searching, Show};
use roundhouse_perf::report::Unit;

use crate::connect::Target;

#[derive(clap::Args)]
pub struct Period {
    /// A time such as 2026-03-09T14:05Z, or an age such as 15m [default: the oldest]
    #[arg(long, visible_alias = "from", value_name = "TIME", value_parser = parse_time)]
    pub since: Option<u64>,
    /// Only messages that arrived before this
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub until: Option<u64>,
}

#[derive(clap::Args)]
pub struct Args {
    /// A name, in which `*` stands for anything
    category: OsString,
    /// Whole words or quoted phrases, in any case; a message must have them all
    words: Vec<String>,
    /// Search this category too
    #[arg(long = "category", value_name = "CATEGORY")]
    more_categories: Vec<OsString>,
    /// A regular expression that must match
    #[arg(long, short = 'e', allow_hyphen_values = true)]
    regex: Vec<String>,
    /// A field that a JSON message must have, such as http.status=500
    #[arg(long, value_name = "PATH=VALUE")]
    field: Vec<String>,
    #[command(flatten)]
    period: Period,
    /// Stop after this many matches
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["last", "count", "every"])]
    limit: Option<u64>,
    /// Print only the newest matches, in the order of their times
    #[arg(long, value_name = "COUNT")]
    last: Option<u64>,
    /// Print the number of matches instead
    #[arg(long, short)]
    count: bool,
    /// Print the number of matches in each period of this length instead
    #[arg(long, value_name = "TIME")]
    every: Option<Time>,
    /// Print a JSON object a line, with each message's category, offset and time
    #[arg(long)]
    json: bool,
    /// Say how much was read, skipped and downloaded
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Result<()> {
    let categories =
        [args.category].into_iter().chain(args.more_categories).map(OsString::into_vec);
    let conditions = Conditions { words: args.words, regexes: args.regex, fields: args.field };
    let format = if args.json { Format::Json } else { Format::Lines };
    let every = args.every.map(|time| time.0.as_millis() as u64);
    let mut search = Search {
        times: args.period.since.unwrap_or(0)..args.period.until.unwrap_or(u64::MAX),
        show: args.limit.map(Show::First).or(args.last.map(Show::Last)).unwrap_or_default(),
        every,
        format,
        ..Search::new(categories.collect(), conditions)
    };
    let counts = args.count || every.is_some();
    if counts {
        search.only_count().map_err(|cause| anyhow!(cause))?;
    }
    // The next page is searched while this one is printed.
    let (mut client, (sender, texts)) = (args.target.connect()?, mpsc::sync_channel(0));
    let searcher = std::thread::spawn(move || -> Result<Findings> {
        let mut searching = Searching::new(search);
        while let Some(search) = &searching.search {
            let page =
                Findings::from_value(super::call(&mut client, "search", &search.to_value())?);
            sender.send(
                searching.advance(page.context("the server's reply is not a page of matches")?)?,
            )?;
        }
        Ok(searching.total)
    });
    texts.iter().try_for_each(|text| stdout().write_all(&text).and_then(|()| stdout().flush()))?;
    let total = searcher.join().expect("a panic ends the process")?;
    if counts {
        write!(stdout(), "{}", total.summary(format, every))?;
    }
    if args.stats {
        let [read, downloaded] =
            [total.scanned_bytes, total.downloaded_bytes].map(|it| Unit::Bytes.show(it as f64));
        eprintln!("read {read}, skipped {} blocks, downloaded {downloaded}", total.skipped_blocks);
    }
    Ok(())
}
