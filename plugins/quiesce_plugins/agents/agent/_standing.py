"""Who is in charge of a conversation, and what each agent was first told. It is in the log, so it follows a fork or
an edit, and goes when the session does."""

from collections.abc import Sequence

import msgspec

from quiesce import LogEntry, Turn, convert
from quiesce.contracts.agent import Briefing

STANDING = "standing"  # the kind of log entry that holds one. Each turn that uses it says it again.
_PAGE = 32


class Standing(msgspec.Struct, omit_defaults=True):
    agent: str = ""
    pinned: dict[str, Briefing] = {}  # by agent: what the prompt's prefix is made of


def last_standing(log: Sequence[LogEntry]) -> Standing | None:
    for entry in reversed(log):
        if entry.kind == STANDING:
            standing: Standing = convert(entry.data, Standing)
            return standing
    return None


async def read_standing(turn: Turn, before: int | None) -> Standing:
    limit = 1  # the last turn nearly always has it
    while turn.number > 1 and (records := await turn.history(before=before, limit=limit, reverse=True)):
        for record in records:
            standing = last_standing(record.log)
            if standing:
                return standing
        before = records[-1].position
        limit = _PAGE
    return Standing()
