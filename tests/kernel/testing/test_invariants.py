"""The real kernel keeps each invariant, and each checker catches a bug that is planted for it."""

import asyncio
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import nullcontext, suppress

import msgspec
import pytest

from quiesce import Config
from quiesce._edge import _attempt, _commit, _replay
from quiesce._loader import _host, _instance
from quiesce._mounts import _hooks
from quiesce._scheduler import _scheduler
from quiesce._storage import _contention, _journal, _runtime, _session, _state
from quiesce.drivers import Batch, sqlite
from quiesce.testing import INVARIANTS, Violation, check_invariants
from quiesce.testing._faults import FaultyLink
from quiesce.testing._simulation import simulate
from quiesce_plugins.control.limits import _bucket
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store

LONG = os.environ.get("QUIESCE_LONG") == "1"
pytestmark = pytest.mark.timeout(0 if LONG else 180)


def in_memory():
    stores = defaultdict(new_store)
    return lambda name: nullcontext(stores[name])


def test_the_invariants_hold_in_memory():
    check_invariants(in_memory(), virtual_time=True, examples=50)


def test_the_invariants_hold_on_sqlite(tmp_path):
    def open_store(name):
        return sqlite.connect(Config({"url": f"sqlite:///{tmp_path}/{name}.db"}), clock=asyncio.get_running_loop().time)

    check_invariants(open_store, virtual_time=True, examples=20)


def test_the_invariants_hold_on_sqlite_in_real_time(tmp_path):
    check_invariants(
        lambda name: sqlite.connect(Config({"url": f"sqlite:///{tmp_path}/{name}.db"})), examples=3, steps=12
    )


def test_importing_quiesce_does_not_import_the_test_kit():
    code = "import sys, quiesce; assert not {'pytest', 'hypothesis', 'quiesce.testing'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


# Each bug is a method of the kernel, written wrongly. `real` is the one that it replaces.


async def commit_writes_before_the_record(real, self, turn, batch):
    await self.runtime.commit(Batch(batch.expect_keys, puts=batch.puts))
    await real(self, turn, Batch(appends=batch.appends, wakes=batch.wakes))


async def flush_staged_writes_with_an_effect(real, self, frame, entry, batch=None):
    await _state.commit_state(self.runtime, self.runtime.commit, _state.Reads(self.runtime.ledger), self.root.writes)
    await real(self, frame, entry, batch)


async def overlook_changed_keys(real, self, replaced):
    for key, cell in self.cells.items():
        now = await _state.read_cell(self._ledger, key)
        cell.version, cell.waiters = now.version, now.waiters
    self.bind(self.listings)
    return []


async def route_before_moving_the_cursor(real, self, batch):
    if "cursor" not in batch.puts:
        return await real(self, batch)
    await real(self, msgspec.structs.replace(batch, puts={}))
    return await real(self, Batch(puts=batch.puts))


async def take_the_newest_first(real, self):
    if not self._inbox and await real(self):
        self._inbox.reverse()
    return await real(self)


async def forget_started_effects(real, self, delivery):
    journal = await real(self, delivery)
    journal.entries = {id: entry for id, entry in journal.entries.items() if entry.effect != "once"}
    return journal


async def keep_results_in_memory(real, self, **options):
    if not any(frame.in_once for frame in self.flight.live):
        await real(self, **options)


def pin_nothing(real, self, attempt):
    return nullcontext()


async def leave_tasks_running(real, self):
    self._retired = True


async def ignore_a_failed_guard(real, self, turn, call):
    with suppress(Exception):
        return await real(self, turn, call)
    return call


async def spare_the_children(real, runtime, children):
    return await real(runtime, [])


async def run_one_session_at_a_time(real, self, runner):
    while self._running:
        await self.released.next.wait()
    return await real(self, runner)


async def lose_the_wake(real, self, journal, batch, binding=()):
    await real(self, journal, msgspec.structs.replace(batch, puts={}), binding)


def tell_nobody(real, self):
    pass


async def stand_in_no_line(real, self, names):
    pass


def overlook_the_permits(real, self, claim, **options):
    return True


def undo_nothing(real, self):
    return []


def forget_the_order(real, self, frame):
    return []


def job(session, *operations):
    return "emit", session, [(operation, "n/a") for operation in operations]


