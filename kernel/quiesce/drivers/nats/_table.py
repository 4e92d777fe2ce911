"""What one process knows of the wakes and leases in the stream."""

import heapq
import math
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from ..._storage._ledger import PLAIN, Lane
from .. import Wake
from .._fairness import Due, Woken
from ._client import Headers
from ._stream import Message

LINGER = 20  # seconds for which the stream keeps a release, for the other workers to read
FOREVER = 50 * 365 * 86400.0
_LANE = "Quiesce-Lane"


def lane_headers(lane: Lane | None) -> Headers:
    if lane:
        return {_LANE: f"{lane.priority}/{lane.scope}"}
    return {}


def _lane_of(headers: Headers) -> Lane | None:
    priority, found, scope = headers.get(_LANE, "").partition("/")
    if found:
        return Lane(int(priority), scope)
    return None


class Hold(msgspec.Struct, omit_defaults=True):
    """A lease if it has a `ttl`, or else a release."""

    ttl: float | None = None
    token: int = 0  # by default, the message's own sequence
    cleared: int = 0  # wakes up to this sequence are dealt with
    wake: Wake | None = None
    woken: list[str] = []  # a renewal replaces the messages before it, so it repeats their wakes
    lane: Lane | None = None  # of its wake


class _Wake(NamedTuple):
    due: float
    sequence: int
    idle: bool = False


class Entry:
    __slots__ = ("cleared", "lane", "last_wake", "sequence", "token", "until", "wakes")

    def __init__(self) -> None:
        self.wakes: dict[str, _Wake] = {}
        self.sequence = 0  # of the last message on the lease subject
        self.token = 0  # of the lease, if there is one
        self.until = 0.0  # when the lease runs out, or the stream drops the release
        self.cleared = 0
        self.last_wake = 0  # the sequence of the last message on the wake subject
        self.lane = PLAIN

    def is_free(self, now: float) -> bool:
        return not self.token or self.until <= now

    def expected(self, now: float) -> int:
        if self.token or now < self.until:
            return self.sequence
        return 0

    def wake(self, handler: str, woken: _Wake) -> None:
        old = self.wakes.get(handler)
        if old:
            woken = _Wake(min(old.due, woken.due), max(old.sequence, woken.sequence), old.idle and woken.idle)
        self.wakes[handler] = woken

    def hold(self, hold: Hold, sequence: int, at: float) -> None:
        if sequence <= self.sequence:
            return
        self.sequence = sequence
        self.cleared = max(self.cleared, hold.cleared)
        self.wakes = {handler: woken for handler, woken in self.wakes.items() if woken.sequence > self.cleared}
        self.lane = hold.lane or self.lane
        if hold.ttl is not None:
            self.token = hold.token or sequence
            self.until = at + hold.ttl
            for handler in hold.woken:
                self.wakes.setdefault(handler, _Wake(at, self.token))
        else:
            self.token = 0
            self.until = at + (FOREVER if hold.wake else LINGER)
            if hold.wake:
                self.wake(hold.wake.handler, _Wake(at + hold.wake.delay, sequence, hold.wake.idle))


_decode_hold = msgspec.json.Decoder(Hold).decode


class Table:
    def __init__(self) -> None:
        self.ready = Woken()
        self._entries: dict[str, Entry] = {}
        self._woken: dict[str, Entry] = {}
        self._later: list[tuple[float, str]] = []  # a heap of when to look at a session again

    def __getitem__(self, session: str) -> Entry:
        return self._entries.get(session) or self._entries.setdefault(session, Entry())

    def clear(self) -> None:
        self._entries = {}
        self._woken = {}
        self._later = []
        self.ready.clear()

    def forget(self, session: str) -> None:
        self._entries.pop(session, None)
        self._woken.pop(session, None)

    def tidy(self, now: float) -> None:
        """Forget the sessions that are at rest, and what the queues hold of the past."""
        self._entries = {s: e for s, e in self._entries.items() if e.wakes or e.token or e.until > now}
        self._later = []
        self.ready.clear()
        for session in list(self._woken):
            self.index(session, now)

    def apply(self, session: str, kind: str, message: Message, at: float) -> None:
        entry = self[session]
        if kind == "lease":
            entry.hold(_decode_hold(message.data), message.sequence, at)
            return
        entry.last_wake = max(entry.last_wake, message.sequence)
        if message.sequence > entry.cleared:
            lane = _lane_of(message.headers)
            if lane:  # what is urgent hurries all that is before it in its session
                entry.lane = max(lane, entry.lane) if entry.wakes else lane
            entry.wake(message.data.decode(), _Wake(at, message.sequence))

    def index(self, session: str, now: float) -> None:
        """Call it after a session has changed, or has been picked and not leased."""
        entry = self[session]
        if not entry.wakes:
            self._woken.pop(session, None)
            return
        self._woken[session] = entry
        for handler, wake in entry.wakes.items():
            ready_at = max(wake.due, entry.until if entry.token else 0.0)
            if ready_at > now:
                heapq.heappush(self._later, (ready_at, session))
            else:
                self.ready.add(session, handler, entry.lane, (wake.due, wake.sequence))

    def pick(self, handlers: Collection[str], free: int, most: int, now: float) -> list[str]:
        def waits(session: str, handler: str, due: Due) -> bool:
            entry = self._woken.get(session)
            if not (entry and entry.is_free(now)):
                return False
            wake = entry.wakes.get(handler)
            return wake is not None and wake.due == due[0]

        due = set()
        while self._later and self._later[0][0] <= now:
            due.add(heapq.heappop(self._later)[1])
        for session in due & self._woken.keys():
            self.index(session, now)
        return self.ready.pick(handlers, free, most, waits)

    def first_due(self, handlers: Collection[str], now: float) -> float:
        """When the first wake for these handlers is pending. One that is not idle always is."""
        first = math.inf
        for entry in self._woken.values():
            for handler, wake in entry.wakes.items():
                if handler in handlers and (first := min(first, wake.due if wake.idle else now)) <= now:
                    return first
        return first
