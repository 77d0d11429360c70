"""Other people's file system suites, on a mount of MinIO."""

import os
import re

from mounts import run

FSX_OPERATIONS = os.environ.get("FSX_OPERATIONS", "2000")
SMALL_CACHE = ["--cache-size", "2MiB"]
PJDFSTEST = """
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}

[settings]
naptime = 0.002
allow_remount = false
expected_failures = []

[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
"""
FSX = """
flen = 8388608

[opsize]
max = 131072

[weights]
close_open = 1
read = 10
write = 10
mapread = 10
mapwrite = 1
invalidate = 1
truncate = 1
fsync = 0.2
fdatasync = 0.2
posix_fallocate = 1
punch_hole = 2
sendfile = 1
posix_fadvise = 3
copy_file_range = 1
"""
STRESSORS = """
    access chdir chmod chown copy-file dentry dir dirdeep dirmany fallocate fcntl filename flock
    fpunch fsize fstat getdent hdd inotify iomix lease link locka lockf lockofd mknod open rename
    seek symlink sync-file touch utime xattr
""".split()


def pjdfstest(mount):
    (mount.folder / "suite.toml").write_text(PJDFSTEST)
    options = ["-c", mount.folder / "suite.toml", "-p", mount.point, "-s", mount.folder]
    summary = run("pjdfstest", *options, cwd=mount.point).splitlines()[-1]
    print(summary)
    assert " 0 failed" in summary and int(re.search(r"(\d+) passed", summary)[1]) > 350
    mount.assert_sound()


def fsx(mount):
    (mount.folder / "fsx.toml").write_text(FSX)
    options = ["-f", mount.folder / "fsx.toml", "-N", FSX_OPERATIONS, "-P", mount.folder]
    assert "A-OK" in run("fsx", *options, "-S", "1", mount / "file")
    assert mount.fs("stats")["cache_evictions"] > 0
    mount.assert_sound()


def test_pjdfstest(mount):
    pjdfstest(mount)


def test_pjdfstest_on_a_shared_volume(sharer):
    pjdfstest(sharer("--subdir", "node/1"))


def test_fsx(machine):
    fsx(machine(*SMALL_CACHE).start())


def test_fsx_on_a_shared_volume(sharer):
    fsx(sharer(*SMALL_CACHE))


def test_stress_ng(mount):
    workers = [word for name in STRESSORS for word in (f"--{name}", "1")]
    sizes = [f"--{name}-bytes=8M" for name in ["fallocate", "hdd", "iomix", "sync-file"]]
    limits = ["--timeout", os.environ.get("STRESS_SECONDS", "3"), "--dirdeep-inodes=2000"]
    options = ["--verify", "--temp-path", mount.point, "--copy-file-bytes=128M", *sizes, *limits]
    report = run("stress-ng", *workers, *options, cwd=mount.folder)
    print(report)
    assert "successful run completed" in report and "fail:" not in report
    mount.assert_sound()
