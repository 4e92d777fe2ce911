"""The bus port on PostgreSQL. `sql/bus.sql` is its other half."""

import math
import secrets
from collections import deque
from contextlib import suppress

import anyio
import msgspec
from anyio.abc import TaskStatus

from ..._storage._runtime import logger
from ..._storage._waking import POLL, Signal
from ..._values._errors import LedgerError
from ..._values._records import POSTED
from ..memory import MemoryBus
from ._link import Link, bytes_at, number_at
from ._settings import Server

_STAY = 6.0  # seconds for which a process counts as present
_TICK = 0.05  # behind a pooler, where nothing tells it to look
_GATHER = 0.003  # between two exchanges, so that a busy process's notices travel together
_BACKLOG = 10_000
_MOST_BYTES = 16 << 20  # in one exchange
_decode_notices = msgspec.msgpack.Decoder(list[tuple[str, bytes]]).decode


class PostgresBus(MemoryBus):
    """Subscribers in this process hear at once. Nothing is stored unless another process is there."""

    def __init__(self, server: Server, schema: str) -> None:
        super().__init__()
        self._schema = schema
        self._id = secrets.randbits(62)
        self._work = Signal()
        self._link = Link(server, self._work.fire)
        self._outgoing: deque[tuple[str, bytes]] = deque(maxlen=_BACKLOG)
        self._heard: int | None = None
        self._has_peers = False
        self._present_until = -math.inf
        self._prepared = 0  # the last of the link's connections that was set up
        self._is_listening = False

    def publish(self, topic: str, payload: bytes) -> None:
        MemoryBus.publish(self, topic, payload)  # quicker than `super()`, and each update comes here
        self._outgoing.append((topic, payload))
        if self._has_peers:
            self._work.fire()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        try:
            await self._link.open()
            await self._listen()
            await self._exchange()
            task_status.started()
            while True:
                await self._exchange_and_wait()
        finally:
            with anyio.move_on_after(1, shield=True), suppress(LedgerError):
                if self._heard is not None:
                    self._has_peers = True  # one may have come since the last look
                    await self._exchange(leaving=True)
            self._link.close()

    async def scrub(self) -> None:
        """Remove the notices that have been published so far. They hold what turns have shown."""
        await anyio.sleep(POLL)  # so that every process has stored what it held, and has read the others'
        link = Link(self._link.server)
        try:
            await link.run(f"SELECT {self._schema}._drop_notices()")
        except LedgerError as error:
            raise LedgerError(f"the table of notices may keep old data, so erase again: {error}") from None
        finally:
            link.close()

    async def _exchange_and_wait(self) -> None:
        work = self._work.next
        try:
            await self._exchange()
            if self._prepared != self._link.connections:
                await self._listen()
                self._present_until = -math.inf  # a crash of the server empties the table
                return
        except LedgerError as error:
            logger.warning("cannot exchange notices: %s", error)
            self._outgoing.clear()
            await anyio.sleep(POLL)
        await anyio.sleep(_GATHER)
        if not (self._has_peers and self._outgoing):
            await work.wait(POLL if self._is_listening else _TICK)

    async def _listen(self) -> None:
        """Through a pooler, LISTEN would stay on a connection that goes to some other client."""
        rows = await self._link.run("SELECT pg_backend_pid()")
        self._prepared = self._link.connections
        self._is_listening = number_at(rows, 0, 0) == self._link.backend_pid
        if self._is_listening:
            await self._link.run(f"LISTEN {self._schema}")

    async def _exchange(self, *, leaving: bool = False) -> None:
        now = anyio.current_time()
        stay = None
        if leaving:
            stay = 0
        elif now > self._present_until - _STAY * 2 / 3:
            stay = round(_STAY * 1e6)
        sent = self._take_outgoing() if self._has_peers else None
        unheard = len(self._outgoing)
        sql = f"CALL {self._schema}._exchange($1, $2, $3, $4, NULL, NULL, NULL)"
        rows = await self._link.run(sql, self._id, stay, sent, self._heard)
        if stay:
            self._present_until = now + _STAY
        self._heard = number_at(rows, 0, 0)
        self._has_peers = bool(number_at(rows, 0, 1))
        if not self._has_peers:  # what has been published since may be for a process that has just come
            for _ in range(min(unheard, len(self._outgoing))):
                self._outgoing.popleft()
        self._deliver(memoryview(bytes_at(rows, 0, 2)))
        if number_at(rows, 0, 3):
            super().publish(POSTED, b"")

    def _take_outgoing(self) -> bytes | None:
        notices = []
        size = 0
        while self._outgoing and size < _MOST_BYTES:
            notices.append(self._outgoing.popleft())
            size += len(notices[-1][1])
        if notices:
            return msgspec.msgpack.encode(notices)
        return None

    def _deliver(self, received: memoryview) -> None:
        while received:
            end = 4 + int.from_bytes(received[:4])
            for topic, payload in _decode_notices(received[4:end]):
                try:
                    super().publish(topic, payload)
                except Exception:
                    logger.exception('a subscriber to "%s" failed', topic)
            received = received[end:]
