"""One simulated run, chosen by a seed. The same seed makes the same run, in any process."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from random import Random
from typing import Any, NamedTuple, get_args

import anyio

from .._values import _json
from ..drivers import Driver
from ..drivers.memory import MemoryBus, MemoryLedger
from ._faults import Fault
from ._invariants import Violation
from ._simulation import Simulation, simulate
from ._virtual_time import VirtualTimeLoop
from ._workload import KEYS, Operation

_WORKERS = 3
_ACTIONS = 120
_LONGEST_ACTION = 600.0  # of virtual time, which would otherwise run on for ever


class Run(NamedTuple):
    turns: int
    digest: str  # of every turn, with its times


class _Task(asyncio.Task[Any]):
    def __hash__(self) -> int:
        return 0


@contextmanager
def _addresses_hidden() -> Iterator[None]:
    """anyio cancels tasks and scopes in the order of a set. With equal hashes, that order no longer follows memory."""
    from anyio._backends._asyncio import CancelScope

    CancelScope.__hash__ = lambda self: 0  # type: ignore[method-assign]
    try:
        yield
    finally:
        del CancelScope.__hash__


def run_seed(seed: int) -> Run:
    """Raises `Violation` if an invariant breaks under the faults, or something is left undone once they stop."""
    with _addresses_hidden(), asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        runner.get_loop().set_task_factory(lambda loop, coroutine, **options: _Task(coroutine, loop=loop, **options))
        return runner.run(_play(Random(seed)))


async def _play(random: Random) -> Run:
    store = Driver(MemoryLedger(), MemoryBus())
    async with simulate(lambda: nullcontext(store), virtual_time=True, workers=_WORKERS) as simulation:
        # With few kinds of operation in a run, each meets the others more often.
        operations: list[Operation] = ["once", *random.sample(get_args(Operation), random.randint(1, 10))]
        for number in range(1, _ACTIONS + 1):
            with anyio.move_on_after(_LONGEST_ACTION) as limit:
                await _act(simulation, random, operations)
            if limit.cancelled_caught:
                raise Violation(f"live: action {number} of this run did not end")
            await (simulation.check() if number % 15 == 0 else anyio.sleep(random.choice([0, 0.001, 0.05])))
        await simulation.finish()
        histories = simulation._seen.histories  # noqa: SLF001
    return Run(sum(map(len, histories.values())), _json.digest(_json.canonical(histories)))


async def _act(simulation: Simulation, random: Random, operations: list[Operation]) -> None:
    slot, session, key = random.randrange(_WORKERS), random.choice("abcdef"), random.choice(KEYS)
    job = [(random.choice(operations), random.choice(KEYS)) for _ in range(random.randint(1, 3))]
    actions: list[tuple[float, Any]] = [
        (30, lambda: simulation.emit(session, job, pauses=random.random() < 0.5)),
        (30, lambda: simulation.step(random.randrange(8))),
        (6, lambda: simulation.tree(random.randrange(10**6))),
        (8, lambda: simulation.fault(slot, random.choice(get_args(Fault)), random.randrange(4))),
        (10, lambda: simulation.restart(slot)),
        (2, lambda: simulation.crash(slot)),
        (1, lambda: simulation.stop(slot)),
        (3, lambda: simulation.garble(slot, Random(random.random()))),
        (2, lambda: simulation.wait(simulation.lease + 0.5)),
        (2, simulation.answer),
        (4, lambda: simulation.cancel(session)),
        (3, lambda: simulation.conflict(key)),
        (3, lambda: simulation.load(broken=random.random() < 0.3)),
        (1, simulation.unload),
        (1, lambda: _reload_in_mid_turn(simulation)),
        (0.5, simulation.crowd),
        (1, simulation.heat),
        (2, lambda: simulation.step_clock(random.choice([-3600, 0, 3600]))),
    ]
    await random.choices([action for _, action in actions], [weight for weight, _ in actions])[0]()


async def _reload_in_mid_turn(simulation: Simulation) -> None:
    """Chance alone seldom has a turn under way on the worker that reloads."""
    await simulation.load()
    for number in range(_WORKERS):
        await simulation.emit(f"pinning-{number}", [("version", "")])
    await simulation.wait()
    await simulation.load()
