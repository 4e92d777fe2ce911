from contextlib import nullcontext

import pytest

from quiesce.drivers import Driver
from quiesce.drivers.memory import MemoryBus, MemoryLedger
from quiesce.testing import DriverContract


class TestMemory(DriverContract):
    @pytest.fixture
    def open_driver(self):
        driver = Driver(MemoryLedger(), MemoryBus())
        return lambda: nullcontext(driver)
