"""Each change to the buckets and their queues is one transaction, which touches a few keys however many wait."""

from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from quiesce import Kernel, Transaction
from quiesce.contracts.keys import segment
from quiesce.contracts.limits import Spending

from ._bucket import Bucket, Claim
from ._limit import Limit

if TYPE_CHECKING:
    from quiesce.admin import SessionStatus

BUCKETS = "limits/buckets/"
BUSY = "limits/busy/"  # the buckets that someone waits for
DUE = "limits/due/"  # but for those that only time can change, which are here, by that time
_CALLED_AT_ONCE = 32
_MISSES = 2  # after this many a claim keeps its places, or it could go back and forth for ever
_LONG_WAIT = 60.0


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


def due_key(time: float, bucket: str = "") -> str:
    return f"{DUE}{time:017.3f}/{bucket}"


def _ticket_key(ticket: str) -> str:
    return f"limits/tickets/{ticket}"


def _place_key(bucket: str, number: int) -> str:
    return f"limits/queues/{bucket}/{number}"


class Queues:
    """The buckets as one run of a transaction sees them."""

    def __init__(self, kernel: Kernel, keys: Transaction, limits: Mapping[str, Limit]) -> None:
        self.called: list[str] = []
        self.look_again: dict[str, float] = {}  # by bucket, in how many seconds its queue may move by itself
        self._kernel = kernel
        self._keys = keys
        self._limits = limits
        self._now = kernel.clock()
        self._buckets: dict[str, Bucket] = {}
        self._as_read: dict[str, tuple[bytes, str | None]] = {}

    async def bucket(self, name: str, limit: Limit | None = None) -> Bucket | None:
        if name not in self._buckets:
            found: Bucket | None = await self._keys.get(BUCKETS + name, type=Bucket)
            self._as_read[name] = _summary(name, found)
            found = found or (Bucket(limit) if limit else None)
            if found is None:
                return None
            self._buckets[name] = found
            found.limit = self._limits.get(found.limit.name, found.limit)  # the config may have changed
            found.pass_time(self._now)
        return self._buckets[name]

    async def take(
        self, id: str, worker: str, claim: Claim, wanted: Mapping[str, Limit], present: Container[str]
    ) -> Held | None:
        """Take a permit of every bucket, or else of none, and queue at the first that has no room.

        `present` are the tickets of the calls that this process is running or holding.
        """
        buckets = {name: bucket for name, limit in wanted.items() if (bucket := await self.bucket(name, limit))}
        if any(id in bucket.permits for bucket in buckets.values()):  # an earlier try landed after all
            return None
        ticket = await self._keys.get(_ticket_key(claim.ticket), type=Ticket)
        if ticket:
            if ticket.bucket in buckets:
                return Held(ticket.bucket, ticket.since)
            self._keys.delete(_ticket_key(claim.ticket))
        called_as = _called_as(claim, buckets.values(), present)
        since = await self._keys.get(call_key(called_as))
        if since is not None:
            self._keys.delete(call_key(called_as))
        calls = {name: bucket.called.pop(called_as) for name, bucket in buckets.items() if called_as in bucket.called}
        claim = msgspec.structs.replace(claim, misses=max((each.misses + 1 for each in calls.values()), default=0))
        # Where nested claims come, its places may not be kept. So it passes the queues, or it could miss for ever.
        passes_queues = claim.misses > _MISSES and any(bucket.has_nested for bucket in buckets.values())
        passed: list[Bucket] = []
        for name, bucket in buckets.items():
            bucket.has_nested |= claim.is_nested
            newcomer = name not in calls and not passes_queues
            if newcomer:
                await self._call_next(name, bucket)
            if (newcomer and bucket.queued) or not bucket.has_room(claim, behind_called=newcomer):
                # The caller of a nested claim in this queue may be parked, and need one of those places to come back.
                for earlier in [] if bucket.has_nested else passed:
                    # A place that is kept for a key holds back that key alone, and keeps its queue in order.
                    if earlier.limit.key or claim.misses > _MISSES:
                        earlier.called[claim.ticket] = msgspec.structs.replace(claim, waits_elsewhere=True)
                return self._enqueue(name, bucket, claim, since, at_front=not newcomer)
            passed.append(bucket)
        for bucket in passed:
            bucket.grant(id, claim, worker, self._now)
        return None

    def _enqueue(self, name: str, bucket: Bucket, claim: Claim, since: float | None, *, at_front: bool) -> Held:
        if at_front:
            number = bucket.first = bucket.first - 1
        else:
            number = bucket.end
            bucket.end = bucket.end + 1
        ticket = Ticket(name, number, self._now if since is None else since)
        self._keys.put(_place_key(name, number), claim)
        self._keys.put(_ticket_key(claim.ticket), ticket)
        return Held(name, ticket.since, number - bucket.first if since is None else None)

    async def give_back(self, names: Iterable[str], id: str, spent: Spending | None) -> None:
        for name in names:
            bucket = await self.bucket(name)
            if bucket:
                bucket.give_back(id, spent, self._now)

    async def tidy(self, name: str, lost: Iterable[str], late: Container[str]) -> None:
        """Take back `lost` permits, and stop keeping the places of `late` tickets and of those that will not come."""
        bucket = await self.bucket(name)
        if bucket is None:
            return
        for id in lost:
            bucket.give_back(id, None, self._now)
        for claim in list(bucket.called.values()):
            status = await self._status_of(claim)
            if status.turn != claim.turn:
                del bucket.called[claim.ticket]
                self._keys.delete(call_key(claim.ticket))
            elif await self._keys.get(_ticket_key(claim.ticket)) is not None:
                claim.waits_elsewhere = True
            elif claim.ticket in late:
                claim.lapsed = True
            elif status.state == "waiting" and call_key(claim.ticket) not in [wait.key for wait in status.waits]:
                claim.lapsed = True  # its turn has run again, and has been parked for something else

    async def save(self) -> None:
        for name, bucket in self._buckets.items():
            await self._call_next(name, bucket)
            bucket.due = self._due(name, bucket)
            before, old_listing = self._as_read[name]
            now, listing = _summary(name, None if bucket.is_empty else bucket)
            if now != before:
                self._set(BUCKETS + name, msgspec.Raw(now) if now else None)
            if old_listing and old_listing != listing:
                self._keys.delete(old_listing)
            if listing and listing != old_listing:
                self._keys.put(listing, True)

    def _due(self, name: str, bucket: Bucket) -> float | None:
        waits_for_time = bucket.queued and self.look_again.get(name) and not (bucket.permits or bucket.called)
        if waits_for_time and bucket.limit.per > _LONG_WAIT:
            return bucket.next_change
        return None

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
                change = bucket.next_change
                if change is not None:
                    self.look_again[name] = change - self._now
                return
            ticket = await self._keys.get(_ticket_key(claim.ticket), type=Ticket) if claim else None
            if claim and ticket and (ticket.bucket, ticket.number) == (name, bucket.first):
                self._keys.delete(_ticket_key(claim.ticket))
                if (await self._status_of(claim)).turn == claim.turn:
                    bucket.called[claim.ticket] = claim
                    self._keys.put(call_key(claim.ticket), ticket.since)
                    self.called.append(claim.ticket)
            self._keys.delete(_place_key(name, bucket.first))
            bucket.first += 1
        self.look_again[name] = 0

    async def _status_of(self, claim: Claim) -> "SessionStatus":
        from quiesce.admin import session_status

        return await session_status(self._kernel, claim.session)


