"""Kafka, through librdkafka. The reader takes all partitions itself, so a new one need not wait for a rebalance.

A position is the offset and the timestamp of the last record. A reader begins with that record. If it has another
timestamp, the topic has been made again or is on another cluster, and the partition is read from its start.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from operator import methodcaller
from typing import Any
from urllib.parse import urlsplit

import anyio
from anyio.to_thread import run_sync
from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_STORED,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)

from quiesce.contracts.sources import BrokerMessage, Endpoint, Outgoing, Refused

from ._pushed import text_of

_WAIT = 0.5
_PATIENCE = 5.0
_FOR_GOOD = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.INVALID_RECORD)
_TELLING = (KafkaError._AUTHENTICATION, KafkaError._SSL)  # noqa: SLF001  # the library's names for its own errors
_ALL_DOWN = KafkaError._ALL_BROKERS_DOWN  # noqa: SLF001
# Given a name that is not UTF-8, `headers` returns a broken list with an error set. A call from C makes a SystemError
# of that. A call from Python code that has grown hot does not check, and reading the list then crashes the process.
_headers_of = methodcaller("headers")


def _settings(endpoint: Endpoint) -> dict[str, Any]:
    settings: dict[str, Any] = {"bootstrap.servers": urlsplit(endpoint.url).netloc, "log_level": 0}
    protocol = "SSL" if endpoint.tls else "PLAINTEXT"
    if endpoint.user:
        protocol = f"SASL_{protocol}"
        settings |= {"sasl.mechanism": "PLAIN", "sasl.username": endpoint.user, "sasl.password": endpoint.password}
    if endpoint.tls:
        files = {"ca": endpoint.tls.ca_file, "certificate": endpoint.tls.cert_file, "key": endpoint.tls.key_file}
        settings |= {f"ssl.{name}.location": str(file) for name, file in files.items() if file}
    return settings | {"security.protocol": protocol}


def _position_of(record: Any) -> str:
    return f"{record.offset()}@{record.timestamp()[1]}"


def _offset_in(position: str) -> int:
    return int(position.partition("@")[0])


class _Reader:
    def __init__(self, endpoint: Endpoint, positions: Mapping[str, str]) -> None:
        self._topic = endpoint.topic
        self._to_confirm = {int(partition): position for partition, position in positions.items()}
        self._offsets = {partition: _offset_in(position) + 1 for partition, position in self._to_confirm.items()}
        self._assigned: set[int] = set()
        self._error: KafkaError | None = None
        own = {"group.id": endpoint.group, "auto.offset.reset": "earliest", "queued.max.messages.kbytes": 8192}
        fixed = {"enable.auto.commit": False, "error_cb": self._note_error}
        self.consumer = Consumer(_settings(endpoint) | own | {"fetch.queue.backoff.ms": 20} | endpoint.options | fixed)

    def _note_error(self, error: KafkaError) -> None:
        if error.code() in _TELLING or (self._error is None and (error.code() == _ALL_DOWN or error.fatal())):
            self._error = error

    def assign_new_partitions(self) -> None:
        try:
            topic = self.consumer.list_topics(self._topic, timeout=_PATIENCE).topics[self._topic]
        except KafkaException:
            self.consumer.poll(0)  # which may tell of the cause
            self._raise_if_failed()
            raise
        if topic.error:
            raise KafkaException(topic.error)
        new = sorted(topic.partitions.keys() - self._assigned)
        if new:
            self.consumer.incremental_assign([TopicPartition(self._topic, each, self._start(each)) for each in new])
            self._assigned.update(new)

    def _start(self, partition: int) -> int:
        if partition not in self._to_confirm:
            return OFFSET_STORED
        return _offset_in(self._to_confirm[partition])

    def _raise_if_failed(self) -> None:
        if self._error:
            raise KafkaException(self._error)

    async def fetch(self, limit: int) -> list[BrokerMessage]:
        return await run_sync(self._fetch, limit)

    def _fetch(self, limit: int) -> list[BrokerMessage]:
        records: list[Any] = self.consumer.consume(1, _WAIT)  # asked for more, it would wait for them all
        if records and limit > 1:
            records += self.consumer.consume(limit - 1, 0)
        self._raise_if_failed()
        messages = []
        rewound = set()
        for record in records:
            if record.error():
                raise KafkaException(record.error())
            partition = record.partition()
            last = self._to_confirm.pop(partition, None)
            if partition in rewound or last == _position_of(record):
                continue
            if last and record.offset() == _offset_in(last):
                self.consumer.seek(TopicPartition(self._topic, partition, OFFSET_BEGINNING))
                self._offsets[partition] = 0
                rewound.add(partition)
                continue
            messages.append(self._message(record))
        return messages

    def _message(self, record: Any) -> BrokerMessage:
        problem = None
        try:
            headers = {name: text_of(value) for name, value in _headers_of(record) or ()}
        except (SystemError, UnicodeDecodeError):
            headers = {}
            problem = "the name of a header is not UTF-8 text"
        if record.key() is not None:
            headers["key"] = text_of(record.key())
        partition = record.partition()
        self._offsets[partition] = record.offset() + 1
        position = _position_of(record)
        id = f"{partition}-{position}"
        return BrokerMessage(record.value() or b"", id, headers, (str(partition), position), problem=problem)

    async def acknowledge(self, messages: Sequence[BrokerMessage]) -> None:
        """Only for Kafka's own tools to show. The ledger has the offsets that count."""
        offsets = [
            TopicPartition(self._topic, each, self._offsets[each]) for each in self._offsets.keys() & self._assigned
        ]
        self.consumer.commit(offsets=offsets, asynchronous=True)

    async def lag(self) -> int | None:
        return await run_sync(self._lag)

    def _lag(self) -> int | None:
        self.assign_new_partitions()
        unread = [TopicPartition(self._topic, each) for each in self._assigned - self._offsets.keys()]
        committed = self.consumer.committed(unread, timeout=_PATIENCE) if unread else []
        offsets = {each.partition: each.offset for each in committed} | self._offsets
        total = 0
        for reached in self.consumer.position([TopicPartition(self._topic, each) for each in self._assigned]):
            low, high = self.consumer.get_watermark_offsets(reached, timeout=_PATIENCE)
            # The client's own position also passes the mark that ends a transaction, which is no message.
            total += max(high - max(offsets[reached.partition], reached.offset, low), 0)
        return total


