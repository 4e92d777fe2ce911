"""Triggers and events, as a bare NATS client meets them."""

import json

import anyio
import pytest

from quiesce import Committed, Event, Failed, InvalidInput, Kernel, Permanent, PluginError, Turn, on
from quiesce.drivers.nats._outside import disjoint
from tests.nats_servers import Server, bare_client, config_for
from tests.support import kernel_with, plugin, until


@pytest.fixture
def prefix(on_nats):
    return on_nats["nats"]["namespace"] + "."


@pytest.fixture
async def client(on_nats):
    async with bare_client(on_nats) as client:
        yield client


def recorder(subject, **options):
    @on(subject, name=subject, **options)
    async def record(event: Event):
        return event.data

    return record


async def results(kernel, session):
    await kernel.idle()
    return [record.result for record in await kernel.history(session)]


async def test_messages_published_while_all_workers_are_down_are_handled_in_order(on_nats, prefix, client):
    record = recorder("orders.*", session="{tokens.1}-{headers.Region}")
    async with kernel_with(record, config=on_nats):
        pass
    for number in range(300):
        await client.jetstream().publish(f"{prefix}orders.{'ab'[number % 2]}", b"%d" % number, headers={"Region": "eu"})
    async with kernel_with(record, config=on_nats) as kernel:
        assert await results(kernel, "a-eu") == list(range(0, 300, 2))
        assert await results(kernel, "b-eu") == list(range(1, 300, 2))

        async def is_emptied():
            return not (await client.jetstream().stream_info(f"QUIESCE_IN_{prefix[:-1]}")).state.messages

        await until(is_emptied)


async def test_any_payload_and_any_header_reach_the_handler(on_nats, prefix, client):
    deep = "[" * 5000 + "]" * 5000
    sent = {b'{"a": 1}': {"a": 1}, "plain é".encode(): "plain é", b"": None, b"\xff\x00": "/wA=", deep.encode(): deep}
    async with kernel_with(recorder("in"), config=on_nats) as kernel:
        for payload in sent:
            await client.jetstream().publish(prefix + "in", payload, headers={"Status": "503", "Nats-Sequence": "x"})
        assert await results(kernel, "in") == list(sent.values())
        assert (await kernel.history("in"))[3].event.headers["Quiesce-Encoding"] == "base64"


async def test_the_default_namespace_takes_subjects_as_they_are_and_others_do_not_meet_it(tmp_path):
    with Server(tmp_path) as server:
        plain, staging = config_for(server, namespace="default"), config_for(server, namespace="staging")
        async with (
            kernel_with(recorder("a.>"), config=plain) as one,
            kernel_with(recorder("a.>"), config=staging) as other,
            bare_client(plain) as client,
        ):
            await client.jetstream().publish("a.b", b"1")
            await client.jetstream().publish("staging.a.b", b"2")
            assert (await results(one, "a.>"), await results(other, "a.>")) == ([1], [2])


async def test_a_restart_of_the_server_neither_loses_nor_repeats_a_message(tmp_path):
    with Server(tmp_path) as server:
        config = config_for(server, namespace="default")
        async with kernel_with(recorder("in"), config=config) as kernel:
            for number in (1, 2):
                async with bare_client(config) as client:
                    await client.jetstream().publish("in", b"%d" % number)
                assert await results(kernel, "in") == [1, 2][:number]
                server.kill()
                await anyio.to_thread.run_sync(server.start)


@pytest.mark.parametrize("allow_direct", [True, False])
async def test_a_trigger_reads_the_users_own_stream_from_now_on_and_leaves_it_whole(
    on_nats, prefix, client, allow_direct
):
    jetstream, name = client.jetstream(), "USER" + prefix[:-1]
    await jetstream.add_stream(name=name, subjects=[prefix + "shop.>"], allow_direct=allow_direct)
    await jetstream.publish(prefix + "shop.sold", b'"before"')
    async with kernel_with(recorder("shop.sold"), config=on_nats):
        pass
    await jetstream.publish(prefix + "shop.sold", b'"while down"')
    await jetstream.publish(prefix + "shop.returned", b'"before its trigger"')
    async with kernel_with(recorder("shop.sold"), config=on_nats) as kernel:
        assert await results(kernel, "shop.sold") == ["while down"]
    async with kernel_with(recorder("shop.returned"), config=on_nats) as kernel:
        await jetstream.publish(prefix + "shop.returned", b'"after"')
        assert await results(kernel, "shop.returned") == ["after"]
    assert (await jetstream.stream_info(name)).state.messages == 4


