"""The `tarantool` package over TLS, with an RSA certificate from OpenSSL."""

import subprocess
from contextlib import closing

import servers
import tarantool


def test_the_python_client_speaks_tls(tmp_path):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run([*request, "-out", certificate, "-keyout", key], check=True)
    server = servers.roundhouse(tmp_path)
    server.command += ["--tls-certificate", certificate, "--tls-key", key]
    with server:
        host, port = server.tls_address.split(":")
        login = {"user": "admin", "password": servers.PASSWORD}
        tls = {"transport": "ssl", "ssl_ca_file": certificate}
        with closing(tarantool.Connection(host, int(port), **login, **tls)) as admin:
            admin.insert("_space", [512, 1, "things", "memtx", 0, {}, []])
            admin.insert("_index", [512, 0, "id", "tree", {"unique": True}, [[0, "unsigned"]]])
            row = [1, "x" * 1_000_000]
            admin.insert("things", row)
            assert admin.select("things").data == [row]
