"""The Debian package and the crates hold all that an installation needs."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import rig
import servers
from processes import direct, free_address

TOP = rig.DEPLOY.parents[1]


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def root():
    """The unpacked package, where an ordinary user can reach it."""
    package = output(rig.DEPLOY / "build-deb", rig.BINARY).strip()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        output("dpkg-deb", "--raw-extract", package, f"{folder}/root")
        os.chmod(folder, 0o1777)
        yield Path(folder) / "root"


def as_ordinary_user(root, *arguments):
    limits = ["prlimit", "--nofile=1024:4096", "--memlock=8388608"]
    user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    return [*limits, *(user if os.geteuid() == 0 else []), root / "usr/bin/roundhouse", *arguments]


def test_an_ordinary_user_serves_and_benchmarks(root):
    config, address = root / "etc/roundhouse/roundhouse.toml", free_address()
    options = ["--data", "data", "--listen", "127.0.0.1:0", "--http", address]
    serve = as_ordinary_user(root, "serve", "--config", config, *options)
    with servers.Server(root.parent, serve) as server:
        assert rig.connect(server).eval("return 6 * 7").data == [42]
        assert b"<title>Roundhouse" in direct.open(f"http://{address}/").read()
    bench = ["bench", "select", "fifo", *rig.SMALL, "--runs", "1", "--duration", "50ms"]
    report = json.loads(output(*as_ordinary_user(root, *bench, "--json", "-"), cwd=root.parent))
    rates = [part["subjects"]["roundhouse"]["rate"]["median"] for part in report["sections"]]
    assert len(rates) == 2 and min(rates) > 0


def test_every_command_has_a_man_page_and_completions(root):
    commands = set(re.findall(r"^  ([a-z]+)  ", output(rig.BINARY, "--help"), re.M)) - {"help"}
    assert {"serve", "doctor"} <= commands
    completions = root / "usr/share/bash-completion/completions/roundhouse"
    offer = f"""source {completions}; COMP_WORDS=(roundhouse ''); COMP_CWORD=1
        _roundhouse roundhouse '' roundhouse; echo "${{COMPREPLY[@]}}" """
    assert commands <= set(output("bash", "-c", offer).split())
    for command in commands:
        page = root / f"usr/share/man/man1/roundhouse-{command}.1.gz"
        assert "SYNOPSIS" in output("zcat", page)


def test_systemd_accepts_the_units_and_finds_the_server_confined(root, tmp_path):
    for unit in (root / "lib/systemd/system").iterdir():
        text = unit.read_text().replace("/usr/bin/roundhouse", f"{root}/usr/bin/roundhouse")
        (tmp_path / unit.name.replace("@", "@mnt-cold")).write_text(text)
    verify = ["systemd-analyze", "verify", "--man=no", *tmp_path.iterdir()]
    assert "roundhouse" not in output(*verify, stderr=subprocess.STDOUT)
    # Exposure runs from 0 to 100.
    security = ["systemd-analyze", "security", "--offline=yes", "--threshold=20"]
    output(*security, tmp_path / "roundhouse.service")


def test_no_crate_builds_from_a_file_outside_its_own_folder():
    packages = json.loads(output("cargo", "metadata", "--no-deps", "--format-version=1", cwd=TOP))
    for package in packages["packages"]:
        folder = Path(package["manifest_path"]).parent
        for source in (folder / "src").rglob("*.rs"):
            for name in re.findall(r'include_(?:str|bytes)!\("([^"]+)"', source.read_text()):
                assert Path(os.path.normpath(source.parent / name)).is_relative_to(folder), source
        own = [needed for needed in package["dependencies"] if "path" in needed]
        unversioned = [needed["name"] for needed in own if needed["req"] == "*"]
        assert unversioned == [], "cargo package needs a version beside each path"