@pytest.mark.parametrize(
    ("source", "destination"),
    [
        ("shop.>", "kept.{namespace}>"),
        ("shop.*.*", "{namespace}kept.{{{{wildcard(2)}}}}.{{{{partition(3,1)}}}}.$1"),
        ("shop.sold.*", "{namespace}archive.$1"),
    ],
)
async def test_a_users_stream_with_a_subject_transform_is_heard_on_the_subjects_as_published(
    on_nats, prefix, client, source, destination
):
    transform = {"src": prefix + source, "dest": destination.format(namespace=prefix)}
    await add_stream(client, prefix, transform)

    @on("shop.*.*", session="s")
    async def record(event: Event):
        return event.subject

    async with kernel_with(record, config=on_nats) as kernel:
        for subject in ("shop.sold.7", "shop.deep.down.8", "shop.returned.9"):
            await client.jetstream().publish(prefix + subject, b"1")
        assert await results(kernel, "s") == ["shop.sold.7", "shop.returned.9"]


@pytest.mark.parametrize("destination", ["kept.$1", "kept.{{splitFromLeft(1,2)}}.$2", "shop.$2.$1"])
async def test_a_subject_transform_that_cannot_be_undone_is_refused(on_nats, prefix, client, destination):
    await add_stream(client, prefix, {"src": prefix + "shop.*.*", "dest": prefix + destination})
    with pytest.raises(PluginError, match=r"subject_transform of the stream .* cannot be undone"):
        async with kernel_with(recorder("shop.*.*"), config=on_nats):
            pass


async def add_stream(client, prefix, transform):
    config = {"name": "USER" + prefix[:-1], "subjects": [prefix + "shop.>"], "subject_transform": transform}
    answer = await client.request(f"$JS.API.STREAM.CREATE.{config['name']}", json.dumps(config).encode(), timeout=20)
    assert "error" not in json.loads(answer.data), answer.data


async def test_a_users_stream_that_is_made_again_is_read_from_its_start(on_nats, prefix, client):
    jetstream, name = client.jetstream(), "USER" + prefix[:-1]
    for payloads in ([b"1", b"2"], [b"3"]):
        await jetstream.add_stream(name=name, subjects=[prefix + "in"])
        async with kernel_with(recorder("in"), config=on_nats) as kernel:
            for payload in payloads:
                await jetstream.publish(prefix + "in", payload)
            handled = await results(kernel, "in")
        await jetstream.delete_stream(name)
    assert handled == [1, 2, 3]


@pytest.mark.parametrize(
    ("stream", "why"),
    [({"subjects": ["jobs.*"], "retention": "workqueue"}, 'not "limits"'), ({"subjects": ["jobs.a"]}, "only part")],
)
async def test_a_trigger_that_cannot_hear_other_clients_is_refused_until_it_is_internal(
    on_nats, prefix, client, stream, why
):
    subjects = [prefix + subject for subject in stream["subjects"]]
    await client.jetstream().add_stream(**{**stream, "name": "JOBS" + prefix[:-1], "subjects": subjects})
    with pytest.raises(PluginError, match=f"{why}.*internal=True"):
        async with kernel_with(recorder("jobs.*"), config=on_nats):
            pass
    async with kernel_with(recorder("jobs.*", internal=True), config=on_nats) as kernel:
        with pytest.raises(PluginError, match=why):
            await kernel.load(plugin(recorder("jobs.*")))
        assert kernel.mounts.triggers["jobs.*"].internal
        await kernel.emit("jobs.a", 1)
        assert await results(kernel, "jobs.*") == [1]


async def test_a_leading_wildcard_is_refused_in_the_default_namespace(tmp_path):
    trigger = {"subject": "*.created", "when": "true"}
    with Server(tmp_path) as server:
        with pytest.raises(PluginError, match=r'"\*\.created".*plain token'):
            async with Kernel({"url": server.url, "triggers": [trigger]}):
                pass
        async with Kernel({"url": server.url, "triggers": [trigger | {"internal": True}]}):
            pass


async def test_overlapping_triggers_each_get_a_message_once(on_nats, prefix, client):
    @on("a.*.c", name="one")
    @on("a.b.*", name="other")
    async def both(event: Event):
        return event.subject

    async with kernel_with(both, config=on_nats) as kernel:
        for subject in ("a.b.c", "a.x.c", "a.x.y"):
            await client.jetstream().publish(prefix + subject, b"")
        assert (await results(kernel, "one"), await results(kernel, "other")) == (["a.b.c", "a.x.c"], ["a.b.c"])


def test_patterns_are_widened_only_where_they_overlap():
    assert disjoint(["a.*.c", "a.b.*", "a", "b.>", "b.x.y", "c.*", "c.*.d"]) == ["a", "a.*.*", "b.>", "c.*", "c.*.d"]


