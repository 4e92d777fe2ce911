import base64
from collections import Counter

import anyio
import pytest

from quiesce import InvalidInput, Kernel, QuiesceError, admin, hookimpl
from quiesce.chat import Conversations, Desk, NotFound
from quiesce.contracts.messages import Image, Message, Text, ToolCall, ToolResult
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import distant
from tests.plugins.chat.rig import Shop, followed, say, texts

CHILDREN = {"plugin": {"children": {"agents": {"default": "Helps."}}}}


@pytest.fixture
async def shop():
    shop = Shop(**CHILDREN)
    async with shop.worker() as shop.kernel, shop.client() as shop.outside:
        shop.chats = Conversations(shop.outside, "acme")
        yield shop


async def test_a_scope_lists_its_own_newest_first_in_pages_without_children_or_other_sessions(shop):
    for id in "abcde":
        await say(shop.chats, "call ask_default prompt hi" if id == "c" else f"hello {id}", id)
    await say(shop.chats, "again", "b")
    await say(Conversations(shop.outside, "other"), "hi", "a")
    await shop.kernel.run("agent:default", "hi", scope="acme")
    first = await shop.chats.recent(limit=3)
    second = await shop.chats.recent(limit=3, after=first.next)
    assert [[each.id for each in page.conversations] for page in (first, second)] == [[*"bed"], [*"ca"]]
    assert (first.conversations[0].title, second.next) == ("hello b", None)
    assert len(await shop.kernel.sessions(scope="acme")) == 7


async def test_a_page_is_one_read_however_long_the_list_is():
    store = distant(Shop().store, 0)
    async with Kernel(role="client", driver=store) as kernel:
        chats = Conversations(kernel)
        for _ in range(30):
            await chats.create()
        store.services[Counter].clear()
        assert len((await chats.recent(limit=5)).conversations) == 5
    assert store.services[Counter].total() == 1


async def test_a_title_and_metadata_are_kept_through_a_message_sent_at_the_same_time(shop):
    await shop.chats.create("c", metadata={"pinned": True})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(say, shop.chats, "hi")
        tasks.start_soon(lambda: shop.chats.update("c", title=" My\norder "))
    [listed] = (await shop.chats.recent()).conversations
    assert (listed, listed.title, listed.metadata) == (await shop.chats.get("c"), "My order", {"pinned": True})
    for wrong in ({"title": "x" * 201}, {"metadata": {"a": "x" * 20_000}}):
        with pytest.raises(InvalidInput, match="at most"):
            await shop.chats.update("c", **wrong)


async def test_deleting_stops_its_turns_and_leaves_nothing_of_it_or_its_children(shop):
    await say(shop.chats, "call ask_default prompt hi", message_id="m")
    assert (await say(shop.chats, "call ask_default prompt refund 7")).questions
    await shop.chats.delete("c")
    await shop.kernel.idle()
    assert (await shop.kernel.sessions(), await Desk(shop.outside).pending(), shop.refunds) == ([], [], [])
    assert not [key for key in await shop.kernel.scan() if "conversations" in key or "approvals" in key]
    assert (await say(shop.chats, "anew", message_id="m")).text == "anew!" and shop.heard() == ["anew"]


async def test_a_session_that_is_deleted_or_erased_leaves_the_list(shop):
    await say(shop.chats, "hi", "a")
    await say(shop.chats, "hi", "b")
    await admin.delete_session(shop.outside, (await shop.chats.get("a")).session)
    assert [each.id for each in (await shop.chats.recent()).conversations] == ["b"]
    await admin.erase(shop.kernel, "acme")
    assert await shop.kernel.scan("scopes") == {}


async def test_a_session_that_was_started_otherwise_is_out_of_reach_until_it_is_adopted(shop):
    await shop.kernel.run("agent:default", "secret", session="plain")
    await shop.kernel.run("agent:default", "old", session="s/1", scope="acme")
    unscoped = Conversations(shop.outside)
    await say(unscoped, "hi", "plain")
    assert await texts(unscoped, "plain") == ["hi", "hi!"]
    with pytest.raises(NotFound):
        await unscoped.adopt("s/1")
    await shop.chats.adopt("s/1", title="Old")
    await say(shop.chats, "new", "s/1")
    assert await texts(shop.chats, "s/1") == ["old", "old!", "new", "new!"]
    await admin.delete_session(shop.kernel, "s/1")
    assert (await shop.chats.recent()).conversations == []


