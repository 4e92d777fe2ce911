"""Which woken sessions a worker takes next. The bundled drivers share this.

A higher priority goes first. Within one, the scope that holds the fewest of the worker's slots does, and within a scope
the session that has been due longest. No scope takes the last eighth of the slots, so another finds one free.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Collection

from .._storage._ledger import PLAIN, Lane

Due = tuple[float, int]  # since when, and a number that orders equal times
_KEPT_FREE = 8
_FEWEST_TO_SHARE = 16  # with fewer slots, keeping one free would cost too much


class Woken:
    """It is never told what has ceased to wait. `pick` asks about each session as it comes up."""

    def __init__(self) -> None:
        self._queues: dict[tuple[Lane, str], list[tuple[Due, str]]] = {}  # heaps, by lane and handler
        self._held: dict[str, str] = {}  # the scope of each session that this worker has
        self._served: dict[str, int] = {}  # by scope, when it last got a slot
        self._clock = itertools.count(1)

    def add(self, session: str, handler: str, lane: Lane, due: Due) -> None:
        heapq.heappush(self._queues.setdefault((lane, handler), []), (due, session))

    def clear(self) -> None:
        self._queues.clear()

    def hold(self, session: str, lane: Lane = PLAIN) -> None:
        """Count a session that the worker took without `pick`."""
        self._held[session] = lane.scope

    def let_go(self, session: str) -> None:
        """For each session that was picked, once the worker does not have it."""
        self._held.pop(session, None)

    def pick(
        self, handlers: Collection[str], free: int, most: int, waits: Callable[[str, str, Due], bool]
    ) -> list[str]:
        """Up to `most` sessions for a worker with `free` slots."""
        held = Counter(self._held.values())
        slots = free + len(self._held)
        share = slots - slots // _KEPT_FREE if slots >= _FEWEST_TO_SHARE else slots
        lanes: dict[Lane, list[str]] = {}
        for lane, handler in self._queues:
            if handler in handlers:
                lanes.setdefault(lane, []).append(handler)

        def rank(lane: Lane) -> tuple[int, int, int, Lane]:
            return -lane.priority, held[lane.scope], self._served.get(lane.scope, 0), lane

        order = sorted(map(rank, lanes))
        picked: dict[str, None] = {}
        while order and len(picked) < most:
            ranked = heapq.heappop(order)
            lane = ranked[-1]
            is_limited = lane.scope != PLAIN.scope or lane.priority < 0
            if ranked != rank(lane):  # its scope has got a slot through another lane
                heapq.heappush(order, rank(lane))
            elif not (is_limited and held[lane.scope] >= share) and (
                session := self._next(lane, lanes[lane], picked, waits)
            ):
                picked[session] = None
                self._held[session] = lane.scope
                held[lane.scope] += 1
                self._served[lane.scope] = next(self._clock)
                heapq.heappush(order, rank(lane))
        if len(self._served) > 2 * len(self._queues) + 64:
            self._served = {lane.scope: self._served.get(lane.scope, 0) for lane, _ in self._queues}
        return list(picked)

    def _next(
        self, lane: Lane, handlers: list[str], picked: Collection[str], waits: Callable[[str, str, Due], bool]
    ) -> str | None:
        while handlers:
            handler = min(handlers, key=lambda name: self._queues[lane, name][0])
            queue = self._queues[lane, handler]
            due, session = heapq.heappop(queue)
            if not queue:
                del self._queues[lane, handler]
                handlers.remove(handler)
            if session not in picked and waits(session, handler, due):
                return session
        return None
