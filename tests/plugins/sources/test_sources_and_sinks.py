"""What holds for any broker, shown on one that a third party provides."""

import json
from contextlib import asynccontextmanager

import anyio
import pytest

from quiesce import Event, Kernel, QuiesceError, Turn, admin, handler, on, provide
from quiesce._values._records import TRIGGERS
from quiesce.contracts.sources import Broker, BrokerMessage, Lag, Refused
from quiesce.drivers import Driver
from quiesce.drivers.memory import MemoryBus, MemoryLedger
from quiesce.lowlevel import read_payload
from quiesce_plugins.sources.brokers import _sink, _source
from tests.support import kernel_with, plugin, stored_bytes, until

SOURCE = {"url": "fake://host", "topic": "orders", "subject": "orders.placed"}
SINK = {"url": "fake://host", "topic": "out", "subject": "out.*"}
ORDERED = SOURCE | {"order": "{data.at}", "order_key": "{data.key}", "order_wait": 0.1}
CLOUD = {"specversion": "1.0", "id": "7", "source": "/shop", "type": "order.placed"}


class Fake:
    """A queue that gives a new reader all that has not been acknowledged."""

    schemes = ("fake",)

    def __init__(self, *messages):
        self.queue = list(messages)
        self.published = []
        self.failures = {"fetch": 0, "acknowledge": 0, "publish": 0}
        self.readers = 0
        self.before_return = None

    def fail_if_due(self, method):
        if self.failures[method]:
            self.failures[method] -= 1
            raise ConnectionError("it has gone")

    @asynccontextmanager
    async def reader(self, endpoint, positions):
        self.readers += 1
        yield self

    @asynccontextmanager
    async def writer(self, endpoint):
        yield self

    async def fetch(self, limit):
        await anyio.sleep(0.005)
        self.fail_if_due("fetch")
        messages = self.queue[:limit]
        if messages and self.before_return:
            stall, self.before_return = self.before_return, None
            await stall()
        return messages

    async def acknowledge(self, messages):
        self.fail_if_due("acknowledge")
        del self.queue[: len(messages)]

    async def lag(self):
        return len(self.queue)

    async def publish(self, message):
        self.fail_if_due("publish")
        if b"huge" in message.payload:
            raise Refused("it is too large")
        self.published.append(message)

    def kernel(self, *members, config=None, **options):
        @provide
        def fake() -> Broker:
            return self

        config = {"url": "memory://", "worker": {"backoff": 0.001, "drain": 0}, **(config or {"sources": [SOURCE]})}
        return Kernel(config, plugins=[plugin(fake, name="fake"), plugin(*members)], **options)


def numbered(count):
    return [BrokerMessage(b"%d" % number, f"id {number}") for number in range(count)]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name in ("_FIRST_PAUSE", "_STANDBY_POLL", "_LOOK_EVERY"):
        monkeypatch.setattr(_source, name, 0.02)
    monkeypatch.setattr(_sink, "_LOOK_EVERY", 0.02)


@pytest.fixture
def heard():
    return []


@pytest.fixture
def hear(heard):
    @on("orders.>")
    async def hear(event: Event):
        heard.append(event)

    return hear


async def drained(broker, kernel):
    await until(lambda: not broker.queue)
    await kernel.idle()


def state_of(kernel):
    return next(each.state for each in kernel.plugins if each.name == "brokers")


async def test_a_message_whose_acknowledgement_was_lost_is_dropped_when_it_comes_again(hear, heard):
    broker = Fake(*numbered(5), BrokerMessage(b"9", "id 2"))
    broker.failures["acknowledge"] = 1
    async with broker.kernel(hear) as kernel:
        await drained(broker, kernel)
    assert ([event.data for event in heard], broker.readers) == ([0, 1, 2, 3, 4], 2)


async def test_a_source_is_degraded_while_its_broker_is_gone_and_then_goes_on(hear, heard):
    broker = Fake(*numbered(2))
    broker.failures["fetch"] = 1000
    async with broker.kernel(hear) as kernel:
        await until(lambda: state_of(kernel) == "degraded")
        broker.failures["fetch"] = 0
        await until(lambda: len(heard) == 2 and state_of(kernel) == "active")


