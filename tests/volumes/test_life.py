"""Starting, stopping, crashing and restoring a mount, and the commands beside it."""

import itertools
import json
import os
import random
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import mounts
import pytest
from mounts import BINARY, MIB, run, sync, wait_for
from processes import direct, free_address


def content(name):
    chance = random.Random(name)
    return chance.randbytes(chance.randrange(chance.choice([100, 100, 50_000, 50_000, 12 * MIB])))


class Writers:
    """Writes files until the mount dies, and remembers what it was promised."""

    def __init__(self):
        self.names, self.closed, self.synced = itertools.count(), [], []

    def write(self, mount):
        try:
            while True:
                name = str(next(self.names))
                (mount / name).write_bytes(content(name))
                self.closed.append(name)
                if int(name) % 5 == 0:
                    sync(mount / name)
                    self.synced.append(name)
        except OSError:
            return

    def until_killed(self, mount):
        goal = len(self.synced) + random.randrange(1, 5)
        with ThreadPoolExecutor() as pool:
            for _ in range(3):
                pool.submit(self.write, mount)
            wait_for(lambda: len(self.synced) >= goal)
            mount.kill()

    def verify(self, mount, kept):
        for name in set(os.listdir(mount.point)) | set(kept):
            found = (mount / name).read_bytes()
            assert found == content(name)[: None if name in kept else len(found)], name
        mount.assert_sound()


def test_sigkill_loses_no_closed_file_and_a_lost_folder_no_synced_one(machine, bucket):
    mount, writers = machine("--lease", "1s"), Writers()
    for _ in range(int(os.environ.get("RIG_ROUNDS", "3"))):
        writers.until_killed(mount.start())
    writers.verify(mount.start(), writers.closed)

    writers.until_killed(mount)
    shutil.rmtree(mount.data)
    assert "fs restore" in mount.refusal()
    mount.fs("restore", "--bucket", bucket)
    writers.verify(mount.start(), writers.synced)


def test_sigterm_uploads_even_what_is_open_and_unmounts(machine, mount, bucket):
    data = random.randbytes(3 * MIB)
    descriptor = os.open(mount / "open", os.O_CREAT | os.O_WRONLY)
    os.write(descriptor, data)
    mount.stop()
    with pytest.raises(OSError):
        os.close(descriptor)
    other = machine()
    assert other.fs("restore", "--bucket", bucket)["files"] == 2
    assert (other.start() / "open").read_bytes() == data
    assert "newer metadata" in mount.refusal()


def test_a_second_writer_is_refused(machine, bucket):
    machine("--lease", "3s").start()
    second = machine()
    assert "takes no second writer" in second.refusal()
    second.fs("restore", "--bucket", bucket)
    assert "has a writer already" in second.refusal()


@pytest.mark.parametrize(
    "variable, value, cause",
    [
        ("AWS_ACCESS_KEY_ID", "stranger", "does not know the access key"),
        ("AWS_SECRET_ACCESS_KEY", "mistyped", "AWS_SECRET_ACCESS_KEY is wrong"),
        ("AWS_ENDPOINT_URL", "127.0.0.1", "not an HTTP address"),
    ],
)
def test_a_wrong_setting_fails_the_mount_by_name(machine, bucket, variable, value, cause):
    mount = machine()
    mount.variables[variable] = value
    refusal = mount.refusal()
    assert bucket in refusal and cause in refusal


def test_a_missing_bucket_fails_the_mount_by_name(minio):
    with mounts.Mount(minio.variables, "--bucket", "s3://absent/x") as mount:
        assert "s3://absent/x: the bucket does not exist" in mount.refusal()


def test_a_frozen_bucket_holds_up_fsync_but_not_close_or_sigkill(minio, mount):
    data = random.randbytes(3 * MIB)
    with ThreadPoolExecutor() as pool:
        with minio.frozen():
            (mount / "file").write_bytes(data)
            syncing = pool.submit(sync, mount / "file")
            with subprocess.Popen(["sync", mount.point]) as impatient:
                time.sleep(0.3)
                impatient.kill()
            assert not syncing.done() and (mount / "file").read_bytes() == data
        syncing.result()


def test_the_trash_warming_and_the_counters(mount):
    data = random.randbytes(5 * MIB)
    (mount / "index").mkdir()
    (mount / "index/segment").write_bytes(data)
    shutil.rmtree(mount / "index")
    assert os.listdir(mount.point) == []
    assert [item["path"] for item in mount.fs("trash", "list")] == ["/index/segment", "/index"]
    mount.fs("trash", "restore", mount / "index")
    assert os.listdir(mount.point) == ["index"]

    mount.stop()
    mount.assert_sound()
    mount.wipe_cache()
    assert mount.start().fs("warm", mount / "index")["downloaded_bytes"] == len(data)
    mount.stop()
    assert (mount.start() / "index/segment").read_bytes() == data
    stats = mount.fs("stats")
    assert stats["cache_hits"] > 0 == stats["cache_misses"]
    assert "100.0%" in run(BINARY, "fs", "stats", "--data", mount.data)


def test_a_backup_of_a_mounted_folder_volume_is_whole(minio):
    data = random.randbytes(10 * MIB)
    with mounts.Mount(minio.variables) as mount, mounts.Mount(minio.variables) as copy:
        (mount.start() / "large").write_bytes(data)
        (mount / "small").write_bytes(data[:10])
        run(BINARY, "backup", "--data", mount.data, mount.folder / "backup")
        assert "1 volumes" in run(BINARY, "check", "--data", mount.folder / "backup")
        run(BINARY, "restore", mount.folder / "backup", "--data", copy.data)
        assert (copy.start() / "large").read_bytes() == data
        assert (copy / "small").read_bytes() == data[:10]
        copy.assert_sound()


def scrape(http):
    return direct.open(f"http://{http}/metrics").read().decode()


def test_a_server_holds_a_mount_reports_it_and_backs_it_up(machine, bucket):
    server, copy, http = machine(), machine(), free_address()
    table = f'[[mount]]\npath = {json.dumps(str(server.point))}\nbucket = "{bucket}"\n'
    (server.folder / "roundhouse.toml").write_text(table)
    server.command = ["serve", "--data", server.data, "--config", server.folder / "roundhouse.toml"]
    server.command += ["--listen", "off", "--scribe", "off", "--http", http]
    (server.start() / "file").write_text("text")
    wait_for(lambda: 'roundhouse_volume_written_bytes_total{volume="default"} 4' in scrape(http))
    sync(server / "file")
    run(BINARY, "backup", "--data", server.data, server.folder / "backup")
    server.stop()

    run(BINARY, "restore", server.folder / "backup", "--data", copy.data)
    copy.command.append("--read-only")
    assert (copy.start() / "file").read_text() == "text"
    with pytest.raises(OSError, match="Read-only"):
        (copy / "file").unlink()


def test_a_mount_serves_its_own_metrics(machine):
    http = free_address()
    (machine("--http", http).start() / "file").write_text("text")
    wait_for(lambda: 'roundhouse_volume_files{volume="default"} 2' in scrape(http))
