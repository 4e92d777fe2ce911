"""A session's conversation, read from its log. Recent ones are cached, so a turn reads only what is new."""

from collections import OrderedDict
from dataclasses import dataclass, field

from quiesce import Turn, TurnRecord, convert
from quiesce.contracts.compaction import COMPACTION, Compaction
from quiesce.contracts.messages import MESSAGE, Message

_CACHED_SESSIONS = 256


@dataclass
class _History:
    position: int = 0  # of the last turn read
    number: int = 0
    messages: list[Message] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)

    def add(self, record: TurnRecord, *, compactions: bool = True) -> None:
        for entry in record.log:
            if entry.kind == MESSAGE:
                self.messages.append(convert(entry.data, Message))
            elif entry.kind == COMPACTION and compactions:
                self.messages = convert(entry.data, Compaction).apply(self.messages)
        if record.status == "failed":
            self.failed.add(record.id)
        self.position, self.number = record.position, record.number


def _read(records: list[TurnRecord], turn: str) -> _History:
    """A dead letter that is retried says the same things again. So its earlier telling is left out, and so are the
    compactions that were made while that telling stood."""
    history, awaited = _History(), set[str]()
    final = {record.id: record.position for record in records} | {turn: -1}
    for record in records:
        if final[record.id] != record.position and record.status == "failed":
            awaited.add(record.id)
        else:
            awaited.discard(record.id)
            history.add(record, compactions=not awaited)
    return history


class Histories:
    def __init__(self) -> None:
        self._cached: OrderedDict[str, _History] = OrderedDict()

    async def load(self, turn: Turn) -> list[Message]:
        history = self._cached.pop(turn.session, None)
        if turn.number == 1:
            return []
        if history is None or not await _extend(history, turn):
            history = _read(records := await turn.history(), turn.id)
            if any(record.id == turn.id for record in records):
                return history.messages  # it holds for this turn alone
        self._cached[turn.session] = history
        if len(self._cached) > _CACHED_SESSIONS:
            self._cached.popitem(last=False)
        return list(history.messages)


async def _extend(history: _History, turn: Turn) -> bool:
    """Add the new turns. False if the session is no longer the one that was cached, or a turn in it is told again."""
    # Positions are never used again, so a session that was deleted and begun afresh shows here as turn 1.
    for record in await turn.history(after=history.position):
        if record.number != history.number + 1 or record.id in history.failed:
            return False
        history.add(record)
    return turn.number == history.number + 1 and turn.id not in history.failed