async def test_a_reader_that_stalled_and_was_replaced_stores_nothing(hear, heard):
    """Its messages have no id, so only the swap can stop it."""
    broker = Fake(BrokerMessage(b"1"))
    store = Driver(MemoryLedger(), MemoryBus())

    async def stall():
        progress = await kernel.get("broker-sources/orders")
        broker.queue.clear()  # as the other worker would have
        await kernel.put("broker-sources/orders", {**progress, "term": "another's", "worker": None})

    broker.before_return = stall
    async with broker.kernel(hear, driver=store) as kernel:
        await until(lambda: broker.readers == 2)
        await kernel.idle()
    assert heard == []


async def test_one_of_two_workers_reads_and_the_other_takes_over_when_it_drains(hear, heard):
    broker = Fake(*numbered(3))
    store = Driver(MemoryLedger(), MemoryBus())
    async with broker.kernel(hear, driver=store) as first:
        await drained(broker, first)
        async with broker.kernel(hear, driver=store) as second:
            await anyio.sleep(0.1)
            assert broker.readers == 1
            await first.drain()
            await until(lambda: broker.readers == 2)
            broker.queue += numbered(5)[3:]
            await drained(broker, second)
    assert [event.data for event in heard] == [0, 1, 2, 3, 4]


async def test_an_older_worker_routes_no_message_of_a_new_source_before_its_trigger_is_recorded(hear, heard):
    class Slow(MemoryLedger):
        async def commit(self, batch):
            if TRIGGERS in batch.puts:
                await anyio.sleep(0.2)
            return await super().commit(batch)

    broker = Fake(*numbered(3))
    store = Driver(Slow(), MemoryBus())
    async with broker.kernel(config={"sources": []}, driver=store), broker.kernel(hear, driver=store) as kernel:
        await drained(broker, kernel)
    assert [event.data for event in heard] == [0, 1, 2]


async def test_a_backlog_stays_in_the_broker_and_turns_that_wait_are_no_backlog():
    go_on = anyio.Event()

    @on("orders.placed", session="{data}")
    async def work(turn: Turn):
        await go_on.wait()
        await turn.wait("never")

    broker = Fake(*numbered(100))
    async with broker.kernel(work, config={"sources": [SOURCE | {"backlog": 20}]}) as kernel:
        (source,) = kernel.mounts.services(Lag).values()

        async def is_held_back():
            return await source.lag() == 80

        await until(is_held_back)
        await anyio.sleep(0.2)
        assert len(broker.queue) == 80
        go_on.set()
        await drained(broker, kernel)


@pytest.mark.parametrize(
    ("message", "why"),
    [
        (BrokerMessage(b"x" * 101), "101 bytes, and max_bytes is 100"),
        (BrokerMessage(b'{"order": ', headers={"content-type": "application/json"}), "is not JSON"),
        (BrokerMessage(b'{"other": 1}'), 'has no "order"'),
        (BrokerMessage(b'{"order": null}'), "is empty"),
        (BrokerMessage(b'{"order": 1}', headers={"ce_specversion": "1.0"}), 'CloudEvent with no "id"'),
        (BrokerMessage(b"{}", problem="it is torn"), "it is torn"),
    ],
)
async def test_a_message_that_cannot_be_read_is_a_dead_letter_and_blocks_nothing(hear, heard, message, why):
    broker = Fake(message, BrokerMessage(b'{"order": 2}'), BrokerMessage(b'{"order": 2}'))
    async with broker.kernel(hear, config={"sources": [SOURCE | {"max_bytes": 100, "id": "{data.order}"}]}) as kernel:
        await drained(broker, kernel)
        (dead,) = await admin.dead_letters(kernel)
        assert why in dead.error and [event.data for event in heard] == [{"order": 2}]
    assert dead.event.data == read_payload(message.payload)[0]


