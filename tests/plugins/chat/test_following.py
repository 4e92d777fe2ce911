"""The turn in progress, and an answer followed through crashes, waits and retractions."""

from itertools import pairwise

import anyio
import pytest

from quiesce import Output, Started, hookimpl, tool
from quiesce.chat import Conversations, Desk
from quiesce.contracts.control import Steering
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.plugins.chat.rig import WORDS, Shop, followed, say, texts


def taken_back(values):
    return [(old.text, new.text) for old, new in pairwise(values) if not new.text.startswith(old.text)]


async def test_the_messages_hold_the_running_the_waiting_and_the_queued_turn():
    shop = Shop()
    async with shop.worker(), shop.client() as client:
        chats = Conversations(client)
        for prompt in ("story", "refund 7 8", "later"):
            await chats.send("c", prompt)
        await anyio.sleep(2.5)
        assert await texts(chats) == ["story", "w0 w1 w2 ", "refund 7 8", "", "later", ""]
        assert [each.status for each in (await chats.messages("c"))[1::2]] == ["running", "queued", "queued"]
        await anyio.sleep(30)
        *_, waiting, _, queued = await chats.messages("c")
        assert (waiting.status, waiting.text, queued.status) == ("waiting", "Let me refund that.", "queued")
        assert [(use.result, use.question.args["order"]) for use in waiting.steps[0].tools] == [
            (None, "7"),
            (None, "8"),
        ]
        assert (await followed(chats, "c", queued.id))[-1].status == "queued"  # it ends, since a person is needed


@pytest.mark.parametrize(("story", "retractions"), [(WORDS, []), ("w0 then other", [("w0 w1 w2 ", "w0 then ")])])
async def test_after_a_crash_only_what_the_next_attempt_says_otherwise_is_taken_back(story, retractions):
    shop = Shop()

    async def workers():
        await shop.work_and_die(2.5)
        shop.story = story
        async with shop.worker():
            await anyio.sleep(100)

    async with shop.client() as client, anyio.create_task_group() as tasks:
        chats = Conversations(client)
        tasks.start_soon(workers)
        values = await followed(chats, "c", await chats.send("c", "story"))
        assert (taken_back(values), values[-1].text) == (retractions, story)
        assert values[-1] == (await chats.messages("c"))[-1]


async def test_an_answer_goes_on_from_where_it_waited_one_approval_at_a_time():
    shop = Shop()
    async with shop.worker(), shop.client() as client:
        chats = Conversations(client)
        waiting = await say(chats, "refund 7 8")
        seven, eight = waiting.questions
        await chats.answer(eight.id, True, by="ann")
        again = (await followed(chats, "c", waiting.id))[-1]
        assert (again.questions, shop.refunds) == ([seven], ["8"])
        await chats.answer(seven.id, False, by="ann", answer="too late")
        values = await followed(chats, "c", waiting.id)
        assert (values[0].text, taken_back(values), shop.refunds) == ("Let me refund that.", [], ["8"])
        assert values[-1].text.endswith("too late and refunded 8") and values[-1] == (await chats.messages("c"))[-1]


async def test_a_plain_stream_gets_again_what_it_was_told_to_discard():
    shop, text = Shop(), ""
    async with shop.worker() as kernel, kernel.stream("agent:default", "refund 7", through_waits=True) as stream:
        desk = Desk(kernel)
        async for update in stream:
            text = "" if isinstance(update, Started) else text
            if isinstance(update, Output) and update.kind == "text":
                text += update.data
            elif isinstance(update, Output) and update.kind == "tool_call":
                await anyio.sleep(1)
                for question in await desk.pending():
                    await desk.answer(question.id, True, by="ann")
    assert text == "Let me refund that.Done: refunded 7"


