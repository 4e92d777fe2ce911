"""An agent with `prefetch = true`, whose tools read a stock, change it, and stage notes."""

from collections import Counter
from collections.abc import Mapping
from random import Random
from typing import Any

from quiesce import Tool, Turn
from quiesce.contracts.context import READING_AHEAD
from quiesce.contracts.messages import Text, ToolCall, ToolResult
from quiesce.contracts.model import Request
from quiesce.shared.read_ahead import split_reads

from .._application import action
from .._samples import Samples
from .._simulated_models import Models
from ._jobs import SCOPES, Part, Program

_ITEMS = ("bolt", "nut")
_NOTES = "notes-of-reads-ahead"
_ROUTINE = [("list_items", ""), *(("count_item", item) for item in _ITEMS), ("note_item", "nut"), ("restock", "bolt")]
_ROUTINE += [("count_item", "bolt")]


class Prefetching(Part):
    needs = ("agent", "models", "scripted", "catalogue", "prefetch")

    def __init__(self) -> None:
        self._models = Models(self._answer, Samples())
        self.helpers = [self._models]
        self._stock = Counter[str]()  # it only grows
        self._sessions = 0

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        models = config.setdefault("models", {})
        models["clerk"] = self._models.sections({"clerk": {"price": {"input": 0, "output": 0}}})["clerk"]
        tools = [*dict(_ROUTINE)]
        config.setdefault("agents", {})["clerk"] = {"model": "clerk", "tools": tools, "prefetch": True}

    def mounts(self, program: Program) -> list[Any]:
        async def list_items(turn: Turn, args: Mapping[str, Any]) -> Any:
            return {"items": _ITEMS, f"shelf_of_{turn.scope}": {"first": _ITEMS[0]}}

        async def count_item(turn: Turn, args: Mapping[str, Any]) -> int:
            return self._stock[args["item"]]

        async def note_item(turn: Turn, args: Mapping[str, Any]) -> None:
            if turn.context.get(READING_AHEAD):
                turn.state.add(_NOTES)
            else:
                turn.state.add("notes")

        async def restock(turn: Turn, args: Mapping[str, Any]) -> int:
            if turn.context.get(READING_AHEAD):
                self.story.fail("reads only", "an effect was run ahead of the model")
            self._stock[args["item"]] += 1
            return self._stock[args["item"]]

        schema = {"type": "object", "properties": {"item": {"type": "string"}}}
        reads = [
            Tool(run.__name__, run, "", "none", input_schema=schema) for run in (list_items, count_item, note_item)
        ]
        return [*reads, Tool("restock", restock, "", "idempotent", input_schema=schema)]

    def _answer(self, request: Request, chance: Random) -> Any:
        """It follows its routine, and leaves out each read that it has been given since its last effect."""
        since = max(at for at, message in enumerate(request.messages) if message.role == "user" and message.text)
        done = 0
        given: set[tuple[str, str]] = set()
        at_least = 0
        for reply, results in zip(request.messages[since + 1 :: 2], request.messages[since + 2 :: 2], strict=False):
            [call] = reply.calls
            [result] = [block for block in results.content if isinstance(block, ToolResult)]
            done = _ROUTINE.index((call.name, call.arguments.get("item", "")), done) + 1
            [own], reads = split_reads(result)
            if call.name == "restock":
                given.clear()
                at_least = int(own.text) if isinstance(own, Text) and not result.is_error else 0
            for read in reads:
                self.story.reach("read ahead", read.name)
                given.add((read.name, read.arguments.get("item", "")))
                if (read.name, read.arguments.get("item")) == ("count_item", "bolt") and int(read.text) < at_least:
                    self.story.fail("fresh", f"a count of {read.text} was given after a restock to {at_least}")
        for name, item in _ROUTINE[done:]:
            if (name, item) not in given:
                return [ToolCall("", name, {"item": item} if item else {})]
        return "Counted."

    @action(4)
    async def take_stock(self, chance: Random, target: str) -> None:
        scope = chance.choice(SCOPES)
        self._sessions += 1
        session = f"{scope}-stock-{self._sessions}"
        self.story.tell(f'the clerk is asked to take stock, in session "{session}"')
        await self.story.kernel.send("agent:clerk", "Take stock", session=session, scope=scope)

    def excuses(self, session: str | None, error: str) -> bool:
        return "-stock-" in (session or "") and 'the model "clerk"' in error

    async def finish(self) -> None:
        if await self.story.kernel.get(_NOTES):
            self.story.fail("reads only", "a write that was staged ahead of the model has been committed")
        learnt = repr(await self.story.kernel.scan("prefetch"))
        for scope in SCOPES:
            if scope in learnt:
                self.story.fail("shapes only", f'what prefetching has learnt names the scope "{scope}"')