@pytest.mark.parametrize(
    "message",
    [
        *(
            BrokerMessage(b'{"total": 5}', headers={prefix + name: value for name, value in CLOUD.items()})
            for prefix in ("ce_", "ce-", "cloudEvents_", "cloudEvents:", "")
        ),
        BrokerMessage(json.dumps(CLOUD | {"data": {"total": 5}}).encode()),
    ],
)
async def test_a_cloud_event_keeps_its_id_type_and_attributes(hear, heard, message):
    broker = Fake(message, message)
    async with broker.kernel(hear, config={"sources": [SOURCE | {"subject": "orders.{headers.ce-type}"}]}) as kernel:
        await drained(broker, kernel)
    (event,) = heard
    assert (event.subject, event.data, event.id) == ("orders.order.placed", {"total": 5}, "orders:/shop 7")
    assert event.headers["ce-source"] == "/shop"


async def test_a_dead_message_that_is_mended_and_sent_with_the_same_id_is_no_repeat(hear, heard):
    torn = BrokerMessage(b'{"order": ', "7", {"content-type": "application/json"})
    mended = BrokerMessage(b'{"order": 1}', "7", torn.headers)
    broker = Fake(torn, torn, mended, mended)
    async with broker.kernel(hear) as kernel:
        await drained(broker, kernel)
        assert len(await admin.dead_letters(kernel)) == 1
    assert [event.data for event in heard] == [{"order": 1}]


@pytest.mark.parametrize(("subject", "times"), [("order.placed", 1), ("orders.placed", 0)])
async def test_a_source_that_no_trigger_hears_says_so(hear, caplog, subject, times):
    broker = Fake(*numbered(1))
    async with broker.kernel(hear, config={"sources": [SOURCE | {"subject": subject}]}) as kernel:
        await drained(broker, kernel)
        broker.queue += numbered(2)
        await drained(broker, kernel)
    assert caplog.text.count(f'no trigger hears "{subject}"') == times


async def test_a_source_at_its_bound_says_so_and_is_well_again_when_its_broker_is(caplog):
    caplog.set_level("INFO")

    @on("orders.placed")
    async def stick():
        await anyio.sleep_forever()

    class Flaky(Fake):
        is_gone = False

        async def lag(self):
            if self.is_gone:
                raise ConnectionError

    broker = Flaky(*numbered(10))
    async with broker.kernel(stick, config={"sources": [SOURCE | {"backlog": 4}]}) as kernel:
        await until(lambda: 'the source "orders" waits, since 4 events and turns lack a worker' in caplog.text)
        broker.is_gone = True
        await until(lambda: state_of(kernel) == "degraded")
        broker.is_gone = False
        await until(lambda: state_of(kernel) == "active")


async def test_a_sink_is_well_again_once_another_worker_has_published_what_it_could_not():
    store = Driver(MemoryLedger(), MemoryBus())
    cut_off = Fake()
    cut_off.failures["publish"] = 10**6
    connected = Fake()
    async with cut_off.kernel(config={"sinks": [SINK]}, driver=store) as first:
        await first.emit("out.a", 1)
        await until(lambda: state_of(first) == "degraded")
        await first.drain()
        async with connected.kernel(config={"sinks": [SINK]}, driver=store):
            await until(lambda: connected.published)
            await until(lambda: state_of(first) == "active")


async def test_text_and_bytes_are_kept_as_they_are(hear, heard):
    broker = Fake(*map(BrokerMessage, [b"plain words", b"\xff\x00", b"", b'"\\ud83d"']))
    async with broker.kernel(hear) as kernel:
        await drained(broker, kernel)
    assert [event.data for event in heard] == ["plain words", "/wA=", None, '"\\ud83d"']


async def test_json_after_a_byte_order_mark_is_json_and_a_torn_header_blocks_nothing(hear, heard):
    labelled = {"content-type": "application/json"}
    broker = Fake(BrokerMessage(b'\xef\xbb\xbf{"a": 1}', headers=labelled), BrokerMessage(b"2", None, {"h": "\udc80"}))
    async with broker.kernel(hear) as kernel:
        await drained(broker, kernel)
    assert [(event.data, event.headers) for event in heard] == [({"a": 1}, labelled), (2, {"h": "\ufffd"})]


async def test_large_messages_are_stored_a_few_at_a_time(hear, heard):
    broker = Fake(*(BrokerMessage(b"%d" % number + b" " * 1_000_000) for number in range(9)))
    async with broker.kernel(hear) as kernel:
        await drained(broker, kernel)
        assert (await kernel.get("broker-sources/orders"))["batches"] == 3
    assert [event.data for event in heard] == [*range(9)]


