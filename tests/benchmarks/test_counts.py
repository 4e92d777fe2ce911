"""What the benchmarks' turns cost, in counts. A feature must cost nothing to those who do not use it.

If a count has fallen, lower its limit. Raise one only for something that every turn needs.
"""

import asyncio
import itertools
import sqlite3
import sys
from argparse import Namespace
from collections import Counter
from contextlib import asynccontextmanager, contextmanager

import pydantic.dataclasses  # noqa: F401  (most programs have it, and each stored value is then searched for one)
import pytest

from quiesce.drivers.nats._connection import Connection
from tests.nats_servers import Server
from tests.support import ROOT

pytestmark = pytest.mark.anyio

ON_SQLITE = {  # the syncs are those that a turn waits for
    "w1": {"calls": 1695, "statements": 24, "syncs": 1},
    "w1 once": {"calls": 2510, "statements": 95, "syncs": 6},
    "job": {"calls": 1031, "statements": 62, "syncs": 5},
}
NATS_REQUESTS = {"w1": 8, "job": 23}  # those that clean up afterwards too
SOURCE = (str(ROOT / "kernel"), str(ROOT / "plugins"))
TURNS = 40


@contextmanager
def counting_calls(counts):
    """Of the project's own functions. From Python 3.12 a comprehension is no call, so none counts."""

    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(SOURCE) and not code.co_name.endswith("comp>"):
            counts["calls"] += 1

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)


def count_statements(counts, monkeypatch):
    real_connect = sqlite3.connect

    def connect(*args, **options):
        is_synced = True

        def note(statement):
            nonlocal is_synced
            counts["statements"] += 1
            if statement.startswith("PRAGMA synchronous"):
                is_synced = statement.endswith("FULL")
            counts["syncs"] += statement == "COMMIT" and is_synced

        db = real_connect(*args, **options)
        db.set_trace_callback(note)
        return db

    monkeypatch.setattr(sqlite3, "connect", connect)
    monkeypatch.setattr("quiesce.drivers.sqlite._database.SLOW_SYNC", float("inf"))  # a thread would add calls


@asynccontextmanager
async def open_workload(name, folder, monkeypatch, nats=None):
    """Yields a function that runs the turn with a given number."""
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(ROOT / "tests" / "benchmarks")
    monkeypatch.syspath_prepend(ROOT / "tests" / "benchmarks" / "race")
    if name == "job":
        import job
        import on_quiesce

        async def run_job(number):
            finished = job.finish.expect(f"key-{number}", 0)
            await submit(f"key-{number}", 0)
            assert await finished

        async with on_quiesce.open_engine(nats or f"sqlite:///{folder}/state.db") as submit:
            yield run_job
    else:
        import w1

        monkeypatch.setattr(w1.workload.add, "__dict__", {})  # it keeps the marks of each `tool` that it has met
        effect = "once" if name.endswith("once") else "none"
        flags = Namespace(loopback=None, latency_ms=0, durable=True, nats=nats, concurrency=1, history=0, effect=effect)
        async with w1.open_agent(flags, folder / "state.db") as run_turn:
            yield lambda number: run_turn(f"session-{number}")


@contextmanager
def time_stopped(monkeypatch):
    """No poll or heartbeat comes due, however slow the machine is."""
    loop = asyncio.get_running_loop()
    with monkeypatch.context() as patch:
        patch.setattr(loop, "time", itertools.repeat(loop.time()).__next__)
        yield


@pytest.mark.parametrize("workload", ON_SQLITE)
async def test_a_turn_on_sqlite_costs_no_more_than_it_did(workload, tmp_path, monkeypatch):
    counts = Counter()
    count_statements(counts, monkeypatch)
    turns = []
    async with open_workload(workload, tmp_path, monkeypatch) as run_turn:
        with time_stopped(monkeypatch):
            for number in range(TURNS):
                counts.clear()
                with counting_calls(counts):
                    await run_turn(number)
                turns.append(counts.copy())
    limits = ON_SQLITE[workload]
    # The median leaves out the first turn, and those that note the wall clock's time.
    usual = {name: sorted(turn[name] for turn in turns)[TURNS // 2] for name in limits}
    assert all(0 < usual[name] <= limit for name, limit in limits.items()), usual


@pytest.mark.parametrize("workload", NATS_REQUESTS)
async def test_a_turn_on_nats_makes_no_more_requests_than_it_did(workload, tmp_path, monkeypatch):
    requests = []
    real_request = Connection.request

    def request(self, subject, *args, **options):
        requests.append(subject)
        return real_request(self, subject, *args, **options)

    monkeypatch.setattr(Connection, "request", request)
    with Server(tmp_path / "nats") as server:
        async with open_workload(workload, tmp_path, monkeypatch, server.url) as run_turn:
            await run_turn(TURNS)
            requests.clear()
            with time_stopped(monkeypatch):
                for number in range(TURNS):
                    await run_turn(number)
    assert 0 < len(requests) // TURNS <= NATS_REQUESTS[workload], (len(requests), Counter(requests).most_common(5))
