"""What a caller sees of a turn."""

from typing import Any

import msgspec

from ._records import TurnRecord, Usage

# How a notice starts that holds all that an attempt has shown. It has the form of an output of no turn.
RECAPPED = b'{"type":"output","turn":"","kind":"recap","data":'


class Started(msgspec.Struct, frozen=True, tag="started"):
    """An attempt has begun. If it is not the first, discard the output of the earlier ones."""

    turn: str
    attempt: int


class Output(msgspec.Struct, frozen=True, tag="output"):
    """Live output, such as text. It is not stored, and may belong to an attempt that never commits."""

    turn: str
    kind: str
    data: Any


class Committed(msgspec.Struct, frozen=True, tag="committed"):
    """The turn has ended, and all that it staged is stored. `result` is what its handler returned."""

    turn: str
    session: str
    result: Any
    usage: list[Usage]


class Waiting(msgspec.Struct, frozen=True, tag="waiting"):
    """The turn, or one ahead of it in the session, is parked until one of these keys is set."""

    turn: str
    session: str
    keys: list[str]


class Failed(msgspec.Struct, frozen=True, tag="failed"):
    """The turn was cancelled, or became a dead letter."""

    turn: str
    session: str
    error: str
    cancelled: bool
    usage: list[Usage]


Ending = Committed | Waiting | Failed
Update = Started | Output | Ending


def ending_of(session: str, turn: TurnRecord) -> Committed | Failed:
    if turn.status == "committed":
        return Committed(turn.id, session, turn.result, turn.usage)
    return Failed(turn.id, session, turn.error or "", turn.status == "cancelled", turn.usage)
