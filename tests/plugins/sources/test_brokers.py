"""Each bundled broker, against a server."""

import json
import logging
import random
import socket
import struct
import subprocess
from importlib import import_module

import anyio
import httpx2
import pytest

from quiesce import Config, Event, Kernel, Turn, admin, handler, on
from quiesce.lowlevel import trace_headers
from quiesce.testing import BrokerContract
from quiesce_plugins.sources.brokers import _pushed
from tests.broker_servers import PASSWORD, SERVERS, Kafka, Mosquitto, Redis
from tests.nats_servers import free_port
from tests.support import QUIESCE, kernel_with, long, until

KEYS = 8
COUNTER = """
from quiesce import Event, Turn, on

@on("counted", session="{data.key}")
async def count(turn: Turn, event: Event):
    expected = await turn.state.get(f"counts/{turn.session}", 0)
    if int(event.data["number"]) != expected:
        turn.state.append("out-of-order", [turn.session, expected, event.data["number"]])
    turn.state.put(f"counts/{turn.session}", expected + 1)
    turn.state.add(f"sums/{turn.session}", int(event.data["number"]))
"""


@pytest.fixture(scope="module", params=SERVERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def server(name):
    with SERVERS[name]() as server:
        yield server


def broker_named(name):
    return import_module(f"quiesce_plugins.sources.brokers._{name}").BROKER


@pytest.fixture
def broker(name):
    return broker_named(name)


@pytest.fixture
async def endpoint(server):
    return server.endpoint(await server.new_topic())


class TestContract(BrokerContract):
    pass


def state_of(kernel):
    return next(each for each in kernel.plugins if each.name == "brokers")


async def test_what_a_sink_publishes_a_source_reads_in_order(server):
    heard = []
    traces = set()
    trace = f"00-{'ab' * 16}"

    @handler
    async def work(turn: Turn):
        for number in range(12):
            turn.emit("orders.shipped", {"number": number, "note": "é\n"})

    @on("back.>")
    async def hear(event: Event):
        heard.append((event.subject, event.data["number"], event.data["note"], event.headers["ce-scope"]))
        traced = trace_headers(event.headers)
        traces.add((traced["traceparent"][:35], traced["tracestate"]))

    topic = await server.new_topic()
    config = {
        "sinks": [server.section(topic, subject="orders.*")],
        "sources": [server.section(topic, subject="back.{headers.ce-type}")],
    }
    async with kernel_with(work, hear, config=config) as kernel:
        await kernel.run(
            "test.work", scope="acme", headers={"traceparent": f"{trace}-{'cd' * 8}-01", "tracestate": "a=1"}
        )
        await until(lambda: len(heard) == 12, 60)
    assert traces == {(trace, "a=1")}
    assert heard == [("back.orders.shipped", number, "é\n", "acme") for number in range(12)]


async def test_a_wrong_password_shows_as_trouble_and_is_not_quoted(name, server, caplog):
    if name in ("kafka", "sqs"):
        pytest.skip("its stand-in checks no login")
    section = server.section(await server.new_topic(), subject="in", password="wr0ng-word")
    async with kernel_with(config={"sources": [section]}) as kernel:
        await until(lambda: state_of(kernel).state == "degraded")
        assert server.url in state_of(kernel).error
    assert "wr0ng-word" not in caplog.text and PASSWORD not in caplog.text


async def test_a_source_and_a_sink_take_a_rotated_password(name, server, tmp_path, monkeypatch, caplog):
    if name in ("kafka", "sqs"):
        pytest.skip("its stand-in checks no login")
    heard = []

    @on("in")
    async def hear(event: Event):
        heard.append(event.data)

    file = tmp_path / "password"
    file.write_text("the-old-word")
    monkeypatch.setenv("BROKER_PASSWORD_FILE", str(file))
    link = server.section(await server.new_topic(), password="${BROKER_PASSWORD}")
    config = {"sinks": [link | {"subject": "out"}], "sources": [link | {"subject": "in"}]}
    caplog.clear()
    async with kernel_with(hear, config=config) as kernel:
        await until(lambda: state_of(kernel).state == "degraded")
        file.write_text(PASSWORD)
        await until(lambda: state_of(kernel).state == "active")
        await kernel.emit("out", {"word": "tea"})
        await until(lambda: heard)
    assert heard == [{"word": "tea"}]
    assert "the-old-word" not in caplog.text and PASSWORD not in caplog.text


def over_tls(name, server, topic, *, host="127.0.0.1", authority="ca", client="client"):
    if name in ("kafka", "sqs"):
        pytest.skip("its stand-in has no TLS")
    files = {"ca_file": authority and f"{authority}.pem", "cert_file": f"{client}.pem", "key_file": f"{client}.key"}
    tls = {key: str(server.folder / file) for key, file in files.items() if file}
    return {"url": f"{server.scheme}://{server.user}:{PASSWORD}@{host}:{server.tls_port}", "topic": topic, "tls": tls}


async def test_a_sink_and_a_source_work_over_tls_with_a_clients_certificate(name, server, caplog):
    caplog.set_level(logging.DEBUG)
    heard = []

    @on("in")
    async def hear(event: Event):
        heard.append(event.data)

    link = over_tls(name, server, await server.new_topic())
    caplog.clear()
    config = {"sinks": [link | {"subject": "out"}], "sources": [link | {"subject": "in"}]}
    async with kernel_with(hear, config=config) as kernel:
        await kernel.emit("out", {"number": 1})
        await until(lambda: heard)
    assert heard == [{"number": 1}]
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ({"authority": "stranger"}, "certificate verify failed"),
        ({"authority": None}, "certificate verify failed"),
        ({"host": "localhost"}, "Hostname mismatch"),
        ({"client": "stranger"}, "Error"),
    ],
)
async def test_a_bad_certificate_is_refused_and_no_password_is_shown(name, server, caplog, mistake, said):
    caplog.set_level(logging.INFO)
    link = over_tls(name, server, await server.new_topic(), **mistake)
    port = free_port()
    config = {"sources": [link | {"subject": "in"}], "plugin": {"health": {"port": port}}}
    async with kernel_with(config=config) as kernel, httpx2.AsyncClient(trust_env=False) as client:
        await until(lambda: state_of(kernel).state == "degraded")
        health = (await client.get(f"http://127.0.0.1:{port}/health")).text
        metrics = (await client.get(f"http://127.0.0.1:{port}/metrics")).text
    assert said in health
    assert PASSWORD not in health + metrics + caplog.text