def placed(*values, key="a"):
    return [BrokerMessage(json.dumps({"key": key, "at": value}).encode(), f"{key} {value}") for value in values]


@pytest.mark.parametrize(
    "values",
    [
        [-1, 2, "9", 10, 10.5, 2**63, 2**63 + 1],
        ["2026-01-01T12:00:00+02:00", "2026-01-01T11:00:00Z", "2026-01-01T11:00:00.5Z", "2026-01-01T11:30:00"],
        ["01H0A", "01H0B", "01H1A"],
    ],
)
async def test_a_field_gives_the_order_where_the_broker_keeps_none(hear, heard, values):
    broker = Fake(*placed(*values[::-1], values[0], None))
    async with broker.kernel(hear, config={"sources": [ORDERED | {"backlog": 2}]}) as kernel:  # so in several batches
        await until(lambda: len(heard) == len(values))
        await kernel.idle()
        (dead,) = await admin.dead_letters(kernel)
    assert [event.data["at"] for event in heard] == values
    assert "its order, {data.at}, is empty" in dead.error


@pytest.mark.parametrize(("later", "wanted"), [(ORDERED, [1, 2, 3]), (SOURCE, [2, 3, 1])])
async def test_messages_that_are_held_for_their_order_outlast_their_worker(hear, heard, later, wanted):
    broker = Fake(*placed(3, 2))
    store = Driver(MemoryLedger(), MemoryBus())
    async with broker.kernel(hear, config={"sources": [ORDERED | {"order_wait": 60}]}, driver=store) as kernel:
        await drained(broker, kernel)
    assert heard == []
    broker.queue += placed(1)
    async with broker.kernel(hear, config={"sources": [later]}, driver=store):
        await until(lambda: len(heard) == 3)
    assert [event.data["at"] for event in heard] == wanted


async def test_no_more_than_a_thousand_are_held_and_one_key_lets_go_of_no_other(hear, heard):
    broker = Fake(*placed(5000), *placed(*range(1, 1000), key="b"), *placed(4999), *placed(0, key="b"))
    async with broker.kernel(hear, config={"sources": [ORDERED | {"order_wait": 60}]}) as kernel:
        await drained(broker, kernel)
    assert [event.data["at"] for event in heard] == [0, 1, 4999, 5000]


async def test_a_sink_that_feeds_its_own_source_is_stopped_as_any_loop_is():
    class Looped(Fake):
        async def publish(self, message):
            await super().publish(message)
            self.queue.append(BrokerMessage(message.payload, headers=message.attributes))

    broker = Looped(*numbered(1))
    config = {"sources": [SOURCE], "sinks": [SINK | {"subject": "orders.*"}], "worker": {"max_depth": 3}}
    async with broker.kernel(config=config) as kernel:
        (dead,) = await until(lambda: admin.dead_letters(kernel))
    assert "max_depth" in dead.error and len(broker.published) == 4


async def test_a_reload_in_the_middle_of_a_publish_holds_nothing_up():
    entered = anyio.Event()

    class Slow(Fake):
        async def publish(self, message):
            if not entered.is_set():
                entered.set()
                await anyio.sleep_forever()
            await super().publish(message)

    broker = Slow(*numbered(3))
    async with broker.kernel(config={"sources": [SOURCE], "sinks": [SINK | {"subject": "orders.*"}]}) as kernel:
        await entered.wait()
        await kernel.reload("brokers")
        await until(lambda: len(broker.published) == 3, 10)
    assert [each.payload for each in broker.published] == [b"0", b"1", b"2"]


@pytest.mark.parametrize(("takes", "wanted"), [(0.1, [1]), (3600, [1, 1])])
async def test_a_reload_gives_a_stored_message_some_time_to_be_acknowledged(hear, heard, monkeypatch, takes, wanted):
    monkeypatch.setattr(_source, "_GRACE", 60 if takes < 1 else 0.01)
    entered = anyio.Event()

    class Slow(Fake):
        async def acknowledge(self, messages):
            if not entered.is_set():
                entered.set()
                await anyio.sleep(takes)
            await super().acknowledge(messages)

    broker = Slow(BrokerMessage(b"1"))
    async with broker.kernel(hear) as kernel:
        await entered.wait()
        await kernel.reload("brokers")
        await drained(broker, kernel)
    assert [event.data for event in heard] == wanted


