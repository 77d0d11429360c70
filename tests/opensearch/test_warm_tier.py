"""The steps of docs/opensearch.md: a hot node on the disk, and a warm one on a shared volume."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import databases
import mounts
from nodes import Node

GUIDE = (Path(__file__).parents[2] / "docs" / "opensearch.md").read_text()
STEPS = re.findall(
    r"^curl -X(\w+) 'http://localhost:9200/(\S+)'(?: --json '(.*)')?$", GUIDE, re.MULTILINE
)
INDEX = "logs-2027.01.02"


def test_an_index_moves_onto_the_mount_while_it_is_searched():
    with (
        mounts.Minio() as minio,
        databases.Database("roundhouse") as database,
        mounts.open_folder() as disk,
        mounts.Mount(minio.variables, "--bucket", minio.new_bucket()) as mount,
        ThreadPoolExecutor() as pool,
    ):
        mount.command += [*database.new_volume(), "--subdir", "warm-1"]
        mount.start()
        common = {"cluster.initial_cluster_manager_nodes": "hot"}
        hot = Node(disk / "data", **common, **{"node.name": "hot", "node.attr.tier": "hot"})
        warm = Node(mount / "data", **common, **{"node.roles": ["data"], "node.attr.tier": "warm"})
        hot.settings["discovery.seed_hosts"] = warm.settings["discovery.seed_hosts"] = hot.transport
        with hot.start(), warm.start():
            hot.wait("wait_for_nodes=2")
            (template, *moving), searches = STEPS, []
            hot.ask(*template)
            hot.ask("PUT", INDEX, {"settings": {"number_of_shards": 2, "number_of_replicas": 0}})
            for first in range(0, 60_000, 2000):
                hot.add(INDEX, range(first, first + 2000))
            expected = hot.results(INDEX)
            assert list(warm.data.glob("nodes/0/indices/*/*/index")) == []

            def move():
                for method, path, body in moving:
                    assert not hot.ask(method, path, json.loads(body) if body else None).get(
                        "timed_out"
                    )

            moved = pool.submit(move)
            while not moved.done():
                searches.append(hot.results(INDEX))
            moved.result()
            shards = hot.ask("GET", f"_cat/shards/{INDEX}?format=json")
            assert [(it["state"], it["node"] == "hot") for it in shards] == [("STARTED", False)] * 2
            assert len(searches) > 3 and all(found == expected for found in searches)
            assert hot.results(INDEX) == expected
            print(f"{len(searches)} rounds of searches ran during the move")
            warm.kill()
            warm.check_indexes()
        mount.assert_sound()
