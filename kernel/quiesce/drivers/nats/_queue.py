"""Wakes and leases. Each worker reads them from the stream into a table, and takes a session by compare-and-swap.

A session has three subjects: `wake`, which commits append to; `lease`; and `timer.at`, a message schedule with which
the server holds a distant wake, so that waiting sessions cost the workers nothing. A table that is out of date can
only lose a swap or lease a session that has no work. A stream with `max_bytes` can have no schedules, so there a
distant wake stays in the table like a near one.

A commit that claims a session stores no wake. It stores a lease that names the wake, so nothing is left to purge.
"""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import anyio
import msgspec

from ..._storage._ledger import PLAIN, Lane
from ..._values._errors import LedgerError
from .. import Conflict, Lease, Wake
from ._group import Write
from ._names import Names, token, untoken
from ._stream import EXPECT, EXPECT_ON, ROLLUP, Message, Mismatch, Outgoing, Stream, seconds
from ._sweeper import Sweeper
from ._table import FOREVER, LINGER, Entry, Hold, Table
from ._writer import Writer

_DISTANT = 10.0
# Sessions leased at a time. It is small while there are rivals, so that workers which wake together each get some.
_SMALL_ROUND = 16
_LARGE_ROUND = 256


class Bid(NamedTuple):
    """A lease that is to be stored with a commit."""

    session: str
    hold: Hold
    message: Outgoing
    expected: int  # the last sequence on its subject


