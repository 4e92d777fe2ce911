"""The bus port on core NATS."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio

from ..._storage._waking import Signal
from ..._values._errors import LedgerError
from ..memory import MemoryBus
from . import _parts
from ._connection import Connection
from ._names import Names, token

_BACKLOG = 100_000


class NatsBus(MemoryBus):
    """Subscribers in this process hear at once. The connection has no echo, so they do not hear twice."""

    def __init__(self, connection: Connection, names: Names) -> None:
        super().__init__()
        self._connection = connection
        self._root = f"{names.root}.bus."
        self._outgoing: deque[tuple[str, bytes]] = deque(maxlen=_BACKLOG)
        self._queued = Signal()

    def publish(self, topic: str, payload: bytes) -> None:
        super().publish(topic, payload)
        self._outgoing.append((topic, payload))
        self._queued.fire()

    @asynccontextmanager
    async def subscribe(self, topic: str, receive: Callable[[bytes], None]) -> AsyncIterator[None]:
        hear = _parts.joining(lambda message: receive(message.data))
        async with super().subscribe(topic, receive), self._connection.listen(self._root + token(topic), hear):
            with suppress(LedgerError):
                await self._connection.flush()
            yield

    async def run(self) -> None:
        try:
            while True:
                await self._send()
                await self._queued.next.wait()
        finally:
            with anyio.move_on_after(1, shield=True):
                await self._send()

    async def _send(self) -> None:
        while self._outgoing:
            topic, payload = self._outgoing.popleft()
            with suppress(LedgerError):
                await _parts.send(self._connection, self._root + token(topic), payload)
