"""Redis streams. The position is kept in the ledger, so no consumer group is needed.

A position is the id of the last entry, and the id and a digest of the first that was ever seen. A stream's start can
only move on. So if it has moved back or changed, this is another stream of the same name, and is read from its start.
A position also has the server's address. At a new one, a stream is the same only if it has that last entry.
"""

import base64
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec
from redis.asyncio import Redis
from redis.exceptions import ResponseError

from quiesce.contracts.sources import BrokerMessage, Endpoint, Outgoing
from quiesce.lowlevel import digest

_START = "0-0"
_BLOCK_MS = 1000
_FIRST_COUNT = 16  # of entries in one read, until their size is known
_READ_BYTES = 8 << 20
_MOST_COUNTED = 10_000  # Redis can count entries only by reading them, and does nothing else meanwhile
_COUNT = "return #redis.call('XRANGE', KEYS[1], '(' .. ARGV[1], '+', 'COUNT', ARGV[2])"


class _Stream:
    def __init__(self, client: Any, name: str, address: str) -> None:
        self._client = client
        self._name = name
        self._address = address
        self._after = _START
        self._origin = ""
        self._count = _FIRST_COUNT

    async def resume(self, position: str) -> None:
        place, _, address = position.partition("@")
        after, _, origin = place.partition(" ")
        if address == self._address or await self._client.xrange(self._name, after, after):
            self._after = after
            self._origin = origin

    async def fetch(self, limit: int) -> list[BrokerMessage]:
        async with self._client.pipeline(transaction=False) as pipeline:
            pipeline.xread({self._name: self._after}, count=min(limit, self._count), block=_BLOCK_MS)
            pipeline.xrange(self._name, count=1)
            found, first = await pipeline.execute()
        if first and self._is_another_stream(*first[0]):
            self._after = _START
            self._origin = ""
            return []
        mark = f"{self._origin}@{self._address}"
        messages = [_message(id.decode(), fields, mark) for _, entries in found or () for id, fields in entries]
        if messages:
            self._after = messages[-1].id or ""
            size = 1 + sum(len(each.payload) for each in messages)
            self._count = max(_READ_BYTES * len(messages) // size, 1)
        return messages

    def _is_another_stream(self, first_id: bytes, fields: dict[bytes, bytes]) -> bool:
        origin = f"{first_id.decode()} {digest(repr(fields).encode())}"
        self._origin = self._origin or origin
        return origin != self._origin and _id_in(origin) <= _id_in(self._origin)

    async def acknowledge(self, messages: Sequence[BrokerMessage]) -> None:
        pass

    async def lag(self) -> int | None:
        try:
            return int(await self._client.eval(_COUNT, 1, self._name, self._after, _MOST_COUNTED))
        except ResponseError:  # this user may run no script
            return None

    async def publish(self, message: Outgoing) -> None:
        await self._client.xadd(self._name, {**message.attributes, "data": message.payload})


def _id_in(origin: str) -> list[int]:
    return [int(part) for part in origin.partition(" ")[0].split("-")]


def _message(id: str, fields: dict[bytes, bytes], mark: str) -> BrokerMessage:
    position = ("", f"{id} {mark}")
    try:
        texts = {name.decode(): value.decode() for name, value in fields.items()}
    except UnicodeDecodeError:
        kept = {name.decode(errors="replace"): base64.b64encode(value).decode() for name, value in fields.items()}
        problem = "a field is not UTF-8 text, so all are kept in base64"
        return BrokerMessage(msgspec.json.encode(kept), id, position=position, problem=problem)
    if "specversion" in texts:  # a CloudEvent
        return BrokerMessage(texts.pop("data", "").encode(), id, texts, position)
    return BrokerMessage(msgspec.json.encode(texts), id, position=position)


class _Redis:
    schemes = ("redis", "rediss")

    @asynccontextmanager
    async def reader(self, endpoint: Endpoint, positions: Mapping[str, str]) -> AsyncIterator[_Stream]:
        url = endpoint.url
        options: dict[str, Any] = {
            "username": endpoint.user,
            "password": endpoint.password,
            "socket_connect_timeout": 5,
        }
        if endpoint.tls:
            url = url.replace("redis://", "rediss://", 1)
            files = endpoint.tls.ca_file, endpoint.tls.cert_file, endpoint.tls.key_file
            options |= dict(zip(("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"), files, strict=True))
        options |= endpoint.options | {"protocol": 2, "decode_responses": False}
        parts = urlsplit(url)
        async with Redis.from_url(url, **options) as client:
            address = digest(f"{parts.netloc} {parts.path} {parts.query} {options.get('db')}".encode())
            stream = _Stream(client, endpoint.topic, address)
            if positions:
                await stream.resume(positions[""])
            yield stream

    @asynccontextmanager
    async def writer(self, endpoint: Endpoint) -> AsyncIterator[_Stream]:
        async with self.reader(endpoint, {}) as stream:
            yield stream


BROKER = _Redis()
