"""What the two ends tell each other, as JSON."""

from typing import Any

import msgspec

from .._values._records import NULL
from ._faults import Fault


class Opening(msgspec.Struct, omit_defaults=True):
    """All that the code may ask of its turn without awaiting."""

    id: str
    session: str
    scope: str | None
    number: int
    handler: str
    context: dict[str, Any]
    options: dict[str, Any]
    event: msgspec.Raw
    idempotency_key: str
    seed: str  # of its ids
    answers_seen: int = 0  # by the code that has handed the turn on to this
    first_number: int = 0  # of its steps
    times: dict[str, float] = {}  # that earlier attempts read, by the branch and the count of each reading
    versions: dict[str, int] = {}  # that they followed, by the id of the entry
    has_passed: bool = False  # whether they went on from here, which makes a version that they lack 0
    divergence: tuple[str, list[str]] | None = None


class Ask(msgspec.Struct, tag=True, array_like=True):
    """Begin something that has an outcome."""

    number: int
    branch: str
    line: str | None
    verb: str
    args: msgspec.Raw


class Drop(msgspec.Struct, tag=True, array_like=True):
    """Whatever asked has been cancelled."""

    number: int


class Act(msgspec.Struct, tag=True, array_like=True):
    """Do something that has no outcome, such as staging a write."""

    branch: str
    verb: str
    args: msgspec.Raw


class Round(msgspec.Struct, tag=True, array_like=True):
    """What the code did until it blocked."""

    moves: list[Ask | Drop | Act]
    answers_seen: int
    is_resting: bool  # only an answer could wake it


class Answer(msgspec.Struct, omit_defaults=True):
    number: int
    value: msgspec.Raw = NULL
    error: list[Fault] = []
    is_cancelled: bool = False
    has_passed: bool = False


decode_opening = msgspec.json.Decoder(Opening).decode
decode_answer = msgspec.json.Decoder(Answer).decode
decode_report = msgspec.json.Decoder(Round | Act).decode  # an act that comes alone is in no order, as output is
