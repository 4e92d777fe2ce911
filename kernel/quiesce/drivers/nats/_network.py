"""The network that plugins get: messages between processes, and a key-value bucket whose entries expire."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from nats.aio.msg import Msg

from .._network import EXPIRY
from . import _parts
from ._connection import Connection, nobody_listens
from ._names import Names
from ._stream import Size, Stream

_OPERATION = "KV-Operation"
_BUCKET_BYTES = 64 << 20  # an account reserves all of a stream's max_bytes, and the mount table is small


class NatsNetwork:
    def __init__(self, connection: Connection, names: Names, size: Size) -> None:
        self._connection = connection
        self._root = names.root + "."
        self._keys = f"$KV.{names.bucket}."
        self._bucket = Stream(connection, f"KV_{names.bucket}")
        self._size = size._replace(max_bytes=size.max_bytes and min(size.max_bytes, _BUCKET_BYTES))

    @property
    def connected(self) -> bool:
        return self._connection.connected

    @property
    def capacity(self) -> int:
        return self._connection.capacity

    async def send(self, address: str, payload: bytes, reply: str | None = None) -> None:
        for part, headers in _parts.in_parts(payload, self.capacity):
            await self._connection.publish(self._root + address, part, headers, self._root + reply if reply else "")

    @asynccontextmanager
    async def listen(self, address: str, receive: Callable[[bytes | None], None]) -> AsyncIterator[None]:
        hear = _parts.joining(lambda message: receive(None if nobody_listens(message) else message.data))
        async with self._connection.listen(self._root + address, hear):
            yield

    async def advertise(self, key: str, value: bytes | None) -> None:
        await self._connection.publish(self._keys + key, value or b"", {_OPERATION: "DEL"} if value is None else None)

    @asynccontextmanager
    async def watch(self, receive: Callable[[str, bytes | None], None]) -> AsyncIterator[None]:
        """Every put is a publish, and is soon repeated, so a plain subscription is enough of a watcher."""
        heard: set[str] | None = set()

        def hear(message: Msg) -> None:
            if heard is not None:
                heard.add(message.subject)
            receive(
                message.subject.removeprefix(self._keys),
                None if _OPERATION in (message.headers or ()) else message.data,
            )

        config = {
            "subjects": [self._keys + ">"],
            "max_msgs_per_subject": 1,
            "max_age": int(EXPIRY * 1e9),
            "discard": "new",
            "allow_rollup_hdrs": True,
            "deny_delete": True,
        }
        await self._bucket.ensure(config, self._size)
        async with self._connection.listen(self._keys + ">", hear):
            for stored in await self._bucket.read(self._keys + ">"):
                if stored.subject not in (heard or ()):
                    receive(
                        stored.subject.removeprefix(self._keys), None if _OPERATION in stored.headers else stored.data
                    )
            heard = None
            yield
