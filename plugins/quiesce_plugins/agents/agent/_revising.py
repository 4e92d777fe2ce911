"""Taking a conversation back to before one of its turns. The log keeps what was said; a compaction says what stands."""

import msgspec

from quiesce import InvalidInput, Turn, TurnRecord, convert
from quiesce.contracts.compaction import COMPACTION, Compaction
from quiesce.contracts.messages import MESSAGE, Message
from quiesce.contracts.prompts import Revision

_LARGEST = 4 << 20  # of one entry of the log


async def rewind(turn: Turn, revision: Revision) -> tuple[list[Message], int]:
    """The conversation as the replaced turn found it, and that turn's position."""
    before = None
    while records := await turn.history(before=before, limit=32, reverse=True):
        for record in records:
            if record.id == revision.replaces:
                return await _messages_before(turn, record), record.position
        before = records[-1].position
    raise InvalidInput(f'this session has no turn "{revision.replaces}" to go back to')


async def _messages_before(turn: Turn, replaced: TurnRecord) -> list[Message]:
    records, messages = await turn.history(before=replaced.position), list[Message]()
    last = {record.id: record.position for record in (*records, replaced)}  # a dead letter may have been retried
    for entry in (entry for record in records if last[record.id] == record.position for entry in record.log):
        if entry.kind == MESSAGE:
            messages.append(convert(entry.data, Message))
        elif entry.kind == COMPACTION:
            messages = convert(entry.data, Compaction).apply(messages)
    return messages


def log_rewind(turn: Turn, messages: list[Message]) -> None:
    """Attachments can make it too large for one entry. Each further one puts its part in front of the others."""
    end, size = len(messages), 0
    for at in reversed(range(len(messages))):
        size += (more := len(msgspec.json.encode(messages[at])))
        if size > _LARGEST and at + 1 < end:
            turn.log(COMPACTION, Compaction(messages[at + 1 : end], len(messages) - end))
            end, size = at + 1, more
    turn.log(COMPACTION, Compaction(messages[:end], len(messages) - end))
