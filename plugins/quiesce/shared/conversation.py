"""Rebuilding a conversation from a session's log: which turns stand, and what each of them adds."""

import math
from collections.abc import Iterable, Sequence

from quiesce import InvalidInput, LogEntry, TurnRecord, convert
from quiesce.contracts.compaction import COMPACTION, Compaction
from quiesce.contracts.messages import MESSAGE, Aside, Message
from quiesce.contracts.prefetch import READ_AHEAD, Read

from .read_ahead import with_reads
from .refusals import LEFT_OUT, LeftOut

__all__ = ["Edits", "extend", "logged_message", "messages_in", "retellings"]


def logged_message(entry: LogEntry) -> Message | None:
    """None for an entry of another kind, or a plugin's own entry of the same kind."""
    if entry.kind != MESSAGE or not isinstance(entry.data, dict):
        return None
    try:
        message: Message = convert(entry.data, Aside if "aside" in entry.data else Message)
    except InvalidInput:
        return None
    return message


def messages_in(log: Iterable[LogEntry]) -> list[Message]:
    """All that was said, whether or not a model is still sent it."""
    return [Message(message.role, message.content) for message in map(logged_message, log) if message]


def extend(messages: list[Message], log: Iterable[LogEntry], *, compactions: bool, retracted: bool) -> bool:
    """Add a turn to what a model is sent. Without `retracted`, a reply that was taken back is left out.

    Returns whether a compaction stood for all before the messages, so that no earlier turn need be read.
    """
    is_whole = False
    for entry in log:
        message = logged_message(entry)
        if isinstance(message, Aside) and message.aside == "retract" and not retracted:
            del messages[-1:]
        elif isinstance(message, Aside):
            messages.append(Message(message.role, message.content))
        elif message:
            messages.append(message)
        elif entry.kind == LEFT_OUT:
            messages[:] = convert(entry.data, LeftOut).apply(messages)
        elif entry.kind == READ_AHEAD and messages:
            messages[-1] = with_reads(messages[-1], convert(entry.data, list[Read]))
        elif entry.kind == COMPACTION and compactions:
            compaction = convert(entry.data, Compaction)
            is_whole |= compaction.kept <= len(messages)
            messages[:] = compaction.apply(messages)
    return is_whole


def retellings(records: Sequence[TurnRecord], running: str) -> dict[int, float]:
    """A dead letter that is retried says the same things again, so its earlier telling is to be left out.

    Gives the position of each such telling, with that of the next. The `running` turn comes after all.
    """
    next_telling: dict[str, float] = {running: math.inf}
    found = {}
    for record in reversed(records):
        if record.status == "failed" and record.id in next_telling:
            found[record.position] = next_telling[record.id]
        next_telling[record.id] = record.position
    return found


class Edits:
    """An edit drops the turn that it replaces, and all up to itself. Give this each turn, newest first."""

    def __init__(self) -> None:
        self._dropping_until: str | None = None

    def has_dropped(self, turn: str) -> bool:
        """Whether it lies between an edit and the turn that this replaces, so that what it says does not matter."""
        return self._dropping_until not in (None, turn)

    def stands(self, turn: str, replaces: str | None) -> bool:
        """`replaces` is the earlier turn, if this one is an edit."""
        if self.has_dropped(turn):
            return False
        is_replaced = self._dropping_until == turn
        self._dropping_until = replaces
        return not is_replaced
