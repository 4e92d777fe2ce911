"""Each change to the buckets and their queues is one transaction, which touches a few keys however many wait."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from quiesce import Kernel, Transaction
from quiesce.contracts.keys import segment
from quiesce.contracts.limits import Spending

from ._bucket import Bucket, Claim
from ._limit import Limit

BUCKETS = "limits/buckets/"
BUSY = "limits/busy/"  # the buckets that someone waits for
_CALLED_AT_ONCE = 32


class Ticket(msgspec.Struct):
    """Where a claim stands in a queue."""

    bucket: str
    number: int
    since: float


class Held(NamedTuple):
    bucket: str
    since: float
    ahead: int | None = None  # if it has only now begun to wait


def bucket_name(limit: Limit, key: str) -> str:
    return f"{segment(limit.name)}/{segment(key)}" if limit.key else segment(limit.name)


def call_key(ticket: str) -> str:
    """The key that a held turn is parked on. It holds the time since which the claim has waited."""
    return f"limits/called/{ticket}"


def _ticket_key(ticket: str) -> str:
    return f"limits/tickets/{ticket}"


def _place_key(bucket: str, number: int) -> str:
    return f"limits/queues/{bucket}/{number}"


class Queues:
    """The buckets as one run of a transaction sees them."""

    def __init__(self, kernel: Kernel, keys: Transaction, limits: Mapping[str, Limit]) -> None:
        self.called: list[str] = []
        self.look_again: dict[str, float] = {}  # by bucket, in how many seconds its queue may move by itself
        self._kernel, self._keys, self._limits, self._now = kernel, keys, limits, kernel.clock()
        self._buckets: dict[str, Bucket] = {}
        self._as_read: dict[str, tuple[bytes, bool]] = {}

    async def bucket(self, name: str, limit: Limit | None = None) -> Bucket | None:
        if name not in self._buckets:
            found: Bucket | None = await self._keys.get(BUCKETS + name, type=Bucket)
            self._as_read[name] = _summary(found)
            if (found := found or (Bucket(limit) if limit else None)) is None:
                return None
            self._buckets[name] = found
            found.limit = self._limits.get(found.limit.name, found.limit)  # the config may have changed
            found.pass_time(self._now)
        return self._buckets[name]

    async def take(self, id: str, worker: str, claim: Claim, wanted: Mapping[str, Limit]) -> Held | None:
        """Take a permit of every bucket, or else of none, and queue at the first that has no room."""
        buckets = {name: bucket for name, limit in wanted.items() if (bucket := await self.bucket(name, limit))}
        if any(id in bucket.permits for bucket in buckets.values()):  # an earlier try landed after all
            return None
        if ticket := await self._keys.get(_ticket_key(claim.ticket), type=Ticket):
            if ticket.bucket in buckets:
                return Held(ticket.bucket, ticket.since)
            self._keys.delete(_ticket_key(claim.ticket))
        if (since := await self._keys.get(call_key(claim.ticket))) is not None:
            self._keys.delete(call_key(claim.ticket))
        was_called = {name for name, bucket in buckets.items() if bucket.called.pop(claim.ticket, None)}
        passed: list[Bucket] = []
        for name, bucket in buckets.items():
            if newcomer := name not in was_called:
                await self._call_next(name, bucket)
            if (newcomer and bucket.queued) or not bucket.has_room(claim, behind_called=newcomer):
                for earlier in passed:  # it keeps its place in these, or it could go back and forth for ever
                    earlier.called[claim.ticket] = claim
                return self._enqueue(name, bucket, claim, since, at_front=not newcomer)
            passed.append(bucket)
        for bucket in passed:
            bucket.grant(id, claim, worker, self._now)
        return None

    def _enqueue(self, name: str, bucket: Bucket, claim: Claim, since: float | None, *, at_front: bool) -> Held:
        if at_front:
            number = bucket.first = bucket.first - 1
        else:
            number, bucket.end = bucket.end, bucket.end + 1
        ticket = Ticket(name, number, self._now if since is None else since)
        self._keys.put(_place_key(name, number), claim)
        self._keys.put(_ticket_key(claim.ticket), ticket)
        return Held(name, ticket.since, number - bucket.first if since is None else None)

    async def give_back(self, names: Iterable[str], id: str, spent: Spending | None) -> None:
        for name in names:
            if bucket := await self.bucket(name):
                bucket.give_back(id, spent, self._now)

    async def tidy(self, name: str, lost: Iterable[str], late: Iterable[str]) -> None:
        """Take back `lost` permits, stop keeping the places of `late` tickets, and forget the turns that have ended."""
        if (bucket := await self.bucket(name)) is None:
            return
        for id in lost:
            bucket.give_back(id, None, self._now)
        for claim in [bucket.called[ticket] for ticket in late if ticket in bucket.called]:
            if not await self._is_unfinished(claim):
                del bucket.called[claim.ticket]
                self._keys.delete(call_key(claim.ticket))
            elif await self._keys.get(_ticket_key(claim.ticket)) is None:  # or it queues at another bucket
                claim.lapsed = True

    async def save(self) -> None:
        for name, bucket in self._buckets.items():
            await self._call_next(name, bucket)
            (before, was_busy), (now, is_busy) = self._as_read[name], _summary(None if bucket.is_empty else bucket)
            if now != before:
                self._set(BUCKETS + name, msgspec.Raw(now) if now else None)
            if is_busy != was_busy:
                self._set(BUSY + name, is_busy or None)

    def _set(self, key: str, value: object) -> None:
        if value is None:
            self._keys.delete(key)
        else:
            self._keys.put(key, value)

    async def _call_next(self, name: str, bucket: Bucket) -> None:
        for _ in range(_CALLED_AT_ONCE):
            if not bucket.queued:
                bucket.first = bucket.end = 0
                return
            claim: Claim | None = await self._keys.get(_place_key(name, bucket.first), type=Claim)
            if claim and not bucket.has_room(claim, behind_called=True):
                if (change := bucket.next_change) is not None:
                    self.look_again[name] = change - self._now
                return
            ticket = await self._keys.get(_ticket_key(claim.ticket), type=Ticket) if claim else None
            if claim and ticket and (ticket.bucket, ticket.number) == (name, bucket.first):
                self._keys.delete(_ticket_key(claim.ticket))
                if await self._is_unfinished(claim):
                    bucket.called[claim.ticket] = claim
                    self._keys.put(call_key(claim.ticket), ticket.since)
                    self.called.append(claim.ticket)
            self._keys.delete(_place_key(name, bucket.first))
            bucket.first += 1
        self.look_again[name] = 0

    async def _is_unfinished(self, claim: Claim) -> bool:
        from quiesce.admin import session_status

        return (await session_status(self._kernel, claim.session)).turn == claim.turn


def _summary(bucket: Bucket | None) -> tuple[bytes, bool]:
    return (msgspec.json.encode(bucket), bool(bucket.queued or bucket.called)) if bucket else (b"", False)
