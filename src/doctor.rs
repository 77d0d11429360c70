//! `roundhouse doctor`: whether this machine, with this user's limits, can run a server well.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{RwLock, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::statfs::{FUSE_SUPER_MAGIC, NFS_SUPER_MAGIC, TMPFS_MAGIC, statfs};
use roundhouse_io::ring::Sockets;
use roundhouse_io::{Access, Blocks, File, Flush, Io, executor, process};
use roundhouse_perf::distribution::Distribution;
use roundhouse_perf::report::Unit;
use serde_json::json;

const KERNEL_MIN: (u32, u32) = (6, 1);
const OPEN_FILES_MIN: u64 = 65_536;
const LOCKED_BYTES_PER_CORE: u64 = 256 << 10;
const SYNC_SLOW: Duration = Duration::from_millis(2);
const FREE_BYTES_MIN: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// The data folder, whose disk is tested; it need not exist yet
    #[arg(long, value_name = "DIR", env = "ROUNDHOUSE_DATA", default_value = crate::serve::DEFAULT_DATA)]
    data: PathBuf,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

/// What a check found. A server does not start while one has failed.
struct Finding {
    status: &'static str,
    found: String,
    fix: Option<String>,
}

impl Finding {
    fn ok(found: impl ToString) -> Self {
        Self { status: "ok", found: found.to_string(), fix: None }
    }

    fn failed(found: impl ToString, fix: &str) -> Self {
        Self { status: "FAIL", found: found.to_string(), fix: Some(fix.into()) }
    }

    fn warn_if(self, is_poor: bool, fix: &str) -> Self {
        if is_poor { Self { status: "warn", fix: Some(fix.into()), ..self } } else { self }
    }
}

pub fn run(args: Args) -> Result<()> {
    let (cpus, data) = (executor::allowed_cpus()?, std::path::absolute(args.data)?);
    let folder = data.ancestors().find(|folder| folder.exists()).context("/ is missing")?;
    let rings = rings(&cpus);
    let syncs = if rings.fix.is_none() {
        syncs(folder)
    } else {
        Finding::ok("not measured").warn_if(true, "Repair io_uring first.")
    };
    let findings = [
        ("kernel", kernel()?),
        ("io_uring", rings),
        ("open files", open_files()?),
        ("locked memory", locked_memory(cpus.len())?),
        ("huge pages", huge_pages()),
        ("NUMA", numa()),
        ("FUSE", fuse()),
        ("data disk", disk(folder)?),
        ("sync time", syncs),
    ];
    let mut out = stdout();
    if args.json {
        let list = findings.iter().map(|(check, Finding { status, found, fix })| {
            json!({"check": check, "status": status.to_lowercase(), "found": found, "fix": fix})
        });
        writeln!(out, "{}", serde_json::Value::from_iter(list))?;
    } else {
        for (check, Finding { status, found, fix }) in &findings {
            writeln!(out, "{status:4}  {check:13}  {found}")?;
            fix.iter().try_for_each(|fix| writeln!(out, "{:21}{fix}", ""))?;
        }
    }
    ensure!(
        findings.iter().all(|(_, finding)| finding.status != "FAIL"),
        "a server cannot run here yet"
    );
    Ok(())
}

fn setting(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn kernel() -> Result<Finding> {
    let release = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
    let version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    let found = format!("Linux {release}");
    Ok(if version < KERNEL_MIN {
        Finding::failed(found, "Upgrade to Linux 6.1 or later.")
    } else {
        Finding::ok(found)
    })
}

/// Sets up a ring on every CPU at once, as a server would.
fn rings(cpus: &[usize]) -> Finding {
    let ((report, reports), gate) = (mpsc::channel(), &RwLock::new(()));
    let failure = std::thread::scope(|scope| {
        let _closed = gate.write();
        for &cpu in cpus {
            let report = report.clone();
            scope.spawn(move || {
                let held = executor::run(Some(cpu), async |ring| {
                    let _sockets = Sockets::new(ring)?;
                    let _ = report.send(None);
                    drop(gate.read());
                    Ok(())
                });
                held.flatten().unwrap_or_else(|error| drop(report.send(Some(error))));
            });
        }
        reports.iter().take(cpus.len()).flatten().last()
    });
    let Some(error) = failure.map(|error| error.to_string()) else {
        return Finding::ok(format!("works on all {} CPUs", cpus.len()));
    };
    let (found, fix) = error.split_once("; ").unwrap_or((&error, "raise the limits below"));
    Finding::failed(found, &format!("To fix it: {fix}."))
}

fn open_files() -> Result<Finding> {
    // A server raises its soft limit to this.
    let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(Finding::ok(format!("up to {limit}")).warn_if(
        limit < OPEN_FILES_MIN,
        "Each connection takes one. Raise LimitNOFILE in the unit, or nofile in /etc/security/limits.conf.",
    ))
}

fn locked_memory(cores: usize) -> Result<Finding> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    let found = if limit == RLIM_INFINITY {
        "no limit".into()
    } else {
        format!("up to {} KiB", limit >> 10)
    };
    Ok(Finding::ok(found).warn_if(
        limit < cores.max(2) as u64 * LOCKED_BYTES_PER_CORE,
        "Allow 256 KiB a core, and 512 KiB at least. Raise LimitMEMLOCK in the unit, or memlock in /etc/security/limits.conf.",
    ))
}

