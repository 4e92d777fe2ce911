"""What a plugin has made of recent sessions' logs, kept so that a turn reads only what is new."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Generic, TypeVar

from quiesce import Turn, TurnRecord

__all__ = ["Reading", "Readings"]

_CACHED_BYTES = 32 << 20


@dataclass
class Reading:
    """How far a session's log has been read. A subclass holds what it said."""

    position: int = 0  # of the last turn read
    number: int = 0
    first: int = 0  # the position of the first turn read
    size: int = 1024  # of what is kept, as JSON

    def note_read(self, record: TurnRecord) -> None:
        self.first = self.first or record.position
        self.position = record.position
        self.number = record.number

    async def turns_since(self, turn: Turn) -> list[TurnRecord] | None:
        """None if the session is no longer the one that was read."""
        if self.first:  # retention removes the oldest turns, and what they said must then be forgotten
            oldest = await turn.history(after=self.first - 1, limit=1)
            if [record.position for record in oldest] != [self.first]:
                return None
        # Positions are never used again, so a session that was deleted and begun afresh shows here as turn 1.
        records = await turn.history(after=self.position)
        if [record.number for record in records] != [*range(self.number + 1, turn.number)]:
            return None
        if turn.number <= self.number:  # a replay of an earlier turn
            return None
        return records


R = TypeVar("R", bound=Reading)


class Readings(Generic[R]):
    """The least recently used go first."""

    def __init__(self) -> None:
        self._by_session: OrderedDict[str, R] = OrderedDict()
        self._bytes = 0

    def take(self, session: str) -> R | None:
        reading = self._by_session.pop(session, None)
        if reading:
            self._bytes -= reading.size
        return reading

    def keep(self, session: str, reading: R) -> None:
        self.take(session)
        self._by_session[session] = reading
        self._bytes += reading.size
        while self._bytes > _CACHED_BYTES and len(self._by_session) > 1:
            self.take(next(iter(self._by_session)))
