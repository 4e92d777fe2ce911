"""The kernel's own jobs as a scenario. They report to a probe, so every invariant can be checked."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from random import Random
from typing import Any, get_args

import anyio

from .._values import _json
from ..drivers import Driver
from ..drivers.memory import MemoryBus, MemoryLedger
from ._faults import Fault
from ._invariants import Violation
from ._plans import Failure, Outcome, Plan, Step, run_repeatably
from ._simulation import simulate
from ._workload import KEYS, Operation

_WORKERS = 3
_LONGEST_ACTION = 600.0  # of virtual time, which would otherwise run on for ever
_WEIGHTS = {
    "emit": 30, "step": 30, "tree": 6, "fault": 8, "restart": 10, "crash": 2, "stop": 1, "garble": 3, "wait": 2,
    "answer": 2, "cancel": 4, "conflict": 3, "load": 3, "unload": 1, "reload_in_mid_turn": 1, "crowd": 0.5, "heat": 1,
    "step_clock": 2,
}  # fmt: skip


class KernelJobs:
    def actions(self, seed: int) -> Mapping[str, float]:
        return _WEIGHTS

    def length(self, chance: Random) -> int:
        return 120

    def play(self, plan: Plan) -> Outcome:
        outcome = Outcome()
        try:
            run_repeatably(plan.seed, lambda: _play(plan, outcome))
        except Violation as violation:
            outcome.failure = Failure(str(violation).partition(":")[0], str(violation))
        return outcome


async def _play(plan: Plan, outcome: Outcome) -> None:
    store = Driver(MemoryLedger(), MemoryBus())
    # With few kinds of operation in a run, each meets the others more often.
    chance = Random(-plan.seed)
    operations: list[Operation] = ["once", *chance.sample(get_args(Operation), chance.randint(1, 10))]
    async with simulate(lambda: nullcontext(store), virtual_time=True, workers=_WORKERS) as simulation:
        for number, step in enumerate(plan.steps, 1):
            chance = Random(step.seed)
            arguments = _arguments(step, chance, operations)
            shown = ", ".join(f"{name}={value!r}" for name, value in arguments.items() if name != "random")
            outcome.story.append(f"{number:3}. {step.action}({shown})")
            action: Callable[..., Awaitable[object]] = getattr(simulation, step.action)
            with anyio.move_on_after(_LONGEST_ACTION) as limit:
                await action(**arguments)
            if limit.cancelled_caught:
                raise Violation(f"live: action {number} of this run did not end")
            if number % 15 == 0:
                await simulation.check()
            else:
                await anyio.sleep(chance.choice([0, 0.001, 0.05]))
        await simulation.finish()
        histories = simulation.histories
    outcome.turns = sum(map(len, histories.values()))
    outcome.digest = _json.digest(_json.canonical(histories))


def _arguments(step: Step, chance: Random, operations: list[Operation]) -> dict[str, Any]:
    slot = chance.randrange(_WORKERS)
    session = chance.choice("abcdef")
    job = [(chance.choice(operations), chance.choice(KEYS)) for _ in range(chance.randint(1, 3))]
    by_action: dict[str, dict[str, Any]] = {
        "emit": {"session": session, "operations": job, "pauses": chance.random() < 0.5},
        "step": {"which": chance.randrange(8)},
        "tree": {"seed": chance.randrange(10**6)},
        "fault": {"slot": slot, "fault": chance.choice(get_args(Fault)), "skip": chance.randrange(4)},
        "restart": {"slot": slot},
        "crash": {"slot": slot},
        "stop": {"slot": slot},
        "garble": {"slot": slot, "random": chance},
        "wait": {"seconds": 2.5},  # a lease runs out
        "cancel": {"session": session},
        "conflict": {"key": chance.choice(KEYS)},
        "load": {"broken": chance.random() < 0.3},
        "step_clock": {"error": chance.choice([-3600, 0, 3600])},
    }
    return by_action.get(step.action, {})
