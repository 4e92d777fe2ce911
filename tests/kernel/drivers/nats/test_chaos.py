"""Three workers and three servers, as real processes, under kills, freezes and a faulty network between them.

QUIESCE_LONG=1 makes the run long, with the default settings.
"""

import json
import os
import signal
import time
from collections import Counter, deque
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress

import anyio
import nats
import nats.errors
import pytest

from quiesce import Kernel, LedgerError
from tests.faulty_proxy import Proxy
from tests.kernel.drivers.nats.deployment import Workers, write_config
from tests.nats_servers import bare_client, cluster, config_for, frozen
from tests.support import until

LONG = os.environ.get("QUIESCE_LONG") == "1"
EVENTS, SESSIONS, IN_FLIGHT = (10_000, 200, 50) if LONG else (300, 20, 10)
WORKER, TIMEOUT = ({}, 15) if LONG else ({"lease": 2}, 6)
OUTAGE = 8  # outlasts a lease

SHOP = """
import os, anyio
from quiesce import Event, OutcomeUnknown, Turn, on, tool

@tool
async def ship(order: int) -> None:
    with open("effects", "a") as effects:
        effects.write(f"{order} {os.getpid()}\\n")
    await anyio.sleep(0.02)

@on("orders.*", session="{tokens.1}")
async def take_order(turn: Turn, event: Event) -> bool:
    own = await turn.state.get(turn.session, 0)
    turn.state.put(turn.session, own + 1)
    turn.state.add(f"shared-{event.data % 4}")
    turn.emit("taken", event.data)
    try:
        await turn.call("ship", {"order": event.data})
    except OutcomeUnknown:
        return False
    return True
"""


def effects_in(folder):
    """Each effect's order and process."""
    return [tuple(map(int, line.split())) for line in (folder / "effects").read_text().splitlines()]


class Orders:
    """Sends the orders in turn, with a few always unfinished, and watches how far all of them are done."""

    def __init__(self, kernel, clients):
        self.sent = self.done = 0
        self.allowed = 0
        self._kernel = kernel
        self._clients = deque(clients)

    async def send(self):
        for number in range(EVENTS):
            await until(lambda number=number: number < min(self.done + IN_FLIGHT, self.allowed), 600)
            message, id = (f"orders.s{number % SESSIONS}", b"%d" % number), {"Nats-Msg-Id": f"order-{number}"}
            await self.ask(lambda jetstream, message=message, id=id: jetstream.publish(*message, headers=id))
            self.sent += 1

    async def watch(self):
        while self.done < EVENTS:
            with suppress(LedgerError):
                counts = await self._kernel.scan()
                self.done = min(session + SESSIONS * counts.get(f"s{session}", 0) for session in range(SESSIONS))
            await anyio.sleep(0.1)

    async def reach(self, count):
        self.allowed = max(self.allowed, count)
        await until(lambda: self.done >= count, 600 if LONG else 120)

    async def ask(self, request):
        """Try each server in turn, until one answers."""
        while True:
            with suppress(nats.errors.Error, TimeoutError):
                return await request(self._clients[0].jetstream(timeout=1))
            self._clients.rotate()
            await anyio.sleep(0.05)


class Faults:
    """Each lasts for as long as its block, so the deployment must recover while it holds."""

    def __init__(self, servers, proxies, workers, running, folder, orders):
        self._servers = servers
        self._proxies = proxies
        self._running = running
        self._workers = workers
        self._folder = folder
        self._orders = orders

    async def _leader(self):
        while True:
            info = await self._orders.ask(lambda jetstream: jetstream.stream_info("QUIESCE_default"))
            if info.cluster.leader:
                return self._servers[info.cluster.leader]

    async def _at_work(self):
        """A worker that has just started an effect."""
        known = len(effects_in(self._folder))
        _, pid = (await until(lambda: effects_in(self._folder)[known:], 120))[-1]
        return next(process for process in self._running if process.pid == pid)

    def _busiest(self):
        return max(self._proxies, key=lambda proxy: proxy.clients)

    @asynccontextmanager
    async def killed_worker(self):
        (victim := await self._at_work()).kill()
        self._running.remove(victim)
        self._running.append(self._workers.spawn(self._folder))
        yield

    @asynccontextmanager
    async def frozen_worker(self):
        with frozen(await self._at_work()):
            yield

    @asynccontextmanager
    async def killed_leader(self):
        (leader := await self._leader()).kill()
        yield
        await anyio.to_thread.run_sync(leader.start)

    @asynccontextmanager
    async def frozen_leader(self):
        with frozen((await self._leader()).process):
            yield

    @asynccontextmanager
    async def stall(self):
        with self._busiest().stall():
            yield

    @asynccontextmanager
    async def black_hole(self):
        with self._busiest().black_hole():
            yield

    @asynccontextmanager
    async def reset(self):
        for proxy in self._proxies:
            proxy.reset()
        yield

    @asynccontextmanager
    async def latency(self):
        with ExitStack() as stack:
            for proxy in self._proxies:
                stack.enter_context(proxy.latency(0.01))
            yield

    @asynccontextmanager
    async def outage(self):
        """No worker reaches any server. Nothing can recover from that, so it ends by itself."""
        with ExitStack() as stack:
            for proxy in self._proxies:
                stack.enter_context(proxy.black_hole())
            await anyio.sleep(OUTAGE)
        yield

    def plan(self):
        short = [self.killed_worker, self.frozen_worker, self.reset, self.black_hole, self.frozen_leader]
        return [*short, self.latency, self.stall, self.killed_leader, self.outage] * 2 if LONG else short


