"""A ledger and a bus in memory, for tests. Kernels that are given the same ones share them."""

import bisect
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple

import anyio
import anyio.lowlevel

from .._storage._ledger import PLAIN, Lane
from .._storage._paging import Span
from .._values._config import Config
from . import Batch, Conflict, Driver, Lease, Record, Stored, Wake
from ._fairness import Woken

__all__ = ["MemoryBus", "MemoryLedger", "connect"]

_ABSENT = Stored(None, 0)


class _Woken(NamedTuple):
    due: float
    token: int
    idle: bool = False


class MemoryLedger:
    def __init__(self) -> None:
        self._keys: dict[str, Stored] = {}
        self._logs: dict[str, list[Record]] = {}
        self._wakes: dict[str, dict[str, _Woken]] = {}  # by session, then handler
        self._leases: dict[str, tuple[int, float]] = {}
        self._lanes: dict[str, Lane] = {}
        self._woken = Woken()
        self._counter = 0

    def _next(self) -> int:
        self._counter += 1
        return self._counter

    async def get(self, key: str) -> Stored:
        return self._keys.get(key, _ABSENT)

    async def scan(self, prefix: str) -> list[tuple[str, Stored]]:
        return [(key, self._keys[key]) for key in sorted(key for key in self._keys if key.startswith(prefix))]

    async def scan_page(self, span: Span) -> list[tuple[str, Stored]]:
        keys = sorted(key for key in self._keys if key.startswith(span.prefix))
        return [(key, self._keys[key]) for key in span.cut(keys)]

    async def read(self, log: str, after: int = 0, limit: int | None = None) -> list[Record]:
        records = self._logs.get(log, [])
        start = _index(records, after)
        return records[start : None if limit is None else start + limit]

    async def read_back(self, log: str, before: int | None, limit: int) -> list[Record]:
        records = self._logs.get(log, [])
        end = len(records) if before is None else _index(records, before - 1)
        return records[max(end - limit, 0) : end][::-1]

    async def read_page(self, log: str, after: int, limit: int, max_bytes: int) -> list[Record]:
        records = self._logs.get(log, [])
        start = _index(records, after)
        page = []
        for record in records[start : start + limit]:
            page.append(record)
            max_bytes -= len(record.value)
            if max_bytes <= 0:
                break
        return page

    async def last(self, log: str) -> Record | None:
        records = self._logs.get(log)
        if records:
            return records[-1]
        return None

    async def logs(self, prefix: str) -> list[str]:
        return sorted(log for log in self._logs if log.startswith(prefix))

    async def logs_page(self, span: Span) -> list[str]:
        return span.cut(await self.logs(span.prefix))

    async def commit(self, batch: Batch) -> dict[str, int]:
        await anyio.lowlevel.checkpoint()
        for key, version in batch.expect_keys.items():
            if self._keys.get(key, _ABSENT).version != version:
                raise Conflict(f'"{key}" changed')
        for log, position in batch.expect_logs.items():
            last = self._logs[log][-1].position if log in self._logs else 0
            if last != position:
                raise Conflict(f'"{log}" changed')
        for key, value in batch.puts.items():
            if value is None:
                self._keys.pop(key, None)
            else:
                self._keys[key] = Stored(value, self._next())
        for log, value in batch.appends:
            self._logs.setdefault(log, []).append(Record(self._next(), value))
        positions = {log: self._logs[log][-1].position for log, _ in batch.appends}
        for log, after, through in batch.trims:
            records = self._logs.get(log, [])
            del records[_index(records, after) : _index(records, through)]
            if not records:
                self._logs.pop(log, None)
        for session, lane in batch.lanes.items():
            self._lanes[session] = max(lane, self._lanes.get(session, lane))
        now = anyio.current_time()
        for session, handler in batch.wakes:
            woken = self._wakes.setdefault(session, {})
            woken[handler] = _Woken(min(now, woken[handler].due) if handler in woken else now, self._next())
        if batch.claim:
            for session in batch.claim.sessions:
                if session not in self._leases:
                    self._woken.hold(session, self._lanes.get(session, PLAIN))
                    batch.claim.grant(self._lease(session, now + batch.claim.ttl))
        return positions

    async def take(self, handlers: Collection[str], limit: int, ttl: float) -> list[Lease]:
        now = anyio.current_time()
        self._woken.clear()
        for session, wakes in self._wakes.items():
            if self._is_free(session, now):
                self._woken.let_go(session)  # its lease may have run out
                for handler, woken in wakes.items():
                    if woken.due <= now:
                        self._woken.add(session, handler, self._lanes.get(session, PLAIN), (woken.due, woken.token))
        return [
            self._lease(session, now + ttl) for session in self._woken.pick(handlers, limit, limit, lambda *_: True)
        ]

    async def claim(self, session: str, ttl: float) -> Lease | None:
        now = anyio.current_time()
        if self._is_free(session, now):
            return self._lease(session, now + ttl)
        return None

    def _is_free(self, session: str, now: float) -> bool:
        return session not in self._leases or self._leases[session][1] <= now

    def _lease(self, session: str, until: float) -> Lease:
        lease = Lease(session, self._next(), taken_over=session in self._leases)
        self._leases[session] = lease.token, until
        return lease

    def _holds(self, lease: Lease) -> bool:
        return lease.session in self._leases and self._leases[lease.session][0] == lease.token

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        for lease in filter(self._holds, leases):
            self._leases[lease.session] = lease.token, anyio.current_time() + ttl
        return [lease for lease in leases if not self._holds(lease)]

    async def release(self, lease: Lease, wake: Wake | None = None) -> None:
        if not self._holds(lease):
            return
        del self._leases[lease.session]
        self._woken.let_go(lease.session)
        now = anyio.current_time()
        old = self._wakes.pop(lease.session, {})
        wakes = {handler: woken for handler, woken in old.items() if woken.token > lease.token}
        if wake:
            later = _Woken(now + wake.delay, self._next(), wake.idle)
            wakes[wake.handler] = _Woken(now, later.token) if wake.handler in wakes else later
        if wakes:
            self._wakes[lease.session] = wakes
        else:
            self._lanes.pop(lease.session, None)

    async def pending(self, handlers: Collection[str]) -> bool:
        now = anyio.current_time()
        return any(
            handler in handlers and (not woken.idle or woken.due <= now)
            for wakes in self._wakes.values()
            for handler, woken in wakes.items()
        )


def _index(records: list[Record], position: int) -> int:
    return bisect.bisect_right(records, position, key=lambda record: record.position)


class MemoryBus:
    def __init__(self) -> None:
        self._subscribers: dict[str, list[Callable[[bytes], None]]] = {}

    def publish(self, topic: str, payload: bytes) -> None:
        for receive in self._subscribers.get(topic, ()):
            receive(payload)

    def subscribe(self, topic: str, receive: Callable[[bytes], None]) -> AbstractAsyncContextManager[None]:
        return _Subscription(self._subscribers, topic, receive)


class _Subscription(NamedTuple):
    """A class, since each turn that is followed has one, and a generator costs several times as much."""

    subscribers: dict[str, list[Callable[[bytes], None]]]
    topic: str
    receive: Callable[[bytes], None]

    async def __aenter__(self) -> None:
        self.subscribers.setdefault(self.topic, []).append(self.receive)

    async def __aexit__(self, *_: object) -> None:
        self.subscribers[self.topic].remove(self.receive)
        if not self.subscribers[self.topic]:
            del self.subscribers[self.topic]


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Driver]:
    """Open `memory://`, which starts empty each time."""
    yield Driver(MemoryLedger(), MemoryBus())
