"""The Hypothesis state machine that chooses what happens to a simulation."""

import asyncio
import os
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, get_args

from hypothesis import HealthCheck, Phase, settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from ..drivers import Driver
from ._faults import Fault
from ._simulation import WORKERS, Simulation, simulate
from ._virtual_time import VirtualTimeLoop
from ._workload import KEYS, Operation

OpenStore = Callable[[str], AbstractAsyncContextManager[Driver]]
_Action = Callable[[Simulation], Awaitable[object]]

_keys = strategies.sampled_from(KEYS)
_sessions = strategies.sampled_from(["a", "b", "c"])
_slots = strategies.integers(0, WORKERS - 1)
_operations = strategies.lists(
    strategies.tuples(strategies.sampled_from(get_args(Operation)), _keys), min_size=1, max_size=4
)


class _Machine(RuleBasedStateMachine):
    """Rules are plain functions, so each hands its action to the one task that owns the simulation."""

    def __init__(self, open_store: OpenStore, virtual_time: bool) -> None:
        super().__init__()
        self._runner = asyncio.Runner(loop_factory=VirtualTimeLoop if virtual_time else asyncio.new_event_loop)
        self._actions: asyncio.Queue[tuple[_Action, asyncio.Future[None]]] = asyncio.Queue()
        open_driver = partial(open_store, f"s{secrets.token_hex(8)}")
        self._owner = self._runner.get_loop().create_task(self._own(simulate(open_driver, virtual_time=virtual_time)))

    async def _own(self, opening: AbstractAsyncContextManager[Simulation]) -> None:
        async with opening as simulation:
            action = None
            while action is not Simulation.finish:
                action, done = await self._actions.get()
                await action(simulation)
                await simulation.check()
                done.set_result(None)

    def _do(self, action: _Action) -> None:
        loop = self._runner.get_loop()
        self._actions.put_nowait((action, done := loop.create_future()))
        ends: list[asyncio.Future[None]] = [self._owner] if action is Simulation.finish else [self._owner, done]
        for ended in loop.run_until_complete(asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()

    def teardown(self) -> None:
        with self._runner:
            if not self._owner.done():
                self._do(Simulation.finish)

    @initialize(jobs=strategies.lists(strategies.tuples(_sessions, _operations), min_size=2, max_size=5))
    def begin(self, jobs: list[Any]) -> None:
        for session, operations in jobs:
            self.emit(session, operations)

    @rule(session=_sessions, operations=_operations)
    def emit(self, session: str, operations: list[tuple[Operation, str]]) -> None:
        self._do(lambda simulation: simulation.emit(session, operations))

    @rule(seed=strategies.integers(0, 10**6))
    def tree(self, seed: int) -> None:
        self._do(lambda simulation: simulation.tree(seed))

    @rule(calls=strategies.lists(strategies.integers(0, 4), min_size=1, max_size=4))
    def step(self, calls: list[int]) -> None:
        for which in calls:
            self._do(partial(Simulation.step, which=which))

    @rule(slot=_slots, fault=strategies.sampled_from(get_args(Fault)), skip=strategies.integers(0, 2))
    def fault(self, slot: int, fault: Fault, skip: int) -> None:
        self._do(lambda simulation: simulation.fault(slot, fault, skip))
        self.step([0] * (skip + 1))

    @rule(slot=_slots, cleanly=strategies.booleans())
    def crash(self, slot: int, cleanly: bool) -> None:
        self._do(lambda simulation: simulation.stop(slot) if cleanly else simulation.crash(slot))

    @rule(slot=_slots)
    def restart(self, slot: int) -> None:
        self._do(lambda simulation: simulation.restart(slot))

    @rule()
    def let_leases_run_out(self) -> None:
        self._do(lambda simulation: simulation.wait(simulation.lease + 0.5))

    @rule()
    def answer(self) -> None:
        self._do(Simulation.answer)

    @rule(session=_sessions)
    def cancel(self, session: str) -> None:
        self._do(lambda simulation: simulation.cancel(session))

    @rule(key=_keys)
    def conflict(self, key: str) -> None:
        self._do(lambda simulation: simulation.conflict(key))

    @rule(error=strategies.sampled_from([-3600.0, 0.0, 3600.0]))
    def step_clock(self, error: float) -> None:
        self._do(lambda simulation: simulation.step_clock(error))

    @rule(broken=strategies.booleans())
    def load(self, broken: bool) -> None:
        self._do(lambda simulation: simulation.load(broken=broken))

    @rule()
    def unload(self) -> None:
        self._do(Simulation.unload)


def check_invariants(open_store: OpenStore, *, virtual_time: bool = False, examples: int = 40, steps: int = 25) -> None:
    """Search for a run that breaks an invariant. Call it from a plain `def` test.

    `open_store(name)` opens a driver on the store of that name, which starts empty. The search is the same each time,
    unless `QUIESCE_LONG=1`, which makes it random and 25 times as long. A long search in virtual time shrinks.
    """
    long = os.environ.get("QUIESCE_LONG") == "1"
    chosen = settings(
        max_examples=examples * (25 if long else 1),
        stateful_step_count=steps * (2 if long else 1),
        derandomize=not long,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if virtual_time and long else [Phase.generate],
    )

    class Machine(_Machine):
        def __init__(self) -> None:
            super().__init__(open_store, virtual_time)

    run_state_machine_as_test(Machine, settings=chosen)
