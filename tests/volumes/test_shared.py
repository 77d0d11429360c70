"""Two machines' mounts of one volume, on each database."""

import contextlib
import fcntl
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import servers
import tarantool
from mounts import MIB, wait_for

ROUNDS = int(os.environ.get("RIG_ROUNDS", "3")) * 10


def test_an_open_sees_all_that_was_closed_on_the_other_machine(sharer):
    writer, reader = sharer(), sharer()
    for round in range(ROUNDS):
        # Often the same size, so that nothing but the bytes has changed.
        data = random.randbytes(random.choice([5000, 5000, 10, 300_000]))
        if round % 3:
            (writer / "file").write_bytes(data)
        else:
            (writer / "draft").write_bytes(data)
            os.rename(writer / "draft", writer / "file")
        assert (reader / "file").stat().st_size == len(data)
        assert (reader / "file").read_bytes() == data
        assert os.listdir(reader.point) == ["file"]
        writer, reader = random.sample([writer, reader], 2)
    with open(reader / "file", "rb", buffering=0) as follower:
        follower.read()
        with open(writer / "file", "ab") as file:
            file.write(b"more")
        assert wait_for(follower.read) == b"more"
    (writer / "file").unlink()
    assert not (reader / "file").exists()


class Race:
    """What two machines do to one tree at once, and what they were told has happened."""

    def __init__(self, mount):
        self.appended, self.published, self.is_over = [], 0, False
        (mount / "newest").write_text("0")
        for name in "abcd":
            (mount / "tree" / name).mkdir(parents=True)

    def append(self, mount, lock):
        # The file stays open, so only the lock can tell this kernel of the other's lines.
        with open(mount / "log", "a+b", buffering=0) as log:
            while not self.is_over:
                lock(log, fcntl.LOCK_EX)
                count = os.pread(log.fileno(), MIB, 0).count(b"\n")
                log.write(b"%d\n" % count)
                lock(log, fcntl.LOCK_UN)
                self.appended.append(count)

    def shuffle(self, mount):
        while not self.is_over:
            folders = [folder for folder, _, _ in os.walk(mount / "tree")]
            moved, to = random.choice(folders[1:] or folders), random.choice(folders)
            with contextlib.suppress(OSError):
                os.rename(moved, f"{to}/{os.path.basename(moved)}" if len(folders) > 1 else moved)

    def publish(self, mount):
        while not self.is_over:
            (mount / "draft").write_text(str(self.published + 1))
            os.rename(mount / "draft", mount / "newest")
            self.published += 1

    def watch(self, mount):
        while not self.is_over:
            assert self.published <= int((mount / "newest").read_text())

    def go_on(self, tasks):
        goal = len(self.appended) + ROUNDS, self.published + ROUNDS

        def has_gone_on():
            assert [task.exception() for task in tasks if task.done()] == []
            return len(self.appended) > goal[0] and self.published > goal[1]

        wait_for(has_gone_on)


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
def test_a_race_outlives_the_database_and_one_of_its_machines(sharer, database, lock):
    survivor, victim = sharer(), sharer("--lease", "4s")
    race = Race(survivor)
    with ThreadPoolExecutor(6) as pool:
        try:
            own = [
                (race.append, survivor, lock),
                (race.shuffle, survivor),
                (race.publish, survivor),
            ]
            others = [(race.append, victim, lock), (race.shuffle, victim), (race.watch, victim)]
            tasks = [pool.submit(*task) for task in own + others]
            race.go_on(tasks)
            if lock == fcntl.flock:
                database.crash()
                race.go_on(tasks)
            victim.kill()
            if lock == fcntl.flock:
                victim.start()
            race.go_on(tasks[:3])
        finally:
            race.is_over = True
    lines = [int(line) for line in (survivor / "log").read_text().split()]
    assert lines == list(range(len(lines))) and set(race.appended) <= set(lines)
    assert len(set(race.appended)) == len(race.appended)
    assert sorted(folder.name for folder in (survivor / "tree").rglob("*")) == list("abcd")
    survivor.assert_sound()


