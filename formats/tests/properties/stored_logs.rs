//! The records of journals and segments.

use fastrand::Rng;
use roundhouse_formats::stored::journal::{Note, Record, Run};
use roundhouse_formats::stored::messages::{Block, Stamp, entry_bytes, put_message};
use roundhouse_formats::stored::segment::Place;

use crate::scribe::{bytes_from, mutate};

fn entries(messages: &[Vec<u8>]) -> Vec<u8> {
    let mut out = Vec::new();
    messages.iter().for_each(|message| put_message(&mut out, message));
    assert_eq!(out.len() as u64, messages.iter().map(|it| entry_bytes(it)).sum::<u64>());
    out
}

fn messages(random: &mut Rng) -> Vec<Vec<u8>> {
    (0..random.usize(1..9)).map(|_| bytes_from(b"\0ab", 200, random)).collect()
}

#[test]
fn journal_records_read_back_and_no_mutant_of_them_panics() {
    for seed in 0..2000 {
        let mut random = Rng::with_seed(seed);
        let (messages, name) = (messages(&mut random), bytes_from(b"n\0", 9, &mut random));
        let run = Run {
            first: random.u64(..1 << 50),
            count: messages.len() as u64,
            stamp: Stamp { time: random.u64(..), spool: random.u32(..) },
            producer: random.bool().then(|| (random.u128(..), random.u64(..))),
            entries: &entries(&messages),
        };
        let note = Note::Consumer(name.clone(), random.bool().then_some(seed));
        let mut bytes = note.encode(&name);
        run.append(&name, &mut bytes);
        let mut rest = &bytes[..];
        assert_eq!(Record::take(&mut rest), Ok((&name[..], Record::Note(note))), "seed {seed}");
        assert_eq!(Record::take(&mut rest), Ok((&name[..], Record::Run(run))), "seed {seed}");
        assert!(rest.is_empty());
        mutate(&mut bytes, &mut random);
        let mut rest = &bytes[..];
        while Record::take(&mut rest).is_ok() {}
    }
}

#[test]
fn a_block_reads_back_only_unchanged_and_in_its_own_file() {
    for seed in 0..2000 {
        let mut random = Rng::with_seed(seed);
        let (messages, mut block) = (messages(&mut random), Block::empty(seed));
        block.extend(
            Some(Stamp { time: seed, spool: 0 }),
            messages.len() as u64,
            &entries(&messages),
        );
        if random.bool() {
            block.pack(&mut Vec::new());
        }
        let (place, mut frame) = (Place { store: random.u128(..), segment: seed }, Vec::new());
        place.append_block(&block, &mut frame);
        assert_eq!(place.open_block(&frame), Ok((block.head.clone(), &block.body[..])));
        assert!(Place { segment: seed + 1, ..place }.open_block(&frame).is_err());

        let (skipped, mut scratch) = (random.usize(..messages.len()), Vec::new());
        let part = block.part(seed + skipped as u64..u64::MAX).unwrap();
        let read = part.messages(&mut scratch).unwrap().map(|it| (it.stamp.time, it.bytes));
        assert!(read.eq(messages[skipped..].iter().map(|it| (seed, &it[..]))), "seed {seed}");

        let at = random.usize(..frame.len());
        frame[at] ^= 1 << random.u8(..8);
        assert!(place.open_block(&frame).is_err(), "seed {seed}");
        mutate(&mut block.body, &mut random);
        let _ = block.messages(&mut scratch).map(Iterator::count);
    }
}
