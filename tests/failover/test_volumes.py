"""A volume on a bucket is mounted by whichever server leads."""

import contextlib
import itertools
import os
import random
import subprocess
import threading

import mounts
from cluster import HUB
from processes import wait_for


def contents(number):
    return random.Random(number).randbytes(number * 7919 % 200_000)


def write_if_mounted(point, number):
    """Once a volume is unmounted, its mount point is a folder like any other."""
    with contextlib.ExitStack() as stack:
        folder = os.open(point, os.O_RDONLY)
        stack.callback(os.close, folder)
        if os.fstat(folder).st_dev == os.stat(point.parent).st_dev:
            raise OSError("not mounted")
        with open(os.open(str(number), os.O_WRONLY | os.O_CREAT, dir_fd=folder), "wb") as file:
            file.write(contents(number))


def test_every_closed_file_reads_back_on_the_next_leader(start_cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(mounts, "free_address", lambda: f"{HUB}:9000")
    closed, is_over = [], threading.Event()

    def keep_writing():
        for number, point in enumerate(itertools.cycle(points)):
            if is_over.wait(0.01):
                return
            with contextlib.suppress(OSError):
                write_if_mounted(point, number)
                closed.append((number, point))

    def wait_for_files(node):
        known = len(closed)
        wait_for(lambda: sum(point.parent == node.folder for _, point in closed[known:]) >= 5)

    points = [tmp_path / f"node{number}" / "mount" for number in range(2)]
    with mounts.Minio() as minio, contextlib.ExitStack() as stack:
        for name, value in minio.variables.items():
            monkeypatch.setenv(name, value)
        for point in points:
            point.mkdir(parents=True)
            stack.callback(subprocess.run, ["umount", "--lazy", "--quiet", point])
        config = f'[[mount]]\npath = "FOLDER/mount"\nbucket = "{minio.new_bucket()}"\n'
        cluster = start_cluster(cores=(1, 1), config=config + '[replication]\nlease = "2s"')
        writer = threading.Thread(target=keep_writing)
        writer.start()
        stack.callback(writer.join)
        stack.callback(is_over.set)

        first = cluster.wait_until_whole()
        [second] = [node for node in cluster.nodes if node != first]
        wait_for_files(first)
        assert not os.path.ismount(second.folder / "mount")
        cluster.wait_until_whole()
        first.kill()
        wait_for_files(second)
        first.start()
        wait_for(lambda: first.command("promote").returncode == 0)
        wait_for_files(first)
        is_over.set()
        writer.join()
        for number, _ in closed:
            assert (first.folder / "mount" / str(number)).read_bytes() == contents(number)
        print(f"{len(closed)} closed files read back")
