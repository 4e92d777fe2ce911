"""One run of an application: real workers in virtual time, the steps of a plan, and then all that is left to happen."""

import asyncio
import hashlib
import itertools
import time
import zlib
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from contextvars import Context
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, TypeVar, cast

import anyio
from anyio.abc import TaskGroup

from .. import Config, Kernel, TurnRecord, admin
from .._core import Role
from .._kernel import core_of
from .._storage._waking import Signal, background
from .._values._records import Entry
from ..drivers import Batch, Driver, Lease, Wake
from ..drivers.memory import MemoryBus, MemoryLedger
from ._application import Application, Feature
from ._audit import Audit, Listener
from ._ending import run_to_the_end
from ._faults import Fault
from ._plans import Failure, Outcome, Plan, Step
from ._process import OpenDriver, Process
from ._virtual_time import VirtualTimeLoop
from ._wording import span

F = TypeVar("F", bound=Feature)
LEASE = 2.0
_DOWNTIME = 0.3  # of a worker that has died
_LONGEST_STEP = 3600.0  # of the loop's time, without leaps
_LONGEST_REST = 90.0


class _Over(Exception):
    """The story has failed."""


class _Alarm(NamedTuple):
    token: int  # of the lease whose end set it
    time: float  # on the loop's clock


class _Tap:
    """Sees what one process does to the ledger."""

    def __init__(self, story: "Story", name: str) -> None:
        self._story = story
        self._name = name

    def fault_for(self, batch: Batch) -> Fault | None:
        if self._story.choose_fault and self._name in self._story.workers:
            return self._story.choose_fault(self._name, batch)
        return None

    def note_commit(self, batch: Batch) -> None:
        story = self._story
        story.committer = self._name
        worker = story.workers.get(self._name)
        if worker and worker.is_up and story.leapt:  # it takes a leap for a stall, and would ask for leases as long
            core_of(worker.kernel).runtime.longest_stall = 0.0
        for watch in story.commit_watchers:
            watch(batch)
        story.audit.note_commit(batch)

    def note_release(self, lease: Lease, wake: Wake | None) -> None:
        alarms = self._story.alarms
        if lease.session not in alarms or alarms[lease.session].token < lease.token:  # or else it had been lost
            alarms[lease.session] = _Alarm(lease.token, anyio.current_time() + wake.delay if wake else 0.0)


