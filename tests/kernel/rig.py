"""Kernels on one store in memory, in virtual time: a sleep here only says what happens first."""

from collections import Counter
from contextlib import asynccontextmanager
from importlib.metadata import entry_points
from random import Random

import anyio
import pytest

from quiesce import Kernel
from quiesce.drivers import Driver
from quiesce.drivers.memory import MemoryBus, MemoryLedger
from quiesce.testing import VirtualTimeLoop
from quiesce.testing._faults import FaultyLink
from tests.support import plugin

INSTALLED = [point.name for point in entry_points(group="quiesce")]


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualTimeLoop}


def new_store():
    return Driver(MemoryLedger(), MemoryBus())


@asynccontextmanager
async def running(*members, store=None, role="worker", **worker):
    """A kernel with only the given members. `kernel.link` breaks its link to the store; a crash ends the block."""
    config = {"disabled": INSTALLED, "worker": worker}
    with anyio.fail_after(3000), anyio.CancelScope() as life:
        link = FaultyLink(store or new_store(), life.cancel)
        options = {"role": role, "driver": link.driver, "clock": anyio.current_time, "random": Random()}
        async with Kernel(config, plugins=[plugin(*members)], **options) as kernel:
            kernel.link = link
            yield kernel


async def run_until_crash(*members, store, handler="test.work", arm=None):
    """Send a message in session "s" to a worker that dies: when `arm` says, or else one second into the turn."""
    async with running(*members, store=store) as kernel:
        await kernel.send(handler, session="s", id="m")
        if arm:
            kernel.link.arm(*arm)
        await anyio.sleep(1)
        kernel.link.crash()
        await anyio.sleep_forever()


async def resume(kernel, handler="test.work"):
    return await kernel.run(handler, session="s", id="m")


def saving(text):
    """Picks the commit that writes some text to a session's log."""
    return lambda batch: any(log.startswith("session/") and text.encode() in value for log, value in batch.appends)


EDGE = saving('"type":"edge"')


def logged(record):
    return [entry.data for entry in record.log]


class _Distant:
    def __init__(self, ledger, latency, operations):
        self._ledger, self._latency, self._operations = ledger, latency, operations

    def __getattr__(self, name):
        method = getattr(self._ledger, name)

        async def ask(*args):
            if name == "commit" and any(log.startswith("session/") for log, _ in args[0].appends):
                self._operations["session commit"] += 1
            self._operations[name] += 1
            await anyio.sleep(self._latency / 2)
            try:
                return await method(*args)
            finally:
                await anyio.sleep(self._latency / 2)

        return ask


def distant(store, latency):
    """The same store over a slow link. `.services[Counter]` counts what is asked of it."""
    operations = Counter()
    return Driver(_Distant(store.ledger, latency, operations), store.bus, {Counter: operations})