async def heard_from(server, ledger, count, topic="orders", **more):
    """What a worker hears, until it has `count` events."""
    heard = []

    @on("in")
    async def hear(event: Event):
        heard.append(event.data["word"])

    source = server.section(topic, subject="in", name="orders", **more)
    async with kernel_with(hear, config={"url": ledger, "sources": [source]}) as kernel:
        await until(lambda: len(heard) >= count)
        await kernel.idle()
    return heard


async def test_a_kafka_topic_that_is_made_again_is_read_from_its_start(tmp_path):
    for words in (["a", "b"], ["c", "d", "e"], ["f"]):
        with Kafka() as server:
            await server.send("orders", [("key", {"word": word}) for word in words])
            assert await heard_from(server, f"sqlite:///{tmp_path}/state.db", len(words)) == words


async def test_a_redis_stream_that_is_made_again_is_read_from_its_start_and_one_that_is_trimmed_is_not(tmp_path):
    with Redis() as server:
        async with server.client() as client:
            for words in (["a", "b"], ["c", "d", "e"], ["f", "g"]):
                await client.delete("orders")
                for number, word in enumerate(words, 1):
                    await client.xadd("orders", {"word": word}, id=f"{number}-0")
                assert await heard_from(server, f"sqlite:///{tmp_path}/state.db", len(words)) == words
            await client.xadd("orders", {"word": "h"}, maxlen=2, approximate=False)
            assert await heard_from(server, f"sqlite:///{tmp_path}/state.db", 1) == ["h"]


async def test_a_redis_stream_on_another_server_is_read_from_its_start_unless_it_is_a_copy(tmp_path):
    ledger = f"sqlite:///{tmp_path}/state.db"
    streams = [{"1-0": "a", "3-0": "b"}, {"2-0": "c", "4-0": "d"}, {"2-0": "c", "4-0": "d", "5-0": "e"}]
    for entries, wanted in zip(streams, (["a", "b"], ["c", "d"], ["e"]), strict=True):
        with Redis() as server:
            async with server.client() as client:
                for id, word in entries.items():
                    await client.xadd("orders", {"word": word}, id=id)
            assert await heard_from(server, ledger, 1) == wanted


async def test_a_source_that_returns_to_an_earlier_topic_goes_on_where_it_was(tmp_path):
    options = {"socket_connect_timeout": 9, "decode_responses": True}  # which the plugin sets too
    with Redis() as server:
        for topic, word in (("old", "a"), ("new", "b"), ("old", "c")):
            await server.send(topic, [("key", {"word": word})])
            assert await heard_from(server, f"sqlite:///{tmp_path}/state.db", 1, topic, options=options) == [word]


async def test_large_redis_entries_are_read_a_few_at_a_time():
    with Redis() as server:
        await server.send("orders", [("key", {"word": "x" * 1_000_000})] * 26)
        async with broker_named("redis").reader(server.endpoint("orders"), {}) as reader:
            assert [len(await reader.fetch(500)) for _ in range(3)] == [16, 8, 2]


