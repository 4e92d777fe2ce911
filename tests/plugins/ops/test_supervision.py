"""Whatever is wrong with a plugin shows wherever an operator looks."""

import json
from functools import partial

import anyio
import httpx2
import pytest

from quiesce import Config, Kernel, LedgerError, Plugin, Turn, admin, lifespan, on
from quiesce._loader import _tasks
from quiesce.contracts.sources import Lag
from quiesce.drivers import Driver
from quiesce.drivers.memory import MemoryBus, MemoryLedger
from tests.nats_servers import free_port
from tests.support import kernel_with, plugin, quiesce, until


def status_of(kernel, name="test"):
    return next(each for each in kernel.plugins if each.name == name)


async def command(folder, *args, status=0):
    return await anyio.to_thread.run_sync(partial(quiesce, *args, cwd=folder, status=status))


class Feed:
    """Its broker can be taken away."""

    def __init__(self):
        self.starts = 0
        self.is_up = True

        @lifespan
        def start(plugin: Plugin):
            plugin.spawn(self.consume)

        self.start = start

    async def consume(self):
        self.starts += 1
        while self.is_up:
            await anyio.sleep(0.01)
        raise ConnectionError("redis://app:hunter2hunter2@broker is gone")


@pytest.fixture
def quick(monkeypatch):
    for name, seconds in (("_FIRST_PAUSE", 0.01), ("_LONGEST_PAUSE", 0.1), ("_STEADY", 0.5)):
        monkeypatch.setattr(_tasks, name, seconds)


async def test_a_task_that_fails_starts_again_and_its_trouble_shows_meanwhile(tmp_path, quick, caplog):
    feed = Feed()
    port = free_port()
    url = f"sqlite:///{tmp_path}/state.db"
    (tmp_path / "quiesce.toml").write_text(f'url = "{url}"\n[models.default]\nbackend = "scripted"')
    config = {"url": url, "plugin": {"health": {"port": port}}}
    client = httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False)

    async def is_reported(state):
        return [worker.plugins["test"] for worker in await admin.workers(kernel)] == [state]

    async with kernel_with(feed.start, config=config) as kernel, client:
        feed.is_up = False
        await until(lambda: feed.starts > 3 and is_reported("degraded"))
        health = await client.get("/health")
        assert (health.status_code, health.json()["status"]) == (200, "degraded")
        metrics = (await client.get("/metrics")).text
        assert "quiesce_troubled_plugins 1" in metrics
        (row,) = [row for row in json.loads((await command(tmp_path, "plugins", "--json")).stdout) if row["error"]]
        assert (row["name"], row["state"]) == ("test", "degraded")
        doctor = (await command(tmp_path, "doctor", status=1)).stdout
        for text in (health.json()["plugins"]["test"], metrics, row["error"], doctor, caplog.text):
            assert "ConnectionError" in text and "hunter2" not in text
        feed.is_up = True
        await until(lambda: is_reported("active"))
        assert (await client.get("/health")).json() == {"status": "ok"}


async def test_a_task_that_returns_is_not_started_again_and_an_unload_ends_one_that_keeps_failing(quick):
    runs = []

    @lifespan
    def start(plugin: Plugin):
        async def once():
            runs.append("once")
            if runs.count("once") == 1:
                raise SystemExit

        async def never():
            runs.append("never")
            raise ValueError

        plugin.spawn(once)
        plugin.spawn(never)

    async with kernel_with(start) as kernel:
        await until(lambda: runs.count("never") > 4)
        assert runs.count("once") == 2 and '"once"' not in status_of(kernel).error
        await kernel.unload("test")
        assert all(each.name != "test" for each in kernel.plugins)


async def test_a_plugin_reports_its_own_trouble_and_its_sources_lag():
    handles = []

    class Behind:
        async def lag(self):
            return 40

    class Broken:
        async def lag(self):
            raise ConnectionError

    @lifespan
    def start(plugin: Plugin):
        handles.append(plugin)
        plugin.mount(Behind(), name="orders", contract=Lag)
        plugin.mount(Broken(), name="returns", contract=Lag)

    port = free_port()
    config = {"plugin": {"health": {"port": port}}}
    async with kernel_with(start, config=config) as kernel, httpx2.AsyncClient(trust_env=False) as client:
        await kernel.send("nobody.has")
        await handles[0].report("the feed", "it refuses the login")
        assert (status_of(kernel).state, status_of(kernel).error) == ("degraded", "the feed: it refuses the login")
        await handles[0].report("the feed", None)
        assert status_of(kernel).state == "active"
        metrics = (await client.get(f"http://127.0.0.1:{port}/metrics")).text.splitlines()
    assert {'quiesce_source_lag{source="orders"} 40.0', "quiesce_demand 41.0"} <= set(metrics)
    assert not any("returns" in line for line in metrics)


async def test_a_worker_whose_ledger_is_out_is_alive_and_not_ready():
    class Failing(MemoryLedger):
        is_out = False

        async def get(self, key):
            if self.is_out:
                raise LedgerError("out")
            return await super().get(key)

    ledger = Failing()
    port = free_port()
    client = httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False)
    async with kernel_with(config={"plugin": {"health": {"port": port}}}, driver=Driver(ledger, MemoryBus())), client:
        ledger.is_out = True
        statuses = [(await client.get(f"/health{route}")).status_code for route in ("/live", "/ready", "")]
        ledger.is_out = False
    assert statuses == [200, 503, 503]


SHOP = """
from quiesce import Turn, on

@on("orders.*", session="{tokens.1}")
async def fill(turn: Turn):
    return await turn.wait("paid")
"""


async def test_unloading_the_plugin_of_a_waiting_turn_is_told_and_loses_no_event(tmp_path, caplog):
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "quiesce.toml").write_text('plugins = ["shop.py"]\n[models.default]\nbackend = "scripted"')
    async with Kernel(Config.load(tmp_path / "quiesce.toml")) as kernel:
        await kernel.emit("orders.A7")
        await kernel.idle()
        unloaded = await command(tmp_path, "plugins", "unload", "shop")
        assert 'session "A7" cannot go on' in unloaded.stderr and 'wait in "shop.fill"' in caplog.text
        await kernel.put("paid", 1)
        await kernel.emit("orders.A7")
        await kernel.idle()
        assert 'no worker has the handler "shop.fill"' in (await command(tmp_path, "doctor", status=1)).stdout
        await kernel.load("shop.py")
        await kernel.idle()
        assert [turn.result for turn in await kernel.history("A7")] == [1, 1]


async def test_unloading_a_plugin_in_which_no_turn_waits_removes_its_triggers_and_says_so(caplog):
    @on("orders.*")
    async def fill(turn: Turn): ...

    async with Kernel({"url": "memory://"}, plugins=[plugin(fill)]) as kernel:
        await kernel.unload("test")
        assert "test.fill" not in [trigger.name for trigger in await admin.triggers(kernel)]
    assert 'events on "orders.*" no longer reach' in caplog.text
