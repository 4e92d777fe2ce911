"""nats-py's client, changed so that neither a dead peer nor another client's message can hold it up.

This is the one file that knows its private names.
"""

import asyncio
from typing import Any

import nats.aio.client

Headers = dict[str, str]


def parse_headers(raw: bytes) -> Headers:
    lines = [line.partition(":") for line in raw.decode(errors="replace").split("\r\n")]
    return {name: value.strip() for name, colon, value in lines if colon}


class Client(nats.aio.client.Client):
    @property
    def greeting(self) -> dict[str, Any]:
        """What the server said of itself."""
        return self._server_info

    @property
    def heard(self) -> int:
        """Rises whenever the server sends a message or answers a ping."""
        return self.stats["in_msgs"] + self._pongs_received

    @property
    def unsent(self) -> int:
        """The bytes for which the socket has had no room."""
        return socket.get_write_buffer_size() if (socket := self._socket()) else 0

    def _socket(self) -> asyncio.WriteTransport | None:
        writer: asyncio.StreamWriter | None = getattr(self._transport, "_bare_io_writer", None)
        return writer.transport if writer and writer.transport.get_protocol() else None

    def cut(self) -> None:
        """Drop the socket and all that is unsent. A plain close waits for the peer to take it, perhaps for ever."""
        if socket := self._socket():
            socket.abort()
        self._pending, self._pending_data_size = [], 0
        while self._flush_queue and not self._flush_queue.empty():
            if not (flushed := self._flush_queue.get_nowait()).done():
                flushed.set_result(None)

    async def _attempt_reconnect(self) -> None:
        self.cut()
        await super()._attempt_reconnect()

    async def _connect_to_server(self, s: Any) -> None:
        self.cut()  # of the last server that was tried
        await super()._connect_to_server(s)

    async def _flush_pending(self, force_flush: bool = False) -> None:
        """The original swallows a cancel."""
        if self.is_connected and self._flush_queue:
            flushed = asyncio.get_running_loop().create_future()
            self._flush_queue.put_nowait(flushed)
            if force_flush:
                await flushed

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        self._max_payload = info.get("max_payload", self._max_payload)  # an account's own limit follows the greeting
        await super()._process_info(info, initial_connection)

    async def _process_headers(self, headers: bytes | None) -> Headers | None:
        """The original stops reading the socket at a malformed first line, and is slow."""
        if not headers:
            return None
        first, _, rest = headers.partition(b"\r\n")
        status = first.removeprefix(b"NATS/1.0").strip()[:3]
        return ({"Status": status.decode()} if status.isdigit() else {}) | parse_headers(rest)