async def test_an_mqtt_source_with_a_new_topic_gets_what_was_queued_and_no_more_of_the_old(tmp_path):
    heard = []

    @on("in")
    async def hear(event: Event):
        heard.append(event.data["word"])

    async def is_heard(topic, word):
        await server.send(topic, [("key", {"word": word})])
        await anyio.sleep(0.1)
        return word in heard

    def kernel_on(topic):
        source = server.section(topic, subject="in", name="orders")
        return kernel_with(hear, config={"url": f"sqlite:///{tmp_path}/state.db", "sources": [source]})

    with Mosquitto() as server:
        async with kernel_on("old"):
            await until(lambda: is_heard("old", "first"))
        await is_heard("old", "queued")
        async with kernel_on("new"):
            await until(lambda: is_heard("new", "second"))
            await is_heard("old", "unwanted")
            await until(lambda: is_heard("new", "last"))
    assert set(heard) == {"first", "queued", "second", "last"}


async def test_an_mqtt_broker_that_sends_more_than_fits_loses_and_repeats_nothing(monkeypatch):
    monkeypatch.setattr(_pushed, "_MOST", 70)
    with Mosquitto() as server:
        topic = await server.new_topic()
        await server.send(topic, [("key", number) for number in range(300)])
        assert await sorted_out(server, topic, 300) == ([*range(300)], [])


async def test_mqtt_messages_at_qos_0_that_do_not_fit_are_said_to_be_lost(monkeypatch):
    from paho.mqtt import publish

    monkeypatch.setattr(_pushed, "_MOST", 7)
    with Mosquitto() as server:
        async with broker_named("mqtt").reader(server.endpoint("orders"), {}) as reader:
            login = {"username": server.user, "password": PASSWORD}
            publish.multiple(
                [("orders", "1", 0, False)] * 10 + [("other", "", 1, False)], "127.0.0.1", server.port, auth=login
            )
            await until(lambda: reader._connection.lost == 3)
            assert len(await reader.fetch(10)) == 7
            with pytest.raises(ConnectionError, match="3 messages at QoS 0"):
                await reader.fetch(10)


@pytest.mark.parametrize("limit", ["message_size_limit", "max_packet_size"])
async def test_an_event_that_mosquitto_will_never_take_blocks_no_other(limit):
    with Mosquitto(f"{limit} 1000") as server:
        config = {"worker": {"backoff": 0.01}, "sinks": [server.section("out", subject="out")]}
        async with kernel_with(config=config) as kernel:
            for data, id in (("x" * 2000, "a"), (1, "b"), ("x" * 990, "c" * 200), (2, "d\uffff"), (3, "e")):
                await kernel.emit("out", data, id=id)
            await kernel.idle()
            statuses = [turn.status for turn in await kernel.history("sink:out")]
    with_properties = "failed" if limit == "max_packet_size" else "committed"
    assert statuses == ["failed", "committed", with_properties, "failed", "committed"]


async def sorted_out(server, topic, count):
    """The data of a source's first `count` events, and that of its dead letters."""
    heard = []

    @on("in", session="one")
    async def hear(event: Event):
        heard.append(event.data)

    async with kernel_with(hear, config={"sources": [server.section(topic, subject="in")]}) as kernel:
        await until(lambda: len(heard) == count)
        return heard, [dead.event.data for dead in await admin.dead_letters(kernel)]


async def test_properties_that_rabbitmqs_client_cannot_decode_block_nothing(name, server, monkeypatch):
    if name != "rabbitmq":
        pytest.skip("they are RabbitMQ's")
    from aio_pika import Message
    from pamqp import encode

    def in_latin(text):
        return bytes([len(text)]) + text.encode("latin-1")

    topic = await server.new_topic()
    async with await server.connect() as connection:
        exchange = (await connection.channel()).default_exchange
        monkeypatch.setitem(encode.METHODS, "timestamp", lambda _: struct.pack(">Q", 1_800_000_000_000_000))
        await exchange.publish(Message(b"1", timestamp=1), topic)
        monkeypatch.setitem(encode.METHODS, "shortstr", in_latin)
        for body, id in ((b"2", "é"), (b"3", "è"), (b"3", "è")):
            await exchange.publish(Message(body, message_id=id, correlation_id=id, content_type=id), topic)
        with monkeypatch.context() as patch:
            patch.setitem(encode.METHODS, "table", lambda _: b"\0\0\0\3\1\xffV")
            await exchange.publish(Message(b"4", headers={"any": None}), topic)
        await exchange.publish(Message(b"5"), topic)
    monkeypatch.undo()
    assert await sorted_out(server, topic, 4) == ([1, 2, 3, 5], [4])


