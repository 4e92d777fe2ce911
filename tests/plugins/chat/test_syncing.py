"""The stream that the React hook reads, in virtual time. `tests/examples/test_chat_page.py` runs the hook itself."""

import anyio

from quiesce import tool
from quiesce.contracts.messages import ToolCall
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.plugins.chat.rig import WORDS, say
from tests.plugins.chat.test_http import events
from tests.plugins.chat.test_http import shop as shop
from tests.support import plugin


def sync(shop, **query):
    return shop.http.get("/ai-sdk/default/c/sync", params=query)


async def test_it_sends_only_what_is_new_and_all_again_once_that_has_been_edited(shop):
    first = await say(shop.chats, "one")
    version = events(await sync(shop))[-1]["version"]
    assert (await sync(shop, version=version)).status_code == 204
    await shop.chats.send("c", "story")
    *told, last, rest = events(await sync(shop, after=first.id, version=version))
    assert last["after"] == first.id and [each["parts"][-1]["text"] for each in last["messages"]] == ["story", WORDS]
    assert "".join(each.get("delta", "") for each in told) == WORDS.removeprefix("w0 ")
    await shop.chats.edit("c", first.id, "Mended")
    await shop.kernel.idle()
    last, rest = events(await sync(shop, after=first.id, version=rest["version"]))
    assert last["after"] is None and [each["parts"][-1]["text"] for each in last["messages"]] == ["one", "Mended"]
    await shop.chats.delete("c")
    assert events(await sync(shop, version=rest["version"]))[0] == {"type": "messages", "after": None, "messages": []}


async def test_another_scope_is_told_nothing(shop):
    answer = await say(shop.chats, "one")
    assert events(await shop.caller("globex").get(f"/ai-sdk/default/c/sync?after={answer.id}"))[0]["messages"] == []


async def test_it_rests_at_an_approval_however_long_a_sibling_has_been_quiet(shop):
    @tool(effect="none")
    async def slow() -> None:
        await anyio.sleep(60)

    await shop.kernel.load(plugin(slow, name="slow"))
    shop.override = lambda request: [ToolCall("", "slow"), ToolCall("", "refund", {"order": "7"})]
    await shop.chats.send("c", "go")
    *_, last, rest = events(await sync(shop))
    assert [part.get("state") for part in last["messages"][1]["parts"][1:]] == [
        "output-available",
        "approval-requested",
    ]
    assert rest["type"] == "rest"
