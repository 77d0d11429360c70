"""Alerts from the agent and the server, as an SMTP server receives them."""

import contextlib
import email
import email.policy
import os
import ssl
import subprocess

import collector
import pytest
import servers
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from processes import free_address, running, wait_for

HEADERS = "From To Subject Date Message-ID MIME-Version Content-Type Content-Transfer-Encoding"


class Inbox:
    def __init__(self):
        self.address, self.letters = free_address(), []
        self.flags = ["--alert-email", "ops@example.org", "--alert-smtp", self.address]
        self.flags += ["--alert-delay", "500ms"]

    async def handle_DATA(self, server, session, envelope):
        letter = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.letters.append((envelope.rcpt_tos, letter))
        return "250 OK"

    @contextlib.contextmanager
    def open(self, **options):
        host, port = self.address.split(":")
        smtp = Controller(
            self, host, int(port), ready_timeout=60, server_hostname="mail", **options
        )
        smtp.start()
        try:
            yield self
        finally:
            smtp.stop()

    def about(self, topic):
        """Tests ask by topic, since the machine's own disk may be nearly full too."""
        for to, letter in self.letters:
            assert to == ["ops@example.org"] and sorted(letter.keys()) == sorted(HEADERS.split())
        return [letter for _, letter in self.letters if topic in letter["Subject"]]

    def headlines(self, topic):
        return [letter["Subject"].split(": ")[1] for letter in self.about(topic)]

    def wait(self, topic):
        return wait_for(lambda: self.about(topic))[0]


@pytest.fixture
def inbox():
    with Inbox().open() as opened:
        yield opened


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def small_disk(tmp_path):
    root, folder = [] if os.geteuid() == 0 else ["sudo"], tmp_path / "state"
    folder.mkdir()
    subprocess.run([*root, "mount", "-t", "tmpfs", "-o", "size=4m", "none", folder], check=True)
    yield folder
    subprocess.run([*root, "umount", "--lazy", folder], check=True)


def test_one_outage_gives_the_agent_one_alert_and_one_recovery(inbox, logs, tmp_path):
    address = free_address()
    (logs / "app.log").write_text("waiting\n")
    command = collector.agent(tmp_path, address, *inbox.flags)
    with running(command):
        assert address in inbox.wait("destination is down").get_content()
    with running(command), collector.serve(tmp_path, scribe=address) as server:
        inbox.wait("destination is back")
        assert collector.read(server, "app") == [b"waiting"]
        assert inbox.headlines("destination") == ["destination is down", "destination is back"]


def test_the_server_tells_of_its_next_hop_and_its_spool(inbox, tmp_path):
    address, central = free_address(), tmp_path / "central"
    central.mkdir()
    host, port = address.split(":")
    config = f"""
        [logs]
        max_spool_size = "100KB"
        [[logs.store]]
        category = "default"
        type = "network"
        remote_host = "{host}"
        remote_port = {port}
    """
    relay, messages = collector.serve(tmp_path, config), ["x" * 1000] * 95
    relay.command += inbox.flags
    with relay:
        collector.log(relay, "send", "orders", *messages)
        assert "category orders" in inbox.wait("spool is nearly full")["Subject"]
        assert address in inbox.wait("destination is down").get_content()
        with collector.serve(central, scribe=address) as server:
            assert len(collector.read(server, "orders", len(messages))) == len(messages)
            inbox.wait("destination is back")
            inbox.wait("spool has room again")
            assert inbox.headlines("destination") == ["destination is down", "destination is back"]
            assert inbox.headlines("spool is") == ["spool is nearly full"]


def test_the_server_tells_that_logs_are_out_of_room(inbox, tmp_path):
    server = collector.serve(tmp_path, "logs.disk_reserve = '1000TB'")
    server.command += inbox.flags
    with server:
        assert "logs are refused" in inbox.wait("disk is nearly full").get_content()


def test_a_full_disk_under_the_checkpoint_skips_nothing(inbox, logs, small_disk, tmp_path):
    (logs / "app.log").write_text("first\nsecond\n")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(5 << 20))
    with collector.serve(tmp_path) as server:
        with running(collector.agent(tmp_path, server.addresses["scribe"], *inbox.flags)):
            inbox.wait("checkpoint cannot be written")
            inbox.wait("disk is nearly full")
            assert collector.counts(server) == {}
            (small_disk / "filler").unlink()
            assert collector.read(server, "app", 2) == [b"first", b"second"]
            inbox.wait("checkpoint is written again")
            inbox.wait("disk has room again")


def test_a_lost_file_is_named_and_its_name_adds_no_header(inbox, logs, tmp_path):
    path = logs / "a\r\nBcc: spy@example.org\r\n\r\n.\r\n=?utf-8?q?=0A?=caf\u00e9.log"
    path.write_text("sent\n")
    with collector.serve(tmp_path) as server:
        options = [*inbox.flags, "--once", "--rotate-wait", "100ms"]
        command = collector.agent(tmp_path, server.addresses["scribe"], *options)
        subprocess.run(command, check=True, timeout=servers.WAIT_SECONDS)
        path.unlink()
        with running([option for option in command if option != "--once"]):
            assert "a\\r\\nBcc: spy@example.org" in inbox.wait("file was lost").get_content()


def test_an_alert_waits_for_a_mail_server_with_tls_and_a_login(tls, logs, tmp_path):
    def check(server, session, envelope, mechanism, given):
        return AuthResult(success=(given.login, given.password) == (b"agent", b"secret"))

    inbox, context = Inbox(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tls.certificate, tls.key)
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    (tmp_path / "tail.toml").write_text(f"""
        [alerts]
        smtp_tls = "starttls"
        smtp_user = "agent"
        smtp_password_file = "{tmp_path}/password"
        ca = "{tls.ca}"
    """)
    options = [*inbox.flags, "--config", tmp_path / "tail.toml"]
    command = collector.agent(tmp_path, f"unix/:{tmp_path}/absent", *options)
    with running(command, stderr=subprocess.PIPE, text=True) as agent:
        assert any("cannot send an alert" in line for line in agent.stderr)
        strict = {"require_starttls": True, "auth_required": True}
        with inbox.open(tls_context=context, authenticator=check, **strict):
            inbox.wait("destination is down")
