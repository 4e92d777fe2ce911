"""nats-py's client, changed so that neither a dead peer nor another client's message can hold it up.

This is the one file that knows its private names.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import nats.aio.client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.protocol.command import hpub_cmd, pub_cmd

from ..._storage._runtime import logger

Headers = dict[str, str]


def parse_headers(raw: bytes) -> Headers:
    lines = [line.partition(":") for line in raw.decode(errors="replace").split("\r\n")]
    return {name: value.strip() for name, colon, value in lines if colon}


class Client(nats.aio.client.Client):
    def __init__(self) -> None:
        super().__init__()
        self._receivers: dict[int, Callable[[Msg], None]] = {}

    async def listen(self, subject: str, receive: Callable[[Msg], None]) -> Subscription:
        """`receive` is called as each message is read. The original's queue and task cost more than a request."""
        self._receivers[self._sid + 1] = receive
        return await self.subscribe(subject)

    def post(self, subject: str, reply: str, data: bytes, headers: Headers | None) -> None:
        """Publish without waiting for room, and without checks. So it is only for the driver's own headers."""
        if headers:
            lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
            command = hpub_cmd(subject, reply, f"NATS/1.0\r\n{lines}\r\n".encode(), data)
        else:
            command = pub_cmd(subject, reply, data)
        self._pending.append(command)
        self._pending_data_size += len(command)
        if self._flush_queue and self._flush_queue.empty():
            self._flush_queue.put_nowait(asyncio.get_running_loop().create_future())

    def _remove_sub(self, sid: int, max_msgs: int = 0) -> None:
        self._receivers.pop(sid, None)
        super()._remove_sub(sid, max_msgs)

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        self.stats["in_msgs"] += 1
        receive = self._receivers.get(sid)
        if receive:
            try:
                receive(Msg(self, subject.decode(), reply.decode(), data, _status_and_headers(headers)))
            except Exception:
                logger.exception("a message on %r could not be handled", subject)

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
        socket = self._socket()
        if socket:
            return socket.get_write_buffer_size()
        return 0

    def _socket(self) -> asyncio.WriteTransport | None:
        writer: asyncio.StreamWriter | None = getattr(self._transport, "_bare_io_writer", None)
        if writer and writer.transport.get_protocol():
            return writer.transport
        return None

    def cut(self) -> None:
        """Drop the socket and all that is unsent. A plain close waits for the peer to take it, perhaps for ever."""
        socket = self._socket()
        if socket:
            socket.abort()
        self._pending = []
        self._pending_data_size = 0
        while self._flush_queue and not self._flush_queue.empty():
            flushed = self._flush_queue.get_nowait()
            if not flushed.done():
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


def _status_and_headers(raw: bytes | None) -> Headers | None:
    """The original stops reading the socket at a malformed first line, and is slow."""
    if not raw:
        return None
    first, _, rest = raw.partition(b"\r\n")
    status = first.removeprefix(b"NATS/1.0").strip()[:3]
    return ({"Status": status.decode()} if status.isdigit() else {}) | parse_headers(rest)
