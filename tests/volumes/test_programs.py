"""What programs rely on, through the kernel. Lucene is the model."""

import fcntl
import hashlib
import mmap
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mounts import MIB, run, sync


def forget_inodes(mount):
    """A remount, unlike dropping the machine's caches, disturbs no one else."""
    mount.stop()
    mount.start()


def test_a_size_never_goes_backwards_while_another_thread_stats_and_lists(mount):
    def write():
        for round in range(200):
            with open(mount / "file", "ab", buffering=0) as file:
                file.write(bytes(1 + round * 700))
                assert os.fstat(file.fileno()).st_size == file.tell()

    (mount / "file").touch()
    with ThreadPoolExecutor() as pool:
        writer, sizes = pool.submit(write), [0]
        while not writer.done():
            sizes += [os.stat(mount / "file").st_size]
            sizes += [entry.stat().st_size for entry in os.scandir(mount.point)]
        writer.result()
    assert sizes == sorted(sizes)


def test_a_mapped_file_keeps_its_bytes_after_it_is_unlinked_and_collected(machine):
    mount, data = machine("--trash", "off").start(), random.randbytes(20 * MIB)
    (mount / "segment").write_bytes(data)
    with open(mount / "segment", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with mapped:
        (mount / "segment").unlink()
        assert mount.fs("gc")["objects"] == 0
        assert hashlib.sha256(mapped).digest() == hashlib.sha256(data).digest()


def test_pages_that_are_changed_after_the_close_are_kept(mount):
    (mount / "file").write_bytes(bytes(MIB))
    with open(mount / "file", "r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    mapped[5000:5004] = b"late"
    mapped.close()
    forget_inodes(mount)
    assert (mount / "file").read_bytes()[5000:5004] == b"late"


def test_a_lock_files_times_stay_equal_to_the_nanosecond(mount):
    def times():
        found = os.stat(mount / "write.lock")
        return found.st_ino, found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns

    (mount / "write.lock").write_text("pid")
    noted = times()
    sync(mount / "write.lock")
    assert times() == noted
    forget_inodes(mount)
    assert times() == noted


def test_a_published_name_is_always_there_and_the_old_one_never(mount):
    for round in range(int(os.environ.get("PUBLICATIONS", "100"))):
        (mount / "pending").write_text(str(round))
        sync(mount / "pending")
        os.rename(mount / "pending", mount / "segments")
        sync(mount.point)
        assert (mount / "segments").read_text() == str(round)
        assert os.listdir(mount.point) == ["segments"]


@pytest.mark.parametrize("call", ["flock", "lockf"])
def test_a_lock_keeps_another_process_out(mount, call):
    rival = f"import fcntl, sys; fcntl.{call}(open(sys.argv[1], 'w'), fcntl.LOCK_EX | 4)"
    command = [sys.executable, "-c", rival, mount / "lock"]
    with open(mount / "lock", "w") as file:
        getattr(fcntl, call)(file, fcntl.LOCK_EX)
        assert b"BlockingIOError" in subprocess.run(command, capture_output=True).stderr
    run(*command)


def test_a_tree_survives_a_copy_with_all_its_attributes(mount):
    source = mount.folder / "tree"
    run("cp", "-r", Path(__file__).parents[2] / "docs", source)
    os.link(source / "bench.md", source / "hard")
    os.symlink("bench.md", source / "soft")
    os.mkfifo(source / "pipe")
    os.chown(source / "sql.md", 1234, 5678)
    with open(os.fsencode(source) + b"/not \xff text\n", "wb") as sparse:
        sparse.seek(100 * MIB)
        sparse.write(b"end")
    run("cp", "-a", source, mount.point)
    os.setxattr(mount / "tree/hard", "user.colour", b"\0blue")
    forget_inodes(mount)

    run("tar", "-c", "-S", "--format=posix", "-f", mount.folder / "tree.tar", "-C", source, ".")
    run("tar", "--compare", "-f", mount.folder / "tree.tar", "-C", mount / "tree")
    assert os.getxattr(mount / "tree/bench.md", "user.colour") == b"\0blue"
    room = os.statvfs(mount.point)
    assert 0 < (room.f_blocks - room.f_bfree) * room.f_frsize < 50 * MIB
