import asyncio

import anyio
import msgspec
import pytest

from quiesce import (
    CallError,
    Committed,
    InvalidInput,
    QuiesceError,
    admin,
    handler,
    on,
    tool,
)
from tests.kernel.rig import EDGE, logged, new_store, resume, run_until_crash, running, saving
from tests.kernel.rig import anyio_backend as anyio_backend


async def test_a_turn_reads_its_own_writes_and_shows_them_only_at_the_edge():
    heard = []

    @handler
    async def work(turn):
        turn.state.put("c/new", 1)
        turn.state.delete("c/old")
        turn.state.add("n", 2)
        turn.state.append("list", "x")
        turn.emit("done", 7)
        turn.log("note", "hello")
        await anyio.sleep(2)
        return [await turn.state.scan("c"), await turn.state.get("n"), await turn.state.get("list")]

    @on("done")
    async def hear(event):
        heard.append(event)

    async with running(work, hear) as kernel:
        await kernel.put("c/old", 0)
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(1)
        assert (await kernel.scan(), await kernel.history("s"), heard) == ({"c/old": 0}, [], [])
        await kernel.idle()
        (record,) = await kernel.history("s")
        assert (record.result, logged(record)) == ([{"c/new": 1}, 2, ["x"]], ["hello"])
        assert await kernel.scan() == {"c/new": 1, "list": ["x"], "n": 2}
        assert [(event.id, event.data, event.cause, event.depth) for event in heard] == [(*record.emitted, 7, "m", 1)]


async def test_conflicts_rerun_the_turn_and_never_make_a_dead_letter():
    @handler(retries=0)
    async def work(turn):
        count = await turn.state.get("n", 0)
        await anyio.sleep(1)
        turn.state.put("n", count + 1)

    store = new_store()
    async with running(work, store=store, concurrency=5) as one, running(work, store=store, concurrency=5):
        for _ in range(12):
            await one.send("test.work")
        await one.idle()
        assert (await one.get("n"), await admin.dead_letters(one)) == (12, [])


async def test_add_and_append_never_rerun_the_handler():
    runs = []

    @handler
    async def work(turn, event):
        runs.append(event.data)
        turn.state.add("n")
        turn.state.append("list", event.data)
        await anyio.sleep(1)

    store = new_store()
    async with running(work, store=store, concurrency=10) as one, running(work, store=store, concurrency=10):
        for number in range(20):
            await one.send("test.work", number)
        await one.idle()
        assert await one.get("n") == 20
        assert sorted(await one.get("list")) == sorted(runs) == list(range(20))


@pytest.mark.parametrize(
    ("key", "value", "runs"),
    [("read", 1, 2), ("absent", 1, 2), ("c/new", 1, 2), ("c/deep/er", 1, 2), ("c/a", 1, 2), ("c/a", None, 2),
     ("read", 0, 1), ("blind", 1, 1), ("cc/a", 1, 1)],
)  # fmt: skip
async def test_only_a_change_to_what_was_read_reruns_the_turn(key, value, runs):
    seen = []

    @handler
    async def work(turn):
        seen.append([await turn.state.get("read"), await turn.state.get("absent"), await turn.state.scan("c")])
        turn.state.put("blind", 0)
        await anyio.sleep(2)

    async with running(work) as kernel:
        await kernel.put("read", 0)
        await kernel.put("c/a", 0)
        await kernel.send("test.work")
        await anyio.sleep(1)
        await (kernel.delete(key) if value is None else kernel.put(key, value))
        await kernel.idle()
        assert (len(seen), await kernel.get("blind")) == (runs, 0)


async def test_an_error_that_came_of_stale_reads_is_only_a_conflict():
    @handler(retries=0)
    async def work(turn):
        before = await turn.state.get("a")
        await anyio.sleep(2)
        assert before == await turn.state.get("b")

    async with running(work) as kernel:
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(1)
        await kernel.put("a", 1)
        await kernel.put("b", 1)
        assert isinstance(await resume(kernel), Committed)


