"""Workers as real processes, while they and the server are killed and frozen, and a synchronous standby takes over.

QUIESCE_LONG=1 makes the run long, with the default settings.
"""

import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, suppress

import anyio

from quiesce import Kernel, LedgerError
from tests.kernel.drivers.nats.deployment import Workers, write_config
from tests.kernel.drivers.nats.test_chaos import SHOP, effects_in
from tests.nats_servers import frozen
from tests.postgres_servers import Server, programs
from tests.support import ROOT, long, missing, until

LONG = os.environ.get("QUIESCE_LONG") == "1"
EVENTS, SESSIONS, IN_FLIGHT = (10_000, 200, 50) if LONG else (240, 20, 10)
WORKER, TIMEOUT, OUTAGE = ({}, 10, 12) if LONG else ({"lease": 1}, 2, 2.5)


class Orders:
    """Keeps a few unfinished, so that each fault meets turns at every stage."""

    def __init__(self, kernel):
        self.sent = self.done = self.allowed = 0
        self._kernel = kernel

    async def send(self):
        while self.sent < EVENTS:
            await until(lambda: self.sent < min(self.done + IN_FLIGHT, self.allowed), 600)
            with suppress(LedgerError):  # the id makes another try harmless
                await self._kernel.emit(f"orders.s{self.sent % SESSIONS}", self.sent, id=f"order-{self.sent}")
                self.sent += 1

    async def watch(self):
        while self.done < EVENTS:
            with suppress(LedgerError):
                self.done = sum([await self._kernel.get(f"shared-{number}", 0) for number in range(4)])
            await anyio.sleep(0.03)

    async def reach(self, count):
        self.allowed = max(self.allowed, count)
        await until(lambda: self.done >= count, 120)


class Faults:
    def __init__(self, primary, standby, workers, running, folder):
        self._primary = primary
        self._standby = standby
        self._workers = workers
        self._running = running
        self._folder = folder

    def _last_at_work(self):
        pids = {process.pid: process for process in self._running}
        return next(pids[pid] for _, pid in reversed(effects_in(self._folder)) if pid in pids)

    @asynccontextmanager
    async def killed_worker(self):
        victim = self._last_at_work()
        victim.kill()
        self._running.remove(victim)
        self._running.append(self._workers.spawn(self._folder))
        yield

    @asynccontextmanager
    async def frozen_worker(self):
        with frozen(self._last_at_work()):
            yield

    @asynccontextmanager
    async def killed_server(self):
        self._primary.kill()
        await anyio.to_thread.run_sync(self._primary.start)
        yield

    @asynccontextmanager
    async def frozen_server(self):
        with self._primary.frozen():
            await anyio.sleep(OUTAGE)  # past the time-out and the lease
        yield

    @asynccontextmanager
    async def promoted_standby(self):
        self._primary.kill()
        await anyio.to_thread.run_sync(self._standby.admin, "SELECT pg_promote()")
        yield

    def plan(self):
        if LONG:
            return [
                *[self.killed_worker, self.frozen_worker, self.killed_server, self.frozen_server] * 3,
                self.promoted_standby,
            ]
        return [self.frozen_worker, self.killed_server, self.frozen_server, self.promoted_standby]


async def test_nothing_is_lost_repeated_or_reordered_under_faults(tmp_path):
    with ExitStack() as stack:
        primary = stack.enter_context(Server(synced=LONG))
        standby = stack.enter_context(Server(synced=LONG, standby_of=primary))
        standby.admin("ALTER SYSTEM SET wal_retrieve_retry_interval = '200ms'")
        primary.admin("ALTER SYSTEM SET synchronous_standby_names = '*'")
        for server in (primary, standby):
            server.admin("SELECT pg_reload_conf()")
        await until(lambda: primary.admin("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"))
        url = primary.url.replace(f":{primary.port}/", f":{primary.port},127.0.0.1:{standby.port}/")
        config = {"url": url, "postgres": {"timeout": TIMEOUT}}
        write_config(tmp_path, config, "shop.py", **WORKER)
        (tmp_path / "shop.py").write_text(SHOP)

        async with Kernel(config, role="client") as kernel, anyio.create_task_group() as tasks:
            workers = stack.enter_context(Workers(kernel))
            running = await workers.start(tmp_path, 3 if LONG else 2)
            orders = Orders(kernel)
            tasks.start_soon(orders.send)
            tasks.start_soon(orders.watch)
            plan = Faults(primary, standby, workers, running, tmp_path).plan()
            for number, fault in enumerate(plan, 1):
                due = EVENTS * number // (len(plan) + 1)
                orders.allowed = due + 4 * IN_FLIGHT
                await orders.reach(due)
                struck = time.monotonic()
                async with fault():
                    # With no more sent, this waits for the very orders that the fault has held up.
                    orders.allowed = min(orders.sent + IN_FLIGHT, EVENTS)
                    await orders.reach(orders.allowed)
                    print(f"{fault.__name__}: {time.monotonic() - struck:.1f} s", flush=True)
            await orders.reach(EVENTS)

        assert {process.poll() for process in running} == {None}
        async with Kernel(config, role="client") as kernel:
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
    print(f"{EVENTS} events, {len(plan)} faults; {sum(not record.result for record in records)} outcomes unknown")


@long
def test_rows_events_and_effects_agree_after_apps_and_workers_are_killed():
    if not programs():
        missing("PostgreSQL's initdb is not installed")
    command = [sys.executable, "-m", "tests.benchmarks.postgres_kills", "--kills", "100"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "Each has one event and one refund" in done.stdout, done.stderr