class _Writer:
    def __init__(self, endpoint: Endpoint) -> None:
        self._topic = endpoint.topic
        own = {"enable.idempotence": True, "linger.ms": 0, "message.timeout.ms": 10_000}
        self._producer = Producer(_settings(endpoint) | own | endpoint.options)

    async def publish(self, message: Outgoing) -> None:
        try:
            await run_sync(self._publish, message)
        except KafkaException as error:
            if error.args[0].code() in _FOR_GOOD:
                raise Refused(error.args[0].str()) from None
            raise

    def _publish(self, message: Outgoing) -> None:
        outcomes: list[KafkaError | None] = []
        headers: dict[str, Any] = {f"ce_{name}": value for name, value in message.attributes.items()}
        headers["content-type"] = "application/json"
        self._producer.produce(
            self._topic, message.payload, message.key, headers=headers, on_delivery=lambda why, _: outcomes.append(why)
        )
        while not outcomes:
            self._producer.poll(_WAIT)
        if outcomes[0]:
            raise KafkaException(outcomes[0])


class _Kafka:
    schemes = ("kafka",)

    @asynccontextmanager
    async def reader(self, endpoint: Endpoint, positions: Mapping[str, str]) -> AsyncIterator[_Reader]:
        reader = _Reader(endpoint, positions)
        try:
            await run_sync(reader.assign_new_partitions)
            yield reader
        finally:
            with anyio.move_on_after(_PATIENCE, shield=True):
                await run_sync(reader.consumer.close, abandon_on_cancel=True)

    @asynccontextmanager
    async def writer(self, endpoint: Endpoint) -> AsyncIterator[_Writer]:
        yield _Writer(endpoint)


BROKER = _Kafka()
