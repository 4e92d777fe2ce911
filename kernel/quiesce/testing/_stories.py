"""The state machine for plugin authors: their plugin, events, fakes and invariant, under our faults."""

import asyncio
import inspect
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import count
from random import Random
from typing import Any, TypeVar

import anyio
import msgspec
from anyio.abc import TaskGroup, TaskStatus
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from .. import Call, Event, Kernel, hookimpl
from .._kernel import core_of
from .._loader import _source
from .._storage._runtime import logger
from .._storage._waking import background
from .._values import _json
from .._values._records import SESSION
from ..drivers import Batch, Driver
from ..drivers.memory import MemoryBus, MemoryLedger
from ._checkup import end_sleeps
from ._faults import FaultyLink
from ._invariants import Violation
from ._virtual_time import VirtualTimeLoop

T = TypeVar("T")
_Step = tuple[Any, ...]
_POINTS = ["the turn's commit", "the result", "the start", "its journal"]
_LEASE = 2.0
_PATIENCE = 600.0
_SLEEPS_CUT_SHORT = 20


class World:
    """What an invariant can look at. `finished` says that the faults have stopped and no event is left to handle.

    `peaks` has, by tool, the most calls that have run at once, if the config has `[[limits]]`.
    """

    def __init__(self, kernel: Kernel, fakes: Mapping[type, Any]) -> None:
        self.kernel = kernel
        self.events: list[Event] = []
        self.finished = False
        self.peaks: Counter[str] = Counter()
        self._fakes = fakes

    def __getitem__(self, contract: type[T]) -> T:
        """A fake. It outlives every crash."""
        fake: T = self._fakes[contract]
        return fake


class _Slowness:
    """Makes turns take time, so that they overlap and faults land inside them."""

    def __init__(self) -> None:
        self.held = 0

    @hookimpl
    async def before_call(self) -> None:
        await anyio.sleep(0.1)

    @hookimpl
    async def after_turn(self) -> None:
        held, self.held = self.held > 0, max(self.held - 1, 0)
        await anyio.sleep(1.5 if held else 0.1)


class _Gauge:
    """Makes each tool take time once it has its permits, and sees how many run at once."""

    def __init__(self, peaks: Counter[str]) -> None:
        self._peaks, self._running = peaks, Counter[str]()

    @hookimpl(trylast=True)
    def around_call(self, call: Call) -> AbstractAsyncContextManager[None]:
        return self._counting(call.name)

    @asynccontextmanager
    async def _counting(self, name: str) -> AsyncIterator[None]:
        self._running[name] += 1
        self._peaks[name] = max(self._peaks[name], self._running[name])
        try:
            await anyio.sleep(0.3)
            yield
        finally:
            self._running[name] -= 1


