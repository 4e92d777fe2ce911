"""The bus port, the optional ports to the outside and to an app's database, and the driver that supplies the ports."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import msgspec

from ._ledger import Ledger, Record


class Bus(Protocol):
    """Carries notices between kernels. Any may be lost: they make things quick, and the ledger makes them true."""

    def publish(self, topic: str, payload: bytes) -> None:
        """Never blocks or raises. Subscribers get one publisher's notices in order."""

    def subscribe(self, topic: str, receive: Callable[[bytes], None]) -> AbstractAsyncContextManager[None]: ...


class Letter(msgspec.Struct, frozen=True):
    """A message from or to another client of the broker."""

    subject: str
    payload: bytes
    id: str
    time: float
    headers: dict[str, str]
    position: int = 0  # in its feed


class Feed(msgspec.Struct, frozen=True):
    """A durable, ordered source of letters. Those up to `start` were there before anyone listened."""

    name: str
    start: int
    end: int
    created: float


class Outside(Protocol):
    """The other clients of a broker. Each method raises `LedgerError` if the broker fails."""

    async def unheard(self, patterns: Collection[str]) -> dict[str, str]:
        """Those of the patterns on which `listen` could not keep every letter, each with the reason."""

    async def listen(self, patterns: Collection[str]) -> list[Feed]:
        """From now on keep the letters on these subject patterns, even while no kernel runs."""

    async def read(self, feed: str, after: int, limit: int) -> tuple[list[Letter], int]:
        """Letters that this deployment did not publish, perhaps on other subjects too, and the position reached."""

    @property
    def gives_notice(self) -> bool:
        """Whether each letter that arrives now brings the notice `ARRIVED`."""

    async def discard(self, feed: str, through: int) -> None: ...

    async def publish(self, letters: Sequence[Letter]) -> dict[str, str]:
        """Return once the broker has them, but for those that it will not take: their ids, each with the reason."""


class AppDatabase(Protocol):
    """The database that holds the ledger, as an app's own connections reach it. Those raise their own errors."""

    async def post(self, connection: Any, posted: bytes) -> None:
        """Insert a key under `OUTBOX`, later in order than any so far. It suspends only if the connection is async."""

    def begin(self) -> AbstractContextManager[Any]:
        """A connection in a transaction, which commits as the block ends. This and the rest are for threads."""

    def lock(self, connection: Any, receipt: str, timeout: float) -> None:
        """Wait until no other transaction has this lock. It lasts until the transaction ends or stalls for so long.

        From now until `keep`, a commit fails.
        """

    def keep(self, connection: Any, receipt: str, value: bytes | None) -> None:
        """Insert any value under the key that the transaction has locked, and let it commit."""

    def is_passing(self, error: BaseException) -> bool:
        """Whether a new transaction may well succeed, as after a deadlock or a lost connection."""

    def was_ended_early(self, error: BaseException) -> bool:
        """Whether `keep` failed because the transaction that took the lock is over."""


class Driver(msgspec.Struct, frozen=True):
    """An open ledger and bus, and any services that come with them."""

    ledger: Ledger
    bus: Bus
    services: Mapping[type, Any] = {}
    outside: Outside | None = None
    applies_updates: bool = False  # its ledger knows `Batch.updates`, so writers of one key need not queue
    quiet_for: Callable[[], float] = lambda: 0.0  # seconds for which it is sure to give notice of any new work
    app_database: AppDatabase | None = None
    # As the ledger's `last` for each of some logs, where asking for them together costs less.
    last_of_each: Callable[[Sequence[str]], Awaitable[list[Record | None]]] | None = None
    # The keys and logs as they were at one moment, though writers go on. It may make a file at the given path.
    snapshot: "Callable[[Path], AbstractAsyncContextManager[Driver]] | None" = None
    encryption: Any = None  # the kernel's own, once it has wrapped the ports
