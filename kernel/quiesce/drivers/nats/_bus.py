"""The bus port on core NATS."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import lru_cache

from ..._values._errors import LedgerError
from ..memory import MemoryBus
from . import _parts
from ._connection import Connection
from ._names import Names, token

_token = lru_cache(maxsize=4096)(token)


class NatsBus(MemoryBus):
    """Subscribers in this process hear at once. The connection has no echo, so they do not hear twice."""

    def __init__(self, connection: Connection, names: Names) -> None:
        super().__init__()
        self._connection = connection
        self._root = f"{names.root}.bus."

    def publish(self, topic: str, payload: bytes) -> None:
        try:
            for part, headers in _parts.in_parts(payload, self._connection.capacity):
                self._connection.post(self._root + _token(topic), part, headers)
        except LedgerError:
            pass  # any notice may be lost
        super().publish(topic, payload)

    def publish_here(self, topic: str) -> None:
        """To the subscribers in this process alone."""
        super().publish(topic, b"")

    @asynccontextmanager
    async def subscribe(self, topic: str, receive: Callable[[bytes], None]) -> AsyncIterator[None]:
        """The server has the subscription before anything that this process asks of it next."""
        hear = _parts.joining(lambda message: receive(message.data))
        async with super().subscribe(topic, receive), self._connection.listen(self._root + _token(topic), hear):
            yield
