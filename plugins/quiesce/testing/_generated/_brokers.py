"""Messages come from a broker and go back to it through a sink. None is lost, doubled or out of order."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from random import Random
from typing import Any

import anyio
import msgspec

from quiesce import Event, Handler, Trigger, Turn, TurnRecord, provide
from quiesce.contracts.sources import Broker, BrokerMessage, Endpoint, Outgoing

from .._application import action
from ._jobs import Part, Program

_RELAY = "relay"
_KEYS = 3
_PATIENCE = 600  # seconds for the last messages to pass, once the broker is well


class _Reader:
    def __init__(self, broker: "MemoryBroker", start: int) -> None:
        self._broker = broker
        self._next = start

    async def fetch(self, limit: int) -> list[BrokerMessage]:
        broker = self._broker
        if self._next >= len(broker.messages):
            with anyio.move_on_after(1):
                await broker.added.wait()
        broker.fail_if_due("fetch")
        messages = broker.messages[self._next : self._next + min(limit, broker.most)]
        self._next += len(messages)
        return messages

    async def acknowledge(self, messages: Sequence[BrokerMessage]) -> None:
        self._broker.fail_if_due("acknowledge")
        self._broker.acknowledged = max(self._broker.acknowledged, self._next)

    async def lag(self) -> int | None:
        return len(self._broker.messages) - self._next


class MemoryBroker:
    """As a third party would write one. It is either a log with positions, or a queue with acknowledgements."""

    schemes = ("simulated",)

    def __init__(self, *, is_log: bool, most: int) -> None:
        self.is_log = is_log
        self.most = most  # messages in one fetch
        self.messages: list[BrokerMessage] = []
        self.acknowledged = 0
        self.published: list[Outgoing] = []
        self.failures: list[str] = []  # of the next calls, by their names
        self._added: anyio.Event | None = None

    @property
    def added(self) -> anyio.Event:
        self._added = self._added or anyio.Event()
        return self._added

    def add(self, data: Any) -> None:
        number = len(self.messages)
        position = ("", str(number + 1)) if self.is_log else None
        self.messages.append(BrokerMessage(msgspec.json.encode(data), str(number), position=position))
        self.added.set()
        self._added = None

    def fail_if_due(self, call: str) -> None:
        if call in self.failures:
            self.failures.remove(call)
            raise ConnectionError(f"the broker fails to {call}")

    @asynccontextmanager
    async def reader(self, endpoint: Endpoint, positions: Mapping[str, str]) -> AsyncIterator[_Reader]:
        yield _Reader(self, int(positions.get("", 0)) if self.is_log else self.acknowledged)

    @asynccontextmanager
    async def writer(self, endpoint: Endpoint) -> AsyncIterator["MemoryBroker"]:
        yield self

    async def publish(self, message: Outgoing) -> None:
        self.fail_if_due("publish")
        self.published.append(message)
        self.fail_if_due("confirm")

    @provide
    def broker(self) -> Broker:
        return self


class Brokers(Part):
    needs = ("brokers", "secrets")

    def __init__(self) -> None:
        self._handled: list[list[int]] = [[] for _ in range(_KEYS)]
        self._sent = [0] * _KEYS

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        self._broker = MemoryBroker(is_log=chance.random() < 0.5, most=chance.choice([1, 3, 500]))
        self._is_unordered = chance.random() < 0.3
        source = {"url": "simulated://broker", "topic": "in", "subject": "brokered.in"}
        if self._is_unordered:
            source |= {"order": "{data.number}", "order_key": "{data.key}"}
        config["sources"] = [{**source, "backlog": chance.choice([20, 10_000])}]
        config["sinks"] = [{"url": "simulated://broker", "topic": "out", "subject": "brokered.out"}]

    def plugins(self, worker: str) -> list[Any]:
        return [self._broker]

    def mounts(self, program: Program) -> list[Any]:
        async def relay(turn: Turn, event: Event) -> None:
            turn.emit("brokered.out", event.data)

        return [Handler(_RELAY, relay), Trigger(_RELAY, "brokered.in", _RELAY, _RELAY + "-{data.key}")]

    @action(5)
    async def send_to_the_broker(self, chance: Random, target: str) -> None:
        keys = chance.choices(range(_KEYS), k=chance.choice([1, 2, 8]))
        messages = []
        for key in keys:
            messages.append({"key": key, "number": self._sent[key]})
            self._sent[key] += 1
        if self._is_unordered:
            chance.shuffle(messages)
        self.story.tell(f"{len(messages)} messages arrive at the broker")
        for message in messages:
            self._broker.add(message)

    @action(2)
    async def upset_the_broker(self, chance: Random, target: str) -> None:
        call = chance.choice(["fetch", "acknowledge", "publish", "confirm"])
        self.story.tell(f"the broker will fail to {call}")
        self._broker.failures.append(call)

    def turn_ended(self, session: str, record: TurnRecord) -> None:
        if record.handler != _RELAY:
            return
        key = record.event.data["key"]
        number = record.event.data["number"]
        if number != len(self._handled[key]):
            self.story.fail("sources", f"message {number} of key {key} was handled after {self._handled[key][-5:]}")
        self._handled[key].append(number)

    def _published(self) -> list[list[int]]:
        """As a consumer sees them, which drops an id that it has had."""
        numbers: list[list[int]] = [[] for _ in range(_KEYS)]
        for payload in {each.attributes["id"]: each.payload for each in self._broker.published}.values():
            data = msgspec.json.decode(payload)
            numbers[data["key"]].append(data["number"])
        return numbers

    async def finish(self) -> None:
        """What is still in the broker is no unfinished turn, so nothing else waits for it."""
        self._broker.failures.clear()
        for _ in range(_PATIENCE):
            if [*map(len, self._handled)] == self._sent:
                return
            await anyio.sleep(1)

    async def check(self) -> None:
        if not self.story.finished:
            return
        for key, published in enumerate(self._published()):
            wanted = [*range(self._sent[key])]
            if self._handled[key] != wanted:
                self.story.fail("sources", f"of {len(wanted)} messages of key {key}, {self._handled[key]} were handled")
            if published != wanted:
                self.story.fail("sinks", f"of {len(wanted)} events of key {key}, {published} were published")