async def test_an_emitted_event_goes_out_only_after_the_commit_and_is_routed_once(on_nats, prefix, client):
    staged, go_on = anyio.Event(), anyio.Event()

    @on("start")
    async def start(turn: Turn):
        turn.emit("done", turn.event.data)
        if turn.event.data == "fails":
            raise Permanent("no")
        staged.set()
        await go_on.wait()

    heard = await client.subscribe(prefix + "done")
    async with kernel_with(start, recorder("done"), config=on_nats) as kernel:
        await client.jetstream().publish(prefix + "start", b"fails")
        await client.jetstream().publish(prefix + "start", b"commits", headers={"Nats-Msg-Id": "mine"})
        await staged.wait()
        await client.flush()
        assert heard.pending_msgs == 0
        go_on.set()
        message = await heard.next_msg(20)
        assert (json.loads(message.data), message.headers["Quiesce-Cause"]) == ("commits", "mine")
        assert await results(kernel, "done") == ["commits"]
        assert message.headers["Nats-Msg-Id"] == (await kernel.history("done"))[0].event.id


async def test_an_event_committed_while_no_worker_could_publish_goes_out_later(on_nats, prefix, client):
    @on("start")
    async def start(turn: Turn):
        turn.emit("done", "x" * 1_500_000)

    await client.jetstream().add_stream(name="OUT" + prefix[:-1], subjects=[prefix + "done"])
    async with kernel_with(start, config=on_nats, role="caller") as caller:
        await caller.run("test.start")
    async with kernel_with(config=on_nats) as kernel:
        await kernel.idle()
    parts = [await client.jetstream().get_msg("OUT" + prefix[:-1], sequence) for sequence in (1, 2)]
    assert [part.headers["Quiesce-Part"] for part in parts] == ["1/2", "2/2"]
    assert json.loads(b"".join(part.data for part in parts)) == "x" * 1_500_000


@on("divide", reply="answers.{headers.Ticket}")
async def divide(event: Event):
    if not event.data:
        raise Permanent("cannot divide by zero")
    return 1 / event.data


async def test_a_reply_subject_gets_the_answer_or_the_failure(on_nats, prefix, client):
    answers = await client.subscribe(prefix + "answers.t1")
    async with kernel_with(divide, config=on_nats):
        for id in ("4", "0"):
            await client.publish(prefix + "divide", id.encode(), headers={"Ticket": "t1", "Nats-Msg-Id": id})
        good, bad = await answers.next_msg(20), await answers.next_msg(20)
    assert (json.loads(good.data)["result"], good.headers["Quiesce-Cause"]) == (0.25, "4")
    assert (json.loads(bad.data)["error"], bad.headers["Quiesce-Cause"]) == ("cannot divide by zero", "0")


async def test_a_caller_can_wait_for_the_reply(on_nats):
    async with kernel_with(divide, config=on_nats), Kernel(on_nats, role="client") as caller:
        good, bad = [await caller.ask("divide", number, headers={"Ticket": "t"}) for number in (2, 0)]
        assert (type(good), good.result, type(bad)) == (Committed, 0.5, Failed)
        with pytest.raises(InvalidInput, match="Ticket"):
            await caller.ask("divide", 1)
        with pytest.raises(InvalidInput, match="nothing to wait for"):
            await caller.ask("other")


async def test_a_reply_subject_from_a_header_cannot_reach_the_servers_api(tmp_path, caplog):
    with Server(tmp_path) as server:
        config = config_for(server, namespace="default")
        async with kernel_with(recorder("in", reply="{headers.To}"), recorder_of_all, config=config) as kernel:
            await kernel.emit("in", 1, headers={"To": "$JS.API.STREAM.DELETE.QUIESCE_default"})
            assert await results(kernel, "in") == [1]
    assert "is not published" in caplog.text


@on("*", internal=True)
async def recorder_of_all(): ...


async def test_a_clients_trace_comes_back_on_what_its_turn_emits(on_nats, prefix, client):
    @on("orders.placed")
    async def pack(turn: Turn) -> None:
        turn.emit("packed")

    packed = await client.subscribe(f"{prefix}packed")
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    async with kernel_with(pack, config=on_nats):
        headers = {"Traceparent": f"00-{trace}-00f067aa0ba902b7-01", "Tracestate": "shop=1"}
        await client.jetstream().publish(f"{prefix}orders.placed", b"1", headers=headers)
        heard = (await packed.next_msg(20)).headers
    assert heard["traceparent"].startswith(f"00-{trace}-") and "00f067aa0ba902b7" not in heard["traceparent"]
    assert heard["tracestate"] == "shop=1"
