"""Watches the tools as they run, makes them take time, and stands in for those that may not run."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from random import Random
from types import SimpleNamespace
from typing import Any

import anyio

from .. import Call, Kernel, QuiesceError, Tool, Turn, hookimpl
from .._values._errors import locate
from ._application import Feature, action
from ._mishaps import Mishaps
from ._samples import Samples
from ._wording import brief

_tried: ContextVar[list[str] | None] = ContextVar("tried", default=None)  # by the tool that is running
_SLIPS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError)


class Calls(Feature):
    """`stands_in` says which tools do not run. With `is_lenient`, a tool that reaches outside is stood in for too."""

    def __init__(self, stands_in: Callable[[Tool, str], bool], samples: Samples, *, is_lenient: bool = False) -> None:
        self.peaks = Counter[str]()
        self._stands_in = stands_in
        self._samples = samples
        self._is_lenient = is_lenient
        self._running: list[tuple[str, Kernel]] = []
        self._started: set[str] = set()  # "once" calls
        self._counts = Counter[str]()
        self._arguments: dict[str, str] = {}  # by call
        self._slow_turns = 0

    async def begin(self) -> None:
        if self._is_lenient:
            self._refuse = self.story.note_outside
            self.story.note_outside = self._note_outside

    def _note_outside(self, tried: str) -> None:
        noted = _tried.get()
        if noted is None:
            self._refuse(tried)
        else:
            noted.append(tried)

    @action(0.7)
    async def slow_down(self, chance: Random, target: str) -> None:
        self._slow_turns += 1

    def plugins(self, worker: str) -> list[Any]:
        @hookimpl(tryfirst=True)
        def before_call(call: Call) -> None:
            if call.tool.kind == "tool":  # before a hook has put a secret in them
                self._arguments[call.id] = brief(call.args)

        @hookimpl(trylast=True)
        def stand_in(turn: Turn, call: Call, kernel: Kernel) -> Tool | None:
            if call.tool.kind != "tool":
                return None

            async def run(turn: Turn, args: Any) -> Any:
                return await self._run(worker, kernel, turn, call, args)

            vars(run).update(getattr(call.tool.run, "__dict__", {}))
            return dataclasses.replace(call.tool, run=run)

        @hookimpl
        def before_turn(turn: Turn) -> None:
            self.story.reach("handler", turn.handler)

        @hookimpl
        async def after_turn(turn: Turn) -> None:
            if self._slow_turns:
                self._slow_turns -= 1
                self.story.tell(f'{worker} is slow to commit the turn of session "{turn.session}"')
                await anyio.sleep(1.5)

        return [SimpleNamespace(__name__="simulator", a=before_call, b=stand_in, c=before_turn, d=after_turn)]

    async def _run(self, worker: str, kernel: Kernel, turn: Turn, call: Call, args: Any) -> Any:
        story = self.story
        name = call.name
        story.reach("tool", name)
        story.note(f'{worker}, session "{turn.session}": calls {name} {self._arguments[call.id]}')
        if call.tool.effect == "once" and turn.paused is None:
            if call.id in self._started:
                story.fail("effects_once", f'session "{turn.session}" started one call of "{name}" twice')
            self._started.add(call.id)
        self._counts[name] += 1
        self._running.append((name, kernel))
        at_once = sum(each == name and where not in story.stalled for each, where in self._running)
        self.peaks[name] = max(self.peaks[name], at_once)
        try:
            await anyio.sleep(0.02 + 0.2 * story.roll(name, self._counts[name]))
            result = await self._result(turn, call, args)
            mishaps = story.feature(Mishaps)
            assert mishaps
            await mishaps.announce_plain_calls()
            return result
        except Exception as error:
            story.reach("tool", name, type(error).__name__)
            if isinstance(error, _SLIPS) and not isinstance(error, QuiesceError):
                story.outcome.slips.setdefault(name, f"{locate(error)}, when called with {self._arguments[call.id]}")
            story.note(f'{worker}, session "{turn.session}": {name} raises {type(error).__name__}')
            raise
        finally:
            self._running.remove((name, kernel))

    async def _result(self, turn: Turn, call: Call, args: Any) -> Any:
        tool = call.tool
        plugin = next((mount.plugin for mount in turn.mounts.all if mount.service is tool), "")
        if self._stands_in(tool, plugin):
            return await self._made_up(call)
        tried: list[str] = []
        token = _tried.set(tried)
        try:
            result = await tool.run(turn, args)
        except Exception:
            if not tried:
                raise
        finally:
            _tried.reset(token)
        if tried:
            return await self._made_up(call)
        return result

    async def _made_up(self, call: Call) -> Any:
        story = self.story
        story.reach("stood in", call.name)

        async def act() -> Any:
            schema: Mapping[str, Any] = call.tool.output_schema
            return self._samples.of(schema, Random(story.roll(call.name, self._counts[call.name], "result")))

        mishaps = story.feature(Mishaps)
        assert mishaps
        return await mishaps.call(call.name, act)
