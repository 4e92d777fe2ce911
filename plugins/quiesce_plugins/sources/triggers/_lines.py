"""While a model judges an event, those after it that are for the same session stand in line behind it."""

import msgspec

from quiesce import Event, Turn
from quiesce.contracts.keys import segment

from ._entry import Entry

LINES = "triggers/lines"


class Place(msgspec.Struct, omit_defaults=True):
    """An event that may go on, or else the session of the judge that is still deciding."""

    entry: Entry | None = None
    event: Event | None = None
    judge: str | None = None


class Line:
    def __init__(self, turn: Turn, session: str) -> None:
        self._state = turn.state
        self._key = f"{LINES}/{segment(session)}"

    async def _ends(self) -> tuple[int, int]:
        ends: tuple[int, int] = await self._state.get(self._key, (0, 0), type=tuple[int, int])
        return ends

    async def is_empty(self) -> bool:
        return await self._ends() == (0, 0)

    async def join(self, place: Place) -> int:
        first, end = await self._ends()
        self._state.put(f"{self._key}/{end}", place)
        self._state.put(self._key, (first, end + 1))
        return end

    async def decide(self, number: int, judge: str, place: Place) -> bool:
        """False if the judge's place has been given up."""
        held = await self._state.get(f"{self._key}/{number}", type=Place)
        is_kept = held is not None and held.judge == judge
        if is_kept:
            self._state.put(f"{self._key}/{number}", place)
        return is_kept

    async def first(self) -> Place | None:
        first, end = await self._ends()
        return await self._state.get(f"{self._key}/{first}", Place(), type=Place) if first < end else None

    async def drop_first(self) -> None:
        first, end = await self._ends()
        self._state.delete(f"{self._key}/{first}")
        if first + 1 < end:
            self._state.put(self._key, (first + 1, end))
        else:
            self._state.delete(self._key)
