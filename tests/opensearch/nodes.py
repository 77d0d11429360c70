"""OpenSearch nodes on loopback, and an index to fill and search."""

import contextlib
import json
import os
import random
import shutil
import urllib.request
from pathlib import Path

import mounts
import processes
from processes import direct, free_address

# On a busy machine a JVM takes minutes to start.
processes.WAIT_SECONDS = 600
HOME = Path(os.environ["OPENSEARCH_HOME"])
NOBODY = 65534
QUERIES = [
    {"query": {"match": {"message": "w7 w1f"}}},
    {"query": {"match_phrase": {"message": "w1 w2"}}},
    {"query": {"range": {"number": {"gte": 1000, "lt": 9000}}}},
    {"query": {"prefix": {"message": "wab"}}},
]


class Node(contextlib.ExitStack):
    def __init__(self, data, **settings):
        super().__init__()
        self.folder, self.http = self.enter_context(mounts.open_folder()), free_address()
        self.transport, self.data = free_address(), data
        self.config, logs = self.folder / "config", self.folder / "logs"
        shutil.copytree(HOME / "config", self.config)
        options = self.config / "jvm.options"
        options.write_text(options.read_text().replace("logs/", f"{logs}/"))
        for folder in [logs, data]:
            folder.mkdir(exist_ok=True)
        for path in [self.config, *self.config.iterdir(), logs, data]:
            os.chown(path, NOBODY, NOBODY)
        self.settings = {
            "network.host": "127.0.0.1",
            "http.port": self.http.split(":")[1],
            "transport.port": self.transport.split(":")[1],
            "path.data": str(data),
            "path.logs": str(logs),
            **(settings or {"discovery.type": "single-node"}),
        }
        self.variables = {
            "PATH": os.environ["PATH"],
            "JAVA_HOME": os.environ["JAVA_HOME"],
            "OPENSEARCH_PATH_CONF": self.config,
            "OPENSEARCH_TMPDIR": logs,
            "OPENSEARCH_JAVA_OPTS": "-Xms512m -Xmx512m",
        }

    def start(self):
        (self.config / "opensearch.yml").write_text(json.dumps(self.settings, indent=0))
        user = {"user": NOBODY, "group": NOBODY, "cwd": self.folder, "env": self.variables}
        node = mounts.running([HOME / "bin/opensearch"], self.folder / "log", **user)
        self.process = self.enter_context(node)
        return self

    def wait(self, condition="wait_for_status=green"):
        def is_met():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-4000:]
            return self.ask("GET", f"_cluster/health?{condition}")

        mounts.wait_for(is_met)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ask(self, method, path, body=None):
        text = body if isinstance(body, str | None) else json.dumps(body)
        url, kind = f"http://{self.http}/{path}", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, text and text.encode(), kind, method=method)
        return json.load(direct.open(request))

    def add(self, index, numbers):
        """One bulk request, and a refresh."""
        lines = []
        for number in numbers:
            chance = random.Random(number)
            words = " ".join(f"w{chance.randrange(chance.randrange(1, 5000)):x}" for _ in range(24))
            document = {"number": number, "host": number % 50, "message": words}
            lines += [json.dumps({"index": {"_id": number}}), json.dumps(document)]
        reply = self.ask("POST", f"{index}/_bulk?refresh=true", "\n".join(lines) + "\n")
        assert not reply["errors"]

    def results(self, index):
        def search(query):
            body = {"sort": "number", "size": 50, "track_total_hits": True, **query}
            body["aggs"] = {"hosts": {"terms": {"field": "host", "size": 50}}}
            found = self.ask("POST", f"{index}/_search?request_cache=false", body)
            assert found["_shards"]["failed"] == 0 and found["hits"]["hits"]
            sources = [hit["_source"] for hit in found["hits"]["hits"]]
            return found["hits"]["total"], sources, found["aggregations"]

        return [search(query) for query in QUERIES]

    def check_indexes(self):
        """Lucene's own verdict on every shard of a stopped node."""
        java, shards = Path(os.environ["JAVA_HOME"]) / "bin/java", "nodes/0/indices/*/*/index"
        command = [java, "-ea:org.apache.lucene...", "-cp", f"{HOME}/lib/*"]
        verdicts = [
            mounts.run(*command, "org.apache.lucene.index.CheckIndex", shard, "-level", "2")
            for shard in self.data.glob(shards)
        ]
        assert verdicts and all("No problems were detected" in verdict for verdict in verdicts)
