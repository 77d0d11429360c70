//! All the families, kept in step with the folders.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use roundhouse_alerts::Problem;
use roundhouse_formats::stored::tail::{FileId, Log};

use crate::family::{self, Family};
use crate::identify::Context;
use crate::rules::Rule;
use crate::source::Facts;
use crate::stream::{self, Stream};
use crate::survey::{Listing, Survey};

/// A folder's time is too coarse to show a change that closely follows another.
const SURVEY_AGAIN_AFTER: Duration = Duration::from_secs(2);
const SURVEY_EVERY: Duration = Duration::from_secs(15);
/// Listing folders takes at most about one part in this many of the time.
const SURVEY_SHARE: u32 = 10;

pub struct Roster {
    pub families: BTreeMap<PathBuf, Family>,
    rules: Vec<Rule>,
    survey: Survey,
    state: FileId,
    /// How many files may be kept open.
    open_max: usize,
    next_id: u64,
    is_stale: bool,
    survey_from: Instant,
    survey_by: Instant,
}

impl Roster {
    /// Also returns the logs that no rule covers any longer. They stay in the checkpoint for a
    /// time, so that a mistaken pattern does not have everything sent again.
    pub fn new(
        rules: Vec<Rule>,
        logs: Vec<Log>,
        state: FileId,
        open_max: usize,
    ) -> (Self, Vec<Log>) {
        let next_id = logs.iter().map(|log| log.id + 1).max().unwrap_or(0);
        let (mut families, mut uncovered) = (BTreeMap::new(), Vec::new());
        let bases = HashSet::<&Path>::from_iter(logs.iter().map(|log| stream::path(&log.family)));
        let survey = Survey::take(&rules, state, &|base| bases.contains(base));
        let listed: HashMap<u64, &PathBuf> = (survey.families.iter())
            .flat_map(|(base, listing)| {
                listing.members.iter().map(move |member| (member.inode, base))
            })
            .collect();
        for mut log in logs {
            let (base, origin) = (stream::path(&log.family), stream::path(&log.origin));
            let by_rule = rules.iter().position(|rule| rule.covers(origin));
            let by_rule =
                by_rule.map(|rule| Listing { rule, origin: origin.into(), members: Vec::new() });
            let by_path =
                survey.families.get(base).cloned().or(by_rule).map(|it| (base.to_owned(), it));
            // The same file may be named by another path now.
            let by_inode = || {
                let base = *listed.get(&log.file.inode)?;
                let listing = &survey.families[base];
                let is_it = |path: &Path| Facts::at(path).is_ok_and(|facts| facts.id == log.file);
                listing
                    .members
                    .iter()
                    .any(|member| is_it(&member.path))
                    .then(|| (base.clone(), listing.clone()))
            };
            let Some((base, listing)) = by_path.or_else(by_inode) else {
                log.missing_since.get_or_insert_with(family::unix_seconds);
                uncovered.push(log);
                continue;
            };
            let was_live = log.path == log.family && log.missing_since.is_none();
            let family = enlist(&mut families, &rules, &base, listing);
            let mut stream = Stream::new(log, &rules[family.listing.rule].cutter);
            stream.is_unaccounted = was_live;
            family.admit(stream);
        }
        let now = Instant::now();
        let (survey_from, survey_by) = (now, now);
        (
            Self {
                families,
                rules,
                survey,
                state,
                open_max,
                next_id,
                is_stale: true,
                survey_from,
                survey_by,
            },
            uncovered,
        )
    }

    pub fn is_settled(&self) -> bool {
        !self.is_stale && !self.families.values().any(|family| family.needs_survey)
    }

    pub fn folder_count(&self) -> usize {
        self.survey.folder_count()
    }

    pub fn check_folders(&mut self) {
        self.is_stale = self.is_stale || self.survey.is_stale();
    }

    pub fn problems(&self) -> Vec<Problem> {
        let of_families = self.families.values().flat_map(|family| &family.problems);
        self.survey.problems.iter().chain(of_families).cloned().collect()
    }

    pub fn unmatched_patterns(&self) -> impl Iterator<Item = &str> {
        let is_used =
            |rule: usize| self.families.values().any(|family| family.listing.rule == rule);
        self.rules
            .iter()
            .enumerate()
            .filter(move |(at, _)| !is_used(*at))
            .map(|(_, rule)| &*rule.text)
    }

