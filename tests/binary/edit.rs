//! Edits to the files of a stopped server. Each either changes nothing that is served, or stops
//! the start with the file and offset and leaves the folder as it was.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use roundhouse_formats::stored::batch::BatchHeader;
use roundhouse_formats::stored::manifest::{LogEntry, Manifest};
use roundhouse_formats::stored::{BLOCK_BYTES, FORMAT_VERSION, FRAME_HEAD_BYTES, frame_bytes};
use roundhouse_io::folder::Kind;

use crate::support::model::Space;
use crate::support::server::{Server, run, scratch, stored_files, wait_until};
use crate::support::workload::Workload;
use crate::support::{OnFailure, seeds};

type Files = BTreeMap<PathBuf, Vec<u8>>;

struct Batch {
    file: PathBuf,
    offset: usize,
    is_seal: bool,
}

/// The batches of each log whose end the manifest does not record.
fn open_logs(files: &Files) -> Vec<Vec<Batch>> {
    let batches = |log: &LogEntry| {
        let mut batches = Vec::new();
        for segment in &log.segments {
            let file = Kind::Segment.path(Path::new(""), segment.id);
            let bytes = files.get(&file).map_or(&[][..], Vec::as_slice);
            for offset in (0..bytes.len()).step_by(BLOCK_BYTES) {
                if let Ok((header, payload)) = BatchHeader::open(&bytes[offset..])
                    && header.log == log.id
                {
                    batches.push(Batch { file: file.clone(), offset, is_seal: payload.is_empty() });
                }
            }
        }
        batches
    };
    let manifest = Manifest::decode(&files[Path::new("manifest")]).unwrap();
    manifest.logs.iter().filter(|log| log.end.is_none()).map(batches).collect()
}

struct Stopped {
    files: Files,
    workload: Workload,
    served: Vec<Space>,
}

impl Stopped {
    /// Has snapshots of two ages, logs that have ended, and logs that only a seal ends.
    fn new() -> Self {
        let (data, mut workload) = (scratch(), Workload::new(7, 6));
        let mut server = Server::start(data.path(), 2, &[]);
        for _ in 0..2 {
            server = workload.run(server, 300);
            server.snapshot();
        }
        workload.run(server, 200).stop();
        let server = workload.run(Server::start(data.path(), 3, &[]), 200);
        let served = workload.read_all(&server);
        workload.resume(served.clone());
        wait_until("the idle logs are sealed", || {
            open_logs(&stored_files(data.path()))
                .iter()
                .all(|log| log.last().is_none_or(|it| it.is_seal))
        });
        server.kill();
        Self { files: stored_files(data.path()), workload, served }
    }

    /// The last line of the refusal to start after `edit`, if there is one.
    fn refusal(&self, edit: impl FnOnce(&mut Files)) -> Option<String> {
        let (data, mut files) = (scratch(), self.files.clone());
        edit(&mut files);
        for dir in ["wal", "snapshots"] {
            fs::create_dir(data.path().join(dir)).unwrap();
        }
        for (path, bytes) in &files {
            fs::write(data.path().join(path), bytes).unwrap();
        }
        match Server::try_start(data.path(), 2, &[]) {
            Ok(server) => {
                assert!(self.workload.read_all(&server) == self.served, "other data is served");
                None
            }
            Err(log) => {
                assert!(!run("check", data.path(), None).status.success(), "check missed: {log}");
                assert!(stored_files(data.path()) == files, "a refused start changed the folder");
                log.lines().last().map(Into::into)
            }
        }
    }

    /// Whether the start was refused. If so, the line must name one of `edited`.
    fn refuses(&self, edited: &[&Path], edit: impl FnOnce(&mut Files)) -> bool {
        let names_one = |line: &String| {
            let named = edited.iter().any(|path| line.contains(path.to_str().unwrap()));
            assert!(named && line.contains("offset"), "{edited:?}: {line}");
        };
        self.refusal(edit).inspect(names_one).is_some()
    }
}

#[test]
fn a_flipped_byte_is_harmless_or_named() {
    let store = Stopped::new();
    let refused = seeds(60).filter(|&seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let (path, bytes) = random.choice(&store.files).unwrap();
        // Most of a segment is zeros, and most that can go wrong is at the start of a block.
        let used = bytes.iter().rposition(|&byte| byte != 0).unwrap_or(0) + 1;
        let at = match seed % 4 {
            0 => random.usize(..bytes.len()),
            1 => random.usize(..used),
            _ => random.usize(..used) / BLOCK_BYTES * BLOCK_BYTES + random.usize(..96),
        };
        let _failure = OnFailure(format!("RIG_SEED={seed}: byte {at} of {path:?}"));
        store.refuses(&[path], |files| files.get_mut(path).unwrap()[at] ^= 1 << random.u8(..8))
    });
    assert!(refused.count() > 0);
}

#[test]
fn damage_to_the_last_write_of_a_log_is_not_taken_for_a_torn_write() {
    let store = Stopped::new();
    let logs = open_logs(&store.files);
    assert!(!logs.is_empty());
    for log in logs {
        let Batch { file, offset, .. } = log.iter().rfind(|batch| !batch.is_seal).unwrap();
        assert!(
            store.refuses(&[file], |files| files.get_mut(file).unwrap()[*offset..][..512].fill(0))
        );
    }
}

#[test]
fn a_cut_swapped_or_deleted_file_is_harmless_or_named() {
    let store = Stopped::new();
    let mut refused = 0;
    for (path, other) in store.files.keys().zip(store.files.keys().cycle().skip(1)) {
        let _failure = OnFailure(format!("{path:?}"));
        let (bytes, other_bytes) = (&store.files[path], &store.files[other]);
        let cut =
            |len: usize| store.refuses(&[path], |files| files.get_mut(path).unwrap().truncate(len));
        let swap = |files: &mut Files| {
            files.extend([(path.clone(), other_bytes.clone()), (other.clone(), bytes.clone())]);
        };
        let outcomes = [
            cut(bytes.len() - BLOCK_BYTES),
            cut(bytes.len().min(2 * BLOCK_BYTES) / 50),
            store.refuses(&[path, other], swap),
            store.refuses(&[path], |files| drop(files.remove(path))),
        ];
        refused += outcomes.into_iter().filter(|&refused| refused).count();
    }
    assert!(refused > store.files.len());
}

#[test]
fn a_newer_format_is_refused_and_left_untouched() {
    let line = Stopped::new().refusal(|files| {
        let frame = files.get_mut(Path::new("manifest")).unwrap();
        frame[4..8].copy_from_slice(&(FORMAT_VERSION + 1).to_le_bytes());
        let covered =
            [&frame[..12], &frame[FRAME_HEAD_BYTES..frame_bytes(frame).unwrap()]].concat();
        frame[12..16].copy_from_slice(&crc32fast::hash(&covered).to_le_bytes());
    });
    assert!(line.as_ref().is_some_and(|line| line.contains("newer")), "{line:?}");
}
