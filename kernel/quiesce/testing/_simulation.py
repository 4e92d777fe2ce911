"""The kernel's own jobs on real workers, and everything that can be done to them."""

import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count
from random import Random
from types import SimpleNamespace
from typing import Any

import anyio
from anyio.abc import TaskGroup

from .. import Event, Kernel, PluginError, TurnRecord, admin
from .._kernel import core_of
from .._loader import _source
from .._storage._session import Session
from .._storage._waking import background
from .._values import _json
from .._values._decoding import decode_delivery
from .._values._records import EVENTS, INBOX
from ..drivers import Driver
from . import _trees, _workload
from ._faults import TREES, Fault
from ._invariants import INVARIANTS, MAX_DEPTH, MAX_LOSSES, MAX_OPERATIONS, Observation, Violation
from ._process import OpenDriver, Process
from ._witness import Witness
from ._workload import LIMIT_AT_ONCE, Job, Operation, Probe

WORKERS = 2
_GUEST = "_guest"
_GUEST_MODULE = f"{__package__}.{_GUEST}"
_PATIENCE = 30.0
_CROWD = MAX_OPERATIONS + 8  # so that one operation for each rival is too many
_HEAT = 8.0  # seconds, in which a turn that nothing protects loses too often


class Simulation:
    """Get one from `simulate`. Act on it, and call `check` whenever you like: no invariant depends on timing."""

    def __init__(
        self, open_driver: OpenDriver, driver: Driver, tasks: TaskGroup, virtual_time: bool, only: Collection[str]
    ) -> None:
        self.lease = 2.0 if virtual_time else 0.5
        self._tick = 0.1 if virtual_time else 0.02
        self._true_clock, self._clock_error = anyio.current_time if virtual_time else time.time, 0.0
        self._open_driver, self._ledger, self._tasks, self._only = open_driver, driver.ledger, tasks, only
        self._probe = Probe()
        self._seen = Observation(self._probe, Witness(Random(0), self._tick))
        self._seeds, self._changes = count(), count()
        self._workers: dict[int, Process] = {}
        self._client = self._kernel(driver, "client")

    def _kernel(self, driver: Driver, role: Any) -> Kernel:
        worker = {"lease": self.lease, "backoff": 0.01, "retries": 2, "max_depth": MAX_DEPTH, "drain": 3600.0}
        disabled = [source.name for source in _source.installed() if source.name != "shared-limits"]
        return Kernel(
            {"worker": worker, "disabled": disabled, "limits": [{"tool": "scarce", "concurrency": LIMIT_AT_ONCE}]},
            plugins=[SimpleNamespace(**{**vars(_workload), "__name__": "workload"}), _trees.as_plugin()],
            services={Probe: self._probe, Witness: self._seen.witness},
            role=role,
            driver=driver,
            clock=lambda: self._true_clock() + self._clock_error,
            random=Random(next(self._seeds)),
        )

    # Events

    async def emit(self, session: str, operations: Sequence[tuple[Operation, str]], *, pauses: bool = True) -> str:
        """Accept a job, and then its duplicate."""
        job = Job(f"job-{len(self._seen.jobs)}", session, list(operations), pauses)
        self._seen.jobs[job.id] = job
        for _ in range(2):
            await self._client.emit("job", job, id=job.id)
        return job.id

    async def tree(self, seed: int) -> None:
        """Start a generated handler, in a session of its own."""
        context = {_trees.FAR: seed % 4 == 0}
        await self._client.send("tree", _trees.tree_of(seed), session=f"{TREES}{next(self._seeds)}", context=context)

    async def step(self, which: int = 0) -> None:
        """Let one paused handler or call go on."""
        if paused := self._probe.paused:
            paused[which % len(paused)].set()

    async def answer(self) -> None:
        """Set the keys that the jobs so far wait for, or will."""
        for job in list(self._seen.jobs.values()):
            for index, (operation, _) in enumerate(job.operations):
                if operation in ("wait", "child", "mixed"):
                    await self._client.put(f"answers/{job.id}/{index}/{operation}", True, replace=False)
                elif operation == "shared":
                    await self._client.put(_workload.shared_key(job.id), True, replace=False)

    async def cancel(self, session: str) -> None:
        async with self._commits_held():
            turn = (await admin.session_status(self._client, session)).turn
            if turn and await self._client.cancel(session):
                self._seen.cancelled.add(session)
                self._seen.cancelled_turns.add(turn)

    async def crowd(self) -> None:
        """Many sessions wait for one key."""
        for number in range(_CROWD):
            await self.emit(f"crowd-{number}", [("shared", "")], pauses=False)

    async def heat(self) -> None:
        """Keep changing a key until a turn that reads it has ended. The notices are not garbled meanwhile."""
        for worker in self._workers.values():
            worker.link.garble = None
        session = f"hot-{len(self._seen.jobs)}"
        job, before = await self.emit(session, [("hot", "")], pauses=False), anyio.current_time()
        while not await self._client.history(session) and self._probe.runs[job] <= MAX_LOSSES + 1:
            if anyio.current_time() - before > (_HEAT if self._can_work() else 0):
                break
            await self._client.put(_workload.HOT, next(self._changes))
            await anyio.sleep(0.02)
        self._seen.losses[job] = self._probe.runs[job] - 1

    def _can_work(self) -> bool:
        return any(worker.is_up and not worker.link.stalled for worker in self._workers.values())

    async def conflict(self, key: str) -> None:
        """Change a key from outside."""
        async with self._frozen():
            value = 100 * (len(self._seen.outside_writes) + 1)
            self._seen.outside_writes.append((len(self._seen.commits), key, value))
            await self._client.put(key, value)

    async def wait(self, seconds: float = 0.0) -> None:
        await anyio.sleep(seconds + self._tick)

    # Faults

    async def fault(self, slot: int, fault: Fault, skip: int = 0) -> None:
        """Strike a worker at its next durable commit, after skipping some."""
        commits = count()
        if fault.startswith("stall"):
            self._seen.stalled.add(self._workers[slot].kernel)
        self._workers[slot].link.arm(
            fault, lambda batch: bool(batch.durable or batch.appends) and next(commits) == skip
        )

    async def garble(self, slot: int, random: Random) -> None:
        """Lose, delay and repeat a worker's notices."""
        self._workers[slot].link.garble = random

    async def step_clock(self, error: float) -> None:
        """Set every kernel's clock this far from the true time."""
        self._clock_error = error

    async def crash(self, slot: int) -> None:
        await self._workers[slot].crash()

    async def stop(self, slot: int) -> None:
        """Stop a worker cleanly, with no time for its turns to end."""
        await self._workers[slot].stop()

    async def restart(self, slot: int) -> None:
        """End a worker's faults, and start it if it is down."""
        if worker := self._workers.get(slot):
            worker.link.heal()
            if worker.is_up:
                return
            await worker.gone.wait()
        if slot == 0:
            sys.modules.pop(_GUEST_MODULE, None)  # as a new process would
        worker = Process(self._open_driver, lambda driver: self._kernel(driver, "worker"))
        await self._tasks.start(worker.live)
        if self._true_clock is time.time:  # a busy machine can stall it
            self._seen.stalled.add(worker.kernel)
        self._workers[slot] = worker

    # Plugins. Workers share this process's modules, so only the first has the guest.

    async def load(self, *, broken: bool = False) -> None:
        """Load the guest plugin, or reload it."""
        await self.restart(0)
        self._probe.broken, triggers = broken, await admin.triggers(self._client)
        with suppress(*[PluginError] * broken):
            await self._workers[0].kernel.load(_GUEST_MODULE)
        self._look_for_leftovers(triggers_before=len(triggers), triggers=len(await admin.triggers(self._client)))

    async def unload(self) -> None:
        await self.restart(0)
        if self._has_guest():
            await self._workers[0].kernel.unload(_GUEST)
            self._look_for_leftovers()

    async def reload_in_mid_turn(self) -> None:
        """Chance alone seldom has a turn under way on the worker that reloads."""
        await self.load()
        for number in self._workers:
            await self.emit(f"pinning-{number}", [("version", "")])
        await self.wait()
        await self.load()

    def _has_guest(self) -> bool:
        return any(p.name == _GUEST and p.state == "active" for p in self._workers[0].kernel.plugins)

    def _look_for_leftovers(self, triggers_before: int = 0, triggers: int = 0) -> None:
        mounts, loaded = self._workers[0].kernel.mounts, self._has_guest()
        current = mounts.services(_workload.Version).get("version")
        found = {
            "a mount": not loaded and any(mount.plugin == _GUEST for mount in mounts.all),
            "a hook": len(core_of(self._workers[0].kernel).host.table.hooks.after_turn) > loaded,
            "a trigger": not loaded and triggers > triggers_before,
            "a task": any(version.ticking and version is not current for version in self._probe.versions),
            "a module": not loaded and _GUEST_MODULE in sys.modules,
        }
        self._seen.leftovers += [what for what, left in found.items() if left]

    # Checking

    @property
    def histories(self) -> dict[str, list[TurnRecord]]:
        """As of the last check."""
        return self._seen.histories

    @asynccontextmanager
    async def _commits_held(self) -> AsyncIterator[None]:
        try:
            for worker in self._workers.values():
                await worker.link.freeze()
                self._seen.dearest = max(self._seen.dearest, worker.link.dearest)
            yield
        finally:
            for worker in self._workers.values():
                worker.link.thaw()

    @asynccontextmanager
    async def _frozen(self) -> AsyncIterator[None]:
        """Hold every commit back, and read the whole ledger."""
        seen, client = self._seen, self._client
        async with self._commits_held():
            seen.state, seen.dead_letters, seen.inboxes = await client.scan(), await admin.dead_letters(client), set()
            events = [_json.decode(record.value, Event) for record in await self._ledger.read(EVENTS)]
            seen.commits = [event.data for event in events if event.subject == "done"]
            for name in await client.sessions():
                seen.histories[name] = await client.history(name)
                cursor = (await Session(core_of(client).runtime, name).load()).head.cursor
                seen.inboxes.update(decode_delivery(r.value).id for r in await self._ledger.read(INBOX + name, cursor))
            yield

    async def check(self) -> None:
        """Let the workers run for a moment, then raise `Violation` if an invariant does not hold."""
        await self.wait()
        async with self._frozen():
            broken = [f"{name}: {problem}" for name in self._only for problem in INVARIANTS[name](self._seen)]
        if broken:
            raise Violation("\n".join(broken))

    async def _eventually(self, happened: Callable[[], Awaitable[Any]]) -> bool:
        with anyio.move_on_after(_PATIENCE):
            while await happened() is False:
                await self.wait()
            return True
        return False

    async def _expect(self, what: str, happened: Callable[[], Awaitable[Any]]) -> None:
        if not await self._eventually(happened):
            self._seen.overdue.append(what)

    async def finish(self) -> None:
        """End the faults and the pauses, and check that everything that should then happen does."""
        seen = self._seen
        for slot in list(self._workers):
            await self.restart(slot)
        last = await self.emit("bystander", [], pauses=False)

        async def bystander_has_run() -> bool:
            return await self._client.get(f"marks/{last}") is not None

        await self._expect("a quick turn beside the slow ones", bystander_has_run)
        self._probe.pausing = False
        for go in self._probe.paused:
            go.set()
        await self._expect("every turn to end or wait", self._workers[1].kernel.idle)
        async with self._frozen():
            children = [child for _, turn in seen.turns() if turn.status == "cancelled" for child in turn.children]
            seen.orphans = [session for session, turn in children if turn in seen.inboxes]
        await self.answer()

        async def all_have_ended() -> bool:
            await self._workers[1].kernel.idle()
            async with self._frozen():
                return not seen.inboxes

        await self._expect("every turn to end", all_have_ended)
        await self.load()
        await self.unload()

        async def guest_has_gone() -> bool:
            triggers = [trigger.subject for trigger in await admin.triggers(self._client)]
            return "guest" not in triggers and not any(version.open for version in self._probe.versions)

        if not await self._eventually(guest_has_gone):
            seen.leftovers.append("a trigger or a resource")
        seen.finished = True
        await self.check()


@asynccontextmanager
async def simulate(
    open_driver: OpenDriver, *, virtual_time: bool, only: Collection[str] = INVARIANTS, workers: int = WORKERS
) -> AsyncIterator[Simulation]:
    """Start the workers on an empty store. `virtual_time` says that this runs on a `VirtualTimeLoop`."""
    async with open_driver() as driver, background() as tasks:
        simulation = Simulation(open_driver, driver, tasks, virtual_time, only)
        async with simulation._client:  # noqa: SLF001
            tasks.start_soon(simulation._seen.witness.set_keys, simulation._client.put)  # noqa: SLF001
            try:
                for slot in range(workers):
                    await simulation.restart(slot)
                yield simulation
            finally:
                with anyio.CancelScope(shield=True):
                    for slot in simulation._workers:  # noqa: SLF001
                        await simulation.crash(slot)
                sys.modules.pop(_GUEST_MODULE, None)
