//! Mutated requests, run by the whole server.

use fastrand::Rng;
use futures::future::join_all;
use roundhouse_formats::iproto::reply::Reply;
use roundhouse_formats::iproto::request::NamedRequest;
use roundhouse_formats::iproto::{Header, key, kind, split_frame};
use roundhouse_formats::msgpack::{Pack, Value, encode};
use roundhouse_io::sim::{Machine, Plan, Stop};

use super::corpus::{self, Seed};
use super::{fuzz, mutate};
use crate::process::Process;
use crate::rig::{DATA, Script};

/// Runs one life of a server, which has to start.
pub fn live(machine: &Machine, cores: usize, clients: impl AsyncFnOnce(&Process<'_>)) {
    let settings = Script { cores, ..Script::default() }.settings(DATA);
    let stop = Process::run(machine, Plan::default(), settings, clients);
    assert!(matches!(stop, Stop::Finished), "{stop:?}");
}

pub async fn run_valid(process: &Process<'_>, seeds: Vec<Seed>) {
    let mut connection = process.connect();
    for seed in seeds {
        assert_eq!(connection.exchange(&corpus::frame_of(&seed)).await.error(), None, "{seed:?}");
    }
}

/// The rig's largest tuple, and the room that a request has beside it.
const REQUEST_BYTES_MAX: usize = 2 << 20;

fn frames(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let frame;
        (frame, input) = split_frame(input).ok()??;
        Some(frame)
    })
}

/// Lua reaches the real machine, so no mutant may run any.
fn runs_lua(frame: &[u8]) -> bool {
    Header::decode(frame).is_ok_and(|(header, body)| match header.kind {
        kind::CALL | kind::CALL_16 => NamedRequest::decode(key::FUNCTION, body)
            .is_ok_and(|call| !matches!(call.name, b"box.snapshot" | b"roundhouse.status")),
        other => other == kind::EVAL,
    })
}

fn mutant(random: &mut Rng, seeds: &[Seed], streams: u64) -> Vec<u8> {
    let (kind, body) = mutate::pick(random, seeds);
    let header = [(key::KIND, *kind), (key::SYNC, 1), (key::STREAM, random.u64(..=streams))];
    let header = Value::Map(header.map(|(key, value)| (key.into(), value.into())).into());
    let header =
        if random.u8(..16) == 0 { mutate::packed(random, &header) } else { encode(&header) };
    let body = if random.u8(..4) == 0 { encode(body) } else { mutate::packed(random, body) };
    let mut frame = Vec::new();
    frame.pack_uint((header.len() + body.len()) as u64).pack_raw(&header).pack_raw(&body);
    frame
}

/// What one connection sends. Its end may have lost its framing.
fn conversation(random: &mut Rng, seeds: &[Seed]) -> Vec<u8> {
    let (mut input, streams) = (Vec::new(), random.u64(..3));
    for left in (0..random.u8(1..80)).rev() {
        let mut frame = mutant(random, seeds, streams);
        if left == 0 {
            mutate::bytes(random, &mut frame);
        }
        if !frames(&frame).any(runs_lua) {
            input.extend(frame);
        }
    }
    input
}

/// Sends mutants on a few connections at once. Returns whether each was accepted.
pub async fn send_mutants(process: &Process<'_>, random: &mut Rng, seeds: &[Seed]) -> Vec<bool> {
    let inputs: Vec<_> = (0..random.u8(1..4)).map(|_| conversation(random, seeds)).collect();
    let talk = async |input: Vec<u8>| {
        let connection = process.connect();
        connection.send(&input);
        let output = connection.finish().await;
        let accepted = |frame| Reply::decode(frame).unwrap().error().is_none();
        let replies: Vec<_> = frames(&output).map(accepted).collect();
        // A length that is broken, or over the limit, gets a reply of its own and ends the session.
        let asked = frames(&input).take_while(|frame| frame.len() <= REQUEST_BYTES_MAX).count();
        assert!(
            (asked..=asked + 1).contains(&replies.len()),
            "{} replies to {asked}",
            replies.len()
        );
        replies
    };
    join_all(inputs.into_iter().map(talk)).await.concat()
}

#[test]
fn requests() {
    let prepare = || {
        let machine = Machine::new(0);
        live(&machine, 2, async |process| run_valid(process, corpus::setup()).await);
        (machine, corpus::requests())
    };
    fuzz(prepare, |(base, seeds), random, tally| {
        let machine = base.fork(random.u64(..));
        live(&machine, random.usize(1..4), async |process| {
            for _ in 0..3 {
                send_mutants(process, random, seeds)
                    .await
                    .into_iter()
                    .for_each(|ok| tally.note(ok));
            }
        });
        // Whatever was accepted must not stand in the way of the next start.
        machine.cut_power();
        live(&machine, 2, async |_| ());
    });
}

#[test]
fn a_request_that_names_two_spaces_is_refused() {
    live(&Machine::new(0), 1, async |process| {
        run_valid(process, corpus::setup()).await;
        let row = roundhouse_formats::tuple!["max_id", "not a number"];
        let body = [(key::SPACE, 512.into()), (key::SPACE, 272.into()), (key::TUPLE, row)];
        let body = Value::Map(body.map(|(key, value)| (key.into(), value)).into());
        let frame = corpus::frame_of(&(kind::REPLACE, body));
        assert!(process.connect().exchange(&frame).await.error().is_some());
    });
}