async def test_any_message_is_edited_or_answered_anew_and_the_model_forgets_what_followed(shop):
    chats = shop.chats
    for word in ("one", "two", "three"):
        await say(chats, word, message_id=word)
    await followed(chats, "c", await chats.edit("c", "two", "deux"))
    assert (await texts(chats), shop.heard()) == (["one", "one!", "deux", "deux!"], ["one", "one!", "deux"])
    old = (await chats.messages("c"))[-1].id
    for _ in range(2):
        await followed(chats, "c", await chats.regenerate("c"))
    await say(chats, "four")
    messages = await chats.messages("c")
    assert shop.heard() == ["one", "one!", "deux", "deux!", "four"] == [each.text for each in messages[:-1]]
    assert messages[2].id == "two" and messages[3].id != old
    await chats.edit("c", messages[1].id, "ONE")
    await say(chats, "five")
    assert shop.heard() == ["one", "ONE", "five"] == (await texts(chats))[:-1]
    await followed(chats, "c", await chats.regenerate("c", "one"))
    assert (await texts(chats), shop.heard()) == (["one", "one!"], ["one"])
    with pytest.raises(NotFound):
        await chats.edit("c", "three", "gone")


async def test_an_edit_ends_the_turn_that_waits_and_happens_whole_or_not_at_all():
    shop = Shop()
    async with shop.client() as client:
        chats = Conversations(client)
        async with shop.worker():
            await say(chats, "hi", message_id="m1")
            await say(chats, "refund 7", message_id="m2")
        await chats.edit("c", "m2", "typo")
        answer = await chats.edit("c", "m2", "story")
        assert answer == await chats.edit("c", "m2", "story")
        await shop.work_and_die(3)
        async with shop.worker() as kernel:
            await followed(chats, "c", answer)
            assert (shop.heard(), await chats.questions(), shop.refunds) == (["hi", "hi!", "story"], [], [])
        await chats.edit("c", "m1", "never")
        await chats.cancel("c")
        async with shop.worker() as kernel:
            await kernel.idle()
            await say(chats, "more")
            assert shop.heard() == ["hi", "hi!", "story", shop.story, "more"]
            assert (await texts(chats))[:-1] == [*shop.heard()[:4], "never", "", "more"]
            stopped = (await chats.messages("c"))[5]
            assert stopped.status == "cancelled"
            await followed(chats, "c", await chats.regenerate("c", stopped.id))
            assert shop.heard()[4:] == ["never"] and await texts(chats) == [*shop.heard(), "never!"]


async def test_an_edit_keeps_attachments_that_are_too_large_for_one_entry_of_the_log():
    shop = Shop(disabled=["compaction"])
    async with shop.worker() as kernel:
        chats, file = Conversations(kernel), Image("image/png", "A" * 3_000_000)
        for word in ("one", "two", "three", "four"):
            await say(chats, [Text(word), file] if word != "four" else word, message_id=word)
        await followed(chats, "c", await chats.edit("c", "four", "vier"))
        await say(chats, "five")
        assert shop.heard()[::2] == ["one", "two", "three", "vier", "five"]


async def test_a_history_is_imported_shown_and_edited_like_any_other(shop):
    call = ToolCall("c1", "refund", {"order": "1"})
    history = [
        {"role": "user", "content": "hello"},
        Message("assistant", [Text("Looking."), call]),
        Message("user", [ToolResult("c1", "refunded 1")]),
        {"role": "assistant", "content": "Refunded."},
        {"role": "user", "content": [{"type": "text", "text": "thanks"}]},
    ]
    assert (await say(shop.chats, history)).text == "thanks!"
    _, imported, thanks, _ = await shop.chats.messages("c")
    assert (imported.text, imported.steps[0].tools[0].result.content) == ("Looking.\n\nRefunded.", "refunded 1")
    await followed(shop.chats, "c", await shop.chats.edit("c", thanks.id, "merci"))
    assert shop.heard() == ["hello", "Looking.", "", "Refunded.", "merci"] and shop.refunds == []
    assert [each.id for each in await shop.chats.messages("c")][1:3] == [imported.id, thanks.id]


