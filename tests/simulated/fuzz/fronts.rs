//! Mutated commands of memcached and requests of the 2011 protocol, run by the whole server.

use fastrand::Rng;
use roundhouse_formats::legacy::{self, kind};
use roundhouse_formats::memcached::{HEADER_BYTES, Header, status};
use roundhouse_io::sim::Machine;
use roundhouse_server::Front;

use super::requests::{live, run_valid};
use super::{Tally, corpus, fuzz, mutate};
use crate::caches::{self, make_item_spaces};
use crate::support::fronts::{
    field, old_insert, old_request, old_select, old_tuple, packet, words,
};

/// `judge` checks that what came back is whole replies, and says of each whether it is a success.
fn converse(
    front: fn() -> Front,
    seeds: fn() -> Vec<Vec<u8>>,
    judge: fn(&[u8], &[u8], &mut Tally),
) {
    let prepare = || {
        let machine = Machine::new(0);
        live(&machine, 2, async |process| {
            run_valid(process, corpus::setup()).await;
            make_item_spaces(process).await;
        });
        machine
    };
    fuzz(prepare, move |base, random, tally| {
        let (machine, seeds) = (base.fork(random.u64(..)), seeds());
        live(&machine, random.usize(1..4), async |process| {
            for _ in 0..20 {
                let input =
                    Vec::from_iter((0..random.u8(1..40)).flat_map(|_| mutant(random, &seeds)));
                let connection = process.connect_to(front());
                connection.send(&input);
                judge(&input, &connection.finish().await, tally);
            }
        });
        machine.cut_power();
        live(&machine, 2, async |_| ());
    });
}

/// Most keep their length, so that what follows them is still understood.
fn mutant(random: &mut Rng, seeds: &[Vec<u8>]) -> Vec<u8> {
    let mut request = mutate::pick(random, seeds).clone();
    match random.u8(..12) {
        0 => mutate::bytes(random, &mut request),
        1..6 => {
            let at = random.usize(..request.len());
            let any = random.u8(..);
            request[at] = *mutate::pick(
                random,
                &[0, 1, 4, 8, 0x7f, 0x80, 0xff, b' ', b'\n', b'-', b'9', any],
            );
        }
        _ => {}
    }
    request
}

#[test]
fn memcached_text() {
    let seeds = || {
        let lines = [
            "set a 1 0 2\r\n10",
            "add b 2 1 1 noreply\r\nx",
            "replace a 3 -1 0\r\n",
            "append a 0 0 1\r\n7",
            "prepend b 0 0 1\r\n1",
            "cas a 4294967295 9223372036854775807 1 18446744073709551615\r\nx",
            "get a b c",
            "gets a",
            "gat 10 a b",
            "gats 2592001 a",
            "touch a 5",
            "incr a 18446744073709551615",
            "decr b 1 noreply",
            "delete a 0 noreply",
            "delete b",
            "flush_all 10",
            "flush_all",
            "stats",
            "stats reset",
            "stats settings",
            "version",
            "verbosity 1",
        ];
        lines.map(|line| format!("{line}\r\n").into_bytes()).into()
    };
    converse(caches::memcached, seeds, |input, output, tally| {
        assert!(output.is_empty() || output.ends_with(b"\r\n") || input[0] == 0x80);
        let is_error = |line: &[u8]| line.windows(5).any(|word| word == b"ERROR");
        output.split(|&byte| byte == b'\n').for_each(|line| tally.note(!is_error(line)));
    });
}

#[test]
fn memcached_binary() {
    let seeds = || {
        let shape = |opcode| -> [&[u8]; 3] {
            match opcode {
                0x01..=0x03 | 0x11..=0x13 => [&[0; 8], b"a", b"12"],
                0x05 | 0x06 | 0x15 | 0x16 => [&[1; 20], b"a", b""],
                0x0e | 0x0f | 0x19 | 0x1a => [b"", b"a", b"3"],
                0x1c..=0x1e | 0x23 | 0x24 => [&[0, 0, 0, 1], b"a", b""],
                0x08 | 0x18 => [&[0; 4], b"", b""],
                0x0a | 0x0b | 0x10 => [b""; 3],
                _ => [b"", b"a", b""],
            }
        };
        (0..0x26).map(|opcode| packet(opcode, 1, shape(opcode))).collect()
    };
    converse(caches::memcached, seeds, |input, mut output, tally| {
        while input.first() == Some(&0x80) && !output.is_empty() {
            let header = Header::decode(output.first_chunk().unwrap());
            assert!(header.is_reply && header.status != status::INTERNAL_ERROR, "{output:?}");
            tally.note(header.status == status::OK);
            output = &output[HEADER_BYTES + header.body_bytes as usize..];
        }
    });
}

#[test]
fn requests_of_2011() {
    let seeds = || {
        let (one, wide) = (&1u32.to_le_bytes()[..], &u64::MAX.to_le_bytes()[..]);
        let splice = [field(&[0xff; 4]), field(one), field(b"new")].concat();
        let mut seeds = vec![
            old_request(kind::PING, 1, &[]),
            old_request(kind::CALL, 1, &[&words(&[0]), &field(b"f"), &old_tuple(&[b"a"])]),
        ];
        for (space, key) in (512..520).flat_map(|space| [(space, one), (space, b"name")]) {
            let (head, whole) = (words(&[space, 1]), old_tuple(&[key]));
            seeds.extend([
                old_insert(1, space, &[key, one, wide, b"\x91\x01"]),
                old_insert(1, space, &[key, b"text"]),
                old_request(kind::INSERT, 1, &[&words(&[space, 5]), &old_tuple(&[key, b"a", one])]),
                old_select(1, space, [0, 1], &[&[key]]),
                old_select(1, space, [1, 3], &[&[key], &[], &[key]]),
                old_request(kind::DELETE, 1, &[&head, &whole]),
                old_request(kind::OLD_DELETE, 1, &[&head[..4], &whole]),
            ]);
            seeds.extend((0..8).map(|code| {
                let operation =
                    [words(&[1]), vec![code], field(if code == 5 { &splice } else { one })];
                old_request(
                    kind::UPDATE,
                    1,
                    &[&head, &whole, &words(&[2]), &operation.concat().repeat(2)],
                )
            }));
        }
        seeds
    };
    converse(caches::legacy, seeds, |input, output, tally| {
        fn frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
            std::iter::from_fn(move || bytes.split_off(..legacy::first_frame(bytes)?.1.len()))
        }
        // A request that is cut short is answered too, if its length is over the limit.
        let (asked, answered) = (frames(input).count(), frames(output).count());
        assert!((asked..=asked + 1).contains(&answered), "{answered} replies to {asked}");
        assert_eq!(frames(output).map(<[u8]>::len).sum::<usize>(), output.len());
        frames(output).for_each(|reply| tally.note(reply.get(12).is_none_or(|&code| code == 0)));
    });
}
