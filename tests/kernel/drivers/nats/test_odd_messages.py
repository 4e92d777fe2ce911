"""No message, in or out, holds up the others, and none is dropped in silence."""

import asyncio
import json

import pytest

from quiesce import Config, Event, InvalidInput, Turn, admin, on
from quiesce.drivers import Batch
from quiesce.drivers.nats import connect
from quiesce.drivers.nats._connection import Connection, NoResponders
from tests.nats_servers import Server, bare_client, config_for
from tests.support import kernel_with, until

MEGABYTE = "x" * 1_040_000


@on("in.>", name="in")
async def forward(turn: Turn, event: Event):
    for subject, data in event.data if isinstance(event.data, list) else ():
        turn.emit(subject, MEGABYTE if data == "large" else data)
    return event.id


@pytest.fixture
def prefix(on_nats):
    return on_nats["nats"]["namespace"] + "."


async def test_an_id_past_the_limit_is_replaced_and_its_turn_holds_up_no_later_event(on_nats, prefix, caplog):
    async with kernel_with(forward, config=on_nats) as kernel, bare_client(on_nats) as client:
        heard = await client.subscribe(prefix + "next")
        await client.publish(prefix + "in.a", b'[["out", "large"]]', headers={"Nats-Msg-Id": "i" * 20_000})
        await client.publish(prefix + "in.a", b'[["next", 1]]')
        await heard.next_msg(20)
        event = (await kernel.history("in"))[0].event
    assert len(event.id) < 100 and event.headers["Nats-Msg-Id"] == "i" * 20_000
    assert f"so it has the id {event.id}" in caplog.text


async def test_such_an_id_that_is_already_in_the_ledger_goes_out_too(on_nats, prefix):
    stored = {"subject": "out", "data": MEGABYTE, "id": "1", "cause": "i" * 20_000}
    async with connect(Config(on_nats)) as driver:
        await driver.ledger.commit(Batch(appends=[("events", json.dumps(stored).encode())]))
    async with bare_client(on_nats) as client:
        heard = await client.subscribe(prefix + "out")
        await client.flush()
        async with kernel_with(config=on_nats):
            parts = [await heard.next_msg(20) for _ in range(2)]
    assert json.loads(b"".join(part.data for part in parts)) == MEGABYTE


async def test_a_message_past_a_limit_is_kept_as_a_dead_letter(tmp_path):
    sent = {"in." + "s" * 600: b"1", "in.\x01": b"1", "in.large": b"\x01" * 1_500_000, "in.good": b"1"}
    with Server(tmp_path, "max_payload: 2MB") as server:
        config = config_for(server, namespace="default")
        async with kernel_with(forward, config=config) as kernel, bare_client(config) as client:
            for subject, payload in sent.items():
                await client.jetstream().publish(subject, payload)
            await kernel.idle()
            dead = {letter.event.subject: letter for letter in await admin.dead_letters(kernel)}
            assert [record.event.subject for record in await kernel.history("in")] == ["in.good"]
            assert dead.keys() == sent.keys() - {"in.good"}
            assert "the limit is 8 MiB" in dead["in.large"].error and len(dead["in.large"].event.data) == 1_500_000
            with pytest.raises(InvalidInput, match="cannot be retried"):
                await admin.retry_dead_letter(kernel, dead["in.large"].id)


ODD_HEADERS = [
    b"NATS/1.0",
    b"NATS/1.0\r\n",
    b"NATS/1.0 503 \xff\r\n\r\n",
    b"NATS/1.0 404\r\nA: b",
    b"\xff\x00",
    b"NATS/1.0\r\nNats-Stream: x\r\nNats-Subject: x\r\nNats-Time-Stamp: x\r\nNats-Last-Sequence: x\r\n\r\n",
    b"NATS/1.0\r\nNats-Sequence: x\r\nNats-Time-Stamp: x\r\nA: b",
    b"NATS/1.0\r\nA: \xff\r\nNats-Msg-Id: a\x00b\r\nQuiesce-Part: 1/9\r\n\r\n",
    b"NATS/1.0\r\nA: " + b"b" * 60_000 + b"\r\n\r\n",
]


