"""What a driver offers when its workers may be on different machines. Ask for `Network | None`."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

EXPIRY = 6.0  # seconds after which an advertisement that has not been repeated is void


class Network(Protocol):
    """Messages and advertisements within one deployment. Any may be lost. Sending raises `LedgerError` when cut off.

    An address or a key is tokens of letters, digits, `_` and `-`, joined by dots. A process does not hear itself.
    """

    @property
    def connected(self) -> bool: ...

    @property
    def capacity(self) -> int:
        """The most bytes that an advertisement can hold. A message has no limit."""

    async def send(self, address: str, payload: bytes, reply: str | None = None) -> None:
        """If nobody listens at the address, the listener at `reply` gets None."""

    def listen(self, address: str, receive: Callable[[bytes | None], None]) -> AbstractAsyncContextManager[None]: ...

    async def advertise(self, key: str, value: bytes | None) -> None:
        """Set or repeat an advertisement, or withdraw it with None."""

    def watch(self, receive: Callable[[str, bytes | None], None]) -> AbstractAsyncContextManager[None]:
        """Hear the standing advertisements before entering, and then each one that is set, repeated or withdrawn."""
