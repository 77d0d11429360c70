//! Mutated files, mostly under valid checksums, read by a starting server and the offline tools.

use std::path::Path;

use fastrand::Rng;
use roundhouse_formats::msgpack::decode;
use roundhouse_formats::stored::batch::{BATCH_HEAD_BYTES, BatchHeader};
use roundhouse_formats::stored::change::{Change, Entry};
use roundhouse_formats::stored::manifest::{Manifest, Mark};
use roundhouse_formats::stored::snapshot::{ChunkHeader, SnapshotHeader, take_tuple};
use roundhouse_formats::stored::{BLOCK_BYTES, FRAME_HEAD_BYTES, frame_bytes};
use roundhouse_io::folder::{Kind, MANIFEST};
use roundhouse_io::sim::{Machine, Plan, Stop};
use roundhouse_io::{Access, Blocks, Fault, File, Flush};
use roundhouse_store::offline::{self, Passwords};

use super::corpus::{self, Seed};
use super::requests::{live, run_valid, send_mutants};
use super::{fuzz, mutate};
use crate::process::Process;
use crate::rig::{DATA, Script};

/// Two generations of snapshots, a closed log and an open one.
fn prepare() -> (Machine, Vec<Seed>) {
    let machine = Machine::new(0);
    live(&machine, 2, async |process| {
        for seeds in [corpus::setup(), corpus::writes()] {
            run_valid(process, seeds).await;
            process.on_first_core(async |core| Ok(core.checkpoint().await?)).await;
        }
        run_valid(process, corpus::writes()).await;
    });
    live(&machine, 2, async |process| run_valid(process, corpus::writes()).await);
    (machine, corpus::requests())
}

