"""A plan says all that is done in one simulated run. The same plan makes the same run, in any process."""

import asyncio
import base64
import itertools
import logging
import os
import random
import time
import zlib
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from .._storage._runtime import logger
from .._values._errors import InvalidInput
from ._virtual_time import VirtualTimeLoop

T = TypeVar("T")
EPOCH = 1_767_258_000.0  # when each run begins: 9:00 UTC on 1 January 2026


class Step(NamedTuple):
    """The action draws its details from `seed`. A `target` is one that an earlier run has offered it."""

    action: str
    seed: int
    target: str = ""


class Plan(NamedTuple):
    seed: int
    steps: tuple[Step, ...]

    def as_text(self) -> str:
        packed = zlib.compress(msgspec.json.encode(self), 9, wbits=-15)
        return "s" + base64.urlsafe_b64encode(packed).decode().rstrip("=")

    @staticmethod
    def from_text(text: str) -> "Plan":
        try:
            packed = base64.urlsafe_b64decode(text.removeprefix("s") + "==")
            return msgspec.json.decode(zlib.decompress(packed, wbits=-15), type=Plan)
        except (ValueError, zlib.error, msgspec.DecodeError):
            raise InvalidInput(f'"{text:.40}" is no story to rerun: copy all that the failure printed') from None


class Failure(NamedTuple):
    kind: str  # a shorter story counts only if it fails in the same way
    message: str


@dataclass
class Outcome:
    turns: int = 0
    digest: str = ""  # of every turn, with its times
    failure: Failure | None = None
    story: list[str] = field(default_factory=list)
    reached: set[Any] = field(default_factory=set)  # whatever tells it from other runs
    offers: set[tuple[str, str]] = field(default_factory=set)  # actions, each with a target that a plan could name
    slips: dict[str, str] = field(default_factory=dict)  # by tool, an exception that looks like a bug in it


class Scenario(Protocol):
    def actions(self, seed: int) -> Mapping[str, float]:
        """Those that a plan with this seed may take, each with its weight."""

    def length(self, chance: random.Random) -> int: ...

    def play(self, plan: Plan) -> Outcome: ...


def draw_plan(scenario: Scenario, seed: int) -> Plan:
    chance = random.Random(seed)
    weights = scenario.actions(seed)
    actions = chance.choices(list(weights), list(weights.values()), k=scenario.length(chance))
    commonest = max(weights, key=weights.__getitem__)
    if commonest not in actions:  # it is the one that gives the workers something to do
        actions.insert(chance.randint(0, len(actions)), commonest)
    return Plan(seed, tuple(Step(action, chance.randrange(10_000)) for action in actions))


class _NumberedTask(asyncio.Task[Any]):
    def __init__(self, number: int, coroutine: Any, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


class _RepeatableLoop(VirtualTimeLoop):
    """anyio cancels tasks in the order of a set. With numbers for hashes, that order no longer follows memory."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        super().__init__()

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        return _NumberedTask(next(self._numbers), coro, loop=self, **options)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    real = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, real)


def run_repeatably(seed: int, main: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run in virtual time. `time.time`, `random`, `uuid4` and `secrets` follow the seed meanwhile."""
    from anyio._backends._asyncio import CancelScope

    entropy = random.Random(seed)
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)  # the faults are meant
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        stack.enter_context(replaced(os, "urandom", entropy.randbytes))
        stack.enter_context(replaced(random, "_urandom", entropy.randbytes))
        stack.enter_context(replaced(CancelScope, "__hash__", lambda self: 0))  # as with tasks
        runner = stack.enter_context(asyncio.Runner(loop_factory=_RepeatableLoop))
        loop = runner.get_loop()
        stack.enter_context(replaced(time, "time", lambda: EPOCH + loop.time()))
        return runner.run(main())
