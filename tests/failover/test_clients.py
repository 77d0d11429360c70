"""What users' own clients see of a failover, with the default settings."""

import time

import tarantool
from history import History, Session
from processes import wait_for
from servers import PASSWORD
from shipping import agent_ships_every_line_once


def test_the_python_pool_and_the_agent_follow_the_leader(start_cluster):
    cluster = start_cluster()
    addresses = [{"host": node.host, "port": 3301} for node in cluster.nodes]
    pool = tarantool.ConnectionPool(addresses, user="admin", password=PASSWORD)

    def write(key):
        try:
            return pool.replace("s512", [key])
        except tarantool.Error:
            return None

    with agent_ships_every_line_once(cluster), History(cluster.nodes) as history:
        wait_for(lambda: write(10**9))
        leader = cluster.wait_until_whole()
        history.wait_for_writes()
        death = time.monotonic()
        leader.kill()
        print(f"writes resumed after {history.wait_for_writes() - death:.2f} s")
        wait_for(lambda: write(10**9 + 1))
        print(f"the pool wrote again after {time.monotonic() - death:.2f} s")
        leader.start()
    pool.close()
    history.check(cluster)


def test_a_rolling_restart_loses_nothing_and_a_pair_writes_through_it(start_cluster):
    cluster = start_cluster(cores=(2, 1))
    with History(cluster.nodes) as history:
        leader = cluster.wait_until_whole()
        for node in sorted(cluster.nodes, key=lambda node: node == leader):
            history.wait_for_writes()
            began = time.monotonic()
            node.stop()
            print(f"without {node}, writes went on after {history.wait_for_writes() - began:.2f} s")
            node.start()
            cluster.wait_until_whole()
    history.check(cluster)


def test_promote_switches_over_and_watchers_hear_of_it(start_cluster):
    cluster = start_cluster(cores=(1, 2), config="[replication]\nmin_in_sync = 2")
    old = cluster.wait_until_whole()
    [new] = [node for node in cluster.nodes if node != old]
    with Session(new) as session:
        session.eval("box.watch('box.status', function(_, it) is_ro = it.is_ro end)")
        wait_for(lambda: session.eval("return is_ro") == [True])
        wait_for(lambda: new.command("promote").returncode == 0)
        wait_for(lambda: session.eval("return is_ro") == [False])
        assert (old.leads(), new.leads()) == (False, True)

        old.kill()
        failure = new.command("console", "--execute", "box.space.s512:insert{1}")
        assert "min_in_sync" in failure.stdout + failure.stderr
        assert len(cluster.in_sync()) == 2
