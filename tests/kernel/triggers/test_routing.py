import asyncio

import anyio
import pytest

from quiesce import (
    CallError,
    Event,
    InvalidInput,
    Kernel,
    Permanent,
    Plugin,
    Trigger,
    admin,
    handler,
    hookimpl,
    lifespan,
    on,
    tool,
)
from quiesce._triggers._registry import Registry
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, run_until_crash, running


async def subjects(kernel, session):
    return [record.event.subject for record in await kernel.history(session)]


async def test_an_event_reaches_every_trigger_that_matches():
    @on("a.*", session="star")
    async def star(): ...

    @on("a.>", session="{tokens.1}")
    async def tail(): ...

    async with running(star, tail) as kernel:
        for subject in ("a", "a.x", "a.x.y", "b.x"):
            await kernel.emit(subject)
        await kernel.idle()
        found = {session: await subjects(kernel, session) for session in await kernel.sessions()}
        assert found == {"star": ["a.x"], "x": ["a.x", "a.x.y"]}


async def test_order_holds_across_triggers_workers_and_batches_and_emit_needs_no_worker():
    @on("even", session="s")
    async def even(): ...

    @on("odd", session="s")
    async def odd(): ...

    store = new_store()
    async with running(even, odd, store=store):
        pass
    async with running(store=store, role="client") as client:
        for number in range(450):
            await client.emit("odd" if number % 2 else "even", number)
    async with running(even, odd, store=store) as two, running(even, store=store) as one:
        await two.idle()
        assert [record.event.data for record in await one.history("s")] == list(range(450))


@pytest.mark.parametrize("fault", ["crash before", "crash after", "error before", "error after", "stall before"])
async def test_an_event_is_routed_once_whatever_befalls_the_router(fault):
    @on("job", session="s")
    async def work(): ...

    store = new_store()
    async with running(work, store=store) as first:
        first.link.arm(fault, lambda batch: "cursor" in batch.puts)
        await first.emit("job")
        await anyio.sleep(1)
        async with running(work, store=store) as second:
            await second.idle()
            first.link.heal()
            await first.idle()
    async with running(work, store=store) as kernel:
        await kernel.idle()
        assert await subjects(kernel, "s") == ["job"]


async def test_a_trigger_outlasts_its_worker_and_a_new_one_sees_only_later_events():
    @on("job.*", session="old")
    async def old(): ...

    @on("job.*", session="new")
    async def new(): ...

    store = new_store()
    async with running(old, store=store, group="a"):
        pass
    async with running(store=store, group="b") as router:
        await router.emit("job.1")
        await router.idle()
    async with running(old, new, store=store, group="a") as kernel:
        await kernel.emit("job.2")
        await kernel.idle()
        assert (await subjects(kernel, "old"), await subjects(kernel, "new")) == (["job.1", "job.2"], ["job.2"])


async def test_a_repeated_id_is_ignored_until_it_and_its_event_expire():
    @on("job", session="s")
    async def work(): ...

    store = new_store()
    async with running(work, store=store, retention=30) as kernel:
        assert await asyncio.gather(*(kernel.emit("job", id="x") for _ in range(3))) == ["x"] * 3
        await kernel.idle()
        assert (len(await kernel.history("s")), len(await store.ledger.read("events"))) == (1, 1)
        await anyio.sleep(70)
        assert await store.ledger.read("events") == await store.ledger.scan("seen/") == []
        await kernel.emit("job", id="x")
        await kernel.idle()
        assert len(await kernel.history("s")) == 2


async def test_an_event_that_lacks_a_template_field_is_a_dead_letter_and_blocks_nothing():
    @on("job", session="{data.customer}")
    async def work(): ...

    async with running(work) as kernel:
        await kernel.emit("job", {"custmer": "a"})
        await kernel.emit("job", {"customer": "b"})
        await kernel.idle()
        (letter,) = await admin.dead_letters(kernel)
        assert letter.session is None and "{data.customer}" in letter.error
        with pytest.raises(InvalidInput, match="customer"):
            await admin.retry_dead_letter(kernel, letter.id)
        assert (await admin.dead_letters(kernel), await kernel.sessions()) == ([letter], ["b"])