async def test_malformed_headers_stop_nothing(on_nats, nats_server, prefix):
    async with kernel_with(forward, config=on_nats) as kernel:
        _, raw = await asyncio.open_connection("127.0.0.1", nats_server.port)
        raw.write(b'CONNECT {"headers":true,"verbose":false}\r\n')
        for number, headers in enumerate(ODD_HEADERS):
            subject = f"{prefix}in.{number}".encode()
            raw.write(b"HPUB %s %d %d\r\n%s1\r\n" % (subject, len(headers), len(headers) + 1, headers))

        async def all_handled():
            return [record.event.subject for record in await kernel.history("in")] == [
                f"in.{number}" for number in range(len(ODD_HEADERS))
            ]

        await until(all_handled)
        raw.close()


NO_SECRETS = """
authorization { users: [{user: a, password: a, permissions: {publish: {deny: ["secret.*"]}}}] }
no_auth_user: a
"""


async def test_an_event_that_the_broker_refuses_is_a_dead_letter_that_can_be_retried(tmp_path):
    with Server(tmp_path, NO_SECRETS) as server:
        config = config_for(server, namespace="default")
        async with bare_client(config) as client:
            jetstream, kept = client.jetstream(), {"name": "KEPT", "subjects": ["small", "secret.kept"]}
            await jetstream.add_stream(**kept, max_msg_size=1000)
            heard = await client.subscribe("next")
            async with kernel_with(forward, config=config) as kernel:
                await kernel.emit("in.a", [["secret.Plain", 1], ["secret.kept", 1], ["small", "x" * 2000], ["next", 1]])
                await heard.next_msg(20)
                await kernel.idle()
                dead = {letter.event.subject: letter for letter in await admin.dead_letters(kernel)}
                assert dead.keys() == {"secret.Plain", "secret.kept", "small"}
                assert "may not publish" in dead["secret.Plain"].error and "KEPT" in dead["small"].error
                with pytest.raises(InvalidInput, match="KEPT"):
                    await admin.retry_dead_letter(kernel, dead["small"].id)
                await jetstream.update_stream(**kept)
                await admin.retry_dead_letter(kernel, dead["small"].id)
                assert json.loads((await jetstream.get_msg("KEPT", 1)).data) == "x" * 2000
                assert len(await admin.dead_letters(kernel)) == 2


async def test_a_stream_that_stays_down_holds_up_other_subjects_only_once(nats_server, monkeypatch, caplog):
    config, request = config_for(nats_server, timeout=0.5), Connection.request
    prefix = config["nats"]["namespace"] + "."

    async def with_that_stream_offline(self, subject, *args, **options):
        if subject == prefix + "down":
            raise NoResponders("no leader")
        return await request(self, subject, *args, **options)

    monkeypatch.setattr(Connection, "request", with_that_stream_offline)
    async with bare_client(config) as client:
        await client.jetstream().add_stream(name="DOWN" + prefix[:-1], subjects=[prefix + "down"])
        heard = await client.subscribe(prefix + "next")
        async with kernel_with(forward, config=config) as kernel:
            await kernel.emit("in.a", [*[["down", 1]] * 50, ["next", 1]])
            await heard.next_msg(20)
            await kernel.idle()
            assert len(await admin.dead_letters(kernel)) == 50
    assert f"wait for the stream DOWN{prefix[:-1]}" in caplog.text


async def test_a_subscriber_that_answers_like_a_stream_is_not_taken_for_one(on_nats, prefix):
    async def answer(message):
        await message.respond(b'"stream": no')

    async with bare_client(on_nats) as client:
        await client.jetstream().add_stream(name="OUT" + prefix[:-1], subjects=[prefix + "out"])
        await client.subscribe(prefix + "out", cb=answer)
        async with kernel_with(forward, config=on_nats) as kernel:
            await kernel.emit("in.a", [["out", 1]])
            await kernel.idle()
            assert not await admin.dead_letters(kernel)


async def test_a_backlog_of_large_messages_is_read_a_few_at_a_time(on_nats, prefix):
    async with connect(Config(on_nats)) as driver, bare_client(on_nats) as client:
        (feed,) = await driver.outside.listen(["in"])
        for _ in range(12):
            await client.jetstream().publish(prefix + "in", MEGABYTE.encode())
        letters, through = await driver.outside.read(feed.name, 0, 200)
        assert 0 < len(letters) == through < 12
