"""MQTT 5, at QoS 1. A source has a lasting session, so the broker keeps its messages while no worker reads."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import anyio
from anyio.to_thread import run_sync
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

from quiesce.contracts.sources import BrokerMessage, Endpoint, Outgoing, Refused, Tls

from ._pushed import UNACKNOWLEDGED, Pushed

_PATIENCE = 10.0
_WAIT = 1.0
_KEEP_ALIVE = 15
_FOR_EVER = 0xFFFFFFFF
_NO_RETAINED = SubscribeOptions.RETAIN_DO_NOT_SEND  # it would come again with each connection
# Past `message_size_limit`, Mosquitto answers with a code that MQTT does not allow there: hence "Protocol error".
_FOR_GOOD = ("Packet too large", "Protocol error", "Malformed packet", "Payload format invalid")
_NONCHARACTERS = "".join(chr(plane + 0xFFFE) + chr(plane + 0xFFFF) for plane in range(0, 0x110000, 0x10000))
_FORBIDDEN = re.compile(f"[\x00-\x1f\x7f-\x9f\ufdd0-\ufdef{_NONCHARACTERS}]")  # a broker may hang up at these


class MqttError(ConnectionError):
    """It keeps the broker's reason."""

    def __init__(self, context: str, reason: Any) -> None:
        super().__init__(f"{context}: {reason}")
        self.is_for_good = str(reason) in _FOR_GOOD


def _properties(packet: int, **values: Any) -> Properties:
    properties = Properties(packet)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties


class _Connection:
    """The client runs in a thread of its own. It publishes one message at a time, so an answer is to the last."""

    def __init__(self, endpoint: Endpoint, client_id: str) -> None:
        self._endpoint = endpoint
        self._loop = asyncio.get_running_loop()
        self.pushed = Pushed()
        self.unanswered = 0  # requests to subscribe or unsubscribe
        self.lost = 0  # messages that found no room, and that the broker does not keep
        self._answers: asyncio.Queue[Any] = asyncio.Queue()  # a reason code, or an error
        self._largest = _FOR_EVER
        # It must not reconnect by itself: it would take the session from the worker that now reads.
        self._client = paho.Client(
            CallbackAPIVersion.VERSION2, client_id, protocol=paho.MQTTv5, reconnect_on_failure=False, manual_ack=True
        )
        self._client.on_connect = self._on_loop(self._connected)
        self._client.on_subscribe = self._on_loop(self._subscribed)
        self._client.on_unsubscribe = self._on_loop(self._subscribed)
        self._client.on_publish = self._on_loop(lambda _, reason, *__: self._answers.put_nowait(reason))
        self._client.on_message = self._on_loop(self._receive)
        self._client.on_disconnect = self._on_loop(self._disconnected)

    def _on_loop(self, callback: Callable[..., None]) -> Callable[..., None]:
        def pass_on(client: Any, userdata: Any, *args: Any) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(callback, *args)

        return pass_on

    def _connected(self, flags: Any, reason: Any, properties: Any) -> None:
        self._largest = getattr(properties, "MaximumPacketSize", _FOR_EVER)
        self._answers.put_nowait(reason)

    def _disconnected(self, flags: Any, reason: Any, properties: Any) -> None:
        error = MqttError("the connection ended", reason)
        self._answers.put_nowait(error)
        self.pushed.fail(error)

    def _receive(self, message: paho.MQTTMessage) -> None:
        headers = dict(getattr(message.properties, "UserProperty", ()))
        headers["mqtt-topic"] = message.topic
        content_type = getattr(message.properties, "ContentType", None)
        if content_type:
            headers["content-type"] = content_type
        self.pushed.add(BrokerMessage(bytes(message.payload), None, headers, receipt=(message.mid, message.qos)))
        if self.pushed.has_overflowed and message.qos == 0:
            self.lost += 1

    async def _answer(self) -> None:
        with anyio.fail_after(_PATIENCE):
            answer = await self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        if answer.is_failure:
            raise MqttError("the broker says", answer)

    @asynccontextmanager
    async def opened(self, **properties: Any) -> AsyncIterator[None]:
        endpoint = self._endpoint
        url = urlsplit(endpoint.url)
        port = 1883
        if endpoint.tls or url.scheme == "mqtts":
            self._client.tls_set_context((endpoint.tls or Tls()).context())
            port = 8883
        if endpoint.user:
            self._client.username_pw_set(endpoint.user, endpoint.password)
        connect = partial(self._client.connect, url.hostname or "", url.port or port, _KEEP_ALIVE)
        asked = _properties(PacketTypes.CONNECT, **properties)
        await run_sync(partial(connect, clean_start=not properties, properties=asked))
        self._client.loop_start()
        try:
            await self._answer()
            yield
        finally:
            self._client.disconnect()
            with anyio.move_on_after(2, shield=True):
                await run_sync(self._client.loop_stop, abandon_on_cancel=True)

    def subscribe(self) -> None:
        """It does not wait, since the answers come after all the messages that the broker has begun to send."""
        self._client.subscribe(self._endpoint.topic, options=SubscribeOptions(qos=1, retainHandling=_NO_RETAINED))
        for topic in self._endpoint.earlier_topics:  # the lasting session would go on getting their messages
            self._client.unsubscribe(topic)
        self.unanswered += 1 + len(self._endpoint.earlier_topics)

    def _subscribed(self, _: int, reasons: Any, properties: Any) -> None:
        self.unanswered -= 1
        if reasons[0].is_failure:
            self.pushed.fail(MqttError("the broker says", reasons[0]))

    async def wait_until(self, is_so: Callable[[], object]) -> None:
        while True:
            self.pushed.raise_if_failed()
            if is_so():
                return
            await anyio.sleep(0.01)

    def acknowledge(self, message: BrokerMessage) -> None:
        self._client.ack(*message.receipt)

    async def publish(self, message: Outgoing) -> None:
        self.pushed.raise_if_failed()  # or the reason for an earlier message would be taken for this one's
        if any(map(_FORBIDDEN.search, message.attributes.values())):
            raise Refused("its id, subject or scope has a character that MQTT forbids")
        if len(message.payload) >= self._largest:
            raise Refused(f"the broker takes at most {self._largest:,} bytes")
        attributes = [*message.attributes.items()]
        properties = _properties(PacketTypes.PUBLISH, ContentType="application/json", UserProperty=attributes)
        self._client.publish(self._endpoint.topic, message.payload, qos=1, properties=properties)
        try:
            await self._answer()
        except MqttError as error:
            if error.is_for_good:
                raise Refused(f"it takes {len(message.payload):,} bytes, and {error}") from None
            raise


