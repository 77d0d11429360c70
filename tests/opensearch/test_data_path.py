"""One node with default settings, whose data path is on a mount."""

import time
from concurrent.futures import ThreadPoolExecutor

import mounts
from nodes import Node

BULKS = [range(first, first + 500) for first in range(0, 60_000, 500)]
INDEX = {"settings": {"number_of_replicas": 0}}


def test_an_index_survives_sigkill_of_the_node_and_of_the_mount():
    with mounts.open_folder() as disk, Node(disk / "data").start().wait() as control:
        control.ask("PUT", "logs", INDEX)
        for bulk in BULKS:
            control.add("logs", bulk)
        expected = control.results("logs")

    with (
        mounts.Minio() as minio,
        mounts.Mount(minio.variables, "--bucket", minio.new_bucket()).start() as mount,
        Node(mount / "data").start().wait() as node,
        ThreadPoolExecutor() as pool,
    ):
        node.ask("PUT", "logs", INDEX)
        done = []

        def index():
            for bulk in BULKS[len(done) :]:
                node.add("logs", bulk)
                done.append(bulk)

        def crash_mount():
            mount.kill()
            node.kill()
            mount.wipe_cache()
            mount.start()

        for goal, crash in [(40, node.kill), (80, crash_mount)]:
            indexing = pool.submit(index)
            mounts.wait_for(lambda goal=goal: len(done) >= goal)
            crash()
            assert indexing.exception(), "the crash came during the indexing"
            node.start().wait()
            mounts.wait_for(lambda: node.ask("GET", "logs/_count"))
            assert node.ask("GET", "logs/_count")["count"] >= 500 * len(done)
        index()
        assert node.results("logs") == expected
        node.ask("POST", "logs/_forcemerge?max_num_segments=1")
        assert node.results("logs") == expected

        crash_mount()
        start = time.monotonic()
        node.start()
        assert mounts.wait_for(lambda: node.wait().results("logs")) == expected
        seconds, gets = time.monotonic() - start, mount.fs("stats")["bucket"]["get"]
        print(f"a restart on an empty cache took {seconds:.1f} s, with these GETs: {gets}")
        node.kill()
        node.check_indexes()
        mount.assert_sound()
