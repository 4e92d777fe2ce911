"""Keeps one turn that kills a guest again and again from using up the retries of the others in it.

Which of the calls in flight was at fault is not known. So turns that have twice been in a crash with others use the
guest one at a time. The rest go on beside them, and are at worst tried again.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context

_CRASHES = 2
_LONGEST_HOLD = 30.0  # the turn that has the guest may be waiting for a child that is in the queue
_REMEMBERED = 10_000

TurnKey = tuple[str, str]  # its session and its id


class _Hold:
    def __init__(self, turn: TurnKey) -> None:
        self.turn = turn
        self.calls = 0
        self.ended = asyncio.Event()
        self._lapse = asyncio.get_running_loop().call_later(_LONGEST_HOLD, self.ended.set, context=Context())

    def leave(self) -> None:
        self.calls -= 1
        if not self.calls:
            self._lapse.cancel()
            self.ended.set()


class Suspects:
    def __init__(self) -> None:
        self._crashes: dict[TurnKey, list[set[TurnKey]]] = {}  # of each turn, as all the turns that they hit
        self._hold: _Hold | None = None

    def note_crash(self, turn: TurnKey, victims: set[TurnKey]) -> None:
        """`victims` is one set for the process that has ended. Each of its calls adds its turn here."""
        if turn not in victims:
            victims.add(turn)
            self._crashes.setdefault(turn, []).append(victims)
        if len(self._crashes) > _REMEMBERED:
            del self._crashes[next(iter(self._crashes))]

    def includes(self, turn: TurnKey) -> bool:
        return sum(len(victims) > 1 for victims in self._crashes.get(turn, ())) >= _CRASHES

    @asynccontextmanager
    async def one_at_a_time(self, turn: TurnKey) -> AsyncIterator[None]:
        """The calls of one turn share a hold, since its handler may call its own plugin's tools."""
        while self._hold and self._hold.turn != turn and not self._hold.ended.is_set():
            await self._hold.ended.wait()
        if self._hold is None or self._hold.ended.is_set():
            self._hold = _Hold(turn)
        hold = self._hold
        hold.calls += 1
        try:
            yield
        finally:
            hold.leave()