class _Run:
    def __init__(
        self,
        plugin: Any,
        upgrade: Any,
        config: Mapping[str, Any],
        client: Kernel,
        fakes: Mapping[type, Any],
        store: Driver,
        tasks: TaskGroup,
    ) -> None:
        self.story: list[str] = []
        self._plugin, self._upgrade, self._config = plugin, upgrade, config
        self.world = World(client, fakes)
        self._fakes, self._store, self._tasks = fakes, store, tasks
        self._crashes: list[list[Any]] = []  # where, on which side, and how many such saves to let pass first
        self._slowness, self._seeds = _Slowness(), count()
        self._gauges = [_Gauge(self.world.peaks)] if config.get("limits") else []

    async def start(self) -> None:
        await self._tasks.start(self._keep_a_worker)

    async def _keep_a_worker(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        while True:
            with anyio.CancelScope() as life:
                self._link = FaultyLink(self._store, life.cancel)
                self._link.arm("crash before", self._strikes)
                options: Any = {
                    "driver": self._link.driver,
                    "clock": anyio.current_time,
                    "random": Random(next(self._seeds)),
                }
                plugins = [self._plugin, self._slowness, *self._gauges]
                async with Kernel(
                    self._config,
                    plugins=plugins,
                    services=self._fakes,
                    **options,
                ) as self._worker:
                    task_status.started()
                    task_status = anyio.TASK_STATUS_IGNORED
                    await anyio.sleep_forever()
            await anyio.sleep(0.001)

    async def take(self, action: str, *args: Any) -> None:
        world, client = self.world, self.world.kernel
        match action, args:
            case "emit", (Event() as event,):
                world.events.append(event := msgspec.structs.replace(event, id=f"event-{len(world.events) + 1}"))
                self.story.append(f"{event.id} arrives: {event.subject} {_json.dumps(event.data).decode()}")
                await client.emit(event.subject, event.data, id=event.id, headers=event.headers)
            case "redeliver", _ if world.events:
                self.story.append(f"{(event := world.events[-1]).id} arrives again")
                await client.emit(event.subject, event.data, id=event.id, headers=event.headers)
            case "wait", (seconds,):
                self.story.append(f"{seconds:g} s pass")
                await anyio.sleep(seconds)
            case "crash", (point, when, skip):
                self._crashes.append([point, when, skip])
            case "conflict", _:
                self.story.append("the next turn is slow to commit, so others can change what it read")
                self._slowness.held += 1
            case "cancel", (seconds,):
                await self.take("wait", seconds)
                await self.take("cancel")
            case "cancel", _:
                for session in await client.sessions():
                    if not session.startswith("undo-") and await client.cancel(session):
                        self.story.append(f'session "{session}" is cancelled')
                        break
            case "reload" | "upgrade", _ if not self._link.crashed and (action == "reload" or self._upgrade):
                self.story.append(f"the plugin is {'reloaded' if action == 'reload' else 'upgraded'}")
                await self._replace(self._plugin if action == "reload" else self._upgrade)
        await anyio.sleep(0.01)

    def _strikes(self, batch: Batch) -> bool:
        """Whether a planned crash is due at this commit. If so, the link is told on which side of it."""
        for what in (_saving(_json.decode(value)) for log, value in batch.appends if log.startswith(SESSION)):
            for crash in [crash for crash in self._crashes if what.startswith(crash[0])]:
                crash[2] -= 1
                if crash[2] < 0:
                    self._crashes.remove(crash)
                    self.story.append(f"the worker dies just {crash[1]} it saves {what}, and another starts")
                    self._link.arm("crash before" if crash[1] == "before" else "crash after", self._strikes)
                    return True
        return False

    async def _replace(self, plugin: Any) -> None:
        def names(target: Any) -> list[str]:
            return [source.name for source in _source.resolve(target, self._worker.config.root)]

        old, self._plugin = names(self._plugin), plugin
        await core_of(self._worker).change(
            list(_source.resolve(plugin, self._worker.config.root)), set(old) - set(names(plugin))
        )

    async def finish(self) -> None:
        """A crash that is armed may still strike. After it, everything must end."""
        rounds = count()
        with anyio.move_on_after(_PATIENCE):
            while True:
                await anyio.sleep(_LEASE / 2)
                if self._link.crashed or await self._store.ledger.pending(["", *self._worker.mounts.handlers]):
                    continue
                if next(rounds) < _SLEEPS_CUT_SHORT and (woken := await end_sleeps(self.world.kernel)):
                    self.story += [f'the sleep of session "{session}" ends' for session in woken]
                else:
                    self.world.finished = True
                    return
        raise AssertionError("some event is never handled")


def _saving(record: dict[str, Any]) -> str:
    if record["type"] == "edge":
        return "the turn's commit"
    for entry in (entry for entry in record.get("entries", ())[::-1] if "effect" in entry):
        return f'the {"result" if entry.get("done", True) else "start"} of "{entry["name"]}"'
    return "its journal"


def search_stories(
    plugin: Any,
    events: Sequence[Event] | st.SearchStrategy[Event],
    invariant: Callable[[World], Any],
    *,
    fakes: Mapping[type, Callable[[], Any]],
    upgrade: Any,
    make_config: Callable[[], Mapping[str, Any]],
    examples: int,
) -> None:
    """Raise `Violation` with the shortest story that breaks the invariant. Each story gets a config of its own."""
    arriving = st.tuples(st.just("emit"), events if isinstance(events, st.SearchStrategy) else st.sampled_from(events))
    crash = st.tuples(
        st.just("crash"),
        st.sampled_from(_POINTS),
        st.sampled_from(["before", "after"]),
        st.sampled_from([0, 0, 0, 1, 2]),
    )
    wait = st.tuples(st.just("wait"), st.sampled_from([0.15, 0.3, 5.0]))
    late_cancel = st.just(("cancel", 5.0))  # by then a turn has had its effects, and may be waiting
    other = st.sampled_from(["redeliver", "conflict", "cancel", "reload", "upgrade"]).map(lambda action: (action,))

    @settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck), phases=[Phase.generate, Phase.shrink],
    )  # fmt: skip
    @given(
        st.lists(st.one_of(crash, arriving, st.one_of(wait, other, late_cancel).map(tuple)), min_size=2, max_size=10)
    )
    def search(steps: list[_Step]) -> None:
        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
            runner.run(play(steps))

    async def play(steps: list[_Step]) -> None:
        async with _running(plugin, upgrade, _with_short_waits(make_config()), fakes) as (run, world):
            try:
                for step in [*steps, None]:
                    await (run.take(*step) if step else run.finish())
                    if inspect.isawaitable(verdict := invariant(world)):
                        verdict = await verdict
                    assert verdict is not False, "the invariant is false"
            except AssertionError as error:
                story = "".join(f"  {number}. {line}\n" for number, line in enumerate(run.story, 1))
                raise Violation(f"the invariant breaks after:\n{story}{error}") from None

    level = logger.level
    logger.setLevel(logging.CRITICAL)  # the faults are meant
    try:
        search()
    finally:
        logger.setLevel(level)


def _with_short_waits(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, "worker": {"backoff": 0.1, **config.get("worker", {}), "lease": _LEASE}}


@asynccontextmanager
async def _running(
    plugin: Any, upgrade: Any, config: Mapping[str, Any], fakes: Mapping[type, Callable[[], Any]]
) -> AsyncIterator[tuple[_Run, World]]:
    store = Driver(MemoryLedger(), MemoryBus())
    async with (
        Kernel(role="client", driver=store, clock=anyio.current_time, random=Random(-1)) as client,
        background() as tasks,
    ):
        made = {contract: make() for contract, make in fakes.items()}
        run = _Run(plugin, upgrade, config, client, made, store, tasks)
        await run.start()
        yield run, run.world
