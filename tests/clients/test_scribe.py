"""Scribe's real clients, unmodified."""

import builtins
import io
import json
import subprocess
from pathlib import Path

import pytest
import servers
import thriftpy2
import thriftpy2.rpc
from scribe import scribe
from thrift.protocol import TBinaryProtocol
from thrift.transport import TSocket, TTransport

INTERFACE = """
enum Outcome { OK = 0, TRY_LATER = 1 }
struct Line { 1: string category, 2: binary message }
service Collector {
  Outcome Log(1: list<Line> messages)
  map<string, i64> getCounters()
  i32 getStatus()
}
"""


@pytest.fixture
def collector(tmp_path):
    with servers.roundhouse(tmp_path, scribe="127.0.0.1:0") as running:
        running.port = int(running.addresses["scribe"].rpartition(":")[2])
        yield running


def stored(collector, category):
    command = [collector.command[0], "log", "read", category, "--data", "data"]
    return subprocess.run(command, cwd=collector.folder, check=True, capture_output=True).stdout


@pytest.mark.parametrize("strict", [False, True])
def test_facebook_scribe(collector, strict, monkeypatch):
    # Its generated code is from Python 2.
    monkeypatch.setattr(builtins, "xrange", range, raising=False)
    transport = TTransport.TFramedTransport(TSocket.TSocket("127.0.0.1", collector.port))
    protocol = TBinaryProtocol.TBinaryProtocol(transport, strictRead=strict, strictWrite=strict)
    client = scribe.Client(protocol)
    transport.open()
    entries = [scribe.LogEntry("web", text) for text in ["one\n", "два\n"]]
    assert client.Log(entries) == scribe.ResultCode.OK
    assert client.getCounters() == {"web:received good": 2, "scribe_overall:received good": 2}
    assert (client.getName(), client.getStatus(), client.getOptions()) == ("Scribe", 2, {})
    transport.close()
    assert stored(collector, "web").decode() == "one\nдва\n"


def test_thriftpy2(collector):
    interface = thriftpy2.load_fp(io.StringIO(INTERFACE), "collector_thrift")
    framed = thriftpy2.transport.TFramedTransportFactory()
    with thriftpy2.rpc.client_context(
        interface.Collector,
        "127.0.0.1",
        collector.port,
        trans_factory=framed,
        socket_timeout=60_000,
    ) as client:
        lines = [interface.Line("web", b"\xff%d" % number) for number in range(1000)]
        assert client.Log(lines) == interface.Outcome.OK
        assert client.getCounters()["web:received good"] == 1000
        assert client.getStatus() == 2
    assert stored(collector, "web").splitlines() == [line.message for line in lines]


def test_node_scribe(collector, tmp_path):
    install = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", tmp_path]
    subprocess.run([*install, "scribe@0.0.9"], check=True)
    script = Path(__file__).with_name("scribe_client.js").read_text()
    command = ["node", "--eval", script, str(collector.port)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=servers.WAIT_SECONDS)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["web:received good"] == 3
    assert stored(collector, "web") == b"one\ntwo\nthree\n"
