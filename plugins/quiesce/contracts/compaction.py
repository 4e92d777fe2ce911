"""Keeping a conversation within a model's context. The log keeps everything; a `Compaction` says what is sent."""

from collections.abc import Sequence
from typing import Literal, Protocol

import msgspec

from quiesce import Turn

from .messages import Message, ToolCall
from .model import Request

__all__ = ["COMPACTION", "Cause", "Compaction", "Compactor", "Evictor"]

COMPACTION = "compaction"  # the kind of log entry that holds a Compaction

Cause = Literal["budget", "overflow", "asked"]


class Compaction(msgspec.Struct, frozen=True):
    """From here on, `head` stands for all the messages so far but the last `kept`."""

    head: list[Message]
    kept: int

    def apply(self, messages: list[Message]) -> list[Message]:
        return [*self.head, *messages[max(len(messages) - self.kept, 0) :]]


class Compactor(Protocol):
    async def compact(self, turn: Turn, request: Request, cause: Cause, key: str) -> Compaction | None:
        """None if the request is within its budget, or can get no smaller. `key` starts the keys of any calls."""


class Evictor(Protocol):
    """Provide one to say what stays of a tool's old results, which otherwise become handles."""

    def evict(self, call: ToolCall, result: str, later: Sequence[ToolCall]) -> str | None:
        """What to keep of a result, given the calls made since. None if the tool is not this one's."""
