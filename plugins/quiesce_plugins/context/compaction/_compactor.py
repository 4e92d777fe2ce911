"""Deciding what of a conversation to keep."""

from collections.abc import Awaitable, Callable
from typing import Annotated

import msgspec

from quiesce import Turn
from quiesce.contracts.compaction import Cause, Compaction, Evictor
from quiesce.contracts.context import MODEL
from quiesce.contracts.messages import Block, Image, Message, Text, ToolCall, ToolResult
from quiesce.contracts.model import Request
from quiesce.contracts.names import READ_RESULT, model_call
from quiesce.contracts.tools import Pager
from quiesce.shared.read_ahead import was_read_ahead

from ._size import BYTES_A_TOKEN, Gauge, clip, size_of
from ._summary import summarise

_Budget = Annotated[int, msgspec.Meta(ge=1000)]

# Shares of the room that the instructions and the tools leave. A compaction costs the provider's cache, so it frees
# enough for many steps.
_FULL = 0.9
_ENOUGH = 0.6
_RECENT = 0.3
_SUMMARY = 0.15
_PROMPT = 0.15
_SHORT = 300  # characters of a result that a handle would hardly shorten
_SUMMARY_START = "Summary of the conversation so far:\n"


class Limits(msgspec.Struct):
    budget: _Budget = 150_000  # tokens
    budgets: dict[str, _Budget] = {}  # by the name in [models]
    keep: Annotated[int, msgspec.Meta(ge=1)] = 8  # messages
    model: str | None = None


