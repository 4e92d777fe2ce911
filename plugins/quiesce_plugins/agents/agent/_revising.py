"""Taking a conversation back to before one of its turns. The log keeps what was said; a compaction says what stands."""

import msgspec

from quiesce import InvalidInput, Turn, TurnRecord
from quiesce.contracts.compaction import COMPACTION, Compaction
from quiesce.contracts.messages import Message
from quiesce.shared.prompts import Revision, is_revision

from ._history import messages_before

_LARGEST = 4 << 20  # of one entry of the log


async def rewind(turn: Turn, revision: Revision) -> tuple[list[Message], int]:
    """The conversation as the replaced turn found it, and that turn's position."""
    before = None
    was_replaced = False
    while records := await turn.history(before=before, limit=32, reverse=True):
        for record in records:
            if record.id == revision.replaces:
                return await messages_before(turn, record), record.position
            was_replaced |= _replaces(record) == revision.replaces
        before = records[-1].position
    if before and was_replaced:  # retention has removed that turn, and so all that came before it
        return [], before
    raise InvalidInput(f'this session has no turn "{revision.replaces}" to go back to')


def _replaces(record: TurnRecord) -> str | None:
    if not (record.log and is_revision(record.event.data)):
        return None
    replaced: str | None = record.event.data.get("replaces")
    return replaced


def log_rewind(turn: Turn, messages: list[Message]) -> None:
    """Attachments can make it too large for one entry. Each further one puts its part in front of the others."""
    end = len(messages)
    size = 0
    for at in reversed(range(len(messages))):
        size += (more := len(msgspec.json.encode(messages[at])))
        if size > _LARGEST and at + 1 < end:
            turn.log(COMPACTION, Compaction(messages[at + 1 : end], len(messages) - end))
            end = at + 1
            size = more
    turn.log(COMPACTION, Compaction(messages[:end], len(messages) - end))
