"""The world outside a generated handler: it sees what each attempt saw, and compares the attempts."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from itertools import count
from random import Random
from typing import Any

import anyio

from .. import Turn

Progress = list[tuple[str, int]]  # for one run of some code, and those that called it: how much it had seen


class Sights:
    """What one run of a handler or a tool has seen, in order."""

    def __init__(self, witness: "Witness", name: str, code: str, callers: Progress) -> None:
        self.name = name
        self.code = code  # the same for each run of it
        self.callers = callers
        self.seen: list[Any] = []
        self.differences: list[tuple[int, str]] = []  # each with how much it had seen before
        self._witness = witness
        self._is_over = False

    def add(self, name: str, value: Any) -> None:
        if self._is_over:
            return
        at = len(self.seen)
        self.seen.append([name, repr(value)])
        bound = self._witness.bound.get(self.code, [])
        if at < len(bound) and bound[at] != self.seen[at]:
            self.differences.append((at, f"{self.code} saw {self.seen[at]} where it had seen {bound[at]}"))

    def so_far(self) -> Progress:
        return [*self.callers, (self.name, len(self.seen))]

    def finish(self) -> None:
        self._is_over = True
        if left_out := self._witness.bound.get(self.code, [])[len(self.seen) :]:
            self.differences.append((len(self.seen), f"{self.code} left out {left_out}"))


class Witness:
    """`tick` is the unit of time. Whoever makes one must run `set_keys` beside the turns."""

    def __init__(self, random: Random, tick: float) -> None:
        self.random = random
        self.tick = tick
        self.pause_of_polls = 2 * tick
        self._to_set: asyncio.Queue[tuple[str, float]] = asyncio.Queue()  # each key, and after how long
        self.differences: list[str] = []
        self.bound: dict[str, list[Any]] = {}  # what some code saw before an effect or a wait
        self._runs: dict[str, Sights] = {}
        self._numbers = count(1)
        self._asked = Counter[str]()
        self._effect_keys: dict[str, str] = {}

    def begin(self, turn: Turn, callers: Progress) -> Sights:
        name = f"run {len(self._runs)}"
        code = f"{turn.session}/{turn.number}"
        if "step" in turn.context:
            code += f" {turn.context['step']}"
        self._runs[name] = Sights(self, name, code, callers)
        return self._runs[name]

    def bind(self, progress: Progress) -> None:
        """An effect or a wait has come after this much."""
        for name, length in progress:
            run = self._runs[name]
            self.differences += [text for at, text in run.differences if at < length]
            if length > len(self.bound.get(run.code, [])):
                self.bound[run.code] = run.seen[:length]

    def note_finished(self, run: Sights) -> None:
        """A run on a worker that has lost its session may see anything. So a difference counts once it is acted on."""
        run.finish()
        if run.callers:
            caller = self._runs[run.callers[-1][0]]
            caller.differences += [(len(caller.seen), text) for _, text in run.differences]

    def note_committed(self, name: str) -> None:
        self.differences += [text for _, text in self._runs[name].differences]

    def note_effect(self, turn: Turn) -> None:
        self.bind(turn.context["seen"])
        step = f"{turn.session}/{turn.number} {turn.context['step']}"
        if step in self._effect_keys:
            may_repeat = "idempotent" in step and self._effect_keys[step] == turn.idempotency_key
            self.expect(may_repeat, f"{step} ran twice")
        self._effect_keys[step] = turn.idempotency_key

    def expect(self, holds: bool, otherwise: str) -> None:
        if not holds:
            self.differences.append(otherwise)

    def new_number(self) -> int:
        return next(self._numbers)

    def set_later(self, key: str, seconds: float, times: int = 1) -> None:
        self._asked[key] += 1
        if self._asked[key] <= times:
            self._to_set.put_nowait((key, seconds))

    async def set_keys(self, put: Callable[[str, int], Awaitable[object]]) -> None:
        async def set_after(key: str, seconds: float) -> None:
            await asyncio.sleep(seconds)
            await put(key, self.new_number())

        async with anyio.create_task_group() as tasks:
            while True:
                tasks.start_soon(set_after, *await self._to_set.get())
