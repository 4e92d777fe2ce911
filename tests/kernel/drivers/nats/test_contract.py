import pytest

from quiesce import Config
from quiesce.drivers.nats import connect
from quiesce.testing import DriverContract, check_invariants
from tests.nats_servers import cluster, config_for


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster")) as servers:
        yield servers.values()


class TestOneServer(DriverContract):
    ttl = 0.2

    @pytest.fixture
    def open_driver(self, on_nats):
        return lambda: connect(Config(on_nats))


class TestThreeReplicas(DriverContract):
    ttl = 0.2

    @pytest.fixture
    def open_driver(self, servers):
        config = config_for(*servers, replicas=3)
        return lambda: connect(Config(config))


def test_the_invariants_hold_on_nats(nats_server):
    prefix = config_for(nats_server)["nats"]["namespace"]
    check_invariants(
        lambda name: connect(Config(config_for(nats_server, namespace=f"{prefix}-{name}"))), examples=3, steps=12
    )
