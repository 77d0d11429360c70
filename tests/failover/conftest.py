import pytest
from cluster import Cluster, leave_the_machines_network
from history import SCHEMA, Session


@pytest.fixture(scope="session", autouse=True)
def private_network():
    leave_the_machines_network()


@pytest.fixture
def start_cluster(tmp_path):
    """Starts all servers at once on empty folders, so that they race to begin the set."""
    started = []

    def start(cores=(2, 1, 3), config=""):
        cluster = Cluster(tmp_path, cores, config)
        started.append(cluster)
        for node in cluster.nodes:
            node.start()
        with Session(cluster.wait_until_whole()) as session:
            session.eval(SCHEMA)
        return cluster

    yield start
    for cluster in started:
        cluster.close()
        for node in cluster.nodes:
            print(f"== the log of {node} ends:\n{node.log()[-3000:]}")