async def strike(faults, orders):
    """Returns how long each fault took to get over: until all orders in flight, and as many new ones, were done."""
    plan, recoveries = faults.plan(), []
    for number, fault in enumerate(plan, 1):
        due = EVENTS * number // (len(plan) + 1)
        orders.allowed = due + 4 * IN_FLIGHT
        await orders.reach(due)
        struck = time.monotonic()
        async with fault():
            await orders.reach(min(orders.sent + IN_FLIGHT, EVENTS))
            recoveries.append(time.monotonic() - struck)
        print(f"{fault.__name__}: {recoveries[-1]:.1f} s", flush=True)
    await orders.reach(EVENTS)
    return recoveries


async def test_nothing_is_lost_repeated_or_reordered_under_faults(tmp_path):
    async with AsyncExitStack() as stack:
        servers = stack.enter_context(cluster(tmp_path, "sync_interval: always" if LONG else ""))
        proxies = [await stack.enter_async_context(Proxy(server)) for server in servers.values()]
        settings = {"namespace": "default", "replicas": 3}
        write_config(tmp_path, config_for(*proxies, **settings, timeout=TIMEOUT), "shop.py", **WORKER)
        (tmp_path / "shop.py").write_text(SHOP)
        direct = config_for(*servers.values(), **settings, timeout=30)
        async with Kernel(direct, role="client") as kernel, bare_client(direct) as client:
            await client.jetstream(timeout=30).add_stream(name="TAKEN", subjects=["taken"], num_replicas=3)
            running = await stack.enter_context(workers := Workers(kernel)).start(tmp_path, 3)
        clients = [await nats.connect(server.url, max_reconnect_attempts=-1) for server in servers.values()]
        for client in clients:
            stack.push_async_callback(client.close)

        watching = config_for(*servers.values(), **settings, timeout=TIMEOUT)
        async with Kernel(watching, role="client") as kernel, anyio.create_task_group() as tasks:
            orders, began = Orders(kernel, clients), time.monotonic()
            tasks.start_soon(orders.send)
            tasks.start_soon(orders.watch)
            recoveries = await strike(Faults(servers, proxies, workers, running, tmp_path, orders), orders)
        elapsed = time.monotonic() - began

        async def all_published():
            return (await orders.ask(lambda jetstream: jetstream.stream_info("TAKEN"))).state.messages >= EVENTS

        await until(all_published, 120)
        assert [process.poll() for process in running] == [None] * 3

        async with Kernel(direct, role="client") as kernel, bare_client(direct) as client:
            records = []
            for session in range(SESSIONS):
                history = await kernel.history(f"s{session}")
                assert [record.event.data for record in history] == list(range(session, EVENTS, SESSIONS))
                assert await kernel.get(f"s{session}") == len(history)
                records += history
            assert {record.status for record in records} == {"committed"}
            assert [await kernel.get(f"shared-{number}") for number in range(4)] == [EVENTS // 4] * 4
            effects = Counter(order for order, _ in effects_in(tmp_path))
            assert max(effects.values()) == 1
            assert {record.event.data for record in records if record.result} <= effects.keys()
            taken = await client.jetstream(timeout=30).subscribe("taken", ordered_consumer=True)
            heard = set()
            while len(heard) < EVENTS:
                heard.add(json.loads((await taken.next_msg(30)).data))
            assert heard == set(range(EVENTS))
            unknown = sum(not record.result for record in records)
    print(f"{EVENTS} events, {len(recoveries)} faults, {elapsed:.0f} s; {unknown} effects ended as outcome unknown")
    assert not LONG or max(recoveries) < 20


SLOW = """
import os, anyio
from pathlib import Path
from quiesce import Turn, handler, tool

@tool
async def act() -> int:
    return os.getpid()

@handler(name="slow")
async def slow(turn: Turn) -> list[int]:
    first = await turn.call("act")
    if first == os.getpid():
        Path(f"running-{first}").touch()
        await anyio.sleep_forever()
    return [first, os.getpid()]
"""


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP] if LONG else [signal.SIGSTOP], ids=lambda s: s.name)
async def test_with_default_settings_another_worker_resumes_the_turn_from_its_journal(tmp_path, on_nats, fault):
    write_config(tmp_path, on_nats, "slow.py")
    (tmp_path / "slow.py").write_text(SLOW)
    async with Kernel(on_nats, role="client") as kernel:
        with Workers(kernel) as workers:
            pids = {process.pid for process in await workers.start(tmp_path, 2)}
            async with kernel.stream("slow") as stream:
                (marker,) = await until(lambda: list(tmp_path.glob("running-*")))
                (victim,) = [pid for pid in pids if marker.name == f"running-{pid}"]
                os.kill(victim, fault)
                struck = time.monotonic()
                assert (await stream.ending()).result == [victim, *pids - {victim}]
                print(f"\ntakeover after {fault.name}: {time.monotonic() - struck:.1f} s")
