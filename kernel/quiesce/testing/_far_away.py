"""Running a turn's code as another process would, though on the same event loop: behind a line with random delays."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import replace
from random import Random
from typing import Any

from .. import Handler, Tool, Turn
from ..lowlevel import FarEnd, NearEnd, pack_error, unpack_error

_TICK = 0.001


class _Line:
    """One direction. It keeps its order."""

    def __init__(self, random: Random, longest: float) -> None:
        self._random = random
        self._longest = longest
        self._loop = asyncio.get_running_loop()
        self._on_their_way: deque[Callable[[], object]] = deque()

    def carry(self, arrive: Callable[..., object], *args: Any) -> None:
        self._on_their_way.append(lambda: arrive(*args))
        self._loop.call_later(self._random.random() * self._longest, self._deliver, context=Context())

    def _deliver(self) -> None:
        self._on_their_way.popleft()()


async def far_away(
    turn: Turn,
    code: Callable[[Turn], Awaitable[Any]],
    random: Random,
    tick: float,
    clock: Callable[[], float] | None = None,
) -> Any:
    longest = random.choice([0, tick / 100, tick / 2])
    there = _Line(random, longest)
    back = _Line(random, longest)
    loop = asyncio.get_running_loop()
    near: NearEnd = NearEnd(turn, lambda message: there.carry(far.receive, message))
    far = FarEnd(near.opening(), lambda message: back.carry(near.receive, message), clock=clock or loop.time)

    async def run() -> None:
        try:
            back.carry(near.finish, await far.run(code))
        except Exception as error:
            back.carry(near.fail, unpack_error(pack_error(error)))

    task = asyncio.Task(run(), context=Context())
    try:
        return await near.run()
    finally:
        there.carry(task.cancel)


def moved_far_away(service: Any) -> Any:
    """A tool or a handler whose turn is behind the line, as an isolated plugin's is."""
    if not (isinstance(service, Tool | Handler) and getattr(service.run, "takes_turn", True)):
        return service
    code: Callable[[Turn, Any], Awaitable[Any]] = service.run

    async def run(turn: Turn, given: Any) -> Any:
        clock = turn._attempt.runtime.clock  # noqa: SLF001
        return await far_away(turn, lambda far: code(far, given), Random(turn.idempotency_key), _TICK, clock)

    return replace(service, run=run)
