"""A message that one scope sent to another's session. A ledger may hold it as a failed turn of that session."""

import re

from .._values._event import Event
from .._values._records import TurnRecord

_FOREIGN = re.compile(r'session ".*" does not belong to the scope "(.*)"', re.DOTALL)


def foreign(name: str, scope: str | None) -> str:
    return f'session "{name}" does not belong to the scope "{scope}"'


def without_stray(turn: TurnRecord) -> TurnRecord:
    """Such a turn keeps its number, and nothing of its sender's. Its dead letter has the rest."""
    refusal = _FOREIGN.fullmatch(turn.error) if turn.error else None
    if refusal is None or refusal[1] == turn.scope:
        return turn
    return TurnRecord(
        id=f"refused-{turn.position}",
        number=turn.number,
        handler=turn.handler,
        event=Event("message", None, time=turn.time),
        status=turn.status,
        time=turn.time,
        scope=turn.scope,
        error="another scope's message was refused",
        position=turn.position,
    )
