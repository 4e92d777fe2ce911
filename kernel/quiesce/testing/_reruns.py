"""Running generated handlers once undisturbed, and again with a stop at every point."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from random import Random
from typing import Any, NamedTuple, cast

import anyio

from .. import Committed, Kernel
from .._loader import _source
from .._storage._waking import background
from .._values._errors import Fenced
from .._values._records import SESSION
from ..drivers import Batch, Driver, Ledger, Stored
from ..drivers.memory import MemoryBus, MemoryLedger
from ._invariants import Violation
from ._trees import FAR, as_plugin, runs_in, tree_of
from ._virtual_time import VirtualTimeLoop
from ._witness import Witness

_PROGRAMS_A_KERNEL = 25
_TICK = 0.1  # seconds of virtual time
_PATIENCE = 3000  # ticks


class _Stop(NamedTuple):
    commit: int  # of its session, from 1
    after: bool  # it has landed
    downtime: float


class _StoppingLedger:
    """Stops a turn as losing its session would: that attempt stores no more, and the next reads the journal."""

    def __init__(self, real: Ledger) -> None:
        self.commits = Counter[str]()
        self.stops: dict[str, _Stop] = {}
        self._down: dict[str, float] = {}
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    async def commit(self, batch: Batch) -> dict[str, int]:
        logs = [log for log, _ in batch.appends if log.startswith(SESSION)]
        if not logs:
            return await self._real.commit(batch)
        session = logs[0].removeprefix(SESSION)
        if session in self._down:
            raise Fenced
        self.commits[session] += 1
        stop = self.stops.get(session)
        if stop is None or stop.commit != self.commits[session]:
            return await self._real.commit(batch)
        if stop.after:
            await self._real.commit(batch)
        self._down[session] = stop.downtime
        raise Fenced

    async def release(self, lease: Any, wake: Any = None) -> None:
        if lease.session in self._down:
            await anyio.sleep(self._down.pop(lease.session))
        await self._real.release(lease, wake)


class _SlowLedger:
    """Its reads and commits take time, as a server's do, so that calls end and keys change in the middle of them."""

    def __init__(self, real: Ledger) -> None:
        self._real = real
        self._random = Random(0)
        self._longest = 0.0

    def start_over(self, seed: int) -> None:
        self._random.seed(seed)
        self._longest = self._random.choice([0, _TICK / 10, _TICK])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    async def _travel(self) -> None:
        if self._longest and self._random.random() < 0.5:
            await anyio.sleep(self._random.random() * self._longest)

    async def get(self, key: str) -> Stored:
        await self._travel()
        return await self._real.get(key)

    async def commit(self, batch: Batch) -> dict[str, int]:
        await self._travel()
        return await self._real.commit(batch)


class Reruns:
    """Get one from `reruns`. It can stop the turns of any handler, and not only generated ones."""

    def __init__(self, kernel: Kernel, ledger: _StoppingLedger, witness: Witness) -> None:
        self.kernel = kernel
        self.witness = witness
        self.context: dict[str, Any] | None = None  # of each turn
        self.runs = 0
        self._ledger = ledger

    async def check(self, name: str, data: Any, handler: str = "tree") -> None:
        """Raise `Violation` unless each attempt sees what the earlier ones saw, and each run commits."""
        random = self.witness.random
        await self._run(name, handler, data)
        async with anyio.create_task_group() as tasks:
            for commit in range(1, self._ledger.commits[name] + 1):
                downtime = random.choice([0, 0, 3, 20]) * self.witness.tick
                session = f"{name}-{commit}"
                self._ledger.stops[session] = _Stop(commit, random.random() < 0.5, downtime)
                tasks.start_soon(self._run, session, handler, data)
        if found := [each for each in self.witness.differences if each.startswith((f"{name}/", f"{name}-"))]:
            raise Violation(f"repeatable: {found[0]}\n{data}")

    async def _run(self, session: str, handler: str, data: Any) -> None:
        self.runs += 1
        ending: object = "it never ended"
        with anyio.move_on_after(_PATIENCE * self.witness.tick):
            ending = await self.kernel.run(handler, data, session=session, context=self.context, through_waits=True)
        self.witness.expect(isinstance(ending, Committed), f"{session}/1 did not commit: {ending}")
        for record in await self.kernel.history(session):
            for run in runs_in(record):
                self.witness.note_committed(run)


@asynccontextmanager
async def reruns(
    opened: AbstractAsyncContextManager[Driver], *, tick: float, config: dict[str, Any] | None = None, **options: Any
) -> AsyncIterator[Reruns]:
    """A worker with the generated handlers' plugin. `config` and `options` are for its `Kernel`."""
    if config is None:
        config = {"disabled": [source.name for source in _source.installed()]}
    witness = Witness(Random(0), tick)
    plugins = [as_plugin(), *options.pop("plugins", ())]
    async with opened as real:
        ledger = _StoppingLedger(real.ledger)
        driver = Driver(cast(Ledger, ledger), real.bus, real.services, applies_updates=real.applies_updates)
        kernel = Kernel(config, plugins=plugins, services={Witness: witness}, driver=driver, **options)
        async with kernel, background() as tasks:
            tasks.start_soon(witness.set_keys, kernel.put)
            yield Reruns(kernel, ledger, witness)
            await kernel.drain(timeout=0)


def check_reruns(seeds: Iterable[int], *, far: bool = False) -> int:
    """Check the generated handler of each seed, in memory and in virtual time. Returns the number of runs.

    Raises `Violation`, with the handler, if an attempt sees anything other than an earlier one saw. With `far`, the
    handlers run as an isolated plugin's do.
    """
    seeds = list(seeds)
    runs = 0
    for at in range(0, len(seeds), _PROGRAMS_A_KERNEL):
        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
            runs += runner.run(_check(seeds[at : at + _PROGRAMS_A_KERNEL], far))
    return runs


async def _check(seeds: list[int], far: bool) -> int:
    slow = _SlowLedger(MemoryLedger())
    store = nullcontext(Driver(cast(Ledger, slow), MemoryBus()))
    async with reruns(store, tick=_TICK, clock=asyncio.get_running_loop().time, random=Random(0)) as worker:
        worker.context = {FAR: True} if far else None
        for seed in seeds:
            worker.witness.random.seed(seed)
            slow.start_over(seed)
            await worker.check(f"seed{seed}", tree_of(seed))
        return worker.runs