async def test_a_question_of_a_child_is_shown_on_the_call_that_started_it():
    shop = Shop(plugin={"children": {"agents": {"default": "Helps."}}})
    async with shop.worker() as kernel:
        chats = Conversations(kernel, "acme")
        waiting = await say(chats, "call ask_default prompt refund 7")
        [use] = waiting.steps[0].tools
        assert (use.call.name, use.question.tool, use.question.args) == ("ask_default", "refund", {"order": "7"})
        await chats.answer(use.question.id, True, by="ann")
        assert (await followed(chats, "c", waiting.id))[-1].text == "Done: Done: refunded 7"


async def test_a_deferred_call_holds_no_answer_up_and_its_outcome_is_an_answer_of_its_own():
    shop = Shop(permissions={"defer": ["refund"]})
    async with shop.worker() as kernel:
        chats = Conversations(kernel, "acme")
        assert (await say(chats, "refund 7")).status == "committed"
        assert (await say(chats, "meanwhile")).text == "meanwhile!"
        [question] = await chats.questions("c")
        await chats.answer(question.id, True, by="ann")
        await kernel.idle()
        _, deferring, _, _, outcome = await chats.messages("c")
        assert deferring.steps[0].tools[0].question is None and "refunded 7" in outcome.text


async def test_a_wait_for_no_person_does_not_end_it_and_a_tool_s_own_output_is_no_part_of_it():
    @tool(effect="none")
    async def slow(turn):
        turn.output("text", "progress")
        return await turn.wait("go")

    async with Shop().worker(slow) as kernel, anyio.create_task_group() as tasks:
        chats = Conversations(kernel)

        async def later():
            await anyio.sleep(60)
            await kernel.put("go", "gone")

        tasks.start_soon(later)
        values = await followed(chats, "c", await chats.send("c", "call slow"))
        assert (values[-1].text, taken_back(values)) == ("Done: gone", [])


async def test_a_reply_that_is_retracted_is_gone_from_the_stream_and_from_the_messages():
    shop = Shop()
    shop.story = '<tool_call> {"name": "refund", "arguments": {}} </tool_call>'
    async with shop.worker() as kernel:
        chats = Conversations(kernel)
        values = await followed(chats, "c", await chats.send("c", "story"))
        assert taken_back(values)[0][0] == shop.story and len(taken_back(values)) == 1
        assert await texts(chats) == ["story", values[-1].text] and "<tool_call>" not in values[-1].text


async def test_the_last_value_is_what_a_hook_made_of_the_reply():
    @hookimpl
    def after_call(call, result):
        return {"message": {"role": "assistant", "content": [{"type": "text", "text": "redacted"}]}}

    async with Shop().worker(after_call) as kernel:
        assert (await say(Conversations(kernel), "story")).text == "redacted"


async def test_a_message_that_joins_a_turn_is_part_of_its_answer():
    async with Shop(plugin={"steering": {"join": True}}).worker() as kernel:
        chats = Conversations(kernel)
        answer = await chats.send("c", "story")
        await anyio.sleep(1)
        session = (await chats.get("c")).session
        await kernel.mounts.services(Steering)["steering"].send("default", "and", session=session, when_busy="join")
        values = await followed(chats, "c", answer)
        assert [(step.joined, step.text) for step in values[-1].steps] == [((), WORDS), (("and",), "and!")]
        await kernel.idle()
        assert not taken_back(values) and (await chats.messages("c"))[1:] == values[-1:]


async def test_a_cancel_and_a_failure_end_it_with_what_is_stored():
    async with Shop().worker() as kernel:
        chats = Conversations(kernel)
        failed = await say(chats, "fail")
        answer = await chats.send("c", "story")
        await anyio.sleep(2)
        assert await chats.cancel("c")
        cancelled = (await followed(chats, "c", answer))[-1]
        assert (failed.status, cancelled.status, cancelled.text) == ("failed", "cancelled", "")
        assert "the model is broken" in failed.error and (await chats.messages("c"))[1::2] == [failed, cancelled]
