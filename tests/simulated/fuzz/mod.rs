//! A seeded mutation fuzzer for every parser. `FUZZ_SECONDS` sets how long each target runs, and
//! `FUZZ_SEED` its first case.

mod corpus;
mod fronts;
mod mutate;
mod requests;
mod stored;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use fastrand::Rng;
use roundhouse_formats::config::Config;
use roundhouse_formats::definition::{FieldDef, FieldType};
use roundhouse_formats::msgpack::encode;
use roundhouse_formats::stored::snapshot::take_tuple;
use roundhouse_formats::update;
use roundhouse_spaces::schema::Schema;

use crate::support::server::PATIENCE;
use crate::support::setting;

#[derive(Default)]
struct Tally {
    accepted: u64,
    refused: u64,
}

impl Tally {
    fn note(&mut self, accepted: bool) {
        *(if accepted { &mut self.accepted } else { &mut self.refused }) += 1;
    }
}

/// Runs `case` with one seed after another, on a thread of its own so that a hang is noticed.
fn fuzz<T: 'static>(prepare: fn() -> T, case: impl Fn(&T, &mut Rng, &mut Tally) + Send + 'static) {
    let time = Duration::from_secs(setting("FUZZ_SECONDS").unwrap_or(1));
    let (first, (begun, seeds)) = (setting("FUZZ_SEED").unwrap_or(0), channel());
    let worker = std::thread::spawn(move || {
        let (prepared, mut tally, start) = (prepare(), Tally::default(), Instant::now());
        for seed in first.. {
            begun.send(seed).unwrap();
            case(&prepared, &mut Rng::with_seed(seed), &mut tally);
            // Inputs that all fare alike would show little.
            if start.elapsed() >= time && tally.accepted > 0 && tally.refused > 0 {
                break;
            }
            assert!(start.elapsed() < time + PATIENCE, "all inputs were accepted, or none");
        }
        tally
    });
    let mut seed = first;
    loop {
        match seeds.recv_timeout(PATIENCE) {
            Ok(next) => seed = next,
            Err(RecvTimeoutError::Timeout) => panic!("hung at FUZZ_SEED={seed}"),
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    let Ok(Tally { accepted, refused }) = worker.join() else {
        panic!("failed at FUZZ_SEED={seed}")
    };
    println!("{} seeds: {accepted} inputs accepted, {refused} refused", seed - first + 1);
}

#[test]
fn updates() {
    fuzz(corpus::operations, |operations, random, tally| {
        let kinds = [FieldType::Unsigned, FieldType::String, FieldType::Double, FieldType::Any];
        let field = |(name, kind): (&str, _)| FieldDef::new(name, kind, true);
        let fields: Vec<_> =
            ["id", "name", "score", "doc"].into_iter().zip(kinds).map(field).collect();
        let mut tuple = encode(&corpus::wide_tuple(1));
        // Each result is the next input, so tuples drift far from the first.
        for _ in 0..100 {
            let chosen = (0..random.usize(1..5)).map(|_| mutate::pick(random, operations).clone());
            let chosen = chosen.collect();
            let (ops, base, mut out) =
                (mutate::packed(random, &chosen), random.u32(..2), Vec::new());
            let checked = update::check(&ops, base, &fields);
            let apply = if random.bool() { update::update } else { update::upsert };
            let applied = apply(&tuple, &ops, base, &fields, &mut out);
            assert!(checked.is_ok() || applied.is_err(), "{ops:x?} is malformed, but was applied");
            assert!(
                if applied.is_ok() {
                    take_tuple(&mut &out[..]) == Ok(&out[..])
                } else {
                    out.is_empty()
                },
                "{ops:x?}"
            );
            tally.note(applied.is_ok());
            if applied.is_ok() && out.len() < 2000 {
                tuple = out;
            }
        }
    });
}

#[test]
fn config() {
    fuzz(Schema::builtin, |schema, random, tally| {
        let page = include_str!("../../../docs/configuration.md");
        let example = page.split("```").nth(1).unwrap().trim_start_matches("toml");
        let text = mutate::text(random, example);
        match Config::parse(&text) {
            Ok(config) => tally.note(schema.steps(&config.declarations).is_ok()),
            Err(error) => {
                assert!(error.line <= text.lines().count() + 1 && !error.message.is_empty());
                tally.note(false);
            }
        }
    });
}