/// Returns the new size of the file.
fn edit(machine: &Machine, path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> u64 {
    let open = async |access| File::open(&machine.io(), path.into(), access).await.unwrap();
    machine.block_on(async {
        let file = open(Access::Read).await;
        let mut bytes = file.read(Blocks::zeroed(file.bytes() as usize), 0).await.unwrap().to_vec();
        change(&mut bytes);
        bytes.resize(bytes.len().max(1).next_multiple_of(file.block_bytes() as usize), 0);
        open(Access::Create).await.write(Blocks::padded(&bytes), 0, Flush::Now).await.unwrap();
        bytes.len() as u64
    })
}

fn edit_manifest(machine: &Machine, change: impl FnOnce(&mut Manifest)) -> Manifest {
    let mut manifest = Manifest::default();
    edit(machine, &Path::new(DATA).join(MANIFEST), |bytes| {
        manifest = Manifest::decode(bytes).unwrap();
        change(&mut manifest);
        *bytes = manifest.encode();
    });
    manifest
}

/// Mutates the bytes of a frame, and mostly mends its length and checksum.
fn mutate_frame(random: &mut Rng, frame: &mut Vec<u8>) {
    mutate::bytes(random, frame);
    if frame.len() >= FRAME_HEAD_BYTES && random.u8(..4) > 0 {
        let body_bytes = (frame.len() - FRAME_HEAD_BYTES) as u32;
        frame[8..12].copy_from_slice(&body_bytes.to_le_bytes());
        let checksum = crc32fast::hash(&[&frame[..12], &frame[FRAME_HEAD_BYTES..]].concat());
        frame[12..16].copy_from_slice(&checksum.to_le_bytes());
    }
}

fn mutate_one(random: &mut Rng, mut numbers: Vec<&mut u64>) {
    let number = numbers.swap_remove(random.usize(..numbers.len()));
    *number = mutate::number(random, *number);
}

fn mutate_payload(random: &mut Rng, mut payload: &[u8]) -> Vec<u8> {
    let mut entries = Vec::new();
    while let Ok(entry) = Entry::take(&mut payload) {
        entries.push(entry);
    }
    if random.u8(..4) == 0 {
        mutate::list(random, &mut entries);
    }
    let (chosen, mut out) = (random.usize(..entries.len().max(1)), Vec::new());
    for (at, entry) in entries.into_iter().enumerate() {
        let mut mutant = |array| mutate::packed(random, &decode(array).unwrap());
        match entry {
            Entry::Run(mut run) => {
                if at == chosen {
                    mutate_one(random, vec![&mut run.space, &mut run.first]);
                }
                run.encode(&mut out);
            }
            Entry::Change(change) if at != chosen => change.encode(&mut out),
            Entry::Change(Change::Put(tuple)) => Change::Put(&mutant(tuple)).encode(&mut out),
            Entry::Change(Change::Delete(key)) => Change::Delete(&mutant(key)).encode(&mut out),
            Entry::Change(event) => {
                let mut bytes = Vec::new();
                event.encode(&mut bytes);
                let at = random.usize(2..bytes.len());
                bytes[at] = mutate::number(random, bytes[at].into()) as u8;
                out.extend(bytes);
            }
        }
    }
    out
}

fn mutate_segment(random: &mut Rng, file: &mut [u8]) {
    let starts = (0..file.len()).step_by(BLOCK_BYTES);
    let starts: Vec<_> = starts.filter(|&at| file[at..].starts_with(b"RH")).collect();
    let rest = &mut file[*mutate::pick(random, &starts)..];
    let mut frame = rest[..frame_bytes(rest).unwrap()].to_vec();
    match BatchHeader::open(rest) {
        Ok((mut header, _)) if random.u8(..10) == 0 => {
            mutate_one(
                random,
                vec![&mut header.position, &mut header.durable, &mut header.log.epoch],
            );
            header.seal(&mut frame);
        }
        Ok((header, payload)) if random.u8(..4) > 0 => {
            frame.splice(BATCH_HEAD_BYTES.., mutate_payload(random, payload));
            header.seal(&mut frame);
        }
        _ => mutate_frame(random, &mut frame),
    }
    rest.iter_mut().zip(frame).for_each(|(old, new)| *old = new);
}

fn mutate_snapshot(random: &mut Rng, file: &mut Vec<u8>) {
    let (mut frames, mut rest) = (Vec::new(), &file[..]);
    while rest.starts_with(b"RH") {
        frames.push(rest.split_off(..frame_bytes(rest).unwrap()).unwrap().to_vec());
    }
    let (mut header, mut unpacked) = (SnapshotHeader::decode(&frames[0]).unwrap(), Vec::new());
    let last = frames.len() - 1;
    match (random.u8(..8), ChunkHeader::decode(&frames[last], &mut unpacked)) {
        (0, _) => mutate::list(random, &mut frames),
        (1, _) => mutate_frame(random, &mut frames[last]),
        (2, _) => {
            mutate_one(random, vec![&mut header.tuples, &mut header.number, &mut header.space]);
            frames[0].clear();
            header.encode(&mut frames[0]);
        }
        (4.., Ok(chunk)) => {
            let mut rest = &unpacked[..];
            let mut tuples: Vec<_> =
                std::iter::from_fn(|| take_tuple(&mut rest).ok().map(<[u8]>::to_vec)).collect();
            let at = random.usize(..tuples.len());
            tuples[at] = mutate::packed(random, &decode(&tuples[at]).unwrap());
            if random.u8(..4) == 0 {
                mutate::list(random, &mut tuples);
            }
            let (tuples, in_order) = (tuples.concat(), random.bool());
            frames[last].clear();
            ChunkHeader { tuple_bytes: tuples.len() as u32, in_order, ..chunk }
                .encode(&tuples, &mut frames[last]);
        }
        _ => mutate_frame(random, &mut frames[0]),
    }
    *file = frames.concat();
}

fn mutate_manifest(random: &mut Rng, manifest: &mut Manifest) {
    let at = random.usize(..manifest.logs.len());
    match random.u8(..8) {
        0 => mutate::list(random, &mut manifest.logs),
        1 => mutate::list(random, &mut manifest.snapshots),
        2 => mutate::list(random, &mut manifest.logs[at].segments),
        _ => {
            let (log, entry) = (&mut manifest.logs[at], manifest.snapshots.last_mut().unwrap());
            let mut numbers = vec![&mut manifest.epoch, &mut manifest.next_file, &mut log.id.epoch];
            numbers.extend([
                &mut entry.id,
                &mut entry.bytes,
                &mut entry.space,
                &mut entry.number,
                &mut entry.tuple_bytes,
            ]);
            numbers
                .extend(log.segments.iter_mut().flat_map(|file| [&mut file.id, &mut file.bytes]));
            for Mark { position, segment, offset } in
                [&mut log.kept_from, &mut log.replay_from].into_iter().chain(&mut log.end)
            {
                numbers.extend([position, segment, offset]);
            }
            mutate_one(random, numbers);
        }
    }
}

/// Short of a newer format, any damage leaves records to print and a store that starts.
fn salvage(machine: &Machine) {
    let (io, data, saved) = (machine.io(), Path::new(DATA), "/saved");
    let read = machine.block_on(async {
        offline::inspect_folder(&io, data, Passwords::Hidden, &mut std::io::sink()).await?;
        offline::salvage(&io, data, saved.as_ref()).await
    });
    if let Err(fault) = read {
        return assert!(fault.to_string().contains("is newer"), "{fault}");
    }
    let stop =
        Process::run(machine, Plan::default(), Script::default().settings(saved), async |_| ());
    assert!(matches!(stop, Stop::Finished), "the salvaged store: {stop:?}");
}

/// After `damage`, a server refuses to start, or serves. `check` has to foretell which.
fn fuzz_folder(damage: fn(&Machine, &mut Rng)) {
    fuzz(prepare, move |(base, seeds), random, tally| {
        let machine = base.fork(random.u64(..));
        damage(&machine, random);
        let (io, data) = (machine.io(), Path::new(DATA));
        let verdict = machine.block_on(offline::check(&io, data));
        salvage(&machine.fork(0));
        let mut started = false;
        let stop = Process::run(
            &machine,
            Plan::default(),
            Script::default().settings(DATA),
            async |process| {
                started = true;
                send_mutants(process, random, seeds).await;
            },
        );
        let refused = matches!(stop, Stop::Failed(Fault::Damaged { .. } | Fault::Unusable(_)));
        assert!(if started { matches!(stop, Stop::Finished) } else { refused }, "{stop:?}");
        match verdict {
            Ok(verdict) => assert_eq!(verdict.starts, started, "{verdict:?}, {stop:?}"),
            // It also reads files that a start does not.
            Err(fault) => assert!(!started || fault.to_string().contains("is newer"), "{fault}"),
        }
        tally.note(started);
    });
}

#[test]
fn wal() {
    fuzz_folder(|machine, random| {
        let logs = edit_manifest(machine, |_| ()).logs;
        let segments: Vec<_> = logs.iter().flat_map(|log| &log.segments).collect();
        let path = Kind::Segment.path(DATA.as_ref(), mutate::pick(random, &segments).id);
        edit(machine, &path, |file| mutate_segment(random, file));
    });
}

#[test]
fn snapshot() {
    fuzz_folder(|machine, random| {
        let id = mutate::pick(random, &edit_manifest(machine, |_| ()).newest_snapshots()).id;
        let path = Kind::Snapshot.path(DATA.as_ref(), id);
        let bytes = edit(machine, &path, |file| mutate_snapshot(random, file));
        edit_manifest(machine, |manifest| {
            manifest.snapshots.iter_mut().find(|entry| entry.id == id).unwrap().bytes = bytes;
        });
    });
}

#[test]
fn manifest() {
    fuzz_folder(|machine, random| {
        if random.bool() {
            edit_manifest(machine, |manifest| mutate_manifest(random, manifest));
        } else {
            edit(machine, &Path::new(DATA).join(MANIFEST), |file| {
                file.truncate(frame_bytes(file).unwrap());
                mutate_frame(random, file);
            });
        }
    });
}
