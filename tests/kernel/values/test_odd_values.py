"""What cannot be read back is refused. What was stored all the same stops nothing but its own turn."""

import anyio
import msgspec
import pytest

from quiesce import CallError, Committed, Event, Failed, InvalidInput, Trigger, Turn, admin, handler, on, tool
from quiesce.drivers import Batch
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, running

ODD = {
    "huge": -(10**4299),
    "malformed": msgspec.Raw(b'{"a":'),
    "empty": msgspec.Raw(b""),
    "not UTF-8": msgspec.Raw(b'"\xff"'),
    "out of range": [msgspec.Raw(b"1e999")],
}
STORED = {"huge": b"-1" + b"0" * 4299, "malformed": b'{"a":', "not UTF-8": b'"\xff"'}
WAYS = {
    "emit": lambda turn, value: turn.emit("x", value),
    "put": lambda turn, value: turn.state.put("k", value),
    "append": lambda turn, value: turn.state.append("k", value),
    "log": lambda turn, value: turn.log("x", value),
    "output": lambda turn, value: turn.output("x", value),
    "deliver": lambda turn, value: turn.deliver(Trigger("t", ">", "test.fine"), Event("x", value)),
    "options": lambda turn, value: turn.deliver(Trigger("t", ">", "test.fine", options={"x": value})),
    "send": lambda turn, value: turn.send("x", value, key="k"),
    "context": lambda turn, value: turn.with_context(x=value).send("x", handler="test.fine"),
    "tool result": lambda turn, value: turn.call("give"),
    "result": lambda turn, value: value,
}


@on("x", session="s")
async def fine(turn: Turn):
    return len(await turn.history())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("odd", ODD)
async def test_a_value_that_could_not_be_read_back_fails_its_own_turn(odd, way):
    @tool(effect="none")
    async def give():
        return ODD[odd]

    @handler
    async def work(turn: Turn):
        result = WAYS[way](turn, ODD[odd])
        return await result if hasattr(result, "__await__") else result

    async with running(work, give, fine) as kernel:
        assert "could not be read back" in (await kernel.run("test.work", session="s")).error
        assert (await kernel.run("test.fine", session="s")).result == 1


@pytest.mark.parametrize("odd", ODD)
async def test_such_a_value_is_refused_from_outside(odd):
    async with running() as kernel:
        for store in (kernel.emit, kernel.put, kernel.send):
            with pytest.raises(InvalidInput, match="could not be read back"):
                await store("x", ODD[odd])


@pytest.mark.parametrize(
    ("start", "amount"), [(10**400, 1.5), (1e308, 1e308), (1.5, 10**400), (10**4300 - 1, 1)], ids=range(4)
)
async def test_a_sum_that_overflows_fails_its_turn_and_changes_nothing(start, amount):
    @handler
    async def work(turn: Turn):
        turn.state.add("n", amount)

    async with running(work, fine) as kernel:
        await kernel.put("n", start)
        assert '"n"' in (await kernel.run("test.work", session="s")).error
        assert isinstance(await kernel.run("test.fine", session="s"), Committed)
        assert await kernel.get("n") == start


@pytest.mark.parametrize("log", ["events", "inbox/s"])
@pytest.mark.parametrize("odd", STORED)
async def test_a_stored_event_that_cannot_be_read_becomes_a_dead_letter_with_its_text(odd, log):
    store, record = new_store(), b'{"subject":"x","data":%b,"id":"e"}' % STORED[odd]
    if log != "events":
        record = b'{"id":"t","event":%b,"handler":"test.fine","reply_key":"reply"}' % record
    await store.ledger.commit(Batch(appends=[(log, record)], wakes=[("s", "test.fine")]))
    async with running(fine, store=store, retention=10) as kernel:
        await kernel.emit("x")
        await kernel.idle()
        assert [turn.status for turn in await kernel.history("s")] == ["committed"]
        [letter] = await admin.dead_letters(kernel)
        assert "cannot be read back" in letter.error and letter.event.data == record.decode(errors="backslashreplace")
        if log != "events" and odd != "malformed":
            assert isinstance(await kernel.get("reply", type=Committed | Failed), Failed)
        with pytest.raises(InvalidInput, match="cannot be retried"):
            await admin.retry_dead_letter(kernel, letter.id)
        await admin.erase(kernel, "nobody")
        await anyio.sleep(30)
        assert not await store.ledger.read("events")


