//! What was found in a piece, on a page, or by a whole search.

use std::collections::BTreeMap;

use roundhouse_formats::search::Filter;
use roundhouse_formats::stored::messages::Message;

use super::{Search, Show};
use crate::Failure;
use crate::text::{Format, Printer, time_text};
use crate::tiers::sources::{Piece, Stretch};

const PERIODS_MAX: u64 = 100_000;
/// Fewer of the last matches are kept if they would take more.
const LAST_BYTES_MAX: usize = 64 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// The matches as they are printed: here if all are shown, or else in `hits`, with their times.
    pub text: Vec<u8>,
    pub hits: Vec<(u64, Vec<u8>)>,
    pub matches: u64,
    /// By the start of each period that has a match.
    pub counts: BTreeMap<u64, u64>,
    /// Unpacked.
    pub scanned_bytes: u64,
    /// Ruled out by an index.
    pub skipped_blocks: u64,
    pub downloaded_bytes: u64,
    /// On a page, it is `None` if the search is over.
    pub done: Option<Stretch>,
}

impl Findings {
    pub(super) fn of(
        Piece(stretch, blocks): &Piece,
        search: &Search,
        filter: &Filter,
    ) -> Result<Self, Failure> {
        let mut found = Self { done: Some(stretch.clone()), ..Self::default() };
        let (mut printer, mut scratch) = (Printer::new(search.format), Vec::new());
        if search.format == Format::Json || search.may_span_categories() {
            printer.name(&stretch.category);
        }
        let is_wanted = |it: &Message<'_>| {
            stretch.offsets.contains(&it.offset) && search.times.contains(&it.stamp.time)
        };
        for block in blocks {
            let mut matches = Vec::new();
            filter.scan(block.messages(&mut scratch)?, is_wanted, |message| matches.push(message));
            found.scanned_bytes += u64::from(block.head.plain_bytes);
            found.matches += matches.len() as u64;
            if let Some(every) = search.every {
                let period = |it: &Message<'_>| it.stamp.time - it.stamp.time % every;
                for run in matches.chunk_by(|a, b| a.stamp == b.stamp || period(a) == period(b)) {
                    *found.counts.entry(period(&run[0])).or_default() += run.len() as u64;
                }
            }
            let kept = match search.show {
                Show::All => {
                    matches.into_iter().for_each(|it| printer.print(it, &mut found.text));
                    continue;
                }
                Show::First(count) => {
                    &matches[..matches.len().min(count as usize - found.hits.len())]
                }
                Show::Last(count) => &matches[matches.len().saturating_sub(count as usize)..],
            };
            for &message in kept {
                let mut text = Vec::new();
                printer.print(message, &mut text);
                found.hits.push((message.stamp.time, text));
            }
        }
        Ok(found)
    }

    /// The counts, as lines or as one JSON object. Periods between two with matches count as 0.
    pub fn summary(&self, format: Format, every: Option<u64>) -> String {
        let (first, last) = (self.counts.keys().next(), self.counts.keys().next_back());
        let starts = first
            .zip(last)
            .zip(every)
            .map(|((&first, &last), every)| (first..=last).step_by(every as usize));
        let counts = starts
            .into_iter()
            .flatten()
            .map(|it| (time_text(it), *self.counts.get(&it).unwrap_or(&0)));
        match (format, every) {
            (Format::Lines, None) => format!("{}\n", self.matches),
            (Format::Lines, _) => counts.map(|(time, count)| format!("{time} {count}\n")).collect(),
            (Format::Json, _) => {
                let summary = serde_json::json!({
                    "matches": self.matches, "counts": Vec::from_iter(counts),
                    "scanned_bytes": self.scanned_bytes, "skipped_blocks": self.skipped_blocks,
                    "downloaded_bytes": self.downloaded_bytes,
                });
                format!("{summary}\n")
            }
        }
    }

    pub(super) fn shown_bytes(&self) -> usize {
        self.text.len() + self.hits.iter().map(|(_, text)| text.len()).sum::<usize>()
    }

    /// Adds what was found next.
    pub(super) fn add(&mut self, mut more: Self, search: &Search) -> Result<(), Failure> {
        self.text.append(&mut more.text);
        self.hits.append(&mut more.hits);
        self.matches += more.matches;
        more.counts
            .into_iter()
            .for_each(|(time, count)| *self.counts.entry(time).or_default() += count);
        self.scanned_bytes += more.scanned_bytes;
        self.skipped_blocks += more.skipped_blocks;
        self.downloaded_bytes += more.downloaded_bytes;
        self.done = more.done;
        match search.show {
            Show::All => {}
            Show::First(count) => self.hits.truncate(count as usize),
            Show::Last(count) => {
                self.hits.sort_by_key(|(time, _)| *time);
                let mut bytes = 0;
                let newest = self.hits.iter().rev().take(count as usize).take_while(|(_, text)| {
                    bytes += text.len();
                    bytes == text.len() || bytes <= LAST_BYTES_MAX
                });
                let kept = newest.count();
                self.hits.drain(..self.hits.len() - kept);
            }
        }
        let span = self
            .counts
            .keys()
            .next_back()
            .zip(self.counts.keys().next())
            .map(|(last, first)| last - first);
        match span.zip(search.every).map_or(0, |(span, every)| span / every) {
            ..PERIODS_MAX => Ok(()),
            _ => Err(Failure::Invalid(format!(
                "the matches span over {PERIODS_MAX} periods; count by longer ones"
            ))),
        }
    }
}
