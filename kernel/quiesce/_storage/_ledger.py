"""The ledger port: versioned keys, append-only logs, one atomic commit, and a queue that wakes workers."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import msgspec

from .._values import _json
from .._values._records import INBOX, Delivery
from ._paging import Span


class Stored(msgspec.Struct, frozen=True):
    """A key's value. A version changes with each write and means nothing else; a key never written has 0."""

    value: bytes | None
    version: int


class Record(msgspec.Struct, frozen=True):
    """An entry of a log. Positions rise, with gaps, and are never used again."""

    position: int
    value: bytes


class Lane(NamedTuple):
    """Whose work a wake is, for sharing a worker's slots."""

    priority: int = 0
    scope: str = ""  # a digest, so that it needs neither quoting nor erasing


PLAIN = Lane()

# From a key's value to its next, and the wakes that go with that. It may be called many times, and may raise.
Update = Callable[[bytes | None], tuple[bytes | None, list[tuple[str, str]]]]


class Lease(msgspec.Struct, frozen=True):
    """A worker's hold on a session. It only saves wasted work: correctness rests on `expect_logs`."""

    session: str
    token: int
    taken_over: bool = False  # the previous lease ran out


class Claim(NamedTuple):
    """Asks a commit to lease some of the sessions that it wakes, which saves a `take`. A driver may ignore it.

    Once the commit has landed, the driver passes `grant` a lease on each of them that nobody holds, even if the
    caller of `commit` has been cancelled. Such a lease counts as later than the commit's own wakes.
    """

    sessions: Collection[str]
    ttl: float
    grant: Callable[[Lease], None]


class Batch(msgspec.Struct):
    """Changes that apply together, and only if every key and log named in `expect_*` is still as it was read."""

    expect_keys: dict[str, int] = {}
    expect_logs: dict[str, int] = {}  # the position of the last record, or 0
    puts: dict[str, bytes | None] = {}  # None deletes
    appends: list[tuple[str, bytes]] = []
    trims: list[tuple[str, int, int]] = []  # (log, after, through): a driver may remove these records late
    wakes: list[tuple[str, str]] = []  # (session, handler)
    # If False, a driver whose store shares this machine's power may return before it syncs. Any later commit that is
    # durable syncs this one too, and records that it appends are synced within moments in any case.
    durable: bool = True
    lanes: dict[str, Lane] = {}  # of the woken sessions that are not `PLAIN`; a driver may ignore them
    updates: dict[str, Update] = {}  # only for a driver that `applies_updates`, to the keys as they then are
    versions: dict[str, int] = {}  # where a driver may note the new versions of the puts, to save a read
    is_awaited: bool = False  # a caller in this process follows the turn that it starts
    claim: Claim | None = None


def enqueue(batch: Batch, session: str, delivery: Delivery, record: bytes | None = None) -> Batch:
    """Add a delivery, or the `record` that it was read from, to a session's inbox, and wake the session."""
    batch.appends.append((INBOX + session, record or _json.dumps(delivery)))
    if (session, delivery.handler) not in batch.wakes:
        batch.wakes.append((session, delivery.handler))
    if delivery.scope is not None or delivery.priority:
        lane = Lane(delivery.priority, _json.digest(delivery.scope.encode()) if delivery.scope else "")
        batch.lanes[session] = max(lane, batch.lanes.get(session, lane))
    return batch


class Wake(msgspec.Struct, frozen=True):
    """When a released session needs a worker again. An `idle` wake is not pending work until it is due."""

    handler: str
    delay: float = 0.0
    idle: bool = False


class Ledger(Protocol):
    """Each method raises `LedgerError` if storage fails. Reads see every commit that has returned."""

    async def get(self, key: str) -> Stored: ...

    async def scan(self, prefix: str) -> list[tuple[str, Stored]]:
        """The keys that exist under a prefix, in order."""

    async def scan_page(self, span: Span) -> list[tuple[str, Stored]]:
        """The keys that exist in a span, in its order. Like each page, it should cost only what it returns."""

    async def read(self, log: str, after: int = 0, limit: int | None = None) -> list[Record]:
        """The records past a position, oldest first."""

    async def read_page(self, log: str, after: int, limit: int, max_bytes: int) -> list[Record]:
        """As `read`, but it ends with the record that brings it to `max_bytes`."""

    async def read_back(self, log: str, before: int | None, limit: int) -> list[Record]:
        """The last records below a position, newest first."""

    async def last(self, log: str) -> Record | None: ...

    async def logs(self, prefix: str) -> list[str]:
        """The names of the logs under a prefix that hold records, in order."""

    async def logs_page(self, span: Span) -> list[str]:
        """The names in a span of the logs that hold records, in its order."""

    async def commit(self, batch: Batch) -> dict[str, int]:
        """Apply all of a batch and return the last position of each log appended to, or raise `Conflict`."""

    async def take(self, handlers: Collection[str], limit: int, ttl: float) -> list[Lease]:
        """Lease free sessions that were woken for one of the handlers, longest due first. Never waits for one."""

    async def claim(self, session: str, ttl: float) -> Lease | None:
        """Lease one session if it is free, woken or not."""

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        """Extend leases, and return those that another worker has taken."""

    async def release(self, lease: Lease, wake: Wake | None = None) -> None:
        """End a lease and clear the wakes that came before it; later ones stay. Does nothing if it was lost."""

    async def pending(self, handlers: Collection[str]) -> bool:
        """Whether a wake for one of the handlers is yet to be cleared."""


async def read_page(ledger: Ledger, log: str, after: int, limit: int = 200, max_bytes: int = 4 << 20) -> list[Record]:
    """The next page of a log, of a size that is safe to hold."""
    return await ledger.read_page(log, after, limit, max_bytes)
