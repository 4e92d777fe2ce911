"""Making asyncio's own sets repeat.

`asyncio.wait` returns sets of tasks, a task group cancels its set of them, and `as_completed` starts its coroutines in
the order of a set. Such orders follow addresses in memory, so they would differ on a rerun.
"""

import asyncio
import inspect
import sys
from collections.abc import Callable
from contextvars import Context
from types import FrameType
from typing import Any, NamedTuple

from .._values import _json

_AS_COMPLETED = ("as_completed", "_AsCompletedIterator.__init__")
_FRAMES_TO_ITS_CALLER = 10


class StableTask(asyncio.Task[Any]):
    """Its hash is the same on every attempt."""

    def __init__(self, coroutine: Any, stable_hash: int, **options: Any) -> None:
        self.stable_hash = stable_hash
        self.seed = stable_hash  # of the hashes of the tasks that it starts
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self.stable_hash


class FirstStep(NamedTuple):
    task: asyncio.Task[Any]
    callback: Callable[..., Any]
    context: Context | None


class Unstarted:
    """The tasks of one call of `as_completed`, kept until they can be started in an order that repeats."""

    def __init__(self, call: FrameType) -> None:
        self.steps: list[FirstStep] = []
        self._given = call.f_locals.get("fs", call.f_locals.get("aws"))

    def settle(self) -> list[FirstStep]:
        """The steps in order. Their tasks drew hashes as they were made, so which has which does not repeat."""
        steps = self._in_order()
        tasks = [step.task for step in steps if isinstance(step.task, StableTask)]
        for task, seed in zip(tasks, sorted(task.seed for task in tasks), strict=True):
            task.seed = seed
        return steps

    def _in_order(self) -> list[FirstStep]:
        """That of the list. A generator leaves no trace of its order, so its coroutines go by their arguments."""
        if not isinstance(self._given, (list, tuple)):
            return sorted(self.steps, key=lambda step: _arguments_of(step.task.get_coro()))
        places = {id(each): at for at, each in enumerate(self._given)}
        return sorted(self.steps, key=lambda step: places.get(id(step.task.get_coro()), -1))


def call_of_as_completed() -> FrameType | None:
    """If it is `as_completed` that is making a task now."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    for _ in range(_FRAMES_TO_ITS_CALLER):
        if frame is None:
            break
        if frame.f_code.co_qualname in _AS_COMPLETED and frame.f_globals["__name__"] == "asyncio.tasks":
            return frame
        frame = frame.f_back
    return None


def _arguments_of(coroutine: Any) -> list[bytes]:
    arguments = inspect.getcoroutinelocals(coroutine) if inspect.iscoroutine(coroutine) else {}
    return [getattr(coroutine, "__qualname__", "").encode(), *map(_described, arguments.values())]


def _described(value: Any) -> bytes:
    try:
        return _json.canonical(value)
    except (TypeError, ValueError, OverflowError, RecursionError):
        fields = getattr(value, "__dict__", {}).values()
        return repr([each for each in fields if isinstance(each, (str, int))]).encode()
