"""Whatever reads every session, or many keys, asks the server for many at once."""

import asyncio

import pytest

from quiesce import Config, Kernel, Waiting, admin, handler
from quiesce.contracts.stores import Filter, Stores
from quiesce.drivers import Batch, Span
from quiesce.drivers.nats import connect
from quiesce.drivers.nats._connection import Connection
from quiesce.drivers.nats._stream import Stream
from quiesce_plugins.ops.inspector.watching import ChartQuery, watching
from quiesce_plugins.ops.retention._sweep import Retention
from tests.benchmarks.ledgers import add_rows, add_sessions
from tests.benchmarks.wide.plugin import ORDERS
from tests.nats_servers import cluster, config_for
from tests.support import kernel_with, until

MANY = 600
NAMES = [f"n{number:02}" for number in range(20)]


@pytest.fixture
def requests(monkeypatch):
    asked = []
    request = Connection.request

    async def note(self, subject, *args, **options):
        asked.append(subject)
        return await request(self, subject, *args, **options)

    monkeypatch.setattr(Connection, "request", note)
    return asked


async def start_console(kernel, _):
    async with watching(kernel) as deployment:
        await until(lambda: deployment.catalogue.is_whole)
        assert deployment.catalogue.count(None) == MANY
        assert deployment.activity.chart(ChartQuery("24h", "scope"), None)["all"]["total"]["turns"] > 0.95 * MANY


async def list_sessions(kernel, _):
    assert len(await admin.find_sessions(kernel)) == MANY
    assert len(await kernel.sessions(scope="tenant-1")) == MANY // 100


async def export(kernel, folder):
    assert await admin.export(kernel, folder / "export") == 2 * MANY


async def erase(kernel, _):
    assert (await admin.erase(kernel, "nobody")).sessions == 0


async def sweep(kernel, _):
    assert not await Retention(kernel, {"sessions": 1e7}, []).sweep()


@pytest.mark.parametrize("work", [start_console, list_sessions, export, erase, sweep])
async def test_reading_every_session_takes_far_fewer_requests_than_there_are(on_nats, requests, tmp_path, work):
    async with Kernel(on_nats, role="inspector") as kernel:
        await add_sessions(kernel, MANY)
        requests.clear()
        await work(kernel, tmp_path)
        assert len(requests) < MANY / 3


async def test_building_an_index_takes_far_fewer_requests_than_there_are_rows(on_nats, requests):
    @handler
    async def query(turn, stores: Stores):
        return list(await stores.open(turn, ORDERS).query(Filter("cents", "==", 7)))

    async with kernel_with(query, config=on_nats) as kernel:
        await add_rows(kernel, MANY)
        requests.clear()
        assert (await kernel.run("test.query")).result == ["000007"]
        assert len(requests) < MANY / 3


async def test_a_glance_agrees_with_each_sessions_own_status_and_history(on_nats):
    @handler
    async def work(turn, event):
        if event.data == "wait":
            await turn.wait("never")
        return event.data

    async with kernel_with(work, config=on_nats) as kernel:
        for name in NAMES:
            await kernel.run("test.work", name, session=name, scope="ann")
        await kernel.run("test.work", "x" * 2_000_000, session="n00", scope="ann")  # it is stored in parts
        await kernel.run("test.work", 2, session="n01", scope="ann")
        assert isinstance(await kernel.run("test.work", "wait", session="n02", scope="ann"), Waiting)
        await kernel.send("nobody.has.this", session="n03", scope="ann")
        await admin.delete_session(kernel, "n04")
        for names in ([*NAMES, "unknown"], NAMES[1:]):
            for name, (status, last) in zip(names, await admin.glance(kernel, names), strict=True):
                assert status == await admin.session_status(kernel, name)
                history = await kernel.history(name)
                assert last == (history[-1] if status.state == "committed" else None)


async def test_keys_that_are_being_rewritten_are_never_missed(on_nats):
    async with connect(Config(on_nats)) as driver:

        async def rewrite():
            for _ in range(60):
                await driver.ledger.commit(Batch(puts={f"k/{name}": b"1" for name in NAMES}))

        await driver.ledger.commit(Batch(puts={f"k/{name}": b"0" for name in NAMES}))
        writing = asyncio.create_task(rewrite())
        while not writing.done():
            assert len(await driver.ledger.scan_page(Span("k/", limit=50))) == len(NAMES)
        await writing


async def test_in_a_cluster_only_a_replica_that_has_caught_up_is_believed(tmp_path, monkeypatch, requests):
    real_info = Stream.info

    async def ahead(self, **request):
        info = await real_info(self, **request)
        info["state"]["last_seq"] += 1
        return info

    with cluster(tmp_path) as servers:
        async with connect(Config(config_for(*servers.values()))) as driver:

            async def is_read_together():
                requests.clear()
                assert [last.value for last in await driver.last_of_each(NAMES)] == [b"1"] * len(NAMES)
                return len(requests) < len(NAMES)

            await driver.ledger.commit(Batch(appends=[(name, b"1") for name in NAMES]))
            await until(is_read_together)
            monkeypatch.setattr(Stream, "info", ahead)
            assert not await is_read_together()