async def test_messages_are_read_in_pages_from_the_end(shop):
    for word in "abc":
        await say(shop.chats, word, message_id=word)
    assert await texts(shop.chats, limit=3) == ["b!", "c", "c!"]
    assert await texts(shop.chats, limit=3, before="c") == ["a!", "b", "b!"]


async def test_a_message_that_is_sent_twice_is_answered_once(shop):
    first = await say(shop.chats, "hi", message_id="m")
    assert await say(shop.chats, "hi", message_id="m") == first and await texts(shop.chats) == ["hi", "hi!"]


async def test_a_text_file_reaches_the_model_as_text_and_stays_a_file(shop):
    file = Image("application/vnd.ms-excel", base64.b64encode("größe,7".encode("utf-16")).decode(), name="a.csv")
    await say(shop.chats, [Text("see"), file])
    assert "größe,7" in shop.heard()[0] and (await shop.chats.messages("c"))[0].content[1] == file


@pytest.mark.parametrize(
    ("prompt", "options", "problem"),
    [
        (" ", {}, "empty"),
        ("hi", {"context": {"lineage": []}}, "lineage"),
        ("hi", {"message_id": "x" * 300}, "at most"),
        ([Image("text/plain", "/w==", name="a.txt")], {}, "UTF-8"),
        ({"type": "quiesce.revision", "replaces": "t", "messages": []}, {}, "edit"),
    ],
)
async def test_a_bad_message_is_refused_before_anything_is_stored(prompt, options, problem):
    async with Shop().client() as kernel:
        with pytest.raises(InvalidInput, match=problem):
            await Conversations(kernel).send("c", prompt, **options)
        assert (await kernel.scan(), await kernel.sessions()) == ({}, [])


async def test_a_client_lists_and_answers_the_questions_of_its_own_scope_alone(shop):
    other = Conversations(shop.outside, "other")
    [question] = (await say(shop.chats, "refund 7")).questions
    assert await shop.chats.questions() == await shop.chats.questions("c") == [question]
    assert await Desk(shop.outside).pending() == [question]
    for stranger in (other, Conversations(shop.outside)):
        assert await stranger.questions() == []
        for reach in (stranger.messages, stranger.cancel, stranger.delete, stranger.regenerate):
            with pytest.raises(NotFound):
                await reach("c")
        with pytest.raises(NotFound):
            await stranger.answer(question.id, True, by="eve")
    await shop.chats.answer(question.id, True, by="ann")
    await shop.kernel.idle()
    [use] = (await shop.chats.messages("c"))[-1].steps[0].tools
    assert (shop.refunds, use.verdict.by, use.result.content) == (["7"], "ann", "refunded 7")


async def test_other_words_under_a_used_id_are_not_lost(shop):
    for word in ("one", "two"):
        await say(shop.chats, word, message_id="m")
    assert await texts(shop.chats) == ["one", "one!", "two", "two!"]


async def test_an_edit_stands_when_a_dead_letter_from_before_it_is_retried(shop):
    await say(shop.chats, "regretted", message_id="m")
    failed = await say(shop.chats, "fail")
    await followed(shop.chats, "c", await shop.chats.edit("c", "m", "better"))
    await admin.retry_dead_letter(shop.kernel, failed.id)
    await shop.kernel.idle()
    await say(shop.chats, "next")
    assert shop.heard() == ["better", "better!", "fail", "next"]


async def test_a_deletion_that_is_interrupted_can_be_done_again():
    failures = [RuntimeError("not now")]

    @hookimpl(trylast=True)
    def delete_session():
        if failures:
            raise failures.pop()

    async with Shop().worker(delete_session) as kernel:
        chats = Conversations(kernel, "acme")
        await say(chats, "hi")
        with pytest.raises(QuiesceError, match="not now"):
            await chats.delete("c")
        await chats.delete("c")
        assert (await kernel.sessions(), await kernel.scan("scopes")) == ([], {})


async def test_a_title_is_one_line_and_a_file_s_name_where_there_are_no_words(shop):
    chats = Conversations(shop.kernel, "acme")
    await chats.send("words", "a\0b\n c")
    await chats.send("file", [{"type": "image", "media_type": "image/png", "data": "iVBO", "name": "parcel.png"}])
    assert [(await chats.get(id)).title for id in ("words", "file")] == ["a b c", "parcel.png"]
    assert (await chats.update("words", title="  ")).title == ""
