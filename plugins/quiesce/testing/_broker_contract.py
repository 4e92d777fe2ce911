"""What `[[sources]]` and `[[sinks]]` rely on in a broker, as tests that its plugin can inherit."""

from collections.abc import Sequence

import anyio
import msgspec
import pytest

from quiesce.contracts.sources import Broker, BrokerMessage, Endpoint, Outgoing, Reader
from quiesce.shared.cloudevents import read_cloud_event

_PATIENCE = 60.0


async def _publish(broker: Broker, endpoint: Endpoint, numbers: range) -> None:
    async with broker.writer(endpoint) as writer:
        for number in numbers:
            attributes = {"specversion": "1.0", "id": f"é {number}", "source": "test", "type": "counted"}
            await writer.publish(Outgoing(msgspec.json.encode(number), attributes, "one key"))


async def _fetch_some(reader: Reader, limit: int) -> list[BrokerMessage]:
    with anyio.fail_after(_PATIENCE):
        while True:
            messages = await reader.fetch(limit)
            if messages:
                assert len(messages) <= limit
                return messages


async def _take(reader: Reader, count: int, positions: dict[str, str]) -> list[BrokerMessage]:
    taken: list[BrokerMessage] = []
    while len(taken) < count:
        messages = await _fetch_some(reader, count - len(taken))
        await reader.acknowledge(messages)
        positions.update(message.position for message in messages if message.position)
        taken += messages
    return taken


def _numbers(messages: Sequence[BrokerMessage]) -> list[int]:
    return [int(message.payload) for message in messages]


class BrokerContract:
    """Give it the fixtures `broker`, and `endpoint`: a new and empty topic, which keeps what is published to it."""

    pytestmark = pytest.mark.anyio

    async def test_messages_come_in_order_with_their_attributes(self, broker: Broker, endpoint: Endpoint) -> None:
        await _publish(broker, endpoint, range(25))
        async with broker.reader(endpoint, {}) as reader:
            messages = await _take(reader, 25, {})
        assert _numbers(messages) == [*range(25)]
        event = read_cloud_event(messages[3].headers, 3)
        assert event
        assert (event.headers["ce-id"], event.headers["ce-type"]) == ("é 3", "counted")
        ids = [message.id for message in messages if message.id]
        assert len(set(ids)) == len(ids)

    async def test_a_new_reader_gets_just_what_was_not_acknowledged(self, broker: Broker, endpoint: Endpoint) -> None:
        positions: dict[str, str] = {}
        await _publish(broker, endpoint, range(8))
        async with broker.reader(endpoint, {}) as reader:
            await _take(reader, 3, positions)
            (first, *_) = await _fetch_some(reader, 2)
        async with broker.reader(endpoint, positions) as reader:
            again = await _take(reader, 5, positions)
            assert await reader.fetch(10) == []
        assert (_numbers(again), again[0].id) == ([3, 4, 5, 6, 7], first.id)

    async def test_the_lag_is_what_has_not_been_fetched_if_it_is_known(
        self, broker: Broker, endpoint: Endpoint
    ) -> None:
        await _publish(broker, endpoint, range(6))
        async with broker.reader(endpoint, {}) as reader:
            await _take(reader, 2, {})
            assert await reader.lag() in (4, None)
