//! Mounts of one MinIO, beside each other and the bare disk. Nothing is pinned here.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use roundhouse_perf::report::{Metric, Section, Unit};

use super::{Plan, Workload, cluster};
use crate::files::{Kind, Minio, Mount, SearchNode};
use crate::options::name_of;
use crate::server::Server;
use crate::session::Session;
use crate::{interrupt, machine};

pub(super) const CREATE: Metric = Metric::result("create", Unit::PerSecond);
const STAT: Metric = Metric::result("stat", Unit::PerSecond);
const LIST: Metric = Metric::result("list", Unit::PerSecond);
const UNLINK: Metric = Metric::result("unlink", Unit::PerSecond);
pub(super) const PUTS: Metric = Metric::result("puts", Unit::Count);
const WRITE: Metric = Metric::result("write", Unit::BytesPerSecond);
pub(super) const COLD_READ: Metric = Metric::result("cold_read", Unit::BytesPerSecond);
const CACHED_READ: Metric = Metric::result("cached_read", Unit::BytesPerSecond);
const RANDOM_READS: [(Metric, usize); 2] = [
    (Metric::result("random_1", Unit::PerSecond), 1),
    (Metric::result("random_16", Unit::PerSecond), 16),
];
pub(super) const MOUNT_TIME: Metric = Metric::result("mount", Unit::Seconds);
const MOUNT_AFTER_KILL: Metric = Metric::result("mount_after_kill", Unit::Seconds);
const MEMORY_PER_FILE: Metric = Metric::result("memory_per_file", Unit::Bytes);
const INDEXING: Metric = Metric::result("indexing", Unit::Seconds);

pub(super) const PAGE_BYTES: usize = 4096;
const TRANSFER_BYTES: usize = 1 << 20;
const CREATORS: usize = 32;
const DOCUMENTS_PER_BULK: usize = 1000;
/// Until the JVM has compiled its hot paths, it measures only itself.
const WARM_UP_INDEXES: usize = 1;

pub fn run(session: &mut Session<'_>, plan: Plan<'_>, workload: Workload) -> Result<()> {
    machine::pin_thread(&roundhouse_io::executor::allowed_cpus()?)?;
    let (options, scratch) = (plan.options, session.scratch.path().to_owned());
    let (minio, binary) = (Minio::start(&scratch)?, session.roundhouse);
    let mount = |kind| Mount::new(kind, binary, &minio, &scratch, None);
    let kinds = match options.against {
        Some(_) => &[Kind::Roundhouse, Kind::S3fs, Kind::Rclone, Kind::Disk][..],
        None => &[Kind::Roundhouse, Kind::Disk],
    };
    let (runs, count) = (workload.runs(options), workload.keys(options) as usize);
    let mut section = Section::new(name_of(workload)).with("runs", runs);
    let bytes = options.file_size.0.max(1).next_multiple_of(TRANSFER_BYTES as u64);
    let share = |server: &Server| {
        Mount::new(Kind::Roundhouse, binary, &minio, &scratch, Some(&cluster::meta_url(server)))
    };
    match workload {
        Workload::SharedFiles => {
            let run = |session: &Session<'_>, section: &mut Section, _| {
                let server = session.subject(plan.placement)?;
                cluster::shared_files(&share(&server)?, &minio, count, section)?;
                options.against.map_or(Ok(()), |_| {
                    cluster::shared_files(&mount(Kind::S3fs)?, &minio, count, section)
                })
            };
            session.measure(
                runs,
                section.with("files", count).with("writers", cluster::WRITERS),
                run,
                |_| (),
            )
        }
        Workload::SlowBucket => {
            let run = |_: &Session<'_>, section: &mut Section, _| {
                cluster::slow_bucket(mount(Kind::Roundhouse)?, &minio, bytes, section)
            };
            let section = section.with("delay", humantime::format_duration(cluster::BUCKET_DELAY));
            session.measure(runs, section.with("size", Unit::Bytes.show(bytes as f64)), run, |_| ())
        }
        Workload::ColdNode => {
            let run = |session: &Session<'_>, section: &mut Section, _| {
                let server = session.subject(plan.placement)?;
                cluster::cold_node(share(&server)?, &server, section)
            };
            session.measure(runs, section, run, |_| ())
        }
        Workload::SmallFiles => {
            let run = |_: &Session<'_>, section: &mut Section, _| {
                kinds
                    .iter()
                    .try_for_each(|&kind| small_files(&mount(kind)?, &minio, count, section))
            };
            session.measure(runs, section.with("files", count), run, |_| ())
        }
        Workload::LargeFile => {
            let time = workload.duration(options);
            let run = |_: &Session<'_>, section: &mut Section, _| {
                kinds
                    .iter()
                    .try_for_each(|&kind| large_file(mount(kind)?, bytes, time, section))?;
                nix::unistd::sync();
                for (metric, time) in
                    [WRITE, COLD_READ].into_iter().zip(minio.time_directly(bytes)?)
                {
                    section.record("minio", metric, bytes as f64 / time.as_secs_f64());
                }
                Ok(())
            };
            section.notes.extend(
                options.against.map(|_| "rclone's fsync returns before its upload.".into()),
            );
            session.measure(runs, section.with("size", Unit::Bytes.show(bytes as f64)), run, |_| ())
        }
        Workload::ManyFiles => {
            let run = |_: &Session<'_>, section: &mut Section, _| {
                many_files(mount(Kind::Roundhouse)?, count, section)
            };
            session.measure(runs, section.with("files", count), run, |_| ())
        }
        _ => {
            let home = options
                .opensearch
                .as_deref()
                .context("name OpenSearch's folder with --opensearch")?;
            let (mounts, bulks) = ([mount(Kind::Roundhouse)?, mount(Kind::Disk)?], bulks(count));
            let start = |it: &Mount<'_>| {
                let node = SearchNode::start(
                    &std::path::absolute(home)?,
                    &it.point.join("search"),
                    &scratch,
                )?;
                (0..WARM_UP_INDEXES)
                    .try_for_each(|at| node.index(&format!("warm-{at}"), &bulks, count))?;
                Ok((it.kind.name(), node))
            };
            let nodes = mounts.iter().map(start).collect::<Result<Vec<_>>>()?;
            let run = |_: &Session<'_>, section: &mut Section, number| {
                nodes.iter().try_for_each(|(name, node)| {
                    let time = seconds(|| node.index(&format!("run-{number}"), &bulks, count))?;
                    section.record(name, INDEXING, time);
                    Ok(())
                })
            };
            session.measure(runs, section.with("documents", count), run, |_| ())
        }
    }
}

