"""What answers in place of every model. Like a fake service, it takes time and may fail."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from random import Random
from typing import Any

import msgspec

from quiesce import CallError
from quiesce.contracts.messages import ToolCall
from quiesce.contracts.model import Request
from quiesce.lowlevel import dump_json

from ._application import Feature, action
from ._mishaps import Mishaps, SimulatedFailure
from ._samples import Samples

Answerer = Callable[[Request, Random], Any]
_KEPT = ("fallback", "concurrency", "requests_per_minute", "price")  # the keys that every backend has
_MOST_STEPS = 3


class Models(Feature):
    """Without an `answerer` it calls the tools that it is offered, by chance, and then says something."""

    def __init__(self, answerer: Answerer | None, samples: Samples) -> None:
        self._answerer = answerer
        self._samples = samples
        self._requests = count()
        self._ids = count()
        self._preferred: list[tuple[str, Random]] = []  # tools, each with what draws its arguments

    def sections(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`[models]`, with every backend replaced. A model that is scripted already keeps its script."""
        sections: dict[str, Any] = {}
        for name, section in (given or {"default": {}}).items():
            if isinstance(section, str) or (section.get("backend") == "scripted" and not self._answerer):
                sections[name] = section
                continue
            kept = {key: value for key, value in section.items() if key in _KEPT}
            scripted = {"backend": "scripted", "function": partial(self._reply, name)}
            sections[name] = {"price": {"input": 1, "output": 1}, **kept, **scripted}
        if not sections.keys() & {"default", "main"}:
            sections["default"] = next(iter(sections))
        return sections

    @action(0)
    async def prefer_a_tool(self, chance: Random, target: str) -> None:
        self._preferred.append((target, chance))

    async def _reply(self, name: str, request: Request) -> Any:
        chance = Random(self.story.roll("model", next(self._requests)))

        async def answer() -> Any:
            said = (self._answerer or self._improvise)(request, chance)
            if inspect.isawaitable(said):
                said = await said
            if isinstance(said, list):
                return [self._with_new_id(block) for block in said]
            return said

        mishaps = self.story.feature(Mishaps)
        assert mishaps
        try:
            return await mishaps.call(f'the model "{name}"', answer)
        except SimulatedFailure as failure:
            raise CallError(f"{type(failure).__name__}: {failure}", code="overloaded") from None

    def _with_new_id(self, block: Any) -> Any:
        if isinstance(block, ToolCall):
            return msgspec.structs.replace(block, id=f"call_{next(self._ids)}")
        return block

    def _improvise(self, request: Request, chance: Random) -> Any:
        tools = {tool.name: tool for tool in request.tools}
        for name in tools:
            self.story.offer("prefer_a_tool", name)
        for name, own_chance in self._preferred:
            if name in tools:
                self._preferred.remove((name, own_chance))
                return [ToolCall("", name, self._samples.of(tools[name].input_schema, own_chance))]
        if tools and _steps_taken(request) < _MOST_STEPS and chance.random() < 0.7:
            names = chance.choices(list(tools), k=chance.choice([1, 1, 2]))
            return [ToolCall("", name, self._samples.of(tools[name].input_schema, chance)) for name in names]
        if request.output_schema is not None:
            return dump_json(self._samples.of(request.output_schema, chance)).decode()
        return f"Reply {chance.randrange(1000)}"


def _steps_taken(request: Request) -> int:
    """Since the last thing that the user said."""
    steps = 0
    for message in reversed(request.messages):
        if message.role == "user" and message.text:
            break
        steps += message.role == "assistant"
    return steps