def test_a_dead_machines_locks_and_open_files_are_released(sharer):
    survivor, victim = sharer("--trash", "off", "--lease", "3s"), sharer("--lease", "3s")
    data = random.randbytes(2 * MIB)
    (survivor / "open").write_bytes(data)
    # Another process holds it, since each child of this one would wait to close it.
    program = "import fcntl, sys; file = open(sys.argv[1], 'r+b'); fcntl.lockf(file, 2, 10, 100); "
    program += "print(flush=True); input(); print(len(file.read()), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    holder = subprocess.Popen([sys.executable, "-c", program, victim / "open"], **pipes)
    victim.callback(holder.kill)
    holder.stdout.readline()
    with open(survivor / "open", "r+b") as rival:
        fcntl.lockf(rival, fcntl.LOCK_EX | fcntl.LOCK_NB, 100, 0)
        with pytest.raises(BlockingIOError):
            fcntl.lockf(rival, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 109)
        waiter = "import fcntl, signal, sys; signal.signal(14, lambda *_: sys.exit(7)); "
        waiter += "signal.setitimer(0, 0.1); fcntl.lockf(open(sys.argv[1]), fcntl.LOCK_SH)"
        assert subprocess.run([sys.executable, "-c", waiter, rival.name]).returncode == 7

        (survivor / "open").unlink()
        assert survivor.fs("gc")["objects"] == 0
        holder.stdin.write(b"\n")
        assert int(holder.stdout.readline()) == len(data)
        victim.process.send_signal(signal.SIGSTOP)
        fcntl.lockf(rival, fcntl.LOCK_EX)
    wait_for(lambda: survivor.fs("gc") and survivor.fs("stats")["file_bytes"] == 0)

    victim.process.send_signal(signal.SIGCONT)
    assert victim.process.wait(60) == 1 and "longer than its lease" in victim.log()


def test_a_subdir_confines_a_mount_and_a_read_only_one_changes_nothing(sharer):
    one, two = sharer("--subdir", "nodes/1"), sharer("--subdir=/nodes/2/")
    (one / "file").write_text("one")
    (two / "folder").mkdir()
    (two / "folder/file").write_text("two")
    os.rename(two / "folder/file", two / "file")
    subprocess.run(["rm", "-rf", *one.point.iterdir()], check=True)
    assert two.fs("trash", "list") == [] and one.fs("trash", "list")[0]["path"] == "/file"

    viewer = sharer("--read-only")
    assert [path.read_text() for path in viewer.point.rglob("file")] == ["two"]
    with pytest.raises(OSError, match="Read-only"):
        (viewer / "nodes/2/file").unlink()
    for mount in [one, two, viewer]:
        mount.stop()


def test_a_wrong_password_fails_the_mount_by_name_and_is_not_shown(machine, database):
    mount = machine("--meta", database.url.replace(f":{servers.PASSWORD}", ""))
    mount.variables["ROUNDHOUSE_META_PASSWORD"] = "mistyped"
    refusal = mount.refusal()
    assert database.address in refusal and "mistyped" not in mount.log()
    assert "Access denied" in refusal or "password" in refusal or "credentials" in refusal


@pytest.mark.parametrize("database", ["roundhouse"], indirect=True)
def test_a_user_needs_only_the_volumes_function(machine, database):
    (machine("--meta", database.url, "--volume=cold").start() / "file").write_text("text")
    host, port = database.address.split(":")
    tarantool.connect(host, int(port), user="admin", password=servers.PASSWORD).eval("""
        box.schema.user.create('node', {password = 'secret'})
        box.schema.user.grant('node', 'execute', 'function', 'volume_cold')
    """)
    mount = machine("--meta", f"roundhouse://node:secret@{database.address}", "--volume=cold")
    assert (mount.start() / "file").read_text() == "text"