pub(super) fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

pub(super) fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::fill(&mut noise);
    noise
}

fn small_files(
    mount: &Mount<'_>,
    minio: &Minio,
    count: usize,
    section: &mut Section,
) -> Result<()> {
    let (name, dir, content) = (mount.kind.name(), mount.point.join("small"), noise(PAGE_BYTES));
    fs::create_dir(&dir)?;
    let paths: Vec<_> = (0..count).map(|number| dir.join(format!("file-{number:07}"))).collect();
    let each = |step: &dyn Fn(&Path) -> Result<()>| {
        seconds(|| paths.iter().try_for_each(|path| interrupt::check().and_then(|()| step(path))))
    };
    let puts_before = minio.puts()?;
    let create = each(&|path| Ok(fs::write(path, &content)?))?;
    if mount.kind == Kind::Roundhouse {
        File::open(&dir)?.sync_all()?;
    }
    mount.await_uploads((count * PAGE_BYTES) as u64)?;
    let puts = minio.puts()? - puts_before;
    let stat = each(&|path| {
        ensure!(path.metadata()?.len() == PAGE_BYTES as u64, "{name} shows a wrong size");
        Ok(())
    })?;
    let list = seconds(|| {
        ensure!(fs::read_dir(&dir)?.flatten().count() == count, "{name} lists other files");
        Ok(())
    })?;
    let unlink = each(&|path| Ok(fs::remove_file(path)?))?;
    for (metric, time) in [(CREATE, create), (STAT, stat), (LIST, list), (UNLINK, unlink)] {
        section.record(&name, metric, count as f64 / time);
    }
    if mount.kind != Kind::Disk {
        section.record(&name, PUTS, puts);
    }
    Ok(())
}

/// Each page of the large file begins with its offset.
pub(super) fn check_pages(bytes: &[u8], offset: u64) -> Result<()> {
    let mut pages = (offset..).step_by(PAGE_BYTES).zip(bytes.chunks(PAGE_BYTES));
    ensure!(pages.all(|(at, page)| page.starts_with(&at.to_le_bytes())), "a read gave wrong bytes");
    interrupt::check()
}

