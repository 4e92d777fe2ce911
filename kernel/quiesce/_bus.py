"""The bus port, and the driver that supplies both ports."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import msgspec

from ._ledger import Ledger


class Bus(Protocol):
    """Carries notices between kernels. Any may be lost: they make things prompt, and the ledger makes them true."""

    def publish(self, topic: str, payload: bytes) -> None:
        """Never blocks or raises. Subscribers get one publisher's notices in order."""

    def subscribe(self, topic: str, receive: Callable[[bytes], None]) -> AbstractAsyncContextManager[None]: ...


class Driver(msgspec.Struct, frozen=True):
    """An open ledger and bus, and any services that come with them."""

    ledger: Ledger
    bus: Bus
    services: Mapping[type, Any] = {}
