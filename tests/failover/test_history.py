"""Seeded rounds of faults under load. RIG_SEED and RIG_ROUNDS choose them."""

import os
import random
import signal
import time
from collections import Counter

from history import History, Write
from shipping import agent_ships_every_line_once

CONFIG = """
[replication]
lease = "2s"
timeout = "3s"
keep = "16MiB"
[snapshot]
wal_size = "4MiB"
"""


def kill(cluster, node, chance):
    node.kill()
    return node.start


def wipe(cluster, node, chance):
    node.kill()
    # The last copy of a write is beyond any promise.
    if set(cluster.in_sync()) - {node.address}:
        node.wipe()
    return node.start


def stop(cluster, node, chance):
    node.stop()
    return node.start


def pause(cluster, node, chance):
    node.signal(signal.SIGSTOP)
    return lambda: node.signal(signal.SIGCONT)


def cut_off(node, hosts):
    for host in hosts:
        node.deafen(host)
    return node.heal


def isolate(cluster, node, chance):
    return cut_off(node, [cluster.ETCD_HOST] + [n.host for n in cluster.nodes if n != node])


def lose_etcd(cluster, node, chance):
    return cut_off(node, [cluster.ETCD_HOST])


def lose_peers(cluster, node, chance):
    others = [other.host for other in cluster.nodes if other != node]
    return cut_off(node, chance.sample(others, chance.randint(1, 2)))


def pause_etcd(cluster, node, chance):
    cluster.etcd.send_signal(signal.SIGSTOP)
    return lambda: cluster.etcd.send_signal(signal.SIGCONT)


def kill_all(cluster, node, chance):
    for each in cluster.nodes:
        each.kill()
    return lambda: [each.start() for each in cluster.nodes]


# Each seed begins with the next of these, on the leader, so that a short run has them all.
FAULTS = [pause, kill, isolate, wipe, lose_peers, stop, lose_etcd, kill_all, pause_etcd]
DEPOSING = [pause, kill, isolate, wipe, stop, lose_etcd]
SECOND_FAULTS = [kill, pause, isolate, lose_peers, lose_etcd]


def run_round(cluster, history, seed):
    chance, leader = random.Random(seed), cluster.wait_until_whole()
    history.wait_for_writes()
    fault = FAULTS[seed % len(FAULTS)]
    is_plain = seed < len(FAULTS) or chance.random() < 0.4
    victim = leader if is_plain else chance.choice([leader, *cluster.nodes])
    print(f"seed {seed}: {fault.__name__} {victim}; {leader} leads", flush=True)
    remedies = [fault(cluster, victim, chance)]
    if is_plain and fault in DEPOSING:
        history.wait_for_writes(besides=leader)
        time.sleep(0.2)
    elif fault != kill_all:
        time.sleep(chance.uniform(0, 3))
        if not is_plain and chance.random() < 0.6:
            second = chance.choice(SECOND_FAULTS)
            other = chance.choice([node for node in cluster.nodes if node != victim])
            print(f"  and {second.__name__} {other}", flush=True)
            remedies.append(second(cluster, other, chance))
            time.sleep(chance.uniform(0, 3))
    for remedy in chance.sample(remedies, len(remedies)):
        remedy()
        time.sleep(chance.uniform(0, 0.3))


def test_no_fault_loses_a_write_or_gives_two_leaders(start_cluster):
    first = int(os.environ.get("RIG_SEED", 0))
    seeds = range(first, first + int(os.environ.get("RIG_ROUNDS", len(FAULTS))))
    cluster = start_cluster(config=CONFIG)
    with agent_ships_every_line_once(cluster), History(cluster.nodes, first) as history:
        for seed in seeds:
            run_round(cluster, history, seed)
        cluster.wait_until_whole()
        history.wait_for_writes()
    history.check(cluster)
    logs = "".join(node.log() for node in cluster.nodes)
    print(
        f"{len(history.acknowledged)} of {len(history.writes)} writes were acknowledged in "
        f"{len({write.term for write in history.acknowledged})} terms, with {history.reads} reads;",
        {event: logs.count(event) for event in ["must drop writes", "copying", "not confirmed"]},
    )


def test_the_checker_knows_each_kind_of_failure():
    history = History([])
    history.acknowledged = [
        Write(1, (512,), "a", 1, sent=0, acknowledged=1),
        Write(2, (512,), "b", 2, sent=2, acknowledged=3),
        Write(3, (512,), "a", 1, sent=4, acknowledged=5),
        Write(4, (512,), "c", 2, sent=6, acknowledged=7),
    ]
    history.writes = history.acknowledged + [
        Write(5, (514, 515), "a", 1, sent=0),
        Write(6, (512,), "a", 1, sent=0, was_refused=True),
        Write(7, (512,), "a", 1, sent=0, was_read=True),
    ]
    history.stale = [("a", 1, history.writes[1])]
    problems = history.problems({512: {2, 3, 4, 6}, 514: {5}, 515: set()})
    assert Counter(problem.split(":")[0] for problem in problems) == {
        "stale read": 1,
        "lost": 2,
        "half a transaction": 1,
        "refused, but stored": 1,
        "two leaders in one term": 1,
        "two leaders": 1,
    }
