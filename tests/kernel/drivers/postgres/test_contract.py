import pytest

from quiesce import Config
from quiesce.drivers.postgres import connect
from quiesce.testing import DriverContract, check_invariants
from tests.postgres_servers import config_for


class TestDirect(DriverContract):
    @pytest.fixture
    def open_driver(self, on_postgres):
        return lambda: connect(Config(on_postgres))


class TestBehindPgBouncer(DriverContract):
    @pytest.fixture
    def open_driver(self, pooler):
        config = config_for(pooler)
        return lambda: connect(Config(config))


def test_the_invariants_hold_on_postgres(postgres_server):
    check_invariants(lambda name: connect(Config(config_for(postgres_server, schema=name))), examples=3, steps=12)
