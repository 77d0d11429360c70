//! The recent past of every panel, in bounded memory.

use std::collections::VecDeque;
use std::sync::Arc;

use super::layout::{Layout, Panel, display_name};
use super::query::Window;
use super::readings::Readings;

/// A panel keeps only this many of its highest lines at each point.
const LINES_MAX: usize = 12;
const POINTS_MAX: usize = 360;
/// How many of a range's last readings are kept whole, for figures and rules.
const READINGS_KEPT: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
pub enum Range {
    #[default]
    #[serde(rename = "5m")]
    FiveMinutes,
    #[serde(rename = "1h")]
    Hour,
    #[serde(rename = "6h")]
    SixHours,
}

impl Range {
    const ALL: [Self; 3] = [Self::FiveMinutes, Self::Hour, Self::SixHours];

    pub(super) fn seconds(self) -> f64 {
        [300.0, 3600.0, 21_600.0][self as usize]
    }

    fn samples_per_point(self) -> u64 {
        [1, 10, 60][self as usize]
    }
}

pub(super) struct Point {
    pub at: f64,
    /// For each of the layout's panels, its lines' names and values.
    pub panels: Vec<Vec<(Box<str>, f32)>>,
}

#[derive(Default)]
pub(super) struct Tier {
    readings: VecDeque<(f64, Arc<Readings>)>,
    pub points: VecDeque<Point>,
}

/// Its times are seconds on a clock that never goes back.
pub struct History {
    pub(super) layout: &'static Layout,
    samples: u64,
    tiers: [Tier; Range::ALL.len()],
}

impl History {
    pub fn new(layout: &'static Layout) -> Self {
        Self { layout, samples: 0, tiers: Default::default() }
    }

    /// To be called once a second.
    pub fn record(&mut self, at: f64, readings: Arc<Readings>) {
        for (range, tier) in Range::ALL.into_iter().zip(&mut self.tiers) {
            if !self.samples.is_multiple_of(range.samples_per_point()) {
                continue;
            }
            if let Some((before_at, before)) = tier.readings.back() {
                let window = Window { before, now: &readings, seconds: at - before_at };
                let panels = self.layout.pages.iter().flat_map(|page| page.panels);
                let panels = panels.map(|panel| lines(panel, window)).collect();
                push_bounded(&mut tier.points, Point { at, panels }, POINTS_MAX);
            }
            push_bounded(&mut tier.readings, (at, readings.clone()), READINGS_KEPT);
        }
        self.samples += 1;
    }

    pub(super) fn tier(&self, range: Range) -> &Tier {
        &self.tiers[range as usize]
    }

    /// The last few of a range's steps, up to the latest reading: 5 s of the shortest, and about a
    /// minute of an hour.
    pub(super) fn window(&self, range: Range) -> Option<Window<'_>> {
        let (before_at, before) = self.tier(range).readings.front()?;
        let (at, now) = self.tier(Range::FiveMinutes).readings.back()?;
        Some(Window { before, now, seconds: at - before_at })
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, len_max: usize) {
    if queue.len() == len_max {
        queue.pop_front();
    }
    queue.push_back(item);
}

fn lines(panel: &Panel, window: Window<'_>) -> Vec<(Box<str>, f32)> {
    let mut lines = Vec::<(Box<str>, f32)>::new();
    for (name, query) in panel.queries() {
        for (group, value) in query.answer(panel.by, window) {
            lines.push(((name.to_owned() + &display_name(panel.by, &group)).into(), value as f32));
        }
    }
    if lines.len() > LINES_MAX {
        lines.sort_by(|a, b| b.1.total_cmp(&a.1));
        lines.truncate(LINES_MAX);
    }
    lines.shrink_to_fit();
    lines
}