ALONE = ("stop", 1)
STEP = ("step",)
RESTART = ("stop", 0), ("restart", 0)
PLANTED = [
    ("atomic", _session.Session, "end_turn", commit_writes_before_the_record,
     [ALONE, job("a", "increment"), ("fault", 0, "crash after"), STEP]),
    ("quiescent", _attempt.Attempt, "start_effect", flush_staged_writes_with_an_effect, [job("a", "once")]),
    ("serializable", _state.Reads, "refresh", overlook_changed_keys, [job("a", "increment"), job("b", "increment")]),
    ("exactly_once", _runtime.Runtime, "commit", route_before_moving_the_cursor,
     [ALONE, ("fault", 0, "crash after"), job("a", "sum")]),
    ("ordered", _session.Session, "next_delivery", take_the_newest_first, [job("a", "sum")] * 3),
    ("effects_once", _session.Session, "journal", forget_started_effects,
     [ALONE, job("a", "once"), ("crash", 0)]),
    ("paired", _attempt.Attempt, "save", keep_results_in_memory, [ALONE, job("a", "once", "sum"), STEP, ("crash", 0)]),
    ("pinned", _host.Host, "pin", pin_nothing, [ALONE, ("load",), job("a", "version"), ("load",)]),
    ("clean_unload", _instance.Instance, "retire", leave_tasks_running,
     [ALONE, ("load",), job("a", "sum"), ("unload",)]),
    ("gated", _hooks.Hooks, "run_before_call", ignore_a_failed_guard, [job("a", "secret")]),
    ("bounded", _commit, "cancel_family", spare_the_children, [job("a", "child"), ("cancel", "a")]),
    ("live", _scheduler.Scheduler, "_run_in_slot", run_one_session_at_a_time, [job(s, "sum") for s in "abc"]),
    ("live", _session.Session, "flush", lose_the_wake, [job("a", "wait")]),
    ("limited", _bucket.Bucket, "has_room", overlook_the_permits, [job("a", "limited")]),
    ("undone", _journal.Journal, "undos", undo_nothing, [job("a", "undo"), ("cancel", "a")]),
    ("repeatable", _replay.Replay, "history_of", forget_the_order,
     [ALONE, *(step for seed in range(20, 40) for step in [("tree", seed), *RESTART])]),
    ("fair", _contention.PlaceInLine, "_tell", tell_nobody, [("heat",)]),
    ("frugal", _contention.PlaceInLine, "take", stand_in_no_line, [ALONE, ("crowd",)]),
]  # fmt: skip


def plant(monkeypatch, owner, name, bug):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: bug(real, *args, **options))


async def play(script, only):
    store = new_store()
    async with simulate(lambda: nullcontext(store), virtual_time=True, only=only) as simulation:
        for action, *args in script:
            await getattr(simulation, action)(*args)
            await simulation.check()
        await simulation.finish()


def test_every_invariant_has_a_planted_bug():
    assert [*INVARIANTS] == [*dict.fromkeys(name for name, *_ in PLANTED)]
    assert len(INVARIANTS) == 17


@pytest.mark.parametrize(("invariant", "owner", "name", "bug", "script"), PLANTED, ids=[row[0] for row in PLANTED])
async def test_a_checker_catches_its_planted_bug(invariant, owner, name, bug, script, monkeypatch):
    await play(script, INVARIANTS)
    plant(monkeypatch, owner, name, bug)
    with pytest.raises(Violation, match=f"^{invariant}: "):
        await play(script, [invariant])


@pytest.mark.parametrize("row", PLANTED[:-2] if LONG else PLANTED[1:3], ids=lambda row: row[0])
def test_the_search_finds_a_planted_bug_unaided(row, monkeypatch):
    """The last two need crowds and hot keys, which only the simulator has."""
    monkeypatch.delenv("QUIESCE_LONG", raising=False)
    plant(monkeypatch, *row[1:4])
    with pytest.raises(Violation):
        check_invariants(in_memory(), virtual_time=True, examples=1000)


async def test_a_heal_ends_a_fault_that_was_due_after_a_commit_in_flight():
    link = FaultyLink(new_store())
    link.arm("stall after", lambda batch: True)
    commit = asyncio.ensure_future(link.commit(Batch(puts={"k": b"1"})))
    await asyncio.sleep(0)
    link.heal()
    await asyncio.wait_for(commit, 5)
    assert not link.stalled
