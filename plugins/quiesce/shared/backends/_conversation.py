"""A conversation as providers accept it: roles take turns, and each call has a unique id and one result.

A session's log cannot be edited, so one block that a provider refuses would end the session for good. Each is mended
from what comes before it alone, so that a longer conversation starts with the same bytes.
"""

from collections.abc import Callable
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from quiesce.contracts.messages import Block, Message, Text, ToolCall, ToolResult

from ._names import wire_name

T = TypeVar("T")

Answered = list[tuple[ToolCall, ToolResult]]
_Waiting = list[tuple[str, ToolCall]]  # each call's own id, and the call as it was sent

_REMEMBERED = 256
_NO_RESULT = "interrupted: no result was recorded for this call, so its outcome is unknown"


class _Start(NamedTuple):
    """The start of a conversation, converted."""

    sent: list[Any]
    ids: set[str]
    waiting: _Waiting


class Conversations(Generic[T]):
    """Converts only what a request adds to its conversation's last one.

    `assistant` gets the blocks of a run of the model's messages, whose calls have valid names and ids, and returns
    nothing if none can be sent. `user` gets each of those calls with its result, and then the user's other blocks.
    """

    def __init__(
        self,
        assistant: Callable[[list[Block]], list[T]],
        user: Callable[[Answered, list[Block]], list[T]],
        longest_id: int = 64,
    ) -> None:
        self._assistant = assistant
        self._user = user
        self._longest_id = longest_id
        # By how each starts: the messages converted and the one after, and what they became.
        self._known: dict[int, tuple[list[Message], _Start]] = {}

    def convert(self, messages: list[Message]) -> list[T]:
        """The list is the caller's, but its items are shared: never edit one."""
        key = hash(msgspec.json.encode(messages[:3]))  # the reply in it tells apart those with one prompt
        nothing = _Start([], set(), [])
        known, start = self._known.pop(key, ([], nothing))
        if messages[: len(known)] != known:
            known = []
            start = nothing
        done = max(len(known) - 1, 0)
        stable = next((at for at in range(len(messages) - 1, done, -1) if self._opens_a_run(messages, at)), done)
        start = self._extend(start, messages[done:stable])
        if stable:
            self._known[key] = messages[: stable + 1], start
            if len(self._known) > _REMEMBERED:
                del self._known[next(iter(self._known))]
        whole = self._extend(start, messages[stable:])
        if whole.waiting or not whole.sent:
            whole.sent.extend(self._user(*_answers([], whole.waiting)))
        return whole.sent

    def _is_sent(self, message: Message) -> bool:
        return message.role == "user" or bool(message.calls or self._assistant(message.content))

    def _opens_a_run(self, messages: list[Message], at: int) -> bool:
        """Whether nothing from here on can merge with what comes before."""
        before = messages[at - 1]
        return messages[at].role == "user" and before.role == "assistant" and self._is_sent(before)

    def _extend(self, start: _Start, messages: list[Message]) -> _Start:
        sent = [*start.sent]
        ids = start.ids
        waiting = start.waiting
        for role, run in groupby(filter(self._is_sent, messages), key=lambda message: message.role):
            blocks = [block for message in run for block in message.content]
            if role == "user":
                sent += self._user(*_answers(blocks, waiting))
                waiting = []
                continue
            ids = {*ids} if ids is start.ids else ids
            waiting = []
            for at, block in enumerate(blocks):
                if isinstance(block, ToolCall):
                    blocks[at] = call = self._renamed(block, ids)
                    waiting.append((block.id, call))
            sent += self._assistant(blocks)
        return _Start(sent, ids, waiting)

    def _renamed(self, call: ToolCall, ids: set[str]) -> ToolCall:
        id = wire_name(call.id, self._longest_id)
        while id in ids:  # some providers number their calls from zero in each reply
            id = wire_name(f"{id}_{len(ids)}", self._longest_id)
        ids.add(id)
        return ToolCall(id, wire_name(call.name), call.arguments)


def _answers(blocks: list[Block], waiting: _Waiting) -> tuple[Answered, list[Block]]:
    results: dict[str, ToolResult] = {}
    rest: list[Block] = []
    for block in blocks:
        if not isinstance(block, ToolResult):
            rest.append(block)
        elif id := next((call.id for own, call in waiting if own == block.call_id and call.id not in results), None):
            results[id] = block
        else:
            rest += [Text("[the result of an earlier tool call]"), *block.parts]
    unknown = ToolResult("", _NO_RESULT, is_error=True)
    return [(call, results.get(call.id, unknown)) for _, call in waiting], rest
