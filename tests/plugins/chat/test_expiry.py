"""Conversations, as retention and deletions meet them."""

import anyio

from quiesce import Event, Turn, admin, handler, tool
from quiesce.chat import Conversations
from quiesce.contracts.control import Children
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import distant
from tests.plugins.chat.rig import Shop, say, texts
from tests.plugins.rig import running


async def test_a_message_that_meets_the_removal_of_its_conversation_is_listed():
    shop = Shop(worker={"lease": 600})
    shop.store = distant(shop.store, 0.002)
    async with shop.worker() as kernel:
        chats = Conversations(kernel, "ann")
        removed = []

        async def remove(seen, delay):
            await anyio.sleep(delay)
            removed.append(await admin.expire_session(kernel, seen))

        for step in range(-6, 26):
            id = f"c{step}"
            await say(chats, "early", id)
            await kernel.idle()
            seen = await admin.session_status(kernel, (await chats.get(id)).session)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(remove, seen, max(-step * 0.0017, 0))
                await anyio.sleep(max(step * 0.0017, 0))
                await say(chats, "late", id)
            assert (await texts(chats, id))[-2:] == ["late", "late!"]
        assert {*removed} == {True, False}


async def test_an_agent_forgets_the_turns_that_have_expired_and_an_edited_one_can_be_made_again():
    shop = Shop()
    async with shop.worker() as kernel:
        chats = Conversations(kernel)

        async def expire():
            await kernel.idle()
            await admin.expire_turns(kernel, (await chats.get("c")).session, before=kernel.clock() + 1)

        for words in ("one", "two", "three"):
            await say(chats, words)
        await expire()
        await say(chats, "four")
        assert shop.heard() == ["three", "three!", "four"]
        await chats.edit("c", (await chats.messages("c"))[-2].id, "five")
        await expire()
        await chats.regenerate("c")
        await kernel.idle()
        assert shop.heard() == await texts(chats, limit=1, before=(await chats.messages("c"))[-1].id) == ["five"]
        assert await texts(chats) == ["five", "five!"]


async def test_a_conversation_that_is_deleted_during_a_limited_map_leaves_nothing_running_or_stored():
    acts = []

    @tool
    async def act(n: int) -> None:
        acts.append(n)

    @handler
    async def item(turn: Turn, event: Event) -> None:
        await turn.sleep(1)
        await turn.call("act", {"n": event.data})

    @handler(name="agent:mapper")
    async def mapper(turn: Turn, children: Children) -> None:
        await children.map(turn, "test.item", [*range(10)], limit=2)

    async with running(act, item, mapper) as kernel:
        chats = Conversations(kernel, "ann")
        await chats.send("c", "Go", agent="mapper")
        await anyio.sleep(1.5)
        await chats.delete("c")
        await anyio.sleep(30)
        assert sorted(acts) == [0, 1]
        assert (await kernel.sessions(), await kernel.scan()) == ([], {})
