import subprocess
from types import SimpleNamespace

import collector
import pytest


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """An authority, and a certificate that it signed for 127.0.0.1."""
    folder = tmp_path_factory.mktemp("tls")
    files = SimpleNamespace(**{name: str(folder / name) for name in ["ca", "certificate", "key"]})
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    authority = ["-subj", "/CN=ca", "-addext", "keyUsage=keyCertSign"]
    subprocess.run([*request, *authority, "-out", files.ca, "-keyout", folder / "k"], check=True)
    request += ["-subj", "/CN=server", "-CA", files.ca, "-CAkey", folder / "k"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([*request, "-out", files.certificate, "-keyout", files.key], check=True)
    return files


@pytest.fixture(scope="module")
def server(tmp_path_factory, tls):
    config = f"""
        tls = {{ certificate = "{tls.certificate}", key = "{tls.key}", listen = "off" }}
        inputs.syslog_category = "{{app}}"
    """
    names = ["http", "syslog", "lines", "http_tls", "syslog_tls", "lines_tls", "scribe_tls"]
    folder = tmp_path_factory.mktemp("server")
    with collector.serve(folder, config, **dict.fromkeys(names, "0")) as running:
        yield running