class Story:
    """What features act on. `kernel` is an operator's client, which no fault strikes."""

    def __init__(self, application: Application, seed: int, outcome: Outcome, folder: Path) -> None:
        self.application = application
        self.seed = seed
        self.outcome = outcome
        self.folder = folder  # for its own files
        self.audit = Audit(Listener(self.fail, self._effect_started, self._turn_ended))
        self.workers: dict[str, Process] = {}
        self.stalled: set[Kernel] = set()  # workers that the others may have taken for dead
        self.alarms: dict[str, _Alarm] = {}  # when each parked session is due
        self.committer = ""  # the process whose commit landed last
        self.choose_fault: Callable[[str, Batch], Fault | None] | None = None
        self.commit_watchers: list[Callable[[Batch], None]] = []
        self.note_outside: Callable[[str], None] = self._refuse_outside
        self.finished = False
        self.leapt = 0.0  # seconds, in all
        self._kernels = itertools.count()
        self._lines = itertools.count(1)
        self._digest = hashlib.sha256()
        self._judged: set[tuple[str, float]] = set()  # dead letters
        self._starting = anyio.Lock()
        self._actions = {name: getattr(each, name) for each in application.features for name in each.actions()}
        for feature in application.features:
            feature.story = self

    def feature(self, kind: type[F]) -> F | None:
        return next((each for each in self.application.features if isinstance(each, kind)), None)

    # Telling

    def tell(self, text: str) -> None:
        """Add a numbered line, for something that is done to the application."""
        if not self.outcome.failure:
            self.outcome.story.append(f"{next(self._lines):3}. {text}")

    def note(self, text: str) -> None:
        """Add a line for something that the application does."""
        if not self.outcome.failure:
            self.outcome.story.append(f"       {text}")

    def fail(self, kind: str, message: str) -> None:
        """The first failure ends the story, once the step has."""
        if not self.outcome.failure:
            self.outcome.failure = Failure(kind, f"{kind}: {message}")

    def reach(self, *what: object) -> None:
        """Plans that reach something new are varied."""
        self.outcome.reached.add(what)

    def offer(self, action: str, target: str) -> None:
        """Say that a variation of this plan could aim an action at this."""
        if action in self._actions:
            self.outcome.offers.add((action, target))

    def roll(self, *about: object) -> float:
        """From 0 to 1. It rests on the seed and its arguments alone, so leaving out a step changes few others."""
        return Random(zlib.crc32(repr((self.seed, about)).encode())).random()

    def _effect_started(self, session: str, turn: str, entry: Entry) -> None:
        for feature in self.application.features:
            feature.effect_started(session, turn, entry.name)

    def _turn_ended(self, session: str, record: TurnRecord) -> None:
        self.outcome.turns += 1
        self._digest.update(f"{session} {record.id} {record.status} {record.time}".encode())
        self.reach("ended", record.handler, record.status)
        ending = {"committed": "commits", "failed": "fails", "cancelled": "ends as cancelled"}[record.status]
        self.note(f'{self.committer}, session "{session}": turn {record.number} ({record.handler}) {ending}')
        for feature in self.application.features:
            feature.turn_ended(session, record)

    def _refuse_outside(self, tried: str) -> None:
        self.fail("outside", f"the application tried to {tried}. Put that behind a service, and give it a fake.")

    # Processes

    @property
    def kernel(self) -> Kernel:
        return self._operator.kernel

    def new_store(self) -> OpenDriver:
        open_bare = self._new_bare_store()

        def open_store() -> AbstractAsyncContextManager[Driver]:
            opening = open_bare()
            for feature in self.application.features:
                opening = feature.open_store(opening)
            return opening

        return open_store

    def _new_bare_store(self) -> OpenDriver:
        if not self.application.on_disk:
            store = Driver(MemoryLedger(), MemoryBus())
            return lambda: nullcontext(store)
        from ..drivers.sqlite import connect

        config = Config({"url": f"sqlite:///{self.folder}/{next(self._kernels)}.db"})
        return lambda: connect(config, clock=asyncio.get_running_loop().time)

    def new_kernel(self, driver: Driver, role: Role, name: str = "") -> Kernel:
        application = self.application
        plugins = list(application.plugins)
        services: dict[type, Any] = {}
        for feature in application.features:
            driver = feature.extend(driver)
            services.update(feature.services())
            if name:
                plugins += feature.plugins(name)
        return Kernel(
            application.config,
            plugins=plugins,
            services=services,
            role=role,
            driver=driver,
            clock=time.time,
            random=Random(f"{self.seed} {next(self._kernels)}"),
        )

    async def _start(self, name: str, make_kernel: Callable[[Driver], Kernel]) -> Process:
        def tapped(driver: Driver) -> Kernel:
            process.link.observer = _Tap(self, name)
            process.link.lag = self.application.lag
            return make_kernel(driver)

        process = Process(self.open_store, tapped)
        await self.tasks.start(process.live)
        return process

    async def _start_worker(self, name: str) -> None:
        self.workers.pop(name, None)  # so that no fault strikes it before it has started
        worker = await self._start(name, partial(self.new_kernel, role="worker", name=name))
        self.workers[name] = worker
        self.tasks.start_soon(self._replace_when_dead, name, worker)

    async def _replace_when_dead(self, name: str, worker: Process) -> None:
        await worker.gone.wait()
        await anyio.sleep(_DOWNTIME)
        async with self._starting:
            if self.workers.get(name) is worker:
                await self._start_worker(name)

    async def _start_workers(self) -> None:
        for number in range(1, self.application.workers + 1):
            await self._start_worker(f"worker {number}")

    async def use_store(self, open_store: OpenDriver) -> None:
        """From now on, processes open this one. The workers must be stopped."""
        if hasattr(self, "_operator"):
            await self._operator.stop()
        self.open_store = open_store
        self.alarms.clear()
        self._operator: Process = await self._start("the operator", partial(self.new_kernel, role="client"))

    @asynccontextmanager
    async def workers_stopped(self) -> AsyncIterator[None]:
        async with self._starting:
            for name in list(self.workers):
                await self.workers.pop(name).stop()
            yield
            await self._start_workers()

    @asynccontextmanager
    async def workers_up(self) -> AsyncIterator[list[Kernel]]:
        """The workers that are up. Inside the block none is struck by a fault or started."""
        choose_fault = self.choose_fault
        async with self._starting:
            self.choose_fault = None
            await anyio.sleep(2 * self.application.lag)  # a fault that was chosen strikes first
            try:
                yield [worker.kernel for worker in self.workers.values() if worker.is_up]
            finally:
                self.choose_fault = choose_fault

    def in_background(self, function: Callable[..., Coroutine[Any, Any, object]], *args: Any) -> None:
        """Start a task that belongs to no turn, even from a turn's own commit."""
        Context().run(lambda: self.tasks.start_soon(function, *args))

    async def export(self) -> Path:
        """The workers must be stopped."""
        while await admin.workers(self.kernel):  # one that has died is listed for a lease
            await anyio.sleep(LEASE / 4)
        file = self.folder / "export.jsonl"
        await admin.export(self.kernel, file)
        return file

    # Time

    @property
    def time_awake(self) -> float:
        """The loop's time, without the leaps."""
        return anyio.current_time() - self.leapt

    @property
    def is_busy(self) -> bool:
        """Whether a worker is running a session, or is not there to take one."""
        if len(self.workers) < self.application.workers:
            return True
        for worker in self.workers.values():
            if not worker.is_up or worker.link.stalled:
                return True
            scheduler = core_of(worker.kernel).scheduler
            if scheduler and scheduler.busy:
                return True
        return False

    async def rest(self) -> bool:
        """Let the workers run until they have nothing to do at the moment. False if they were still busy."""
        began = anyio.current_time()
        while not self.outcome.failure and anyio.current_time() < began + _LONGEST_REST:
            records = self.audit.records
            await anyio.sleep(min(0.1 + (anyio.current_time() - began) / 10, 1.0))
            if records == self.audit.records and not self.is_busy:
                return True
        return False

    async def until_commit(self, wanted: Callable[[Batch], bool], patience: float) -> bool:
        """Return as a commit lands that is `wanted`, before whoever made it has done anything more."""
        landed = Signal()
        latch = landed.next

        def watch(batch: Batch) -> None:
            if wanted(batch):
                landed.fire()

        self.commit_watchers.append(watch)
        try:
            return await latch.wait(patience)
        finally:
            self.commit_watchers.remove(watch)

    def next_alarm(self) -> float | None:
        """In how many seconds the first parked session is due."""
        now = anyio.current_time()
        times = [self.alarms[name].time for name in self.audit.queued if name in self.alarms]
        return min((at - now for at in times if at > now), default=None)

    async def leap(self, seconds: float) -> None:
        """Skip time. The workers must be idle, or their leases would run out."""
        self.tell(f"{span(seconds)} pass")
        self.leapt += seconds
        cast(VirtualTimeLoop, asyncio.get_running_loop()).leap(seconds)
        await anyio.sleep(0.001)

    # Looking and checking

    async def unfinished(self) -> list[admin.SessionStatus]:
        found = []
        for session, inbox in list(self.audit.queued.items()):
            before = list(inbox)
            status = await admin.session_status(self.kernel, session)
            if status.turn:
                found.append(status)
            else:
                self.audit.note_empty(session, before)
        return found

    async def cancel(self, session: str, turn: str) -> bool:
        if not await self.kernel.cancel(session, turn):
            return False
        if turn in self.audit.queued.get(session, ()):
            self.audit.cancelled.add(turn)
        self.tell(f'the turn of session "{session}" is cancelled')
        return True

    async def check(self) -> None:
        """Raises if the story has failed."""
        self._judge_dead_letters()
        for feature in self.application.features:
            if not self.outcome.failure:
                await feature.check()
        if self.outcome.failure:
            raise _Over

    def _judge_dead_letters(self) -> None:
        for id, dead in self.audit.dead.items():
            if (id, dead.time) in self._judged:
                continue
            self._judged.add((id, dead.time))
            if not any(feature.excuses(dead.session, dead.error) for feature in self.application.features):
                where = f'session "{dead.session}"' if dead.session else f'the event "{dead.delivery.event.subject}"'
                self.fail(f"a dead letter of {dead.delivery.handler}", f"{where}: {dead.error}")

    # Playing

    async def _take(self, step: Step) -> None:
        if step.action not in self._actions:  # the plan is from before a change to the test
            return
        taken = anyio.Event()
        self.tasks.start_soon(self._watch_step, step, taken)
        with anyio.CancelScope() as self._step_scope:
            await self._actions[step.action](Random(step.seed), step.target)
        taken.set()
        await self.check()

    async def _watch_step(self, step: Step, taken: anyio.Event) -> None:
        """A deadline would not do, since a step may leap past it."""
        deadline = self.time_awake + _LONGEST_STEP
        while not taken.is_set():
            with anyio.move_on_after(_LONGEST_STEP):
                await taken.wait()
            if not taken.is_set() and self.time_awake >= deadline:
                self.fail("live", f'the step "{step.action}" does not end')
                self._step_scope.cancel()
                return

    async def _play(self, plan: Plan) -> None:
        await self.use_store(self.new_store())
        await self._start_workers()
        for feature in self.application.features:
            await feature.begin()
        for step in plan.steps:
            await self._take(step)
        await run_to_the_end(self)
        for feature in self.application.features:
            records = self.audit.records
            await feature.finish()
            if records != self.audit.records:
                await run_to_the_end(self)
        self.finished = True
        await self.check()

    async def play(self, plan: Plan) -> None:
        self.tasks: TaskGroup
        async with background() as self.tasks:
            try:
                with suppress(_Over):
                    await self._play(plan)
            finally:
                self._close()

    def _close(self) -> None:
        self.outcome.digest = self._digest.hexdigest()
        for feature in self.application.features:
            feature.close()
        self.outcome = Outcome()  # what the workers do as they go down is no part of the story
        for worker in self.workers.values():
            worker.link.crash()
