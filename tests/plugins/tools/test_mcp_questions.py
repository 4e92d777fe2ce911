"""Elicitation, against the SDK's own server in both generations of the protocol."""

import asyncio

import pytest

from quiesce import Kernel, Waiting
from quiesce.chat import Desk
from quiesce_plugins.tools.mcp._pending import InFlight, Pending
from tests.plugins.tools.hosted import hosted
from tests.support import until


def kernel_on(folder, **server):
    return Kernel({"url": f"sqlite:///{folder}/state.db", "mcp": {"servers": {"web": server}}})


def run(kernel, tool, session="s", **options):
    return kernel.run("call", {"tool": tool}, session=session, id=session, **options)


async def answer(kernel, text, approved=True, session="s"):
    [question] = await until(lambda: Desk(kernel).pending(session))
    await Desk(kernel).answer(question.id, approved, by="ada", answer=text)
    return question


@pytest.mark.parametrize("legacy", [False, True])
async def test_a_question_parks_the_turn_and_outlasts_a_restart_of_both_sides(legacy, tmp_path):
    async with hosted(done := []) as url, kernel_on(tmp_path, url=url, legacy=legacy) as kernel:
        assert kernel.mounts.tools["web_book"].effect == "once" and isinstance(await run(kernel, "web_book"), Waiting)
    async with hosted(done) as url, kernel_on(tmp_path, url=url, legacy=legacy) as kernel:
        first = await answer(kernel, "near the front")
        assert (first.kind, first.tool) == ("question", "web_book")
        assert first.args["question"] == "Which seat?\nFields: row (needed), window"
        assert "does not fit" in (await answer(kernel, "4")).args["question"]
        assert (await run(kernel, "web_book", through_waits=True)).result == "row 4, window True" and done == [4]


@pytest.mark.parametrize("sse", [False, True])
async def test_a_request_that_is_still_open_gets_its_answer_and_is_not_sent_again(sse, tmp_path):
    async with hosted(done := [], sse=sse) as url, kernel_on(tmp_path, url=url, legacy=True, sse=sse) as kernel:
        for session in "ab":
            assert isinstance(await run(kernel, "web_hold_then_ask", session), Waiting)
        await answer(kernel, None, approved=False, session="b")
        await answer(kernel, '{"row": 1, "window": "no"}', session="a")
        endings = [await run(kernel, "web_hold_then_ask", session, through_waits=True) for session in "ab"]
        assert [ending.result for ending in endings] == ["accept", "decline"] and done == ["held", "held"]


async def test_a_call_that_the_server_has_forgotten_is_not_made_again_after_a_refusal(tmp_path):
    async with hosted(done := []) as url:
        async with kernel_on(tmp_path, url=url, legacy=True) as kernel:
            await run(kernel, "web_hold_then_ask")
        async with kernel_on(tmp_path, url=url, legacy=True) as kernel:
            await answer(kernel, None, approved=False)
            assert "did not give" in (await run(kernel, "web_hold_then_ask", through_waits=True)).error
    assert done == ["held"]


async def test_a_page_that_the_user_must_visit_is_an_approval(tmp_path):
    async with hosted([]) as url, kernel_on(tmp_path, url=url, legacy=True) as kernel:
        await run(kernel, "web_pay")
        question = await answer(kernel, None)
        assert (question.kind, question.args["url"]) == ("approval", "https://pay.example/1")
        assert (await run(kernel, "web_pay", through_waits=True)).result == "paid"


async def test_over_stdio_a_question_goes_to_no_session_that_may_not_be_its_own():
    in_flight, asker, other = InFlight(), Pending("a"), Pending("b")
    in_flight += [other, asker]
    first, second = (asyncio.create_task(in_flight.on_question(None, text)) for text in ("one", "two"))
    assert "cannot tell whom" in (await second).message
    in_flight.remove(other)
    assert await asker.step() == "one"
    asker.answer("yes")
    assert await first == "yes"
