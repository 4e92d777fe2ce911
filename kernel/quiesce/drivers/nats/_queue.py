"""Wakes and leases. Each worker reads them from the stream into a table, and takes a session by compare-and-swap.

A session has three subjects: `wake`, which commits append to; `lease`; and `timer.at`, a message schedule with which
the server holds a distant wake, so that waiting sessions cost the workers nothing. A table that is out of date can
only lose a swap or lease a session that has no work. A stream with `max_bytes` can have no schedules, so there a
distant wake stays in the table like a near one.
"""

import asyncio
import heapq
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import anyio
import msgspec

from ..._values._errors import LedgerError
from .. import Conflict, Lease, Wake
from ._group import Write
from ._names import Names, token, untoken
from ._stream import EXPECT, EXPECT_ON, ROLLUP, Message, Mismatch, Outgoing, Stream, seconds
from ._sweeper import Sweeper
from ._writer import Writer

_LINGER = 20  # seconds for which the stream keeps a release, for the other workers to read
_DISTANT = 10.0
_ROUND = 16  # sessions leased at a time, so that workers which wake together each get some
_FOREVER = 50 * 365 * 86400.0


class _Hold(msgspec.Struct, omit_defaults=True):
    """A lease if it has a `ttl`, or else a release."""

    ttl: float | None = None
    token: int = 0  # by default, the message's own sequence
    cleared: int = 0  # wakes up to this sequence are dealt with
    wake: Wake | None = None
    woken: list[str] = []  # a renewal replaces the messages before it, so it repeats their wakes


class _Woken(NamedTuple):
    due: float
    sequence: int
    idle: bool = False


class _Entry:
    __slots__ = ("cleared", "sequence", "token", "until", "wakes")

    def __init__(self) -> None:
        self.wakes: dict[str, _Woken] = {}
        self.sequence = 0  # of the last message on the lease subject
        self.token = 0  # of the lease, if there is one
        self.until = 0.0  # when the lease runs out, or the stream drops the release
        self.cleared = 0

    def is_free(self, now: float) -> bool:
        return not self.token or self.until <= now

    def expected(self, now: float) -> int:
        return self.sequence if self.token or now < self.until else 0

    def wake(self, handler: str, woken: _Woken) -> None:
        if old := self.wakes.get(handler):
            woken = _Woken(min(old.due, woken.due), max(old.sequence, woken.sequence), old.idle and woken.idle)
        self.wakes[handler] = woken

    def hold(self, hold: _Hold, sequence: int, at: float) -> None:
        if sequence <= self.sequence:
            return
        self.sequence, self.cleared = sequence, max(self.cleared, hold.cleared)
        self.wakes = {handler: woken for handler, woken in self.wakes.items() if woken.sequence > self.cleared}
        if hold.ttl is not None:
            self.token, self.until = hold.token or sequence, at + hold.ttl
            for handler in hold.woken:
                self.wakes.setdefault(handler, _Woken(at, self.token))
        else:
            self.token, self.until = 0, at + (_FOREVER if hold.wake else _LINGER)
            if hold.wake:
                self.wake(hold.wake.handler, _Woken(at + hold.wake.delay, sequence, hold.wake.idle))


_decode_hold = msgspec.json.Decoder(_Hold).decode


