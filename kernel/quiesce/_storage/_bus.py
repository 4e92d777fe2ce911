"""The bus port, the optional port to the outside, and the driver that supplies the ports."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import msgspec

from ._ledger import Ledger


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


class Driver(msgspec.Struct, frozen=True):
    """An open ledger and bus, and any services that come with them."""

    ledger: Ledger
    bus: Bus
    services: Mapping[type, Any] = {}
    outside: Outside | None = None
    applies_updates: bool = False  # its ledger knows `Batch.updates`, so writers of one key need not queue
    quiet_for: Callable[[], float] = lambda: 0.0  # seconds for which it is sure to give notice of any new work
