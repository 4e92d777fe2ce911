"""A session's conversation, read from its log. Recent ones are cached, so a turn reads only what is new."""

from collections import OrderedDict
from dataclasses import dataclass, field

import msgspec

from quiesce import Turn, TurnRecord
from quiesce.contracts.compaction import COMPACTION
from quiesce.contracts.messages import Message
from quiesce.shared.conversation import extend, retellings
from quiesce.shared.prompts import is_revision

_CACHED_BYTES = 32 << 20  # as JSON
_FIRST_PAGE = 16


@dataclass
class _History:
    position: int = 0  # of the last turn read
    number: int = 0
    first: int = 0  # the position of the first turn read
    messages: list[Message] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)
    size: int = 1024
    is_whole: bool = True  # False while its messages may follow others, which were not read
    since: float | None = None  # when the first turn that was read ended, unless it is the session's first

    def add(self, record: TurnRecord, *, compactions: bool = True) -> None:
        self.size += len(msgspec.json.encode(record.log))
        self.is_whole |= extend(self.messages, record.log, compactions=compactions, retracted=True)
        if compactions and any(entry.kind == COMPACTION for entry in record.log):
            self.size = 1024 + len(msgspec.json.encode(self.messages))
        if record.status == "failed":
            self.failed.add(record.id)
        self.first = self.first or record.position
        self.position = record.position
        self.number = record.number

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


class Histories:
    def __init__(self) -> None:
        self._cached: OrderedDict[str, _History] = OrderedDict()
        self._bytes = 0

    async def load(self, turn: Turn) -> list[Message]:
        history = self._take(turn.session)
        if turn.number == 1:
            return []
        if history is None or not await _extend(history, turn):
            history, records = await _read_back(turn)
            if any(record.id == turn.id for record in records):
                return history.messages  # it holds for this turn alone
        self._take(turn.session)
        self._cached[turn.session] = history
        self._bytes += history.size
        while self._bytes > _CACHED_BYTES and len(self._cached) > 1:
            self._take(next(iter(self._cached)))
        return list(history.messages)

    def _take(self, session: str) -> _History | None:
        history = self._cached.pop(session, None)
        if history:
            self._bytes -= history.size
        return history


async def _extend(history: _History, turn: Turn) -> bool:
    """Add the new turns. False if the session is no longer the one that was cached, or a turn in it is told again."""
    if turn.number - history.number > 4 * _FIRST_PAGE:  # other workers have had it, and may have compacted it
        return False
    if history.first:  # retention removes the oldest turns, and what they said must then be forgotten
        oldest = await turn.history(after=history.first - 1, limit=1)
        if [record.position for record in oldest] != [history.first]:
            return False
    # Positions are never used again, so a session that was deleted and begun afresh shows here as turn 1.
    for record in await turn.history(after=history.position):
        if record.number != history.number + 1 or history.may_be_retold_by(record):
            return False
        history.add(record)
    return turn.number == history.number + 1 and not history.may_be_retold_by(turn)