async def test_a_failed_call_drops_all_that_it_and_its_children_staged():
    @tool(effect="none")
    async def stage(turn, name: str, inner: str = "", fail: bool = False):
        turn.state.put(name, await turn.state.get("from the handler"))
        turn.log("note", name)
        turn.emit("staged")
        if inner:
            await turn.call("stage", {"name": inner})
        if fail:
            raise ValueError("no")

    @handler
    async def work(turn):
        turn.state.put("from the handler", 1)
        await turn.call("stage", {"name": "a", "inner": "b"})
        with pytest.raises(CallError, match="ValueError: no"):
            await turn.call("stage", {"name": "c", "inner": "d", "fail": True})

    async with running(stage, work) as kernel:
        await resume(kernel)
        (record,) = await kernel.history("s")
        assert await kernel.scan() == {"a": 1, "b": 1, "from the handler": 1}
        assert (logged(record), len(record.emitted)) == (["a", "b"], 2)


async def test_a_failure_commits_the_log_and_the_usage_and_the_session_moves_on():
    @handler(retries=1)
    async def work(turn, event):
        turn.state.put(event.data, 1)
        turn.emit("staged")
        turn.log("note", event.data)
        turn.record_usage(tokens=3)
        if event.data == "bad":
            raise ValueError("no")

    async with running(work) as kernel:
        await kernel.send("test.work", "bad", session="s")
        await kernel.run("test.work", "good", session="s")
        bad, good = await kernel.history("s")
        assert (bad.status, logged(bad), bad.emitted, good.number) == ("failed", ["bad"], [], 2)
        assert [usage.amounts for usage in bad.usage] == [{"tokens": 3}] * 2
        assert await kernel.scan() == {"good": 1}


async def test_the_edge_waits_for_a_call_that_the_handler_left_running():
    tasks = []

    @tool(effect="none")
    async def slow(turn):
        await anyio.sleep(5)
        turn.state.put("late", 1)

    @handler
    async def work(turn):
        tasks.append(asyncio.create_task(turn.call("slow")))
        await anyio.sleep(1)

    async with running(slow, work) as kernel:
        await resume(kernel)
        assert await kernel.get("late") == 1


async def test_a_turn_that_is_kept_past_its_call_or_its_edge_refuses_work():
    kept = []

    @tool(effect="none")
    async def keep(turn):
        kept.append(turn)

    @handler
    async def work(turn):
        await turn.call("keep")
        kept.append(turn)
        with pytest.raises(QuiesceError, match="has ended"):
            kept[0].state.put("lost", 1)

    async with running(keep, work) as kernel:
        assert isinstance(await resume(kernel), Committed)
        with pytest.raises(QuiesceError, match="has ended"):
            await kept[1].call("keep")


@pytest.mark.parametrize("fault", ["crash before", "crash after", "error before", "error after"])
async def test_an_edge_lands_once_whatever_befalls_its_commit(fault):
    @handler
    async def work(turn):
        turn.state.add("n")

    store = new_store()
    await run_until_crash(work, store=store, arm=(fault, EDGE))
    async with running(work, store=store) as kernel:
        await kernel.idle()
        assert (await kernel.get("n"), len(await kernel.history("s"))) == (1, 1)


@pytest.mark.parametrize("stalls_at", [EDGE, saving('"mail"')], ids=["edge", "effect"])
async def test_a_worker_that_stalled_can_neither_commit_nor_start_an_effect(stalls_at):
    sent = []

    def version(name):
        @tool
        async def mail():
            sent.append(name)

        @handler
        async def work(turn):
            await turn.call("mail")
            turn.state.append("by", name)

        return mail, work

    store = new_store()
    async with running(*version("old"), store=store) as old:
        old.link.arm("stall before", stalls_at)
        await old.send("test.work", session="s", id="m")
        await anyio.sleep(1)
        async with running(*version("new"), store=store) as new:
            await resume(new)
            old.link.heal()
            await old.idle()
            assert (await new.get("by"), len(await new.history("s")), len(sent)) == (["new"], 1, 1)


async def test_a_takeover_fences_the_old_worker_before_the_new_one_has_finished():
    runs = []

    @handler
    async def work(turn):
        runs.append(len(runs))
        if run := runs[-1]:
            old.link.heal()
            await anyio.sleep(3)
        return run

    store = new_store()
    async with running(work, store=store) as old:
        old.link.arm("stall before", EDGE)
        await old.send("test.work", session="s", id="m")
        await anyio.sleep(1)
        async with running(work, store=store) as new:
            assert (await resume(new)).result == 1


async def test_two_writers_make_one_sequence():
    inside = []

    @handler
    async def work(turn, event):
        inside.append(event.data)
        await anyio.sleep(1)
        assert inside == [event.data]
        inside.clear()
        return [record.event.data for record in await turn.history()]

    store = new_store()
    async with running(work, store=store, role="caller") as one, running(work, store=store, role="caller") as two:
        await asyncio.gather(one.run("test.work", 1, session="s"), two.run("test.work", 2, session="s"))
        first, second = await one.history("s")
        assert (first.result, second.result) == ([], [first.event.data])
        assert {first.event.data, second.event.data} == {1, 2}


