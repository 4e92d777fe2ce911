"""Each bundled broker, against a server."""

import json
import logging
import random
import subprocess
from importlib import import_module

import anyio
import httpx2
import pytest

from quiesce import Config, Event, Kernel, Turn, admin, handler, on
from quiesce.testing import BrokerContract
from tests.broker_servers import PASSWORD, SERVERS, Kafka, Redis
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


@pytest.fixture
def broker(name):
    return import_module(f"quiesce_plugins.sources.brokers._{name}").BROKER


@pytest.fixture
async def endpoint(server):
    return server.endpoint(await server.new_topic())


class TestContract(BrokerContract):
    pass


def state_of(kernel):
    return next(each for each in kernel.plugins if each.name == "brokers")


async def test_what_a_sink_publishes_a_source_reads_in_order(server):
    heard = []

    @handler
    async def work(turn: Turn):
        for number in range(12):
            turn.emit("orders.shipped", {"number": number, "note": "é\n"})

    @on("back.>")
    async def hear(event: Event):
        heard.append((event.subject, event.data["number"], event.data["note"], event.headers["ce-scope"]))

    topic = await server.new_topic()
    config = {
        "sinks": [server.section(topic, subject="orders.*")],
        "sources": [server.section(topic, subject="back.{headers.ce-type}")],
    }
    async with kernel_with(work, hear, config=config) as kernel:
        await kernel.run("test.work", scope="acme")
        await until(lambda: len(heard) == 12, 60)
    assert heard == [("back.orders.shipped", number, "é\n", "acme") for number in range(12)]


async def test_a_wrong_password_shows_as_trouble_and_is_not_quoted(name, server, caplog):
    if name in ("kafka", "sqs"):
        pytest.skip("its stand-in checks no login")
    section = server.section(await server.new_topic(), subject="in", password="wr0ng-word")
    async with kernel_with(config={"sources": [section]}) as kernel:
        await until(lambda: state_of(kernel).state == "degraded")
        assert server.url in state_of(kernel).error
    assert "wr0ng-word" not in caplog.text and PASSWORD not in caplog.text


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


async def heard_from(server, ledger, count):
    """What a worker hears of the topic "orders", until it has `count` events."""
    heard = []

    @on("in")
    async def hear(event: Event):
        heard.append(event.data["word"])

    async with kernel_with(hear, config={"url": ledger, "sources": [server.section("orders", subject="in")]}) as kernel:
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


@pytest.mark.parametrize(("count", "kills"), [(400, 1), pytest.param(100_000, 100, marks=long)])
async def test_none_is_lost_repeated_or_reordered_when_workers_and_the_broker_are_killed(
    name, server, tmp_path, count, kills
):
    if name == "sqs":
        count //= 10  # moto takes longer over each message, the more it holds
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
    for start in range(0, count, 1000):
        await server.send(topic, messages[start : start + 1000])

    def start_worker():
        with (tmp_path / "log").open("a") as log:
            return subprocess.Popen([*QUIESCE, "serve", "--quiet"], cwd=tmp_path, stderr=log)

    async def has_handled(wanted):
        return sum((await client.scan("counts")).values()) >= wanted

    async def reading_process():
        reader = next(iter((await client.scan("broker-sources")).values()))["worker"]
        pids = [worker.pid for worker in await admin.workers(client) if worker.id == reader]
        return next((process for process in workers if process.pid in pids), None)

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