class Queue:
    def __init__(self, stream: Stream, names: Names, sweeper: Sweeper, writer: Writer) -> None:
        self._writer = writer
        self._stream = stream
        self._names = names
        self._sweeper = sweeper
        self._entries: dict[str, _Entry] = {}
        self._woken: dict[str, _Entry] = {}
        self._position = 0
        self._looked = self._tidied = -_FOREVER
        self._skew = 0.0  # this process's clock, less the server's
        self._lock = anyio.Lock(fast_acquire=True)

    async def take(self, handlers: Collection[str], limit: int, ttl: float) -> list[Lease]:
        wanted, leases, tried = set(handlers), list[Lease](), dict[str, int]()
        try:
            while len(leases) < limit:
                await self._catch_up()
                now, taken = anyio.current_time(), {lease.session for lease in leases}
                due = [
                    (woken, session)
                    for session, entry in self._woken.items()
                    if entry.is_free(now) and session not in taken
                    for handler, woken in entry.wakes.items()
                    if woken.due <= now and handler in wanted
                ]
                sessions = list(dict.fromkeys(s for _, s in heapq.nsmallest(min(_ROUND, limit - len(leases)), due)))
                # A swap that was lost to nothing in the stream shows that the table is wrong.
                if wrong := [s for s in sessions if tried.get(s) == self._entries[s].sequence]:
                    for session in wrong:
                        del tried[session]
                        await self._reread(session)
                    continue
                tried.update((session, self._entries[session].sequence) for session in sessions)
                outcomes = await asyncio.gather(*(self._lease(s, ttl) for s in sessions), return_exceptions=True)
                won = [outcome for outcome in outcomes if isinstance(outcome, Lease)]
                leases += won
                for outcome in outcomes:
                    if isinstance(outcome, BaseException):
                        raise outcome
                if len(won) == len(due):
                    break
        except LedgerError:
            if not leases:
                raise
        return leases

    async def claim(self, session: str, ttl: float) -> Lease | None:
        await self._reread(session)
        return await self._lease(session, ttl) if self._entry(session).is_free(anyio.current_time()) else None

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        def renewal(entry: _Entry) -> _Hold:
            return _Hold(ttl, entry.token, entry.cleared, woken=list(entry.wakes))

        kept = await asyncio.gather(*(self._change(lease, renewal) for lease in leases), return_exceptions=True)
        for outcome in kept:
            if isinstance(outcome, BaseException):
                raise outcome
        return [lease for lease, held in zip(leases, kept, strict=True) if not held]

    async def release(self, lease: Lease, wake: Wake | None) -> None:
        if wake and wake.idle and wake.delay > _DISTANT and self._stream.has_schedules:
            await self._schedule(lease, wake)
            wake = None
        if await self._change(lease, lambda _: _Hold(cleared=lease.token, wake=wake)):
            self._sweeper.remove(self._subject(lease.session, ">"), 0, lease.token)

    async def pending(self, handlers: Collection[str]) -> bool:
        await self._catch_up()
        now = anyio.current_time()
        return any(
            handler in handlers and (not woken.idle or woken.due <= now)
            for entry in self._woken.values()
            for handler, woken in entry.wakes.items()
        )

    def _subject(self, session: str, kind: str) -> str:
        return f"{self._names.queue}.{token(session)}.{kind}"

    def _entry(self, session: str) -> _Entry:
        return self._entries.get(session) or self._entries.setdefault(session, _Entry())

    async def _lease(self, session: str, ttl: float) -> Lease | None:
        entry = self._entry(session)
        if not entry.is_free(anyio.current_time()):
            return None
        taken_over = bool(entry.token)
        sequence = await self._swap(session, entry, _Hold(ttl))
        return Lease(session, sequence, taken_over) if sequence else None

    async def _change(self, lease: Lease, make: Callable[[_Entry], _Hold]) -> bool:
        """Renew or end a lease. False if it has been lost."""
        entry = self._entry(lease.session)
        while entry.token != lease.token or not await self._swap(lease.session, entry, make(entry)):
            await self._reread(lease.session)
            if (entry := self._entry(lease.session)).token != lease.token:
                return False
        return True

    async def _swap(self, session: str, entry: _Entry, hold: _Hold) -> int | None:
        subject, headers = self._subject(session, "lease"), dict[str, str]()
        is_new = hold.ttl is not None and not hold.token
        if not is_new:
            headers |= ROLLUP
        if hold.ttl is None and not hold.wake:
            headers["Nats-TTL"] = str(_LINGER)
        message, guards = (
            Outgoing(subject, msgspec.json.encode(hold), headers),
            {subject: entry.expected(anyio.current_time())},
        )
        try:
            write = Write([[message]], guards, gated=False, rivalry="leases" if is_new else None)
            sequence = (await self._writer.write(write))[subject]
        except Conflict:
            return None
        entry = self._entry(session)
        entry.hold(hold, sequence, anyio.current_time())
        self._index(session, entry)
        return sequence

    async def _schedule(self, lease: Lease, wake: Wake) -> None:
        due = datetime.fromtimestamp(anyio.current_time() - self._skew + min(wake.delay, _FOREVER), UTC)
        while (entry := self._entry(lease.session)).token == lease.token:
            headers = {
                "Nats-Schedule": f"@at {due:%Y-%m-%dT%H:%M:%S.%fZ}",
                "Nats-Schedule-Target": self._names.wake(lease.session),
                EXPECT: str(entry.sequence),
                EXPECT_ON: self._subject(lease.session, "lease"),
            }
            try:
                timer = self._subject(lease.session, "timer.at")
                await self._stream.write([Outgoing(timer, wake.handler.encode(), headers)])
                return
            except Mismatch:
                await self._reread(lease.session)

    async def _catch_up(self) -> None:
        async with self._lock:
            await self._tidy()
            started = anyio.current_time()
            if started - self._looked > _LINGER / 2:  # releases may have come and gone unseen
                self._position, self._looked = 0, -_FOREVER
            messages = await self._stream.read(f"{self._names.queue}.*.*", self._position)
            if not self._position:
                self._entries, self._woken = {}, {}
            for message in messages:
                self._apply(message, self._looked)
                self._position = message.sequence
            self._looked = started

    async def _reread(self, session: str) -> None:
        await self._tidy()
        known = self._entry(session).sequence
        messages = await self._stream.read(self._subject(session, "*"))
        if self._entry(session).sequence == known:  # or else the table has learnt something newer meanwhile
            self._entries[session] = _Entry()
            self._woken.pop(session, None)
        for message in messages:
            self._apply(message, -_FOREVER)

    async def _tidy(self) -> None:
        """Now and then, compare clocks with the server and forget the sessions that are at rest."""
        if anyio.current_time() - self._tidied > _LINGER:
            stamp = (await self._stream.info())["ts"]
            now = self._tidied = anyio.current_time()
            self._skew = now - seconds(stamp)
            self._entries = {s: e for s, e in self._entries.items() if e.wakes or e.token or e.until > now}

    def _apply(self, message: Message, not_before: float) -> None:
        _, name, kind = message.subject.rsplit(".", 2)
        entry = self._entry(session := untoken(name))
        at = max(not_before, min(message.time + self._skew, anyio.current_time()))
        if kind == "lease":
            entry.hold(_decode_hold(message.data), message.sequence, at)
        elif message.sequence > entry.cleared:
            entry.wake(message.data.decode(), _Woken(at, message.sequence))
        self._index(session, entry)

    def _index(self, session: str, entry: _Entry) -> None:
        if entry.wakes:
            self._woken[session] = entry
        else:
            self._woken.pop(session, None)