    pub fn streams(&mut self) -> impl Iterator<Item = &mut Stream> {
        self.families.values_mut().flat_map(|family| &mut family.streams)
    }

    pub fn survey_if_due(&mut self) {
        let now = Instant::now();
        if now >= self.survey_by || now >= self.survey_from && !self.is_settled() {
            self.survey();
        }
    }

    fn take_survey(&self) -> Survey {
        let is_family = |base: &Path| self.families.get(base).is_some_and(Family::has_live_name);
        Survey::take(&self.rules, self.state, &is_family)
    }

    pub fn survey(&mut self) {
        let start = Instant::now();
        let mut first = self.take_survey();
        self.survey_from = start + start.elapsed() * 2 * SURVEY_SHARE;
        self.survey_by = start + if self.is_stale { SURVEY_AGAIN_AFTER } else { SURVEY_EVERY };
        self.is_stale = false;
        self.take_listings(std::mem::take(&mut first.families));
        self.survey = first;

        let mut glances = Vec::new();
        for (base, family) in self.families.iter_mut().filter(|(_, family)| family.needs_survey) {
            glances.extend(family.glance().ok().map(|glance| (base.clone(), glance)));
            family.rest();
        }
        if glances.is_empty() {
            return;
        }
        let second = self.take_survey();
        let mut owners = HashMap::new();
        for (base, family) in &self.families {
            owners.extend(family.streams.iter().map(|stream| (stream.log.file, base.clone())));
        }
        for (base, glance) in glances {
            let members = second.families.get(&base).map_or(&[][..], |listing| &listing.members);
            let has_taken_over =
                glance.files().filter(|&file| self.take_over(&base, file, &mut owners)).count() > 0;
            let family = self.families.get_mut(&base).expect("it was glanced at");
            if has_taken_over || members != family.listing.members {
                continue;
            }
            let is_foreign = |file| owners.get(&file).is_some_and(|owner| *owner != base);
            let cutter = &self.rules[family.listing.rule].cutter;
            let _ = family.identify(
                glance,
                &mut Context { cutter, next_id: &mut self.next_id, is_foreign: &is_foreign },
            );
            family.rest();
            owners.extend(family.streams.iter().map(|stream| (stream.log.file, base.clone())));
        }
    }

    fn take_listings(&mut self, mut listings: BTreeMap<PathBuf, Listing>) {
        self.families.retain(|base, family| {
            let absent = || Listing { members: Vec::new(), ..family.listing.clone() };
            let listing = listings.remove(base).unwrap_or_else(absent);
            family.needs_survey |= listing != family.listing || !family.problems.is_empty();
            family.listing = listing;
            !family.listing.members.is_empty() || !family.streams.is_empty()
        });
        for (base, listing) in listings {
            enlist(&mut self.families, &self.rules, &base, listing);
        }
        let mut open = 0;
        for family in self.families.values_mut() {
            open += family.listing.members.len().max(family.streams.len());
            family.stays_open = open <= self.open_max;
        }
    }

    /// Moves a log to the family that its file was renamed into. A second hard link moves nothing.
    fn take_over(
        &mut self,
        base: &Path,
        file: FileId,
        owners: &mut HashMap<FileId, PathBuf>,
    ) -> bool {
        let Some(owner) = owners.get_mut(&file).filter(|owner| *owner != base) else {
            return false;
        };
        let former = self.families.get_mut(owner).expect("it owns a log");
        let is_it = |path: &Path| Facts::at(path).is_ok_and(|facts| facts.id == file);
        if former.listing.members.iter().any(|member| is_it(&member.path)) {
            return false;
        }
        let moved = Vec::from_iter(former.streams.extract_if(.., |stream| stream.log.file == file));
        *owner = base.into();
        let family = self.families.get_mut(base).expect("it was glanced at");
        moved.into_iter().for_each(|stream| family.admit(stream));
        true
    }
}

fn enlist<'a>(
    families: &'a mut BTreeMap<PathBuf, Family>,
    rules: &[Rule],
    base: &Path,
    listing: Listing,
) -> &'a mut Family {
    families.entry(base.into()).or_insert_with(|| {
        let category = rules[listing.rule].category(&listing.origin);
        Family::new(base.into(), listing, category)
    })
}