def produce_with_a_torn_header(server, topic):
    """On the wire, since the client would not. The record's value is 0, and its header's name is the byte 255."""
    record = b"\x16\0\0\0\x01\x020\x02\x02\xff\x02v"
    rest = struct.pack(">hiqqqhii", 0, 0, 1, 1, -1, -1, -1, 1) + record
    batch = struct.pack(">qiibI", 0, len(rest) + 9, 0, 2, 0) + rest
    request = struct.pack(">hhihhhiih", 0, 3, 1, 0, -1, 1, 1000, 1, len(topic)) + topic.encode()
    request += struct.pack(">iii", 1, 0, len(batch)) + batch
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        connection.recv(1000)


async def test_kafka_headers_whose_names_are_not_text_block_nothing():
    count = 30  # enough for Python to specialise the code that reads them
    with Kafka() as server:
        topic = await server.new_topic()
        for _ in range(count):
            produce_with_a_torn_header(server, topic)
        server.producer.produce(topic, b"1", partition=0)
        server.producer.flush(60)
        assert await sorted_out(server, topic, 1) == ([1], [0] * count)


async def test_kafkas_lag_leaves_out_what_its_group_had_read_before():
    with Kafka() as server:
        topic = await server.new_topic()
        await server.send(topic, [("key", {})] * 5)
        async with broker_named("kafka").reader(server.endpoint(topic), {}) as reader:
            await reader.acknowledge(await until(lambda: reader.fetch(1)))
        async with broker_named("kafka").reader(server.endpoint(topic), {}) as reader:
            assert await reader.lag() == 4


@pytest.mark.parametrize(("count", "kills"), [(400, 1), pytest.param(100_000, 100, marks=long)])
async def test_none_is_lost_repeated_or_reordered_when_workers_and_the_broker_are_killed(
    name, server, tmp_path, count, kills
):
    if name == "sqs" and kills == 1:
        count //= 10  # moto is slow
    topic = await server.new_topic()
    own_id = {"id": "{data.key} {data.number}"} if name == "mqtt" else {}
    section = server.section(topic, subject="counted", backlog=max(count // kills // 2, 8), **own_id)
    options = section.pop("options")
    lines = [f"{key} = {json.dumps(value)}" for key, value in section.items()]
    lines += [f"options.{key} = {json.dumps(value)}" for key, value in options.items()]
    (tmp_path / "counter.py").write_text(COUNTER)
    config = 'plugins = ["counter.py"]\n[worker]\nlease = 1.5\n[[sources]]\n' + "\n".join(lines)
    (tmp_path / "quiesce.toml").write_text(config)
    messages = [(f"k{n % KEYS}", {"key": f"k{n % KEYS}", "number": str(n // KEYS)}) for n in range(count)]
    ahead = 60 if name == "sqs" else count  # moto takes longer over each message, the more it holds
    sent = 0

    async def send_up_to(end):
        nonlocal sent
        while sent < min(end, count):
            part = messages[sent : sent + min(ahead // 2, 1000)]
            await server.send(topic, part)
            sent += len(part)

    def start_worker():
        with (tmp_path / "log").open("a") as log:
            return subprocess.Popen([*QUIESCE, "serve", "--quiet"], cwd=tmp_path, stderr=log)

    async def has_handled(wanted):
        handled = sum((await client.scan("counts")).values())
        await send_up_to(handled + ahead)
        return handled >= wanted

    async def reading_process():
        reader = next(iter((await client.scan("broker-sources")).values()))["worker"]
        pids = [worker.pid for worker in await admin.workers(client) if worker.id == reader]
        return next((process for process in workers if process.pid in pids), None)

    await send_up_to(ahead)
    chance = random.Random(1)
    workers = [start_worker(), start_worker()]
    try:
        async with Kernel(Config.load(tmp_path / "quiesce.toml"), role="client") as client:
            for kill in range(kills):
                await until(lambda kill=kill: has_handled(count * kill // kills + 1), 120)
                victim = await until(reading_process, 120) if kill % 3 < 2 else chance.choice(workers)
                victim.kill()
                victim.wait()
                workers[workers.index(victim)] = start_worker()
                restarts_quickly = name != "rabbitmq" or kills > 1
                if server.keeps_data and restarts_quickly and kill % 20 == 0:
                    server.stop()
                    await anyio.to_thread.run_sync(server.start)
            await until(lambda: has_handled(count), 120)
            assert [*(await client.scan("counts")).values()] == [count // KEYS] * KEYS
            assert [*(await client.scan("sums")).values()] == [sum(range(count // KEYS))] * KEYS
            assert await admin.dead_letters(client) == []
            if name != "sqs":  # unlike SQS, moto reorders a group's messages when their visibility runs out
                assert await client.get("out-of-order") is None
    finally:
        for process in workers:
            process.kill()
            process.wait()