async def test_an_erasure_reaches_what_a_sink_has_published_is_publishing_and_has_queued(tmp_path):
    @on("orders.placed", session="{data.who}", scope="{data.who}")
    async def work(turn: Turn, event: Event):
        turn.emit("out.a", event.data)

    def order(who, word):
        return BrokerMessage(json.dumps({"who": who, "word": word}).encode())

    broker = Fake(order("ann", "private-1"))
    config = {"url": f"sqlite:///{tmp_path}/state.db", "sources": [SOURCE], "sinks": [SINK]}
    async with broker.kernel(work, config=config) as kernel:
        await until(lambda: broker.published)
        broker.failures["publish"] = 10**6
        broker.queue.append(order("ann", "private-2"))
        await until(lambda: state_of(kernel) == "degraded")
        broker.queue += [order("bob", "public"), order("ann", "private-3")]

        async def are_all_queued():
            return len(await admin.unfinished_turns(kernel, "sink:out")) == 3

        await until(are_all_queued)
        async with Kernel(config, role="client") as client:
            assert (await admin.erase(client, "ann")).kept_sessions == []
        broker.failures["publish"] = 0
        await until(lambda: len(broker.published) == 2)
        await kernel.idle()
        assert b"private-" not in stored_bytes(tmp_path / "state.db")
    assert [json.loads(each.payload)["word"] for each in broker.published] == ["private-1", "public"]


async def test_a_sink_keeps_its_order_through_an_outage_and_passes_over_what_is_refused():
    @handler
    async def work(turn: Turn):
        for word in ("one", "huge", "two"):
            turn.emit("out.a", {"word": word})

    @handler(retries=0)
    async def fail(turn: Turn):
        turn.emit("out.a", {"word": "never committed"})
        raise ValueError

    broker = Fake()
    broker.failures["publish"] = 8  # more than `worker.retries`
    sink = SINK | {"key": "{data.word}"}
    async with broker.kernel(work, fail, config={"sinks": [sink]}) as kernel:
        await kernel.run("test.fail")
        await kernel.run("test.work")
        await until(lambda: len(broker.published) == 2)
        await kernel.idle()
        ids = [turn.event.id for turn in await kernel.history("sink:out") if turn.status == "committed"]
        assert sum("it is too large" in dead.error for dead in await admin.dead_letters(kernel)) == 1
        assert state_of(kernel) == "active"
    assert [(each.key, each.attributes["id"]) for each in broker.published] == [("one", ids[0]), ("two", ids[1])]


@pytest.mark.parametrize(
    ("sources", "problem"),
    [
        ([SOURCE], "url must start with one of: amqp://"),
        ([SOURCE | {"url": "redis://host"}] * 2, 'two entries named "orders"'),
        ([SOURCE | {"url": "redis://host", "password": "${NOT_SET}"}], '"NOT_SET" has no value'),
        ([SOURCE | {"url": "redis://:pa55word@[host"}], "is not valid"),
        ([SOURCE | {"url": "redis://host", "tls": {"ca_file": "none.pem"}}], "cannot load the tls files"),
        ([SOURCE | {"url": "redis://:pa55word/more@host"}], 'give it as "password"'),
        ([SOURCE | {"url": "redis:///0"}], "must be SCHEME://HOST"),
        ([SOURCE | {"order": "number"}], "must name a field"),
        ([SOURCE | {"order_key": "{data.key}"}], 'needs "order"'),
        ([SOURCE | {"id": "order"}], "must name a field"),
        ([SOURCE | {"subject": "orders.*"}], "is not a subject"),
    ],
)
async def test_a_mistake_in_the_config_is_named(sources, problem):
    with pytest.raises(QuiesceError, match=problem) as raised:
        async with kernel_with(config={"sources": sources}):
            pass
    assert "pa55word" not in str(raised.value)
