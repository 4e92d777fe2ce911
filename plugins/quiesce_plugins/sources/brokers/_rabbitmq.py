"""RabbitMQ. A source's topic is a queue. A sink's is a routing key, which by default names a queue too."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import aio_pika
import anyio
from aio_pika.abc import AbstractChannel, AbstractExchange, AbstractIncomingMessage
from yarl import URL

from quiesce.contracts.sources import BrokerMessage, Endpoint, Outgoing, Refused

from ._amqp_decoding import UNREADABLE_HEADERS, decode_leniently
from ._pushed import UNACKNOWLEDGED, Pushed, text_of

_PATIENCE = 10.0
_HEARTBEAT = 10  # seconds. A reader that has stalled keeps its queue until the server has missed two.
_LONGEST_ID = 255  # bytes


@asynccontextmanager
async def _channel(endpoint: Endpoint) -> AsyncIterator[AbstractChannel]:
    url = URL(endpoint.url)
    url = url.with_query({"heartbeat": _HEARTBEAT, **url.query})
    if endpoint.user:
        url = url.with_user(endpoint.user).with_password(endpoint.password)
    context = None
    if endpoint.tls:
        url = url.with_scheme("amqps")
        context = endpoint.tls.context()
    connection = await aio_pika.connect(url, ssl_context=context, timeout=_PATIENCE)
    try:
        yield await connection.channel(on_return_raises=True)
    finally:
        with anyio.move_on_after(1, shield=True):
            await connection.close()


class _Reader:
    def __init__(self, channel: AbstractChannel, queue: str) -> None:
        self._channel = channel
        self._queue = queue
        self._pushed = Pushed()

    async def start(self) -> None:
        """Exclusively, so that nothing overtakes what an earlier reader has yet to give back."""
        self._channel.close_callbacks.add(self._closed)
        await self._channel.set_qos(prefetch_count=UNACKNOWLEDGED)
        queue = await self._channel.get_queue(self._queue)
        await queue.consume(self._receive, exclusive=True)

    def _closed(self, _: Any, cause: BaseException | None) -> None:
        self._pushed.fail(ConnectionError(f"the connection was closed: {cause}"))

    async def _receive(self, message: AbstractIncomingMessage) -> None:
        headers = {name: text_of(value) for name, value in message.headers.items()}
        headers["routing-key"] = message.routing_key or ""
        if message.content_type:
            headers["content-type"] = message.content_type
        problem = "its headers cannot be decoded" if UNREADABLE_HEADERS in headers else None
        id = message.message_id or None
        self._pushed.add(BrokerMessage(message.body, id, headers, receipt=message, problem=problem))

    async def fetch(self, limit: int) -> list[BrokerMessage]:
        return await self._pushed.take(limit)

    async def acknowledge(self, messages: Sequence[BrokerMessage]) -> None:
        await messages[-1].receipt.ack(multiple=True)

    async def lag(self) -> int | None:
        found = (await self._channel.get_queue(self._queue)).declaration_result
        if not found.consumer_count:
            raise ConnectionError(f'the queue "{self._queue}" was deleted and made again')
        return (found.message_count or 0) + len(self._pushed)


class _Writer:
    def __init__(self, exchange: AbstractExchange, routing_key: str) -> None:
        self._exchange = exchange
        self._routing_key = routing_key

    async def publish(self, message: Outgoing) -> None:
        id = message.attributes["id"]
        outgoing = aio_pika.Message(
            message.payload,
            headers={f"cloudEvents_{name}": value for name, value in message.attributes.items()},
            content_type="application/json",
            message_id=id if len(id.encode()) <= _LONGEST_ID else None,
            delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
        )
        try:
            await self._exchange.publish(outgoing, self._routing_key, mandatory=True)
        except aio_pika.exceptions.PublishError:
            raise ConnectionError(f'no queue takes the routing key "{self._routing_key}"') from None
        except aio_pika.exceptions.ChannelPreconditionFailed as error:  # such as its size
            raise Refused(str(error)) from None


class _RabbitMq:
    schemes = ("amqp", "amqps")

    @asynccontextmanager
    async def reader(self, endpoint: Endpoint, positions: Mapping[str, str]) -> AsyncIterator[_Reader]:
        decode_leniently()
        async with _channel(endpoint) as channel:
            reader = _Reader(channel, endpoint.topic)
            await reader.start()
            yield reader

    @asynccontextmanager
    async def writer(self, endpoint: Endpoint) -> AsyncIterator[_Writer]:
        async with _channel(endpoint) as channel:
            name = endpoint.options.get("exchange")
            exchange = await channel.get_exchange(name) if name else channel.default_exchange
            yield _Writer(exchange, endpoint.topic)


BROKER = _RabbitMq()
