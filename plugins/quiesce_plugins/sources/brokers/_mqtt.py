"""MQTT 5, at QoS 1. A source has a lasting session, so the broker keeps its messages while no worker reads."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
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
_KEEP_ALIVE = 15
_FOR_EVER = 0xFFFFFFFF
_NO_RETAINED = SubscribeOptions.RETAIN_DO_NOT_SEND  # it would come again with each connection
_TOO_LARGE = "Packet too large"


def _properties(packet: int, **values: Any) -> Properties:
    properties = Properties(packet)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties


class _Connection:
    """The client runs in a thread of its own. It makes one request at a time, so an answer is to the last."""

    def __init__(self, endpoint: Endpoint, client_id: str) -> None:
        self._endpoint = endpoint
        self._loop = asyncio.get_running_loop()
        self._pushed = Pushed()
        self._answers: asyncio.Queue[Any] = asyncio.Queue()  # a reason code, or an error
        self._largest = _FOR_EVER
        # It must not reconnect by itself: it would take the session from the worker that now reads.
        self._client = paho.Client(
            CallbackAPIVersion.VERSION2, client_id, protocol=paho.MQTTv5, reconnect_on_failure=False, manual_ack=True
        )
        self._client.on_connect = self._on_loop(self._connected)
        self._client.on_subscribe = self._on_loop(lambda _, reasons, *__: self._answers.put_nowait(reasons[0]))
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
        error = Refused(_TOO_LARGE) if reason == _TOO_LARGE else ConnectionError(f"the connection ended: {reason}")
        self._answers.put_nowait(error)
        self._pushed.fail(error)

    def _receive(self, message: paho.MQTTMessage) -> None:
        headers = dict(getattr(message.properties, "UserProperty", ()))
        headers["mqtt-topic"] = message.topic
        content_type = getattr(message.properties, "ContentType", None)
        if content_type:
            headers["content-type"] = content_type
        self._pushed.add(BrokerMessage(bytes(message.payload), None, headers, receipt=(message.mid, message.qos)))

    async def _answer(self) -> None:
        with anyio.fail_after(_PATIENCE):
            answer = await self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        if answer.is_failure:
            raise ConnectionError(f"the broker says: {answer}")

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

    async def subscribe(self) -> None:
        self._client.subscribe(self._endpoint.topic, options=SubscribeOptions(qos=1, retainHandling=_NO_RETAINED))
        await self._answer()

    async def fetch(self, limit: int) -> list[BrokerMessage]:
        return await self._pushed.take(limit)

    async def acknowledge(self, messages: Sequence[BrokerMessage]) -> None:
        for message in messages:
            self._client.ack(*message.receipt)

    async def lag(self) -> int | None:
        return None  # the protocol cannot tell

    async def publish(self, message: Outgoing) -> None:
        if len(message.payload) >= self._largest:
            raise Refused(f"the broker takes at most {self._largest:,} bytes")
        attributes = [*message.attributes.items()]
        properties = _properties(PacketTypes.PUBLISH, ContentType="application/json", UserProperty=attributes)
        self._client.publish(self._endpoint.topic, message.payload, qos=1, properties=properties)
        await self._answer()


class _Mqtt:
    schemes = ("mqtt", "mqtts")

    @asynccontextmanager
    async def reader(self, endpoint: Endpoint, positions: Mapping[str, str]) -> AsyncIterator[_Connection]:
        connection = _Connection(endpoint, endpoint.group)
        async with connection.opened(SessionExpiryInterval=_FOR_EVER, ReceiveMaximum=UNACKNOWLEDGED):
            await connection.subscribe()
            yield connection

    @asynccontextmanager
    async def writer(self, endpoint: Endpoint) -> AsyncIterator[_Connection]:
        connection = _Connection(endpoint, "")
        async with connection.opened():
            yield connection


BROKER = _Mqtt()