async def keys_of(kernel: Kernel, name: str) -> list[str]:
    """All that the ledger holds for a bucket. Its own key comes last."""
    bucket: Bucket | None = await kernel.get(BUCKETS + name, type=Bucket)
    if bucket is None:
        return []
    places = [_place_key(name, number) for number in range(bucket.first, bucket.end)]
    keys = [*places, *map(call_key, bucket.called)]
    for place in places:
        claim = await kernel.get(place, type=Claim)
        if claim:
            keys.append(_ticket_key(claim.ticket))
    _, listing = _summary(name, bucket)
    if listing:
        keys.append(listing)
    return [*keys, BUCKETS + name]


def _called_as(claim: Claim, buckets: Iterable[Bucket], present: Container[str]) -> str:
    """A ticket follows its call's arguments, which may change when the turn runs again. It keeps the turn's place."""
    own = [each for bucket in buckets for each in bucket.called.values() if each.turn == claim.turn]
    if any(each.ticket == claim.ticket for each in own):
        return claim.ticket
    left_behind = (each.ticket for each in own if each.ticket not in present and not each.waits_elsewhere)
    return next(left_behind, claim.ticket)


def _summary(name: str, bucket: Bucket | None) -> tuple[bytes, str | None]:
    """Its value, and the key under which the sweeper finds it, if someone waits for it."""
    if bucket is None:
        return b"", None
    listing = None
    if bucket.due is not None:
        listing = due_key(bucket.due, name)
    elif bucket.queued or bucket.called:
        listing = BUSY + name
    return msgspec.json.encode(bucket), listing
