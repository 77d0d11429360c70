//! Logs pass through the tiers on a simulated machine, whose clock skips from day to day.

use std::cell::RefCell;
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join;
use roundhouse_formats::config::Config;
use roundhouse_formats::search::Conditions;
use roundhouse_io::sim::{Machine, Plan, Stop};
use roundhouse_io::{Fault, Io};
use roundhouse_logs::{Logs, Move, Query, Search, Searching, Start, Verdict, offline};

use crate::machine::{self, Bucket, read_all, read_from};
use crate::support::{OnFailure, setting};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// When a machine's clock starts, in milliseconds since 1970.
const DAY_0: u64 = 1_268_136_000_000;
/// Each with its messages a day. The last has no policy.
const CATEGORIES: [(&str, usize); 3] = [("web", 90), ("web-slow", 3), ("audit", 4)];
const CONFIG: &str = "
    [logs.tiers]
    warm_path = '/far'
    bucket = 's3://logs'
    merge_size = '16KiB'
    level = 1

    [[logs.policy]]
    category = 'web*'
    rollover_count = 40
    warm_after = '2d'
    cold_after = '7d'
    delete_after = '30d'
";

fn message(category: &str, offset: usize) -> String {
    let mut random = Rng::with_seed(offset as u64);
    let level = if random.u8(..5) == 0 { "error" } else { "info" };
    let noise = String::from_iter((0..60).map(|_| random.alphabetic()));
    format!(r#"{{"level":"{level}","id":"{category}_{offset}","noise":"{noise}"}}"#)
}

#[derive(Clone)]
struct World {
    machine: Machine,
    bucket: Bucket,
    config: String,
    /// The last whose messages have been sent.
    day: usize,
}

impl World {
    fn new(config: &str) -> Self {
        Self { machine: Machine::new(1), bucket: Bucket::default(), config: config.into(), day: 0 }
    }

    /// A copy, some hours into `day`.
    fn fork(&self, seed: u64, day: usize, hours: u32) -> Self {
        let (machine, bucket) = (self.machine.fork(seed), self.bucket.fork());
        machine.skip(DAY * day as u32 + DAY / 24 * hours);
        Self { machine, bucket, day, ..self.clone() }
    }

    fn try_run(&self, plan: Plan, cores: usize, clients: impl AsyncFnOnce(&Logs)) -> Stop<Fault> {
        let settings =
            machine::settings("/data/logs", cores, Config::parse(&self.config).unwrap().logs);
        machine::run_with(&self.machine, plan, settings, Some(&self.bucket), async |logs| {
            clients(logs).await;
            Ok(())
        })
    }

    #[track_caller]
    fn run(&self, cores: usize, clients: impl AsyncFnOnce(&Logs)) {
        let stop = self.try_run(Plan::default(), cores, clients);
        assert!(matches!(stop, Stop::Finished), "{stop:?}");
    }

    async fn send_the_days_messages(&self, logs: &Logs) {
        for (category, count) in CATEGORIES {
            let mut call = logs.call(0);
            let offsets = self.day * count..(self.day + 1) * count;
            offsets.for_each(|offset| {
                call.push(category.as_bytes(), message(category, offset).as_bytes())
            });
            assert_eq!(logs.append(call).await, Verdict::Ok);
        }
    }

    /// Reads and searches equal a scan of the input, from the oldest day that must be there.
    async fn compare(&self, logs: &Logs) {
        let first_day = self.day.saturating_sub(29);
        let since = DAY_0 + DAY.as_millis() as u64 * first_day as u64;
        let input = |(category, count): (&'static str, usize)| {
            (first_day * count..(self.day + 1) * count)
                .map(move |it| (category, message(category, it)))
        };
        for (category, count) in CATEGORIES {
            let (first, read) = read_from(logs, category, Start::Time(since)).await;
            assert_eq!(first as usize, first_day * count);
            assert!(read.into_iter().eq(input((category, count)).map(|(_, it)| it.into_bytes())));
        }
        let rare = format!("web_{}", (first_day + self.day) * 45);
        let searches = [
            (
                Conditions { words: vec![rare.to_uppercase()], ..Default::default() },
                format!("\"{rare}\""),
            ),
            (
                Conditions { fields: vec!["level=error".into()], ..Default::default() },
                "\"error\"".into(),
            ),
            (
                Conditions { regexes: vec!["7\",\"no".into()], ..Default::default() },
                "7\",\"no".into(),
            ),
        ];
        for (conditions, text) in searches {
            let search =
                Search { times: since..u64::MAX, ..Search::new(vec![b"web*".into()], conditions) };
            let (mut searching, mut found) = (Searching::new(search), Vec::new());
            while let Some(search) = searching.search.clone() {
                found.extend(searching.advance(logs.search(search).await.unwrap()).unwrap());
            }
            let matches = CATEGORIES[..2]
                .iter()
                .flat_map(|&it| input(it))
                .filter(|(_, it)| it.contains(&text));
            let expected =
                String::from_iter(matches.map(|(category, it)| format!("{category}: {it}\n")));
            assert!(!expected.is_empty() && found == expected.as_bytes(), "a search for {text}");
        }
    }

    /// Finishes the day's moves while reading, and then finds everything where it belongs.
    fn settle(&self, cores: usize) {
        let io = self.machine.io();
        let verdict = self.machine.block_on(offline::check(&io, Path::new("/data"))).unwrap();
        assert!(verdict.damage.is_empty(), "{verdict:?}");
        self.run(cores, async |logs| {
            join(logs.move_now(Move::default()), self.compare(logs)).await.0.unwrap();
            let [_, warm, cold] = logs.cost().tiers.map(|tier| tier.bytes);
            assert_eq!(
                (warm, cold),
                (warm_bytes(&io).await, self.bucket.bytes()),
                "there are strays"
            );
            assert_eq!((warm > 0, cold > 0), (self.day >= 2, self.day >= 7));
            let (first, _) = read_all(logs, "web").await;
            assert!(
                first as usize >= self.day.saturating_sub(30) * 90,
                "day {first} is still there"
            );
            assert_eq!(read_all(logs, "audit").await.1.len(), (self.day + 1) * 4);
        });
    }
}

async fn warm_bytes(io: &Io) -> u64 {
    let Ok(folders) = io.list(Path::new("/far")).await else { return 0 };
    let files = io.list(&Path::new("/far").join(&folders[0].0)).await.unwrap();
    files.iter().map(|(_, bytes)| bytes).sum()
}

/// `RIG_ROUNDS=35` crashes at every step on every day, not only on three.
#[test]
fn thirty_five_days_pass_through_all_phases_with_a_crash_at_every_step() {
    let (mut world, every_day) = (World::new(CONFIG), setting("RIG_ROUNDS").is_some());
    for day in 0..35 {
        world = world.fork(day as u64, day, 0);
        // With no policy, this run moves nothing.
        let idle = World { config: CONFIG.replace("web*", "none"), ..world.clone() };
        idle.run(2, async |logs| world.send_the_days_messages(logs).await);
        world.machine.cut_power();
        let stride = if every_day || [2, 7, 31].contains(&day) { 1 } else { 67 };
        for step in (day as u64 % stride..).step_by(stride as usize) {
            let _failure = OnFailure(format!("day {day}, step {step}"));
            // With an earlier day's seed, packs would draw that day's ids again.
            let crashed = world.fork(step << 8 | day as u64, day, 1);
            let plan = if (step + day as u64) % 4 == 3 {
                Plan::fail_at(step)
            } else {
                Plan::stop_at(step)
            };
            let stop = crashed.try_run(plan, 2, async |logs| {
                drop(logs.move_now(Move::default()).await);
                drop(logs.close().await);
            });
            assert!(!matches!(stop, Stop::Hung(_)), "{stop:?}");
            let is_past_end = step > crashed.machine.steps();
            crashed.machine.cut_power();
            crashed.settle(1 + step as usize % 3);
            if is_past_end {
                world = crashed;
                break;
            }
        }
    }
    world.run(1, async |logs| {
        let hot = logs.status().await.categories.into_iter().find(|it| it.name == b"web").unwrap();
        assert!(hot.segment_bytes < 4 * 32_768, "moved segments are still on the disk: {hot:?}");
    });
}

#[test]
fn moves_wait_for_their_window_merge_small_segments_and_keep_to_the_cap() {
    let tiers = "merge_size = '1MiB'\nwindow = '01:00-05:00'\nbandwidth = '4KiB'";
    let mut world =
        World::new(&CONFIG.replace("merge_size = '16KiB'", tiers).replace("'2d'", "'7d'"));
    for day in 0..4 {
        world = world.fork(1, day, 0);
        world.run(1, async |logs| {
            world.send_the_days_messages(logs).await;
            logs.close().await.unwrap();
        });
    }
    // Days begin at noon. On the seventh, the first day's segments wait for others.
    let (nap, uploads) = (Duration::from_secs(50), RefCell::new(Vec::new()));
    for (day, hours) in [(7, 14), (11, 0), (11, 14)] {
        world = World { day: 3, ..world.fork(1, day, hours) };
        world.run(1, async |logs| {
            let (io, start) = (world.machine.io(), world.machine.now());
            while world.machine.now() - start < nap && logs.cost().tiers[2].puts < 3 {
                io.sleep(Duration::from_millis(100)).await;
            }
            uploads
                .borrow_mut()
                .push((world.bucket.count(), world.machine.now() - start < nap / 20));
            world.compare(logs).await;
        });
    }
    assert_eq!(uploads.take(), [(0, false), (0, false), (2, false)]);
}

#[test]
fn a_bucket_that_is_down_loses_nothing_and_shows_in_the_status() {
    let world = World::new(CONFIG);
    world.run(1, async |logs| world.send_the_days_messages(logs).await);
    let world = World { day: 0, ..world.fork(1, 8, 0) };
    world.bucket.set_down(true);
    world.run(2, async |logs| {
        assert!(
            logs.move_now(Move::default()).await.unwrap_err().to_string().contains("s3://logs")
        );
        assert!(logs.status().await.problem().is_some());
        world.compare(logs).await;
        world.bucket.set_down(false);
        logs.move_now(Move::default()).await.unwrap();
        assert!(logs.status().await.problem().is_none() && world.bucket.count() > 0);
        logs.close().await.unwrap();
    });
    world.bucket.set_down(true);
    world.run(1, async |logs| {
        let query =
            Query { category: b"web".into(), start: Start::Offset(0), wait: Duration::ZERO };
        assert!(logs.read(query).await.unwrap_err().to_string().contains("the bucket is down"));
    });
}
