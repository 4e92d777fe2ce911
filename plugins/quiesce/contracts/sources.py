"""Sources and sinks of events: what a broker's plugin provides, and what a source tells those who watch."""

import ssl
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Protocol

import msgspec

__all__ = ["Broker", "BrokerMessage", "Endpoint", "Lag", "Outgoing", "Reader", "Refused", "Tls", "Writer"]


class Lag(Protocol):
    """Mount one under the name of each source that leaves a backlog elsewhere, as in a broker."""

    async def lag(self) -> int | None:
        """How many messages are yet to be taken in, by any worker. None if that is not known."""


class Tls(msgspec.Struct, frozen=True):
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None

    def context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca_file)
        if self.cert_file:
            context.load_cert_chain(self.cert_file, self.key_file, password="")
        return context


class Endpoint(msgspec.Struct, frozen=True):
    """A topic, and how to reach it. `url` has no user or password. `group` is the name by which the broker knows us.

    `earlier_topics` are those that the source has read before, for a broker that remembers subscriptions.
    """

    url: str
    topic: str
    group: str
    user: str | None = None
    password: str | None = None
    tls: Tls | None = None
    options: dict[str, Any] = {}
    earlier_topics: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<{self.topic} at {self.url}>"


class BrokerMessage(msgspec.Struct, frozen=True):
    """`id` must be the same when the message is delivered again, or else None.

    A broker that can be read from any point gives a `position`: a partition, and where to go on in it after this.
    """

    payload: bytes
    id: str | None = None
    headers: dict[str, str] = {}
    position: tuple[str, str] | None = None
    receipt: Any = None  # for `acknowledge`
    problem: str | None = None  # why it cannot be read


class Outgoing(msgspec.Struct, frozen=True):
    """`payload` is JSON, and `attributes` are those of a CloudEvent. Messages with the same `key` keep their order."""

    payload: bytes
    attributes: dict[str, str]
    key: str


class Refused(Exception):
    """The broker will never take this message."""


class Reader(Protocol):
    """Any error ends it, and a new one is opened. One worker at a time has one."""

    async def fetch(self, limit: int) -> list[BrokerMessage]:
        """The next messages, in order. It returns none after a second or two, and raises if the broker has gone."""

    async def acknowledge(self, messages: Sequence[BrokerMessage]) -> None:
        """Called with all of the last fetch, once their events are durable."""

    async def lag(self) -> int | None:
        """It is never called during another method."""


class Writer(Protocol):
    async def publish(self, message: Outgoing) -> None:
        """Return once the broker has it. After any error but `Refused`, a new writer is given it again."""


class Broker(Protocol):
    """Provide one to add URL schemes to `[[sources]]` and `[[sinks]]`."""

    @property
    def schemes(self) -> Collection[str]: ...

    def reader(self, endpoint: Endpoint, positions: Mapping[str, str]) -> AbstractAsyncContextManager[Reader]:
        """It begins at the `positions` that were last stored, or else with the first message not acknowledged."""

    def writer(self, endpoint: Endpoint) -> AbstractAsyncContextManager[Writer]: ...
