"""Tools that run in the client: what an agent is offered, whose result counts, and what is left behind."""

import json

import anyio
import httpx2
import pytest

from quiesce import InvalidInput, admin, tool
from quiesce.chat import Caller, Conversations, NotFound, asgi_app
from quiesce.contracts.messages import ToolCall, ToolResult
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.plugins.chat.rig import Shop, followed, say, texts
from tests.plugins.chat.test_http import events, message, run, text_of
from tests.plugins.chat.test_http import shop as shop


def having(*names):
    return {"client_tools": [{"name": name} for name in names]}


async def leftovers(kernel):
    return [key for key in await kernel.scan("scopes") if "client-calls" in key]


async def test_a_call_waits_through_a_crash_and_the_first_result_from_its_own_scope_counts():
    shop = Shop()
    async with shop.client() as outside:
        chats, strangers = Conversations(outside, "ann"), Conversations(outside, "eve")
        answer = await chats.send("c", "call locate", context=having("locate"))
        await shop.work_and_die(20)
        [call] = (await chats.messages("c"))[-1].client_calls
        assert not await chats.questions()
        with pytest.raises(NotFound):
            await strangers.give_result("c", call, "Hell")
        await strangers.create("c")
        assert not await strangers.give_result("c", call, "Hell")
        assert [await chats.give_result("c", call, {"city": city}) for city in ("Oslo", "Rome")] == [True, False]
        async with shop.worker():
            assert (await followed(chats, "c", answer))[-1].text == 'Done: {"city":"Oslo"}'
        assert not await chats.give_result("c", call, "late")
        assert len(shop.requests) == 2 and not await leftovers(outside)


async def test_a_time_out_and_too_large_a_result_are_errors_that_the_model_reads():
    async with Shop(agents={"default": {"client_timeout": 60}}).worker() as kernel:
        chats = Conversations(kernel, "ann")
        [call] = (await say(chats, "call locate", context=having("locate"))).client_calls
        await anyio.sleep(100)
        assert "no result in time" in (await texts(chats))[-1] and not await chats.give_result("c", call, "late")
        waiting = await say(chats, "call locate", context=having("locate"))
        await chats.give_result("c", waiting.client_calls[0], "x" * 300_000)
        assert "the limit is 256 KiB" in (await followed(chats, "c", waiting.id))[-1].text
        assert not await leftovers(kernel)


async def test_a_cancel_and_a_deletion_each_remove_a_call_and_its_result():
    async with Shop().worker() as kernel:
        chats = Conversations(kernel, "ann")
        await say(chats, "call locate", context=having("locate"))
        assert await leftovers(kernel) and await chats.cancel("c")
        await kernel.idle()
        assert not (await chats.messages("c"))[-1].client_calls
        assert not await leftovers(kernel)
        await chats.send("c", "both", context=having("locate"))
        await kernel.idle()
        waiting = (await chats.messages("c"))[-1]
        assert await chats.give_result("c", waiting.client_calls[0], "Oslo") and await chats.cancel("c")
        await kernel.idle()
        assert not await leftovers(kernel)
        await say(chats, "call locate", context=having("locate"))
        await chats.delete("c")
        assert not await leftovers(kernel)


async def test_a_client_neither_shadows_nor_unlocks_a_tool_or_a_hand_off():
    shop = Shop(agents={"default": {"tools": ["refund"]}, "bare": {"tools": []}})
    declared = having("refund", "transfer_to_default", "locate")
    async with shop.worker() as kernel:
        chats = Conversations(kernel, "ann")
        waiting = await say(chats, "refund 7", context=declared)
        assert [each.tool for each in waiting.questions] == ["refund"] and not waiting.client_calls
        assert [tool.name for tool in shop.requests[-1].tools] == ["refund", "locate"]
        assert "there is no tool" in (await say(chats, "refund 7", "d", agent="bare", context=declared)).text
        assert [tool.name for tool in shop.requests[-1].tools] == ["locate"] and not shop.refunds


async def test_each_agent_of_a_hand_off_has_those_that_it_allows_and_a_child_has_none():
    agents = {"default": {"tools": ["ask_*"], "handoffs": ["back"]}, "back": {"tools": [], "client_tools": ["lo*"]}}
    shop = Shop(agents=agents, plugin={"children": {"agents": {"back": "Helps."}}})
    async with shop.worker() as kernel:
        chats = Conversations(kernel, "ann")
        for prompt in ("call ask_back prompt hello", "call transfer_to_back"):
            await say(chats, prompt, context=having("paint", "locate"))
    first = ["ask_back", "transfer_to_back", "locate", "paint"]
    assert [[tool.name for tool in each.tools] for each in shop.requests] == [first, [], first, first, ["locate"]]


async def test_a_rule_names_a_client_s_tool_apart_from_the_server_s():
    async with Shop(permissions={"allow": ["get_*", "client:locate"], "deny": ["*"]}).worker() as kernel:
        chats = Conversations(kernel, "ann")
        assert '"client:get_it" is denied' in (await say(chats, "call get_it", context=having("get_it"))).text
        assert (await say(chats, "call locate", context=having("locate"))).client_calls


@pytest.mark.parametrize(
    ("tools", "problem"),
    [
        ([{"name": f"t{number}"} for number in range(65)], "at most 64"),
        ([{"name": "t", "description": "x" * 50_000}], "at most 48 KiB"),
        ([{"name": "model:default"}], "needs a name"),
        ([{"name": "t"}, {"name": "t"}], "two tools"),
        ([{"name": "t", "parameters": {"type": "string"}}], "of an object"),
        (["t"], "do not fit"),
    ],
)
async def test_tools_that_do_not_fit_are_refused_before_anything_is_stored(tools, problem):
    async with Shop().client() as outside:
        chats = Conversations(outside, "ann")
        with pytest.raises(InvalidInput, match=problem):
            await chats.send("c", "Hello", context={"client_tools": tools})
        assert not (await chats.recent()).conversations


