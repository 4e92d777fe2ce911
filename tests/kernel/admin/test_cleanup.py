"""Plugins remove what they keep of a deleted session or an erased scope."""

import anyio
import pytest

from quiesce import CallError, Kernel, Turn, admin, handler, hookimpl, lifespan, provide, tool
from quiesce.contracts.keys import Cleanup
from tests.kernel.rig import INSTALLED, distant, new_store, running
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.support import plugin


class Index(dict):
    """Something outside the ledger."""


@handler
async def work(turn: Turn):
    turn.state.put(f"notes/{turn.session}/1", "private")
    turn.state.put(f"profiles/{turn.scope}", "private")
    turn.state.append("customers", turn.scope)


@hookimpl
async def delete_session(session, cleanup: Cleanup):
    await cleanup.drop(f"notes/{session}")


@hookimpl
async def erase_scope(scope, cleanup: Cleanup, kernel: Kernel):
    await cleanup.delete(*(key for key in await kernel.scan("profiles") if key == f"profiles/{scope}"))
    await cleanup.put("customers", [each for each in await kernel.get("customers") if each != scope])


async def test_a_plugin_removes_its_keys_of_a_session_and_of_a_scope():
    async with running(work, delete_session, erase_scope) as kernel:
        for session, scope in [("a1", "ann"), ("a2", "ann"), ("b1", "bob")]:
            await kernel.run("test.work", session=session, scope=scope)
        await admin.delete_session(kernel, "a1")
        assert [*await kernel.scan("notes")] == ["notes/a2/1", "notes/b1/1"]
        erased = await admin.erase(kernel, "ann")
        assert (erased.keys, erased.kept_keys) == (2, [])
        assert await kernel.scan() == {"customers": ["bob"], "notes/b1/1": "private", "profiles/bob": "private"}


async def test_no_turn_of_an_erased_scope_acts_after_the_scopes_keys_have_gone():
    seen = []

    @tool(effect="idempotent")
    async def act(kernel: Kernel, number: int):
        seen.append(await kernel.get("scopes/ann/allowance"))

    @handler
    async def busy(turn: Turn):
        for number in range(10_000):
            await turn.call("act", {"number": number})

    async with running(act, busy, store=distant(new_store(), 0.002)) as kernel:
        await kernel.put("scopes/ann/allowance", 3)
        for _ in range(3):
            await kernel.send("test.busy", scope="ann")
        await anyio.sleep(0.1)
        await admin.erase(kernel, "ann")
        assert set(seen) == {3} and await kernel.scan("scopes") == {}


async def test_a_client_starts_only_the_plugins_that_clean_up_and_what_they_need():
    store, outside, started = new_store(), Index(s=1, other=2), []

    @provide
    def index() -> Index:
        return outside

    @hookimpl(specname="delete_session")
    def forget(session, index: Index):
        index.pop(session, None)

    @lifespan
    def unrelated():
        started.append("unrelated")

    async with running(work, store=store) as kernel:
        await kernel.run("test.work", session="s")
    plugins = [plugin(forget, name="a"), plugin(index, name="b"), plugin(unrelated, name="c")]
    async with Kernel({"disabled": INSTALLED}, plugins=plugins, role="client", driver=store) as client:
        await admin.delete_session(client, "s")
        assert (outside, started, client.plugins) == ({"other": 2}, [], [])


async def test_a_hook_that_fails_names_its_plugin_and_leaves_the_session_to_be_deleted_again():
    @hookimpl(specname="delete_session")
    def broken():
        raise ConnectionError("the index is down")

    async with running(work, broken) as kernel:
        await kernel.run("test.work", session="s", scope="ann")
        for remove in (lambda: admin.delete_session(kernel, "s"), lambda: admin.erase(kernel, "ann")):
            with pytest.raises(CallError, match=r'plugin "test" failed: .*the index is down'):
                await remove()
        assert await kernel.sessions() == ["s"]