fn huge_pages() -> Finding {
    const SWITCH: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
    let modes = setting(SWITCH);
    let mode = modes.split(['[', ']']).nth(1).unwrap_or("never");
    let fix = format!(
        "Lookups in large spaces are slower without them. As root: echo madvise > {SWITCH}"
    );
    Finding::ok(mode).warn_if(mode == "never", &fix)
}

fn numa() -> Finding {
    let nodes = setting("/sys/devices/system/node/online");
    if !nodes.contains(['-', ',']) {
        return Finding::ok("one node");
    }
    Finding::ok(format!("nodes {nodes}")).warn_if(
        setting("/proc/sys/kernel/numa_balancing") == "1",
        "Cores are pinned, so balancing only adds page faults. As root: sysctl kernel.numa_balancing=0",
    )
}

fn fuse() -> Finding {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let has_helper =
        std::env::split_paths(&path).any(|folder| folder.join("fusermount3").is_file());
    match std::fs::File::options().read(true).write(true).open("/dev/fuse") {
        Err(error) => Finding::ok(format!("cannot open /dev/fuse: {error}")).warn_if(
            true,
            "Only mounts need it. As root: modprobe fuse && chmod 666 /dev/fuse. Give a container that device.",
        ),
        Ok(_) if !has_helper => Finding::ok("fusermount3 is not on the PATH")
            .warn_if(true, "Only mounts need it. Install the package fuse3."),
        Ok(_) => Finding::ok("/dev/fuse and fusermount3 are there"),
    }
}

fn disk(folder: &Path) -> Result<Finding> {
    let (kind, (used, free)) = (statfs(folder)?.filesystem_type(), process::disk_bytes(folder)?);
    let found =
        Finding::ok(format!("{} free at {}", Unit::Bytes.show(free as f64), folder.display()));
    Ok(match kind {
        TMPFS_MAGIC => found
            .warn_if(true, "This is memory, which a restart empties. Choose a folder on a disk."),
        NFS_SUPER_MAGIC | FUSE_SUPER_MAGIC => found.warn_if(
            true,
            "Locks and syncs are only as good as this mount's server. Choose a local disk.",
        ),
        _ => found.warn_if(
            free < FREE_BYTES_MIN.max(used / 9),
            "On a full disk writes are refused. Free some space, or choose another disk.",
        ),
    })
}

fn syncs(folder: &Path) -> Finding {
    let path = folder.join(format!(".roundhouse-doctor-{}", std::process::id()));
    let timed = executor::run(None, async |ring| time_syncs(Rc::new(ring), &path).await);
    let _ = std::fs::remove_file(&path);
    let times = match timed.map_err(anyhow::Error::new).flatten() {
        Ok(times) => times,
        Err(error) => {
            return Finding::failed(
                error,
                "Give this user a folder that it can write, with --data or chown.",
            );
        }
    };
    let [median, worst] =
        [0.5, 0.99].map(|share| Duration::from_nanos(times.quantile(share).unwrap_or(0)));
    let [median_text, worst_text] =
        [median, worst].map(|time| Unit::Seconds.show(time.as_secs_f64()));
    Finding::ok(format!("{median_text} for a synced write; p99 {worst_text}")).warn_if(
        median > SYNC_SLOW,
        "Every write waits this long. Use a local SSD with power-loss protection, or keep more writes in flight.",
    )
}

/// Overwrites blocks in the way that the log commits a batch, for at most two seconds.
async fn time_syncs(io: Io, path: &Path) -> Result<Distribution> {
    const BLOCKS: usize = 256;
    let file = File::open(&io, path.into(), Access::Create).await?;
    let block_bytes = file.block_bytes() as usize;
    file.write(Blocks::zeroed(BLOCKS * block_bytes), 0, Flush::Now).await?;
    let (mut times, end) = (Distribution::default(), io.now() + Duration::from_secs(2));
    for block in (0..BLOCKS).take_while(|_| io.now() < end) {
        let (bytes, start) = (Blocks::padded(&vec![0x5a; block_bytes]), io.now());
        file.write(bytes, (block * block_bytes) as u64, Flush::Now).await?;
        times.record_time(io.now() - start);
    }
    Ok(times)
}
