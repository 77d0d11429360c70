//! Volumes as a cluster's cold nodes use them: shared, large, and far from their bucket.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use roundhouse_formats::stored::volume::object::OBJECT_BYTES_MAX;
use roundhouse_io::database::{self, Login};
use roundhouse_perf::report::{Metric, Section, Unit};

use super::files::{
    COLD_READ, CREATE, MOUNT_TIME, PAGE_BYTES, PUTS, check_pages, in_threads, noise, read_large,
    seconds, write_large,
};
use crate::files::{Kind, Minio, Mount, synthetic};
use crate::server::Server;

const MEMORY: Metric = Metric::result("memory", Unit::Bytes);
const DELETION: Metric = Metric::result("deletion", Unit::Seconds);
const P99: Metric = Metric::result("p99", Unit::Seconds);

pub const WRITERS: usize = 16;
pub const BUCKET_DELAY: Duration = Duration::from_millis(30);
const VOLUME_BYTES: u64 = 6_400_000_000_000;
const CACHE_BYTES: u64 = 1_000_000_000_000;
const FILES_PER_SHARD: u64 = 10;
const READ_BYTES: u64 = 64 << 20;

pub fn meta_url(server: &Server) -> String {
    let endpoint = &server.endpoint;
    format!("roundhouse://{}:{}@{}", endpoint.user, endpoint.password, endpoint.address)
}

/// Each writer has a directory of its own, as each shard does.
pub fn shared_files(
    mount: &Mount<'_>,
    minio: &Minio,
    count: usize,
    section: &mut Section,
) -> Result<()> {
    let (name, content) = (mount.kind.name(), noise(PAGE_BYTES));
    let dir = |writer: usize| mount.point.join(format!("writer-{writer}"));
    let path = |number: usize| dir(number % WRITERS).join(format!("file-{number:07}"));
    (0..WRITERS).try_for_each(|writer| fs::create_dir(dir(writer)))?;
    let write = |writer| {
        for number in (writer..count).step_by(WRITERS) {
            crate::interrupt::check()?;
            fs::write(path(number), &content)?;
        }
        Ok(0)
    };
    let puts_before = minio.puts()?;
    section.record(&name, CREATE, count as f64 / seconds(|| in_threads(WRITERS, write).map(drop))?);
    section.record(&name, PUTS, minio.puts()? - puts_before);
    mount.await_uploads((count * PAGE_BYTES) as u64)?;
    ensure!(fs::read(path(count - 1))? == content, "{name} gives wrong bytes");
    Ok(())
}

/// Both reads pass through the same proxy.
pub fn slow_bucket(
    mut mount: Mount<'_>,
    minio: &Minio,
    bytes: u64,
    section: &mut Section,
) -> Result<()> {
    let path = mount.point.join("large");
    write_large(&path, bytes)?;
    for (name, delay) in [("delayed", BUCKET_DELAY), ("prompt", Duration::ZERO)] {
        mount.set_variable("AWS_ENDPOINT_URL", &minio.delayed(delay)?);
        mount.remount(false)?;
        section.record(name, COLD_READ, bytes as f64 / read_large(&path, bytes)?);
    }
    Ok(())
}

pub fn cold_node(mut mount: Mount<'_>, server: &Server, section: &mut Section) -> Result<()> {
    let (point, mut random, mut total) = (mount.point.clone(), fastrand::Rng::with_seed(1), 0);
    let shard = |number: u64| point.join(format!("index-{number}"));
    for number in 0.. {
        let bytes = if number == 0 { 50_000_000_000 } else { random.u64(20..50) * 1_000_000_000 };
        fs::create_dir(shard(number))?;
        for file in 0..FILES_PER_SHARD {
            let len = (bytes / FILES_PER_SHARD).next_multiple_of(OBJECT_BYTES_MAX as u64);
            File::create(shard(number).join(format!("_{file}.cfs")))?.set_len(len)?;
        }
        total += bytes;
        if total >= VOLUME_BYTES {
            break;
        }
    }
    let real = point.join("real");
    write_large(&real, READ_BYTES)?;
    mount.stop()?;
    let url = meta_url(server).parse().map_err(anyhow::Error::msg)?;
    synthetic::fill_holes(&*database::connect(Login {
        url,
        name: "volume_default".into(),
        authorities: None,
    })?)?;
    synthetic::fill_cache(&mount.cache_folder(), CACHE_BYTES)?;
    mount.set_variable("ROUNDHOUSE_CACHE_SIZE", &CACHE_BYTES.to_string());
    mount.set_variable("ROUNDHOUSE_TRASH", "off");

    let name = Kind::Roundhouse.name();
    section.record(&name, MOUNT_TIME, mount.start()?);
    mount.run_fs(&["warm", "real"])?;
    nix::unistd::sync();
    let control = p99_during(&real, || crate::interrupt::sleep(Duration::from_secs(2)))?;
    let (used, mut time) = (|| anyhow::Ok(nix::sys::statvfs::statvfs(&point)?.blocks()), 0.0);
    let (before, delete) = (used()?, || mount.run_fs(&["gc"]));
    let p99 = p99_during(&real, || {
        time =
            seconds(|| fs::remove_dir_all(shard(0)).map_err(Into::into).and_then(|()| delete()))?;
        Ok(())
    })?;
    ensure!((before - used()?) * PAGE_BYTES as u64 >= 50_000_000_000, "the index is still there");
    section.record(&name, MEMORY, mount.peak_resident_bytes()?);
    section.record(&name, DELETION, time);
    section.record(&name, P99, p99);
    section.record("control", P99, control);
    Ok(())
}

/// Of random reads that pass the page cache by.
fn p99_during(path: &Path, event: impl FnOnce() -> Result<()> + Send) -> Result<f64> {
    let file = File::options().read(true).custom_flags(nix::libc::O_DIRECT).open(path)?;
    let (mut times, mut page) = (Vec::new(), [0; PAGE_BYTES]);
    std::thread::scope(|scope| {
        let event = scope.spawn(event);
        while times.is_empty() || !event.is_finished() {
            let (offset, start) = (
                fastrand::u64(..READ_BYTES / PAGE_BYTES as u64) * PAGE_BYTES as u64,
                Instant::now(),
            );
            file.read_exact_at(&mut page, offset)?;
            times.push(start.elapsed());
            check_pages(&page, offset)?;
        }
        event.join().expect("a panic ends the process")
    })?;
    times.sort();
    Ok(times[times.len() * 99 / 100].as_secs_f64())
}
