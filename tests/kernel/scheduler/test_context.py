"""What a sender gives with a message, and what it can see of turns that have not ended."""

import anyio
import pytest

from quiesce import InvalidInput, LogEntry, admin, handler, hookimpl, tool
from quiesce.contracts import context as keys
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, run_until_crash, running


async def test_the_context_is_stored_and_reaches_tools_hooks_and_children_in_another_process():
    seen, store = [], new_store()

    @tool(effect="none")
    async def who(turn):
        return turn.context["user"]

    @hookimpl
    def before_call(turn):
        seen.append(turn.context["user"])

    @handler
    async def child(turn):
        return await turn.call("who")

    @handler
    async def work(turn):
        await turn.send("message", handler="test.child", reply_key="reply")
        return [await turn.call("who"), (await turn.wait("reply"))["result"]]

    async with running(store=store, role="client") as client:
        await client.send("test.work", session="s", context={"user": "ann"})
        async with running(who, before_call, child, work, store=store) as worker:
            await worker.idle()
        [record] = await client.history("s")
    assert (record.result, record.context, seen) == (["ann", "ann"], {"user": "ann"}, ["ann", "ann"])


GUARDED = [getattr(keys, name) for name in keys.__all__ if name != "MODEL"]


@pytest.mark.parametrize("context", [*({key: "x"} for key in GUARDED), ["a"], {"a": object()}, {"a": "x" * 70_000}])
async def test_a_context_that_sets_a_guarded_key_or_cannot_be_stored_is_refused(context):
    async with running(role="client") as kernel:
        for send in (kernel.send, kernel.run):
            with pytest.raises(InvalidInput, match="the context"):
                await send("test.work", context=context)
        assert await kernel.sessions() == []


async def test_sessions_are_listed_by_scope_from_their_first_message_on():
    @handler
    async def work(): ...

    async with running(work) as kernel:
        for name, scope in {"a1": "a", "b1": "b", "a2": "a", "plain": None}.items():
            await kernel.run("test.work", session=name, scope=scope)
        await kernel.send("nobody.has_it", session="a3", scope="a")
        assert await kernel.sessions(scope="a") == ["a1", "a2", "a3"]
        assert await kernel.sessions(scope="a", after="a1", limit=1) == ["a2"]
        assert (await kernel.sessions(scope="c"), len(await kernel.sessions())) == ([], 5)


@handler
async def work(turn):
    for key in "ab":
        turn.log("said", key * 1000)
        await turn.wait(key)
    await anyio.sleep(5)


async def test_unfinished_turns_show_their_log_as_of_the_last_wait_and_each_entry_is_stored_once():
    store = new_store()
    await run_until_crash(work, store=store)
    async with running(work, store=store) as kernel:

        async def look():
            return [(turn.state, turn.log) for turn in await admin.unfinished_turns(kernel, "s")]

        a, b = LogEntry("said", "a" * 1000), LogEntry("said", "b" * 1000)
        await kernel.send("test.work", session="s")
        assert await look() == [("waiting", [a]), ("queued", [])]
        await kernel.put("a", 1)
        await kernel.idle()
        assert await look() == [("waiting", [a, b]), ("queued", [])]
        assert b"".join(record.value for record in await store.ledger.read("session/s")).count(b"a" * 1000) == 1
        await kernel.put("b", 1)
        await anyio.sleep(1)
        assert await look() == [("running", [a, b]), ("queued", [])]
        await kernel.idle()
        assert await look() == []