@pytest.mark.parametrize("odd", STORED)
async def test_a_session_goes_on_past_a_turn_or_a_key_that_cannot_be_read(odd):
    store = new_store()
    edge = b'{"type":"edge","head":[0,1,null],"turn":{"id":"t","number":1,"result":%b}}' % STORED[odd]
    puts = {"state/k": b'{"value":%b}' % STORED[odd], "dead/d": b'{"delivery":%b}' % STORED[odd]}
    await store.ledger.commit(Batch(appends=[("session/s", edge)], puts=puts))
    async with running(fine, store=store) as kernel:
        assert (await kernel.run("test.fine", session="s")).result == 1
        assert "cannot be read back" in (await kernel.history("s"))[0].error
        with pytest.raises(InvalidInput, match='"k"'):
            await kernel.get("k")
        await kernel.put("k", 1)
        assert await kernel.get("k") == 1
        await admin.discard_dead_letter(kernel, (await admin.dead_letters(kernel))[0].id)


async def test_a_turn_whose_journal_cannot_be_read_is_not_run_again():
    store = new_store()
    async with running(store=store, role="client") as client:
        _, turn = await client.send("test.fine", session="s")
    journal = (
        b'{"type":"progress","head":[0,0,null],"since":0,"turn":"%b","entries":[{"result":{"a":}]}' % turn.encode()
    )
    await store.ledger.commit(Batch(appends=[("session/s", journal)]))
    async with running(fine, store=store) as kernel:
        assert (await kernel.run("test.fine", session="s")).result == 1
        assert "its journal is lost" in (await admin.dead_letters(kernel))[0].error


async def test_a_backlog_of_large_events_is_read_and_routed_a_few_at_a_time():
    store, sizes = new_store(), []
    async with running(store=store, role="client") as client:
        for _ in range(40):
            await client.emit("x", "a" * 1_000_000)
    read, commit = store.ledger.read_page, store.ledger.commit

    async def measured_read(log, *args):
        records = await read(log, *args)
        sizes.append(sum(len(record.value) for record in records))
        return records

    async def measured_commit(batch):
        sizes.append(sum(len(value) for _, value in batch.appends))
        return await commit(batch)

    @on("x")
    async def take(): ...

    store.ledger.read_page, store.ledger.commit = measured_read, measured_commit
    async with running(take, store=store) as kernel:
        await kernel.idle()
        assert max(sizes) < 9_000_000
        assert len(await kernel.history("test.take")) == 40


@pytest.mark.parametrize("odd", STORED)
async def test_records_that_cannot_be_read_move_with_their_ledger(odd, tmp_path):
    store, value = new_store(), STORED[odd]
    edge = b'{"type":"edge","head":[0,1,null],"turn":{"id":"t","number":1,"result":%b}}' % value
    journal = b'{"type":"progress","head":[0,0,null],"since":0,"turn":"j","entries":[{"name":%b}]}' % value
    event = b'{"subject":"x","data":%b,"id":"e"}' % value
    records = [
        ("session/s", edge),
        ("inbox/s", b'{"id":"t","event":%b,"handler":"test.fine"}' % event),
        ("events", event),
        ("session/begun", journal),
        ("inbox/begun", b'{"id":"j","event":{"subject":"x"},"handler":"test.fine"}'),
    ]
    await store.ledger.commit(Batch(appends=records, puts={"state/k": b'{"value":%b}' % value}))
    async with running(store=store, role="client") as old, running(store=(store := new_store()), role="client") as new:
        assert await admin.export(old, tmp_path / "all") == await admin.restore(new, tmp_path / "all") == 6
    async with running(fine, store=store) as kernel:
        await kernel.idle()
        assert ["cannot be read back" in letter.error for letter in await admin.dead_letters(kernel)] == [True] * 3
        assert (await kernel.run("test.fine", session="s")).result == 1


@pytest.mark.parametrize("source", ["1 / 0", "1 +", "turn.call('refuse')", "turn.deliver(Trigger('t', '>', ''))"])
async def test_an_error_with_text_that_cannot_be_stored_still_ends_its_turn(source):
    @tool
    async def refuse():
        raise CallError("no", code="\ud800")

    @handler(retries=0)
    async def work(turn: Turn):
        await eval(compile(source, "/caf\udce9.py", "eval"))  # a file name that is not UTF-8

    async with running(work, refuse, fine) as kernel:
        with anyio.fail_after(1):
            error = (await kernel.run("test.work", session="s")).error
        assert error == "no" or error.startswith(("caf\\udce9.py:1: ", "a handler must be text"))


async def test_a_subclass_of_str_is_stored_as_its_text():
    class Rendered(str):
        def __str__(self):  # as Django's `SafeString` has it
            return self

    @handler
    async def render() -> str:
        return Rendered("<b>")

    async with running(render) as kernel:
        assert (await kernel.run("test.render")).result == "<b>"
        await kernel.put("k", {"page": [Rendered("<i>")]})
        assert await kernel.get("k") == {"page": ["<i>"]}
