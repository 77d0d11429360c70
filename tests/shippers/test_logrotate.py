"""logrotate turns the files of a busy writer, while the agent and the server are killed."""

import gzip
import os
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import collector
import servers
from processes import free_address, wait_for

KILLS_OF_EACH = 50
ROTATIONS_MAX = 150
MODES = {
    "create": "create",
    "delayed": "create\ncompress\ndelaycompress",
    "compress": "create\ncompress",
    "copytruncate": "copytruncate",
    "copycompress": "copytruncate\ncompress",
}


def line(number):
    return b"%09d %s" % (number, b"x" * (number * 7919 % 150))


def write(logs, stop):
    """Like a daemon, it goes on with a renamed file for a moment. Returns the lines in each log."""
    count, files = 0, {}
    while not stop.wait(0.002):
        if count % 200 == 0:
            for file in files.values():
                file.close()
            # It never makes the file, since logrotate's `create` would then set that one aside.
            for mode in MODES:
                while not files.get(mode) or files[mode].closed:
                    try:
                        opened = os.open(logs / f"{mode}.log", os.O_WRONLY | os.O_APPEND)
                        files[mode] = open(opened, "ab", buffering=0)
                    except FileNotFoundError:
                        time.sleep(0.001)
        text = b"".join(line(number) + b"\n" for number in range(count, count + 20))
        for file in files.values():
            file.write(text)
        count += 20
    return count


def rotate(folder, stop):
    config = folder / "logrotate.conf"
    rules = [f"{folder}/logs/{mode}.log {{\n{rule}\n}}\n" for mode, rule in MODES.items()]
    config.write_text(f"rotate {ROTATIONS_MAX}\n{''.join(rules)}")
    config.chmod(0o644)
    command, count = ["/usr/sbin/logrotate", "--force", "--state", folder / "rotated", config], 0
    while count < ROTATIONS_MAX and not stop.wait(0.3):
        subprocess.run(command, check=True)
        count += 1
    return count


def test_every_line_that_reached_a_file_arrives_once_and_in_order(tmp_path):
    seed = int(os.environ.get("RIG_SEED", 1))
    chance, logs, address = random.Random(seed), tmp_path / "logs", free_address()
    logs.mkdir(0o755)
    for mode in MODES:
        (logs / f"{mode}.log").touch()
    victims = ["agent", "server"] * KILLS_OF_EACH
    chance.shuffle(victims)
    command, stop = collector.agent(tmp_path, address), threading.Event()

    with collector.serve(tmp_path, scribe=address) as server, ThreadPoolExecutor() as pool:
        written, rotations = pool.submit(write, logs, stop), pool.submit(rotate, tmp_path, stop)
        agent = subprocess.Popen(command)
        try:
            for turn, victim in enumerate(victims):
                # Otherwise a slow machine would only ever kill programs that are starting.
                if turn % 3 == 0:
                    before = collector.counts(server)
                    wait_for(lambda before=before: collector.counts(server) != before)
                time.sleep(chance.random() ** 2 * 0.3)
                assert agent.poll() is None and server.process.poll() is None
                if victim == "server":
                    server.restart()
                else:
                    agent.kill()
                    agent.wait()
                    agent = subprocess.Popen(command)
        finally:
            stop.set()
            agent.kill()
            agent.wait()
        written, rotations = written.result(), rotations.result()
        print(f"seed {seed}: {written} lines in each log, {rotations} rotations")
        assert rotations >= 10
        last = [*command, "--once", "--rotate-wait", "500ms"]
        subprocess.run(last, check=True, timeout=servers.WAIT_SECONDS)
        arrived = {mode: collector.read(server, mode) for mode in MODES}

    for mode, messages in arrived.items():
        # logrotate itself destroys what is written between its copy and its truncation, or to a
        # file that it has compressed, and its copy can end in half a line.
        kept, halves = set(), []
        for path in logs.glob(f"{mode}.log*"):
            text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            *whole, half = text.split(b"\n")
            kept.update(whole)
            halves.append(half)
        for half in filter(None, halves):
            if half in messages and half != line(int(half[:9])):
                messages.remove(half)
        numbers = [int(message[:9]) for message in messages]
        assert [m for m, number in zip(messages, numbers, strict=True) if m != line(number)] == []
        assert [
            pair for pair in zip(numbers, numbers[1:], strict=False) if pair[0] >= pair[1]
        ] == [], mode
        assert sorted(kept - set(messages))[:5] == [], mode
        assert len(messages) == written or mode != "create"
        print(f"{mode}: {len(kept)} lines are in the files, and {len(messages)} arrived")
