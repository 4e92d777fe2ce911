"""Sharing a worker's slots, once some wake has a scope or a priority.

A worker keeps the due wakes in memory, and is sent only those that have come due since. What that misses, such as a
lease that has run out, it finds by asking for them all now and then. It picks sessions, and the server leases those
that still wait.
"""

import time
from collections.abc import Collection

from ..._storage._ledger import PLAIN, Lane
from .._fairness import Due, Woken
from ._writes import Answer, Take

_ROWS_A_SECOND = 2000  # of reading them all, which is then about a hundredth of the worker's time
_FEW = 64


class Lanes:
    def __init__(self) -> None:
        self._woken = Woken()
        self._held: set[str] = set()
        self._released: set[str] = set()  # a wake that came during the lease has been passed over
        self._read_to = 0
        self._read_all_at = 0.0

    def hold(self, session: str, lane: Lane = PLAIN) -> None:
        self._held.add(session)
        self._woken.hold(session, lane)

    def let_go(self, session: str) -> None:
        self._held.discard(session)
        self._woken.let_go(session)
        if self._read_to:
            self._released.add(session)

    def request(self, handlers: Collection[str], limit: int, ttl: float) -> Take:
        since = self._read_to
        if time.monotonic() >= self._read_all_at:
            since = 0
        released = [*self._released]
        self._released.clear()
        return Take([*handlers], limit, ttl, since, released)

    def note(self, take: Take, answer: Answer) -> None:
        self._read_to = answer.now if answer.has_lanes else 0
        if not (take.since and answer.has_lanes):
            self._woken.clear()
            self._read_all_at = 0.0
            if len(answer.due) > _FEW:
                self._read_all_at = time.monotonic() + len(answer.due) / _ROWS_A_SECOND
        for session, handler, due, token, priority, scope in answer.due:
            self._held.discard(session)  # if this worker had it, its lease has run out
            self._woken.add(session, handler, Lane(priority, scope), (due, token))

    def pick(self, handlers: Collection[str], limit: int) -> dict[str, int | None]:
        """Sessions, each with when its wake was due. They count as held until `let_go`."""
        picked: dict[str, int | None] = {}

        def waits(session: str, handler: str, due: Due) -> bool:
            if session in self._held:
                return False
            picked[session] = int(due[0])
            return True

        self._held.update(self._woken.pick(handlers, limit, limit, waits))
        return picked
