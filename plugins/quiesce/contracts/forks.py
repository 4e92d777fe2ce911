"""A turn of an agent's that goes on from a step of another."""

import msgspec

from quiesce import LogEntry
from quiesce.lowlevel import PastEffect

from .messages import Message

__all__ = ["FORKED", "FORK_OPTION", "FROM_RECORD", "Fork", "ForkPoint"]

FORK_OPTION = "fork"  # the key of `turn.options` that holds a Fork
FORKED = "forked"  # the kind of log entry that holds a ForkPoint. The entries before it are the original's.
FROM_RECORD = "from_record"  # the kind that holds the id of a call which the original's result has answered


class ForkPoint(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a turn left its original. `effects` are what that made from there on."""

    session: str
    turn: int
    step: int
    effects: list[PastEffect] = []
    earlier: list[int] = []  # which of the calls before the step were effects, counted from 0
    inside: list[tuple[int, PastEffect]] = []  # what their programs and subagents made, each with that call's place
    corrected: list[str] = []  # the ids of the calls whose results were replaced


class Fork(msgspec.Struct, frozen=True, omit_defaults=True):
    point: ForkPoint
    log: list[LogEntry]  # the original's, up to the step
    prompt: Message
    retells: str = ""  # the original's id, if it was the retry of a failed turn that the session also holds
