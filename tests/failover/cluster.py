"""Servers in network namespaces of their own, and an etcd on the bridge between them."""

import base64
import ctypes
import json
import os
import shutil
import signal
import subprocess
import time

from processes import direct, wait_for
from servers import PASSWORD

BINARY = os.environ["ROUNDHOUSE_BIN"]
HUB = "10.77.0.1"
CLONE_NEWNET = 0x40000000


def ip(*words, inside=()):
    subprocess.run([*inside, "ip", *" ".join(words).split()], check=True)


def leave_the_machines_network():
    """From now on this process and all that it starts can reach only the rig's own addresses."""
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.unshare(CLONE_NEWNET) == 0, f"these tests need root: {ctypes.get_errno()}"
    ip("link set lo up")
    ip("link add hub type bridge")
    ip(f"address add {HUB}/24 dev hub")
    ip("link set hub address 02:00:00:00:00:01 up")


def get(url):
    try:
        return direct.open(url, timeout=1).read()
    except OSError:
        return None


class Node:
    def __init__(self, folder, number, cores, config):
        self.number, self.host = number, f"10.77.0.{10 + number}"
        self.address = f"{self.host}:3301"
        self.folder = folder / f"node{number}"
        self.folder.mkdir(exist_ok=True)
        (self.folder / "config.toml").write_text(config.replace("FOLDER", str(self.folder)))
        cpus = sorted(os.sched_getaffinity(0))
        self.cores = ",".join(str(cpus[(number + at) % len(cpus)]) for at in range(cores))
        self.process = None
        self.holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        space = f"/proc/{self.holder.pid}/ns/net"
        wait_for(lambda: os.readlink(space) != os.readlink("/proc/thread-self/ns/net"))
        self.inside = ["nsenter", f"--net={space}"]
        ip(f"link add node{number} type veth peer name eth0 netns {self.holder.pid}")
        ip(f"link set node{number} master hub up")
        ip(f"address add {self.host}/24 dev eth0", inside=self.inside)
        ip(f"link set eth0 address 02:00:00:00:01:0{number} up", inside=self.inside)
        ip("link set lo up", inside=self.inside)

    def __repr__(self):
        return f"node{self.number}"

    def start(self):
        command = [*self.inside, BINARY, "serve", "--data", "data", "--config", "config.toml"]
        command += ["--cores", self.cores, "--listen", self.address, "--etcd", self.etcd]
        command += ["--http", f"{self.host}:3380", "--scribe", f"{self.host}:1463"]
        command += ["--allow", "10.77.0.0/24"]
        with open(self.folder / "log", "a") as log:
            environment = os.environ | {"ROUNDHOUSE_ADMIN_PASSWORD": PASSWORD}
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log
            )

    def signal(self, number):
        self.check_alive()
        self.process.send_signal(number)

    def check_alive(self):
        assert self.process.poll() is None, f"{self} has died: {self.log()[-2000:]}"

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def stop(self):
        self.signal(signal.SIGTERM)
        assert self.process.wait(60) == 0, self.log()[-2000:]

    def wipe(self):
        shutil.rmtree(self.folder / "data")

    def log(self):
        return (self.folder / "log").read_text()

    def command(self, *words):
        command = [BINARY, *words, "--data", self.folder / "data"]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def status(self):
        """It is empty while the server starts."""
        return json.loads(self.command("status", "--json").stdout or "{}")

    def leads(self):
        return get(f"http://{self.host}:3380/leader") is not None

    def deafen(self, host):
        """What it sends there is lost without a word."""
        nowhere = "lladdr 02:00:00:00:00:99 nud permanent"
        ip(f"neigh replace {host} dev eth0 {nowhere}", inside=self.inside)

    def heal(self):
        ip("neigh flush dev eth0 nud all", inside=self.inside)

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        ip(f"link delete node{self.number}")
        self.holder.communicate()


class Cluster:
    """etcd has an address of its own, so that a server can lose it and keep its clients."""

    ETCD_HOST = "10.77.0.2"

    def __init__(self, folder, cores, config):
        self.folder = folder
        ip(f"address replace {self.ETCD_HOST}/24 dev hub")
        self.url, peers = f"http://{self.ETCD_HOST}:2379", "http://127.0.0.1:2380"
        command = ["etcd", "--data-dir", folder / "etcd", "--initial-cluster", f"default={peers}"]
        command += ["--listen-client-urls", self.url, "--advertise-client-urls", self.url]
        command += ["--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers]
        with open(folder / "etcd.log", "w") as log:
            self.etcd = subprocess.Popen(command, stdout=log, stderr=log)
        self.nodes = [Node(folder, at, count, config) for at, count in enumerate(cores)]
        for node in self.nodes:
            # The first member is never there, so every call has to find the second.
            node.etcd = f"http://{self.ETCD_HOST}:2,{self.url}"

    def in_sync(self):
        """The addresses that etcd has in the set."""
        key = base64.b64encode(b"/roundhouse/default/set").decode()
        reply = direct.open(f"{self.url}/v3/kv/range", json.dumps({"key": key}).encode(), 30)
        value = json.loads(base64.b64decode(json.load(reply)["kvs"][0]["value"]))
        return [member["address"] for member in value["in_sync"]]

    def leader(self, among=None):
        return wait_for(lambda: next((n for n in among or self.nodes if n.leads()), None))

    def wait_until_whole(self):
        """Returns the leader."""

        def find():
            time.sleep(0.05)
            for node in self.nodes:
                node.check_alive()
            leader = self.leader()
            replicas = leader.status().get("replicas", [])
            fit = [r for r in replicas if r["state"] == "in-sync" and r["connected"]]
            settled = all(r["lag_us"] < 500_000 for r in fit)
            return len(fit) == len(self.nodes) - 1 and settled and leader

        return wait_for(find)

    def wait_until_alike(self):
        def is_alike():
            places = {(s.get("term"), s.get("position")) for s in map(Node.status, self.nodes)}
            return len(places) == 1

        self.wait_until_whole()
        wait_for(is_alike)

    def close(self):
        for node in self.nodes:
            node.close()
        self.etcd.kill()
        self.etcd.wait()
