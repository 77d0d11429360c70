"""`logger` and rsyslog, as Debian ships them."""

import json
import socket
import ssl
import subprocess

import collector
import pytest
import servers
from processes import running

LINES = [f'line {number} caf\u00e9 "quoted" \\ <b>' for number in range(2000)]


def host_and_port(server, protocol):
    return server.addresses[protocol].rsplit(":", 1)


@pytest.mark.parametrize("rfc", ["--rfc3164", "--rfc5424"])
@pytest.mark.parametrize("carrier", ["--udp", "--tcp", "--tcp --octet-count"])
def test_logger(server, rfc, carrier):
    app, (host, port) = (
        (rfc + carrier).replace("-", "").replace(" ", ""),
        host_and_port(server, "syslog"),
    )
    command = ["logger", "--stderr", "-n", host, "-P", port, "-t", app, rfc, *carrier.split()]
    command += ["--sd-id", "order@1", "--sd-param", 'id="7"']
    # A burst of datagrams must fit the smallest socket buffer.
    text = "\n".join(LINES[:100] if carrier == "--udp" else LINES).encode()
    sent = subprocess.run(command, input=text, check=True, capture_output=True).stderr.splitlines()
    if "--octet-count" in carrier:
        sent = [frame.split(b" ", 1)[1] for frame in sent]
    assert len(sent) >= 100 and collector.read(server, app, len(sent)) == sent


def rsyslog(folder, tag, lines, template, action, preamble=""):
    """Has rsyslog send `lines` through `action`, and write what it sends to the file `sent`."""
    (folder / "input").write_text("".join(f"{line}\n" for line in lines))
    (folder / "rsyslog.conf").write_text(f"""
        global(workDirectory="{folder}" {preamble})
        module(load="imfile")
        module(load="omelasticsearch")
        template(name="document" type="list" option.jsonf="on") {{
            property(outname="@timestamp" name="timereported" dateFormat="rfc3339" format="jsonf")
            property(outname="message" name="msg" format="jsonf")
        }}
        input(type="imfile" file="{folder}/input" tag="{tag}:" ruleset="out")
        ruleset(name="out") {{
            action({action} template="{template}")
            action(type="omfile" file="{folder}/sent" template="{template}")
        }}
    """)
    return running(["/usr/sbin/rsyslogd", "-n", "-i", "NONE", "-f", folder / "rsyslog.conf"])


FORWARDS = {
    "udp": 'protocol="udp"',
    "tcp": 'protocol="tcp"',
    "counted": 'protocol="tcp" TCP_Framing="octet-counted"',
    "tls": 'protocol="tcp" TCP_Framing="octet-counted" StreamDriver="gtls" StreamDriverMode="1"'
    ' StreamDriverAuthMode="x509/certvalid"',
}
TEMPLATES = ["TraditionalForwardFormat", "ForwardFormat", "SyslogProtocol23Format"]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("carrier", FORWARDS)
def test_omfwd(server, tls, tmp_path, carrier, template):
    host, port = host_and_port(server, "syslog+tls" if carrier == "tls" else "syslog")
    app, lines = f"{carrier}{TEMPLATES.index(template)}", LINES[: 100 if carrier == "udp" else None]
    action = f'type="omfwd" target="{host}" port="{port}" {FORWARDS[carrier]}'
    trust = f'DefaultNetstreamDriverCAFile="{tls.ca}"'
    with rsyslog(tmp_path, app, lines, f"RSYSLOG_{template}", action, trust):
        stored = collector.read(server, app, len(lines))
    assert b"".join(stored) == (tmp_path / "sent").read_bytes().replace(b"\n", b"")
    assert all(found.decode().endswith(line) for found, line in zip(stored, lines, strict=True))


@pytest.mark.parametrize(("bulk", "https"), [("on", "off"), ("off", "off"), ("on", "on")])
def test_omelasticsearch(server, tls, tmp_path, bulk, https):
    host, port = host_and_port(server, "http+tls" if https == "on" else "http")
    index, lines = f"rsyslog-{bulk}-{https}", LINES[: None if bulk == "on" else 50]
    action = f"""type="omelasticsearch" server="{host}" serverport="{port}" searchIndex="{index}"
        bulkmode="{bulk}" usehttps="{https}" tls.cacert="{tls.ca}" errorFile="{tmp_path}/errors"
        uid="admin" pwd="{servers.PASSWORD}" """
    with rsyslog(tmp_path, "app", lines, "document", action):
        stored = collector.read(server, index, len(lines))
    assert stored == (tmp_path / "sent").read_bytes().splitlines()
    assert [json.loads(document)["message"] for document in stored] == lines
    assert not (tmp_path / "errors").exists()


def test_plain_lines_and_the_agent_over_tls(server, tls, tmp_path):
    host, port = host_and_port(server, "lines+tls")
    text, context = "\n".join(LINES).encode() + b"\n", ssl.create_default_context(cafile=tls.ca)
    with context.wrap_socket(socket.create_connection((host, port)), server_hostname=host) as tcp:
        tcp.sendall(text)
        assert collector.read(server, "lines", len(LINES)) == text.splitlines()

    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "secret.log").write_bytes(text * 100)
    options = ["--tls-ca", tls.ca, "--once"]
    command = collector.agent(tmp_path, server.addresses["scribe+tls"], *options)
    subprocess.run(command, check=True, timeout=servers.WAIT_SECONDS)
    assert collector.read(server, "secret") == text.splitlines() * 100