/// Returns the seconds that it took, `fsync` included.
pub(super) fn write_large(path: &Path, bytes: u64) -> Result<f64> {
    let mut buffer = noise(TRANSFER_BYTES);
    nix::unistd::sync();
    seconds(|| {
        let mut file = File::create(path)?;
        for offset in (0..bytes).step_by(TRANSFER_BYTES) {
            for (at, page) in (offset..).step_by(PAGE_BYTES).zip(buffer.chunks_mut(PAGE_BYTES)) {
                page[..8].copy_from_slice(&at.to_le_bytes());
            }
            interrupt::check()?;
            file.write_all(&buffer)?;
        }
        Ok(file.sync_all()?)
    })
}

pub(super) fn read_large(path: &Path, bytes: u64) -> Result<f64> {
    let mut buffer = noise(TRANSFER_BYTES);
    seconds(|| {
        let mut file = File::open(path)?;
        (0..bytes).step_by(TRANSFER_BYTES).try_for_each(|offset| {
            file.read_exact(&mut buffer)?;
            check_pages(&buffer, offset)
        })
    })
}

fn large_file(
    mut mount: Mount<'_>,
    bytes: u64,
    time: Duration,
    section: &mut Section,
) -> Result<()> {
    let (name, path) = (mount.kind.name(), mount.point.join("large"));
    let (write, read) = (write_large(&path, bytes)?, || read_large(&path, bytes));
    mount.await_uploads(bytes)?;
    mount.remount(false)?;
    let cold = read()?;
    // A cache may have let some of a fast download go by.
    for _ in 0..2 {
        mount.remount(true)?;
        read()?;
    }
    mount.remount(true)?;
    for (metric, time) in [(WRITE, write), (COLD_READ, cold), (CACHED_READ, read()?)] {
        section.record(&name, metric, bytes as f64 / time);
    }
    for (metric, readers) in RANDOM_READS {
        mount.remount(true)?;
        section.record(&name, metric, random_reads(&path, bytes, readers, time)?);
    }
    Ok(())
}

/// Runs `work` on each of `count` threads, and adds up what they return.
pub(super) fn in_threads(
    count: usize,
    work: impl Fn(usize) -> Result<usize> + Sync,
) -> Result<usize> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|number| scope.spawn(move || work(number))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a panic ends the process")).sum()
    })
}

/// No page is read twice, so none comes from the page cache.
fn random_reads(path: &Path, bytes: u64, readers: usize, time: Duration) -> Result<f64> {
    let mut offsets: Vec<_> = (0..bytes).step_by(PAGE_BYTES).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut offsets);
    let start = Instant::now();
    let reads = in_threads(readers, |reader| {
        let (file, mut page) = (File::open(path)?, [0; PAGE_BYTES]);
        posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM)?;
        let own =
            offsets.iter().skip(reader).step_by(readers).take_while(|_| start.elapsed() < time);
        own.map(|&offset| {
            file.read_exact_at(&mut page, offset)?;
            check_pages(&page, offset).map(|()| 1)
        })
        .sum()
    })?;
    Ok(reads as f64 / start.elapsed().as_secs_f64())
}

fn many_files(mut mount: Mount<'_>, count: usize, section: &mut Section) -> Result<()> {
    let (name, point, content) = (mount.kind.name(), mount.point.clone(), noise(100));
    let path =
        |number: usize| point.join(format!("folder-{:04}/file-{number:07}.dat", number / 1000));
    in_threads(CREATORS, |creator| {
        for first in (0..count).step_by(1000).skip(creator).step_by(CREATORS) {
            interrupt::check()?;
            fs::create_dir(path(first).with_file_name(""))?;
            (first..count.min(first + 1000))
                .try_for_each(|number| fs::write(path(number), &content))?;
        }
        Ok(0)
    })?;
    mount.kill();
    section.record(&name, MOUNT_AFTER_KILL, mount.start()?);
    mount.stop()?;
    section.record(&name, MOUNT_TIME, mount.start()?);
    ensure!(fs::read(path(count - 1))? == content, "the last file is wrong");
    section.record(&name, MEMORY_PER_FILE, mount.resident_bytes()? / count as f64);
    Ok(())
}

/// Bulk requests of log-like documents.
fn bulks(documents: usize) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut document = |number: usize| {
        let mut word = |_| format!("w{:x} ", random.u32(..50_000) % random.u32(1..50_000));
        let (message, host) = (String::from_iter((0..24).map(&mut word)), number % 50);
        format!(
            "{{\"index\":{{}}}}\n{{\"number\":{number},\"host\":\"web-{host}\",\"message\":\"{message}\"}}\n"
        )
    };
    let firsts = (0..documents).step_by(DOCUMENTS_PER_BULK);
    firsts
        .map(|first| {
            (first..documents.min(first + DOCUMENTS_PER_BULK)).map(&mut document).collect()
        })
        .collect()
}
