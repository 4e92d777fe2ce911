import pytest

from quiesce import Config
from quiesce.drivers.postgres import connect
from quiesce.testing import DriverContract, check_invariants
from tests.postgres_servers import config_for
from tests.support import long


class TestDirect(DriverContract):
    @pytest.fixture
    def open_driver(self, on_postgres):
        return lambda: connect(Config(on_postgres))


@long  # the other files test the bus, an app and a tool behind it
class TestBehindPgBouncer(DriverContract):
    @pytest.fixture
    def open_driver(self, pooler):
        config = config_for(pooler)
        return lambda: connect(Config(config))


def test_the_invariants_hold_on_postgres(postgres_server):
    check_invariants(lambda name: connect(Config(config_for(postgres_server, schema=name))), examples=2, steps=12)
