//! Decides when a problem is worth a notice. It takes the time as an argument.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::notice::{Kind, Notice, Problem, State, one_line};

const LISTED_MAX: usize = 20;
/// Events of one kind that follow the first are gathered for this long.
const DIGEST_EVERY: Duration = Duration::from_secs(60);

struct Condition {
    detail: String,
    began: Instant,
    /// Since when it has been absent.
    ended: Option<Instant>,
    is_announced: bool,
}

#[derive(Default)]
struct Events {
    waiting: Option<Notice>,
    sent: Option<Instant>,
}

pub struct Tracker {
    delay: Duration,
    conditions: BTreeMap<Kind, BTreeMap<String, Condition>>,
    events: BTreeMap<Kind, Events>,
}

impl Tracker {
    pub fn new(delay: Duration) -> Self {
        Self { delay, conditions: BTreeMap::new(), events: BTreeMap::new() }
    }

    pub fn set(&mut self, kind: Kind, problems: Vec<Problem>, now: Instant) {
        let conditions = self.conditions.entry(kind).or_default();
        conditions.values_mut().for_each(|condition| _ = condition.ended.get_or_insert(now));
        for Problem { name, detail } in problems {
            let new =
                Condition { detail: String::new(), began: now, ended: None, is_announced: false };
            let condition = conditions.entry(name).or_insert(new);
            (condition.detail, condition.ended) = (detail, None);
        }
        conditions.retain(|_, condition| condition.is_announced || condition.ended.is_none());
    }

    pub fn is_wrong(&self, kind: Kind, name: &str) -> bool {
        let condition = self.conditions.get(&kind).and_then(|named| named.get(&one_line(name)));
        condition.is_some_and(|condition| condition.ended.is_none())
    }

    pub fn report(&mut self, kind: Kind, problem: Problem) {
        add(&mut self.events.entry(kind).or_default().waiting, kind, State::Happened, problem);
    }

    /// The problems that were announced and whose recovery was not.
    pub fn open(&self) -> Vec<(Kind, &str)> {
        let all = self.conditions.iter().flat_map(|(&kind, named)| {
            let announced = named.iter().filter(|(_, condition)| condition.is_announced);
            announced.map(move |(name, _)| (kind, name.as_str()))
        });
        all.collect()
    }

    pub fn resume(&mut self, open: Vec<(Kind, String)>, now: Instant) {
        for (kind, name) in open {
            let condition =
                Condition { detail: String::new(), began: now, ended: None, is_announced: true };
            self.conditions.entry(kind).or_default().insert(one_line(&name), condition);
        }
    }

    /// Problems of one kind that fall due together share a notice.
    pub fn due(&mut self, now: Instant, is_last: bool) -> Vec<Notice> {
        let mut notices = Vec::new();
        for (&kind, conditions) in &mut self.conditions {
            let (mut raised, mut recovered) = (None, None);
            conditions.retain(|name, condition| match condition.ended {
                Some(ended) if now - ended >= self.delay => {
                    let lasted = Duration::from_secs((ended - condition.began).as_secs());
                    let detail = format!("seen for {}", humantime::format_duration(lasted));
                    add(&mut recovered, kind, State::Recovered, Problem::new(name, detail));
                    false
                }
                None if !condition.is_announced && now - condition.began >= self.delay => {
                    condition.is_announced = true;
                    add(&mut raised, kind, State::Raised, Problem::new(name, &condition.detail));
                    true
                }
                _ => true,
            });
            notices.extend(raised.into_iter().chain(recovered));
        }
        for events in self.events.values_mut().filter(|events| events.waiting.is_some()) {
            if is_last || events.sent.is_none_or(|sent| now - sent >= DIGEST_EVERY) {
                events.sent = Some(now);
                notices.extend(events.waiting.take());
            }
        }
        notices
    }
}

fn add(notice: &mut Option<Notice>, kind: Kind, state: State, problem: Problem) {
    let notice = notice.get_or_insert(Notice { kind, state, problems: Vec::new(), more: 0 });
    if notice.problems.len() < LISTED_MAX {
        notice.problems.push(problem);
    } else {
        notice.more += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One character a second: `x` is down. Returns the second and state of each notice.
    fn notices(history: &str) -> Vec<(usize, State)> {
        let (mut tracker, start) = (Tracker::new(Duration::from_secs(3)), Instant::now());
        let mut notices = Vec::new();
        for (second, state) in history.chars().enumerate() {
            let now = start + Duration::from_secs(second as u64);
            let problems = Vec::from_iter((state == 'x').then(|| Problem::new("central", second)));
            tracker.set(Kind::DestinationDown, problems, now);
            notices.extend(tracker.due(now, false).iter().map(|notice| (second, notice.state)));
        }
        notices
    }

    #[test]
    fn an_outage_gives_one_alert_and_one_recovery_however_it_flaps() {
        assert_eq!(notices("xxxxxx.x..xx.x......"), [(3, State::Raised), (17, State::Recovered)]);
    }

    #[test]
    fn a_short_fault_gives_nothing_and_a_second_outage_its_own_pair() {
        assert_eq!(notices("xx.xxx....."), []);
        assert_eq!(notices("xxxx....xxxx....").len(), 4);
    }

    #[test]
    fn a_flood_of_events_is_one_notice_and_then_one_digest() {
        let (mut tracker, start) = (Tracker::new(Duration::ZERO), Instant::now());
        let mut counts = Vec::new();
        for second in 0..=60 {
            (0..10).for_each(|file| tracker.report(Kind::FileLost, Problem::new(file, "gone")));
            let due = tracker.due(start + Duration::from_secs(second), false);
            counts.extend(due.iter().map(|notice| (notice.problems.len(), notice.more)));
        }
        assert_eq!(counts, [(10, 0), (20, 580)]);
    }
}