class _Reader:
    """A broker may send far more than it is allowed to, as Mosquitto 2.0.11 does behind a backlog.

    Once `Pushed` is full, the rest of that connection's messages are dropped, unacknowledged. When those before them
    have been taken, a new connection gets them again.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._stack = AsyncExitStack()
        self._connection = _Connection(endpoint, endpoint.group)
        self._is_confirmed = True  # or a request is on its way whose answer confirms each acknowledgement

    async def connect(self) -> None:
        connection = self._connection
        opened = connection.opened(SessionExpiryInterval=_FOR_EVER, ReceiveMaximum=UNACKNOWLEDGED)
        await self._stack.enter_async_context(opened)
        connection.subscribe()
        with anyio.fail_after(_PATIENCE):
            await connection.wait_until(lambda: connection.pushed or not connection.unanswered)

    async def close(self) -> None:
        try:
            with anyio.CancelScope(shield=True), suppress(ConnectionError):
                await self._confirm()
        finally:
            await self._stack.aclose()

    async def _confirm(self) -> bool:
        """Whether the broker has read the acknowledgements. A connection that is closed sooner can lose them."""
        connection = self._connection
        if not self._is_confirmed:
            self._is_confirmed = True
            connection.subscribe()
        with anyio.move_on_after(_WAIT):
            await connection.wait_until(lambda: not connection.unanswered)
        return not connection.unanswered

    async def fetch(self, limit: int) -> list[BrokerMessage]:
        connection = self._connection
        if connection.pushed or not connection.pushed.has_overflowed:
            return await connection.pushed.take(limit)
        if await self._confirm():
            if connection.lost:
                raise ConnectionError(f"{connection.lost:,} messages at QoS 0 came too fast, and are lost")
            await self._stack.aclose()
            self._connection = _Connection(self._endpoint, self._endpoint.group)
            await self.connect()
        return []

    async def acknowledge(self, messages: Sequence[BrokerMessage]) -> None:
        self._is_confirmed = False
        for message in messages:
            self._connection.acknowledge(message)

    async def lag(self) -> int | None:
        self._connection.pushed.raise_if_failed()
        return None  # the protocol cannot tell


class _Mqtt:
    schemes = ("mqtt", "mqtts")

    @asynccontextmanager
    async def reader(self, endpoint: Endpoint, positions: Mapping[str, str]) -> AsyncIterator[_Reader]:
        reader = _Reader(endpoint)
        try:
            await reader.connect()
            yield reader
        finally:
            await reader.close()

    @asynccontextmanager
    async def writer(self, endpoint: Endpoint) -> AsyncIterator[_Connection]:
        connection = _Connection(endpoint, "")
        async with connection.opened():
            yield connection


BROKER = _Mqtt()
