"""A group of writes, as the function `_apply` in `sql/ledger.sql` takes it and answers it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from .. import Batch, Lease, Wake

_MOST_BYTES = 8 << 20  # a larger batch travels alone
_MOST_WRITES = 1000
_LONGEST = 1e11  # seconds. Any longer delay would overflow, and is as good as never.


class Take(NamedTuple):
    handlers: list[str]
    limit: int
    ttl: float
    since: int  # if there are lanes, it only lists the wakes that have come due since then
    released: list[str]  # and the wakes of these sessions


class Claims(NamedTuple):
    sessions: dict[str, int | None]  # each with when its wake was due, if it must still have that wake
    ttl: float


class Renew(NamedTuple):
    leases: Sequence[Lease]
    ttl: float


class Release(NamedTuple):
    lease: Lease
    wake: Wake | None


Write = Batch | Take | Claims | Renew | Release


class Answer(msgspec.Struct, array_like=True):
    first: int  # the version of each put, and what the appends' positions count from
    conflicts: set[int]
    granted: list[tuple[int, str, int, bool]]  # the request, and a lease's fields
    lost: set[int]  # tokens
    has_lanes: bool
    due: list[tuple[str, str, int, int, int, str]]  # session, handler, due, token, priority and scope
    now: int

    def leases_of(self, request: int) -> list[Lease]:
        return [Lease(*granted[1:]) for granted in self.granted if granted[0] == request]


def fitting(writes: Sequence[Write]) -> int:
    """The server checks all of a group's guards before it writes. So a group ends where one would see that."""
    keys: set[str] = set()
    logs: set[str] = set()
    size = 0
    has_take = False
    for count, write in enumerate(writes[:_MOST_WRITES]):
        if isinstance(write, Take):
            if has_take:
                return count
            has_take = True
        if not isinstance(write, Batch):
            continue
        if not (keys.isdisjoint(write.expect_keys) and keys.isdisjoint(write.puts)):
            return count
        if not logs.isdisjoint(write.expect_logs):
            return count
        for key, value in write.puts.items():
            keys.add(key)
            size += len(value or b"")
        for log, value in write.appends:
            logs.add(log)
            size += len(value)
        for log, _, _ in write.trims:
            logs.add(log)
        if count and size > _MOST_BYTES:
            return count
    return _MOST_WRITES


class Group:
    """Its names and numbers go as JSON, and its values end to end in one string of bytes."""

    def __init__(self, writes: Sequence[Write]) -> None:
        self.blob = bytearray()
        self.last_appends: dict[int, dict[str, int]] = {}  # by request and log, counted from `Answer.first`
        self._asked: dict[str, Any] = defaultdict(list)
        self._numbers = 0
        self._is_durable = False
        for request, write in enumerate(writes):
            if isinstance(write, Batch):
                self._add_batch(request, write)
            elif isinstance(write, Release):
                self._add_release(write)
            elif isinstance(write, Claims):
                self._add_claims(request, write)
            elif isinstance(write, Renew):
                ttl = _microseconds(write.ttl)
                self._asked["renewals"] += [(lease.session, lease.token, ttl) for lease in write.leases]
            else:
                self._asked["takes"].append((request, write.handlers, _microseconds(write.ttl), write.limit))
                self._asked.update(since=write.since, released=write.released)

    def json(self) -> str:
        return msgspec.json.encode({**self._asked, "numbers": self._numbers, "durable": self._is_durable}).decode()

    def _add_batch(self, request: int, batch: Batch) -> None:
        asked = self._asked
        # The server may crash while this process lives on, and a position that it has seen must not be given again.
        self._is_durable |= batch.durable or bool(batch.appends)
        self._numbers += 1
        for key, version in batch.expect_keys.items():
            asked["key_guards"].append((request, key, version))
        for log, position in batch.expect_logs.items():
            asked["log_guards"].append((request, log, position))
        for key, value in batch.puts.items():
            if value is None:
                asked["deletes"].append((request, key))
            else:
                asked["puts"].append((request, key, len(self.blob) + 1, len(value)))
                self.blob += value
        for trim in batch.trims:
            asked["trims"].append((request, *trim))
        last_appends = self.last_appends[request] = {}
        for log, value in batch.appends:
            last_appends[log] = self._next_number()
            asked["appends"].append((request, log, len(self.blob) + 1, len(value), last_appends[log]))
            self.blob += value
        for session, handler in batch.wakes:
            asked["wakes"].append((request, session, handler, self._next_number()))
        for session, lane in batch.lanes.items():
            asked["lanes"].append((request, session, *lane))
        if batch.claim:
            self._add_claims(request, Claims(dict.fromkeys(batch.claim.sessions), batch.claim.ttl))

    def _add_claims(self, request: int, claims: Claims) -> None:
        for session, due in claims.sessions.items():
            claim = [request, session, _microseconds(claims.ttl)]
            if due is not None:
                claim.append(due)
            self._asked["claims"].append(claim)

    def _add_release(self, release: Release) -> None:
        lease, wake = release
        fields = [lease.session, lease.token]
        if wake:
            fields += [wake.handler, _microseconds(wake.delay), wake.idle, self._next_number()]
        self._asked["releases"].append(fields)

    def _next_number(self) -> int:
        self._numbers += 1
        return self._numbers - 1


def _microseconds(seconds: float) -> int:
    return round(min(seconds, _LONGEST) * 1e6)