class StagedCompactor:
    def __init__(self, limits: Limits, pager: Pager | None, evictors: list[Evictor]) -> None:
        self._limits = limits
        self._pager = pager
        self._evictors = evictors
        self._gauge = Gauge()

    async def compact(self, turn: Turn, request: Request, cause: Cause, key: str) -> Compaction | None:
        messages = request.messages
        budget = self._budget(turn.context[MODEL])
        fixed, size = self._gauge.measure(turn.session, request)
        if not messages or (cause == "budget" and size <= _room(budget, fixed) * _FULL):
            return None
        # The documents that this turn is about must stay, so they count with the instructions and the tools.
        prompt = next(filter(_is_prompt, reversed(messages)), messages[0])
        stand_in = prompt if cause == "asked" else Message(prompt.role, [*map(_emptied, prompt.content)])
        held = size_of([prompt]) - size_of([stand_in])
        room = _room(budget, fixed + held)
        size = size - held
        if cause == "budget" and size <= room * _FULL:
            return None
        messages = [stand_in if message is prompt else message for message in messages]
        if cause == "overflow":  # the estimate was wrong, so halve what there is
            room = min(room, size * 3 // 4)
        pager = self._pager if any(tool.name == READ_RESULT for tool in request.tools) else None
        cut = _cut(messages, self._limits.keep, room * _RECENT)
        old = await self._to_handles(turn, pager, messages[:cut], messages)
        recent = messages[cut:]
        if size_of(recent) > room * _RECENT:
            recent = await self._shorten(turn, pager, recent, int(room * _RECENT))
        if old and (cause == "asked" or size_of([*old, *recent]) > room * _ENOUGH):
            old = await self._to_summary(turn, old, recent, room, key)
        after = [*old, *recent]
        if size_of(after) >= size:
            return None
        kept = next((at for at, (a, b) in enumerate(zip(after[::-1], messages[::-1], strict=False)) if a != b), 0)
        return Compaction([prompt if each == stand_in else each for each in after[: len(after) - kept]], kept)

    def _budget(self, model: str) -> int:
        return self._limits.budgets.get(model, self._limits.budget) * BYTES_A_TOKEN

    async def _to_handles(
        self, turn: Turn, pager: Pager | None, old: list[Message], whole: list[Message]
    ) -> list[Message]:
        later = [call for message in whole for call in message.calls]
        calls: dict[str, ToolCall] = {}

        async def replaced(block: Block) -> Block:
            if not isinstance(block, ToolResult) or not isinstance(text := block.content, str) or len(text) <= _SHORT:
                return block
            for evictor in self._evictors if block.call_id in calls else ():
                left = evictor.evict(calls[block.call_id], text, later)
                if left is not None:
                    return msgspec.structs.replace(block, content=left)
            return await _handle(turn, pager, block, text, 100) if pager else block

        shortened = []
        for message in old:
            shortened.append(Message(message.role, [await _by_part(block, replaced) for block in message.content]))
            calls = {call.id: call for call in message.calls}
            later = later[len(message.calls) :]
        return shortened

    async def _shorten(self, turn: Turn, pager: Pager | None, recent: list[Message], room: int) -> list[Message]:
        """The last results are too large by themselves, so each keeps only its start."""
        results = [block for message in recent for block in message.content if isinstance(block, ToolResult)]
        share = room // (1 + sum(len(result.parts) for result in results))

        async def replaced(block: Block) -> Block:
            if not isinstance(block, ToolResult) or not isinstance(text := block.content, str):
                return block
            if len(msgspec.json.encode(text)) <= max(share, _SHORT):
                return block
            if pager:
                return await _handle(turn, pager, block, text, share)
            return msgspec.structs.replace(block, content=f"{clip(text, share)}\n[cut: the rest does not fit]")

        shortened = []
        for message in recent:
            shortened.append(Message(message.role, [await _by_part(block, replaced) for block in message.content]))
        return shortened

    async def _to_summary(
        self, turn: Turn, old: list[Message], recent: list[Message], room: int, key: str
    ) -> list[Message]:
        roles = (role for role in ("summariser", "cheap") if model_call(role) in turn.mounts.tools)
        model = self._limits.model or next(roles, turn.context[MODEL])
        size = int(min(room, self._budget(model)) * _SUMMARY)
        summary = await summarise(turn, model, old, size, self._budget(model) // 2, key)
        # In the middle of a turn, what was asked stays word for word.
        prompt = [] if any(map(_is_prompt, recent)) else [message for message in old if _is_prompt(message)][-1:]
        return [
            Message("user", [Text(_SUMMARY_START + summary)]),
            *(prompt if size_of(prompt) <= room * _PROMPT else []),
        ]


async def _by_part(block: Block, replaced: Callable[[Block], Awaitable[Block]]) -> Block:
    """Each text of a result that has reads with it is shortened as a result is. Only its own is known by the call."""
    if not isinstance(block, ToolResult) or not any(map(was_read_ahead, block.parts)):
        return await replaced(block)
    parts: list[Text | Image] = []
    for at, part in enumerate(block.parts):
        if isinstance(part, Image):
            parts.append(part)
            continue
        is_own = at == 0 and not was_read_ahead(part)
        result = await replaced(ToolResult(block.call_id if is_own else "", part.text))
        assert isinstance(result, ToolResult)
        parts += result.parts
    return msgspec.structs.replace(block, content=parts)


async def _handle(turn: Turn, pager: Pager, result: ToolResult, text: str, shown: int) -> ToolResult:
    stored = f"Stored as {await pager.store(turn, text, text)}, for read_result. It starts:\n{clip(text, shown)}"
    return msgspec.structs.replace(result, content=stored)


def _room(budget: int, fixed: int) -> int:
    return max(budget - fixed, budget // 10)


def _emptied(block: Block) -> Block:
    return msgspec.structs.replace(block, data="") if isinstance(block, Image) and block.is_document else block


def _is_result(message: Message) -> bool:
    return any(isinstance(block, ToolResult) for block in message.content)


def _is_prompt(message: Message) -> bool:
    return message.role == "user" and not _is_result(message) and not message.text.startswith(_SUMMARY_START)


def _cut(messages: list[Message], keep: int, room: float) -> int:
    """Where the recent messages start: `keep` of them if they fit, and never between a call and its result."""
    cuts = [at for at, message in enumerate(messages) if not _is_result(message)] or [0]
    first = max((at for at in cuts if at <= len(messages) - keep), default=0)
    return next((at for at in cuts if at >= first and size_of(messages[at:]) <= room), cuts[-1])