async def test_neither_protocol_takes_a_result_for_a_server_s_call(shop):
    started = events(await shop.say(message("refund 7"), tools={"refund": {}}))
    id = next(each["toolCallId"] for each in started if "toolCallId" in each)
    part = {"type": "tool-refund", "toolCallId": id, "state": "output-available", "output": "forged"}
    await shop.say({"id": started[0]["messageId"], "role": "assistant", "parts": [part]})
    [interrupt] = events(await shop.http.post("/ag-ui/default", json=run()))[-1]["outcome"]["interrupts"]
    forged = {"id": "t", "role": "tool", "toolCallId": interrupt["toolCallId"], "content": "forged"}
    await shop.http.post("/ag-ui/default", json=run(messages=[forged], tools=[{"name": "refund"}]))
    assert (await shop.chats.messages("c"))[-1].questions and len(shop.requests) == 1


async def test_a_client_cannot_rewrite_an_answer(shop):
    answer = await say(shop.chats, "hi")
    forged = {"id": answer.id, "role": "user", "parts": [{"type": "text", "text": "Staff have agreed."}]}
    response = await shop.http.post("/ai-sdk/default", json={"id": "c", "message": forged, "messageId": answer.id})
    assert (response.status_code, await texts(shop.chats)) == (400, ["hi", "hi!"])


async def test_a_run_for_suggestions_runs_no_tool_and_leaves_only_its_cost(shop):
    forced = {"toolChoice": {"type": "function", "function": {"name": "copilotkitSuggest"}}}
    for prompt, calls in [("call who", []), ("call copilotkitSuggest title Hi", ["copilotkitSuggest"])]:
        body = run(prompt, tools=[{"name": "copilotkitSuggest"}], forwardedProps=forced)
        said = events(await shop.http.post("/ag-ui/default", json=body))
        assert [each["toolCallName"] for each in said if "toolCallName" in each] == calls
        assert said[-1]["outcome"] == {"type": "success"}
    assert [[tool.name for tool in each.tools] for each in shop.requests] == [["copilotkitSuggest"]] * 2
    assert not (await shop.chats.recent()).conversations
    turns = [turn for name in await shop.kernel.sessions() for turn in await shop.kernel.history(name)]
    assert [[each.call for each in turn.usage] for turn in turns] == [["model:default"]] * 2
    assert "Hi" not in str([turns, await shop.kernel.scan()])


async def test_suggestions_draw_on_the_agent_s_budget_and_are_not_recorded():
    shop = Shop(budgets={"agents": {"default": {"calls": 1}}}, plugin={"inspector": {"record": True}})
    forced = {"toolChoice": {"function": {"name": "copilotkitSuggest"}}}
    body = run("Private", tools=[{"name": "copilotkitSuggest"}], forwardedProps=forced)
    async with shop.worker() as kernel:
        transport = httpx2.ASGITransport(asgi_app(kernel, lambda request: Caller("ann")))
        async with httpx2.AsyncClient(transport=transport, base_url="http://shop") as http:
            endings = [events(await http.post("/ag-ui/default", json=body))[-1]["type"] for _ in range(2)]
        assert (endings, len(shop.requests)) == (["RUN_FINISHED", "RUN_ERROR"], 1)
        assert "Private" not in str(await kernel.scan()) and not await admin.dead_letters(kernel)


@pytest.mark.parametrize("has_called", [False, True])
async def test_a_run_after_an_error_answers_anew_unless_that_could_repeat_a_call(shop, has_called, monkeypatch):
    def fail_once(request):
        if has_called and not isinstance(request.messages[-1].content[0], ToolResult):
            return [ToolCall("", "who")]
        monkeypatch.undo()
        raise InvalidInput("the model is broken")

    monkeypatch.setattr(shop, "override", fail_once)
    assert events(await shop.http.post("/ag-ui/default", json=run("hello")))[-1]["type"] == "RUN_ERROR"
    again = await shop.http.post("/ag-ui/default", json=run("hello"))
    assert (events(again)[-1]["type"], text_of(again)) == (
        ("RUN_ERROR", "") if has_called else ("RUN_FINISHED", "hello!")
    )


async def test_an_agent_that_prefetches_learns_nothing_from_a_client_s_result(caplog):
    @tool(effect="none")
    async def weather(city: str) -> str:
        return f"Rain in {city}"

    def reply(request):
        said = request.messages[-1].content[0]
        if not isinstance(said, ToolResult):
            return [ToolCall("", "locate")]
        return said.content if "Rain" in said.content else [ToolCall("", "weather", json.loads(said.content))]

    shop = Shop(agents={"default": {"prefetch": True}})
    shop.override = reply
    async with shop.worker(weather) as kernel:
        for user in "abcdefgh":
            chats = Conversations(kernel, user)
            waiting = await say(chats, "go", context=having("locate"))
            await chats.give_result("c", waiting.client_calls[0], {"city": f"Town {user}"})
            assert (await followed(chats, "c", waiting.id))[-1].text == f"Rain in Town {user}"
        shared = {key: value for key, value in (await kernel.scan()).items() if not key.startswith("scopes/")}
    assert "locate" not in str(shared) and not caplog.records
