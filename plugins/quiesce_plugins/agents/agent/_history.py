"""A session's conversation, read from its log. Recent ones are cached, so a turn reads only what is new."""

from dataclasses import dataclass, field

import msgspec

from quiesce import Turn, TurnRecord
from quiesce.contracts.compaction import COMPACTION
from quiesce.contracts.messages import Message
from quiesce.shared.conversation import extend, retellings
from quiesce.shared.prompts import is_revision
from quiesce.shared.recent import Reading, Readings

_FIRST_PAGE = 16


@dataclass
class _History(Reading):
    messages: list[Message] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)
    is_whole: bool = True  # False while its messages may follow others, which were not read
    since: float | None = None  # when the first turn that was read ended, unless it is the session's first

    def add(self, record: TurnRecord, *, compactions: bool = True) -> None:
        self.size += len(msgspec.json.encode(record.log))
        self.is_whole |= extend(self.messages, record.log, compactions=compactions, retracted=True)
        if compactions and any(entry.kind == COMPACTION for entry in record.log):
            self.size = 1024 + len(msgspec.json.encode(self.messages))
        if record.status == "failed":
            self.failed.add(record.id)
        self.note_read(record)

    def may_be_retold_by(self, turn: Turn | TurnRecord) -> bool:
        """A dead letter's event is older than its failure, so one that failed before `since` shows by its age."""
        return turn.id in self.failed or (self.since is not None and turn.event.time <= self.since)


def _read(records: list[TurnRecord], turn: str) -> _History:
    """A dead letter that is retried says the same things again. So its earlier telling is left out, and so are the
    compactions that were made while that telling stood, but for those that carry out a user's edit."""
    history = _History()
    if records and records[0].number > 1:
        history.is_whole, history.since = False, records[0].time
    retold = retellings(records, turn)
    stood_until = 0.0
    for record in records:
        if record.position in retold:
            stood_until = max(stood_until, retold[record.position])
        else:
            history.add(record, compactions=record.position >= stood_until or is_revision(record.event.data))
    return history


async def _read_back(turn: Turn) -> tuple[_History, list[TurnRecord]]:
    """From the last compaction, with as much before it as that keeps."""
    records: list[TurnRecord] = []
    size = _FIRST_PAGE
    unread = turn.number - 1
    while unread > 2 * size:
        page = await turn.history(before=records[0].position if records else None, limit=size, reverse=True)
        if not page:
            break
        records = [*reversed(page), *records]
        size = 2 * size
        unread = records[0].number - 1
        compacted = [at for at, record in enumerate(records) if any(entry.kind == COMPACTION for entry in record.log)]
        if compacted and (history := _read(records, turn.id)).is_whole:
            sent = [turn.event.time, *(record.event.time for record in records[compacted[-1] :])]
            if min(sent) > records[0].time:
                return history, records
    records = [*await turn.history(before=records[0].position if records else None), *records]
    return _read(records, turn.id), records


async def messages_before(turn: Turn, record: TurnRecord) -> list[Message]:
    """The conversation as an earlier turn found it."""
    return _read(await turn.history(before=record.position), record.id).messages


async def messages_retold_by(turn: Turn, earlier: str) -> list[Message]:
    """The conversation without what a failed turn said, as a retry of that turn finds it."""
    return _read(await turn.history(), earlier).messages


class Histories:
    def __init__(self) -> None:
        self._cached = Readings[_History]()

    async def load(self, turn: Turn) -> list[Message]:
        history = self._cached.take(turn.session)
        if turn.number == 1:
            return []
        if history is None or not await _extend(history, turn):
            history, records = await _read_back(turn)
            if any(record.id == turn.id for record in records):
                return history.messages  # it holds for this turn alone
        self._cached.keep(turn.session, history)
        return list(history.messages)


async def _extend(history: _History, turn: Turn) -> bool:
    """Add the new turns. False if the session is no longer the one that was cached, or a turn in it is told again."""
    if turn.number - history.number > 4 * _FIRST_PAGE:  # other workers have had it, and may have compacted it
        return False
    records = await history.turns_since(turn)
    if records is None:
        return False
    for record in records:
        if history.may_be_retold_by(record):
            return False
        history.add(record)
    return not history.may_be_retold_by(turn)