class Queue:
    def __init__(self, stream: Stream, names: Names, sweeper: Sweeper, writer: Writer) -> None:
        self._stream = stream
        self._names = names
        self._sweeper = sweeper
        self._writer = writer
        self._table = Table()
        self._wanted: Collection[str] = ()
        self._without_wake: set[int] = set()  # the tokens of the leases that came of bids
        self._round = _SMALL_ROUND
        self._position = 0
        self._looked = self._tidied = -FOREVER
        self._skew = 0.0  # this process's clock, less the server's
        self._lock = anyio.Lock(fast_acquire=True)

    async def take(self, handlers: Collection[str], limit: int, ttl: float) -> list[Lease]:
        self._wanted = set(handlers)
        leases: list[Lease] = []
        tried: dict[str, int] = {}
        try:
            while len(leases) < limit:
                await self._catch_up()
                most = min(self._round, limit - len(leases))
                sessions = self._table.pick(self._wanted, limit - len(leases), most, anyio.current_time())
                taken = {lease.session for lease in leases}
                won = await self._lease_each([s for s in sessions if s not in taken], ttl, tried, leases)
                if won < len(sessions):
                    self._round = _SMALL_ROUND
                if won == len(sessions) == self._round:
                    self._round = min(2 * self._round, _LARGE_ROUND)
                if won == len(sessions) < most:
                    break
        except LedgerError:
            if not leases:
                raise
        return leases

    async def _lease_each(self, sessions: list[str], ttl: float, tried: dict[str, int], leases: list[Lease]) -> int:
        """Add to `leases`, even if it then raises, and say how many."""

        async def attempt(session: str) -> bool:
            lease = None
            try:
                if tried.pop(session, None) == self._table[session].sequence:
                    await self._reread(session)  # a swap that was lost to nothing in the stream: the table is wrong
                else:
                    tried[session] = self._table[session].sequence
                    lease = await self._lease(session, ttl)
            finally:
                if lease:
                    leases.append(lease)
                else:
                    self._table.ready.let_go(session)
                    self._table.index(session, anyio.current_time())
            return lease is not None

        return sum(await _each([attempt(session) for session in sessions]))

    async def claim(self, session: str, ttl: float) -> Lease | None:
        await self._reread(session)
        return await self._lease(session, ttl)

    def bid(self, session: str, handlers: list[str], lane: Lane | None, ttl: float) -> Bid | None:
        """None unless the session is at rest, as far as this process knows."""
        entry = self._table[session]
        if entry.token or entry.wakes:
            return None
        hold = Hold(ttl, woken=handlers, lane=lane)
        message = Outgoing(self._subject(session, "lease"), msgspec.json.encode(hold), {})
        return Bid(session, hold, message, entry.expected(anyio.current_time()))

    def note_won(self, bid: Bid, sequence: int) -> Lease:
        now = anyio.current_time()
        self._table[bid.session].hold(bid.hold, sequence, now)
        self._table.index(bid.session, now)
        self._table.ready.hold(bid.session, bid.hold.lane or PLAIN)
        self._without_wake.add(sequence)
        return Lease(bid.session, sequence)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        def renewal(entry: Entry) -> Hold:
            return Hold(ttl, entry.token, entry.cleared, woken=list(entry.wakes))

        def is_new(lease: Lease) -> bool:
            entry = self._table[lease.session]
            return entry.token == entry.sequence == lease.token and entry.until > anyio.current_time() + ttl * 7 / 8

        leases = [lease for lease in leases if not is_new(lease)]  # most will have ended before the next time
        kept = await _each([self._change(lease, renewal) for lease in leases])
        return [lease for lease, held in zip(leases, kept, strict=True) if not held]

    async def release(self, lease: Lease, wake: Wake | None) -> None:
        def ending(entry: Entry) -> Hold:
            return Hold(cleared=lease.token, wake=wake, lane=entry.lane if wake and entry.lane != PLAIN else None)

        self._table.ready.let_go(lease.session)
        was_woken = lease.token not in self._without_wake
        self._without_wake.discard(lease.token)
        if wake and wake.idle and wake.delay > _DISTANT and self._stream.has_schedules:
            await self._schedule(lease, wake)
            wake = None
        if await self._change(lease, ending) and (was_woken or self._table[lease.session].last_wake):
            # The server looks at every message up to the bound, and behind a backlog the lease is far past the wakes.
            last_wake = self._table[lease.session].last_wake if self._position >= lease.token else 0
            self._sweeper.remove(self._subject(lease.session, ">"), 0, min(last_wake or lease.token, lease.token))

    async def pending(self, handlers: Collection[str]) -> bool:
        await self._catch_up()
        now = anyio.current_time()
        return self._table.first_due(handlers, now) <= now

    def quiet_for(self, longest: float) -> float:
        """For how long only a new wake could give this worker a session. Any lease may run out meanwhile."""
        now = anyio.current_time()
        return min(self._table.first_due(self._wanted, now) - now, longest)

    def _subject(self, session: str, kind: str) -> str:
        return f"{self._names.queue}.{token(session)}.{kind}"

    async def _lease(self, session: str, ttl: float) -> Lease | None:
        entry = self._table[session]
        if not entry.is_free(anyio.current_time()):
            return None
        taken_over = bool(entry.token)
        sequence = await self._swap(session, entry, Hold(ttl))
        if sequence:
            return Lease(session, sequence, taken_over)
        return None

    async def _change(self, lease: Lease, make: Callable[[Entry], Hold]) -> bool:
        """Renew or end a lease. False if it has been lost."""
        while True:
            entry = self._table[lease.session]
            known = entry.sequence
            if entry.token == lease.token and await self._swap(lease.session, entry, make(entry)):
                return True
            if self._table[lease.session].sequence <= known:  # or it crossed with this worker's own renewal or release
                await self._reread(lease.session)
            if self._table[lease.session].token != lease.token:
                return False

    async def _swap(self, session: str, entry: Entry, hold: Hold) -> int | None:
        subject = self._subject(session, "lease")
        headers: dict[str, str] = {}
        is_new = hold.ttl is not None and not hold.token
        if not is_new:
            headers |= ROLLUP
        if hold.ttl is None and not hold.wake:
            headers["Nats-TTL"] = str(LINGER)
        message = Outgoing(subject, msgspec.json.encode(hold), headers)
        guards = {subject: entry.expected(anyio.current_time())}
        try:
            write = Write([[message]], guards, gated=False, rivalry="leases" if is_new else None)
            sequence = (await self._writer.write(write))[subject]
        except Conflict:
            return None
        entry = self._table[session]
        entry.hold(hold, sequence, anyio.current_time())
        self._table.index(session, anyio.current_time())
        return sequence

    async def _schedule(self, lease: Lease, wake: Wake) -> None:
        due = datetime.fromtimestamp(anyio.current_time() - self._skew + min(wake.delay, FOREVER), UTC)
        while (entry := self._table[lease.session]).token == lease.token:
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
            if started - self._looked > LINGER * 0.8:  # releases may have come and gone unseen
                self._position = 0
                self._looked = -FOREVER
            messages = await self._stream.read(f"{self._names.queue}.*.*", self._position)
            if not self._position:
                self._table.clear()
            self._apply(messages, self._looked)
            self._position = messages[-1].sequence if messages else self._position
            self._looked = started

    async def _reread(self, session: str) -> None:
        await self._tidy()
        known = self._table[session].sequence
        messages = await self._stream.read(self._subject(session, "*"))
        if self._table[session].sequence == known:  # or else the table has learnt something newer meanwhile
            self._table.forget(session)
        self._apply(messages, -FOREVER)

    async def _tidy(self) -> None:
        """Now and then, compare clocks with the server."""
        if anyio.current_time() - self._tidied > LINGER:
            stamp = (await self._stream.info())["ts"]
            now = self._tidied = anyio.current_time()
            self._skew = now - seconds(stamp)
            self._table.tidy(now)

    def _apply(self, messages: list[Message], not_before: float) -> None:
        now = anyio.current_time()
        changed: dict[str, None] = {}
        for message in messages:
            _, name, kind = message.subject.rsplit(".", 2)
            if kind == "lease" and message.sequence <= self._table[untoken(name)].sequence:
                continue  # most are this worker's own
            session = untoken(name)
            self._table.apply(session, kind, message, max(not_before, min(message.time + self._skew, now)))
            changed[session] = None
        for session in changed:
            self._table.index(session, now)


async def _each(operations: list[Coroutine[Any, Any, bool]]) -> list[bool]:
    """Together, so that they share a batch. None is left running if one fails."""
    outcomes = await asyncio.gather(*operations, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return [bool(outcome) for outcome in outcomes]