@pytest.mark.parametrize("way", ["emit", "send", "child", "reply"])
async def test_a_chain_of_events_ends_at_the_depth_limit(way):
    @on("again", session="s", reply="again" if way == "reply" else None)
    async def work(turn):
        await anyio.sleep(1)
        if way == "emit":
            turn.emit("again")
        elif way != "reply":
            await turn.send("again", **({"handler": "test.work", "session": "s"} if way == "child" else {}))

    async with running(work, max_depth=3) as kernel:
        await kernel.emit("again")
        await anyio.sleep(20)
        assert [record.status for record in await kernel.history("s")] == ["committed"] * 4 + ["failed"]
        assert "max_depth (3)" in (await admin.dead_letters(kernel))[0].error


async def test_a_session_keeps_its_scope_which_tools_hooks_and_events_see():
    seen = []

    @hookimpl
    def before_call(turn):
        seen.append(turn.scope)

    @tool
    async def whose(turn):
        seen.append(turn.scope)

    @on("job", session="s", scope="{data}")
    async def work(turn):
        await turn.call("whose")
        turn.emit("done")

    @on("done", session="after-{scope}", scope="{scope}")
    async def after(turn):
        seen.append(turn.scope)

    async with running(before_call, whose, work, after) as kernel:
        await kernel.emit("job", "acme")
        await kernel.idle()
        assert "does not belong" in (await kernel.run("test.work", session="s", scope="other")).error
        await kernel.run("test.work", session="s")
        await kernel.idle()
    assert seen == ["acme"] * 6


async def test_a_delivery_is_staged_journalled_and_made_at_the_edge():
    @handler
    async def hear(turn):
        return turn.options

    @tool
    async def forward(turn, fail: bool):
        turn.deliver(Trigger("own", ">", "test.hear", "to-{subject}", options={"a": 1}))
        assert not fail

    @handler
    async def work(turn, event):
        await turn.call("forward", {"fail": False})
        with pytest.raises(CallError):
            await turn.call("forward", {"fail": True})
        with pytest.raises(InvalidInput, match="missing"):
            turn.deliver(Trigger("bad", ">", "test.hear", "{data.missing}"))
        turn.deliver(Trigger("new", ">", "test.hear", "to-{data}"), Event("made", "new"))
        await anyio.sleep(2)
        if event.data:
            raise Permanent("no")

    store = new_store()
    await run_until_crash(hear, forward, work, store=store)
    async with running(hear, forward, work, store=store) as kernel:
        assert await kernel.sessions() == ["s"]
        await kernel.run("test.work", "fail", session="s")
        await kernel.idle()
        (own,), (new,) = await kernel.history("to-message"), await kernel.history("to-new")
        assert (own.event, own.result) == ((await kernel.history("s"))[0].event, {"a": 1})
        assert (new.event.cause, new.event.depth, bool(new.event.id)) == ("m", 1, True)


async def test_an_event_that_a_starting_worker_stores_is_routed_by_its_new_trigger(monkeypatch):
    @on("files.changed", session="s")
    async def changed():
        pass

    @lifespan
    def watch(plugin: Plugin, kernel: Kernel):
        plugin.spawn(kernel.emit, "files.changed")

    real = Registry.record

    async def slowly(self, *plugins):
        await anyio.sleep(2)
        await real(self, *plugins)

    store = new_store()
    async with running(store=store):  # an older worker, which routes
        await anyio.sleep(1)
        monkeypatch.setattr(Registry, "record", slowly)
        async with running(changed, watch, store=store) as kernel:
            await anyio.sleep(10)
            assert await subjects(kernel, "s") == ["files.changed"]