@pytest.mark.parametrize("steps_are", ["turns", "calls"])
async def test_what_is_written_grows_in_line_with_the_steps(steps_are):
    @tool
    async def step(turn):
        turn.log("message", "x" * 1000)

    @handler
    async def work(turn, event):
        for _ in range(event.data):
            await turn.call("step")

    async def written(steps):
        sizes = []
        async with running(step, work) as kernel:
            kernel.link.arm(
                "error before", lambda batch: sizes.append(len(msgspec.json.encode([batch.puts, batch.appends])))
            )
            for calls in [1] * steps if steps_are == "turns" else [steps]:
                await kernel.run("test.work", calls, session="s")
        return sum(sizes)

    assert 1.9 < await written(400) / await written(200) < 2.1


async def test_a_finished_turn_leaves_one_record_and_no_journal():
    @tool
    async def mail(): ...

    @handler
    async def work(turn):
        await turn.call("mail")

    store = new_store()
    async with running(mail, work, store=store) as kernel:
        await resume(kernel)
    assert (len(await store.ledger.read("session/s")), await store.ledger.read("inbox/s")) == (1, [])


def nested(levels):
    return [nested(levels - 1)] if levels else 0


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda turn: turn.state.put("k", "x" * (8 << 20)), "limit is 8 MiB"),
        (lambda turn: turn.state.put("k", nested(65)), "more than 64 levels"),
        (lambda turn: turn.state.put("k", object()), "no JSON form"),
        (lambda turn: turn.state.put("k", "\ud800"), "cannot be stored"),
        (lambda turn: turn.state.put("k" * 513, 1), "1 to 512 characters"),
        (lambda turn: turn.state.put("k/", 1), "names a collection"),
        (lambda turn: turn.state.add("k", "1"), "a number"),
        (lambda turn: turn.state.add("k", float("nan")), "JSON has no nan"),
        (lambda turn: turn.state.add("text", 1), "a number"),
        (lambda turn: turn.state.append("text", 1), "a list"),
        (lambda turn: turn.emit("a.*"), "not a subject"),
        (lambda turn: turn.emit("a", nested(65)), "more than 64 levels"),
        (lambda turn: turn.log(7, 1), "a kind"),
        (lambda turn: turn.output(None, 1), "a kind"),
        (lambda turn: turn.record_usage(cost=float("nan")), "the usage"),
        (lambda turn: {1, object()}, "the turn's result"),
    ],
)
async def test_a_value_that_cannot_be_stored_fails_its_turn_and_no_other(misuse, cause):
    @handler
    async def work(turn, event):
        return event.data or misuse(turn)

    async with running(work) as kernel:
        await kernel.put("text", "hello")
        assert cause in (await resume(kernel)).error
        assert (await kernel.run("test.work", nested(64), session="s")).result == nested(64)
        assert [record.status for record in await kernel.history("s")] == ["failed", "committed"]


@pytest.mark.parametrize("data", [nested(65), "x" * (8 << 20), object()], ids=["deep", "large", "opaque"])
async def test_an_event_past_the_limits_is_refused_at_the_door(data):
    async with running() as kernel:
        for accept in (kernel.emit, kernel.send, kernel.put):
            with pytest.raises(InvalidInput):
                await accept("name", data)
        assert (await kernel.sessions(), await kernel.scan()) == ([], {})


async def test_a_turns_record_tallies_its_calls_by_caller():
    @tool(effect="none")
    async def now(fail: bool = False):
        assert not fail
        return "noon"

    @tool(effect="none")
    async def outer(turn):
        await turn.call("now")

    @handler(retries=0)
    async def work(turn):
        await turn.send("ping", turn.now())
        for name in ("now", "now", "outer"):
            await turn.call(name)
        with pytest.raises(CallError):
            await turn.call("now", {"fail": True})

    async with running(now, outer, work) as kernel:
        await resume(kernel)
        tallies = [msgspec.structs.astuple(tally)[:4] for tally in (await kernel.history("s"))[0].calls]
    assert sorted(tallies) == [("now", "", 3, 12), ("now", "outer", 1, 6), ("outer", "", 1, 4)]
