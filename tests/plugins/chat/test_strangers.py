"""With nothing set, a stranger gets the least."""

from contextlib import asynccontextmanager

import httpx2
import pytest

from quiesce import InvalidInput, Kernel, PluginError, Turn, on, provide, tool
from quiesce.chat import Caller, Desk, asgi_app
from quiesce.contracts.agent import Agent
from quiesce.contracts.messages import ToolCall, ToolResult
from tests.support import kernel_with, scripted, until


@tool
async def refund() -> str:
    return "paid"


@tool(effect="none")
async def connect() -> None:
    raise ConnectionError("postgres://app:hunter2@db")


def reply(request):
    """The prompt names the tool to call."""
    last = request.messages[-1]
    if isinstance(last.content[0], ToolResult):
        return last.content[0].content
    return [ToolCall("", last.text, {"question": "Which order?"} if last.text == "ask_user" else {})]


CONFIG = scripted(reply) | {"permissions": {"ask": ["refund"]}, "plugin": {"approvals": {"ask_user": True}}}


@asynccontextmanager
async def serving(caller, *members, **config):
    async with kernel_with(refund, connect, *members, config=CONFIG | config) as kernel:
        transport = httpx2.ASGITransport(asgi_app(kernel, lambda request: caller))
        async with httpx2.AsyncClient(transport=transport, base_url="http://app", trust_env=False) as http:
            yield kernel, http


async def say(http, text, agent="default"):
    message = {"role": "user", "parts": [{"type": "text", "text": text}]}
    return await http.post(f"/ai-sdk/{agent}", json={"id": text, "message": message})


async def test_a_caller_answers_a_question_and_may_not_approve():
    async with serving(Caller("ann")) as (_, http):
        await say(http, "refund")
        await say(http, "ask_user")
        ids = {each["kind"]: each["id"] for each in (await http.get("/approvals")).json()}
        assert (await http.post(f"/approvals/{ids['approval']}", json={"approved": True})).status_code == 403
        answer = {"approved": True, "answer": "Order 7"}
        assert (await http.post(f"/approvals/{ids['question']}", json=answer)).status_code == 204


@pytest.mark.parametrize("scope", [None, "ann"])
async def test_a_caller_does_not_see_the_approval_of_a_triggers_session(scope):
    @on("payout", scope=scope)
    async def pay_out(turn: Turn):
        await turn.call("refund")

    async with serving(Caller(scope, may_approve=True), pay_out) as (kernel, http):
        await kernel.emit("payout")
        [question] = await until(Desk(kernel).pending)
        assert (await http.get("/approvals")).json() == []
        assert (await http.post(f"/approvals/{question.id}", json={"approved": True})).status_code == 404
        assert await Desk(kernel).pending() == [question]


async def test_a_caller_cannot_take_the_name_of_a_session_that_a_trigger_will_use():
    @on("payout", session="payouts")
    async def pay_out(turn: Turn):
        await turn.call("refund")

    async with serving(Caller(None, may_approve=True), pay_out) as (kernel, http):
        assert (await http.post("/conversations", json={"id": "payouts"})).is_success
        await kernel.emit("payout")
        [question] = await until(Desk(kernel).pending)
        assert (await http.get("/approvals")).json() == []
        assert (await http.get("/conversations/payouts/messages")).json() == []
        assert (await http.delete("/conversations/payouts")).is_success
        assert await Desk(kernel).pending() == [question]


async def test_an_exceptions_text_does_not_reach_the_browser():
    async with serving(Caller("ann")) as (_, http):
        shown = (await say(http, "connect")).text + (await http.get("/conversations/connect/messages")).text
    assert "ConnectionError" in shown and "hunter2" not in shown


async def test_no_agent_is_implied_once_one_is_declared():
    async with serving(Caller("ann"), agents={"support": {"tools": []}}) as (kernel, http):
        assert "agent:default" not in kernel.mounts.handlers
        assert (await say(http, "connect")).status_code == 404
        assert (await say(http, "connect", "support")).status_code == 200
    with pytest.raises(PluginError, match='needs an "agent" or a "handler"'):
        async with kernel_with(config={"agents": {"support": {}}, "triggers": [{"subject": "mail"}]}):
            pass


async def test_of_several_agents_none_is_offered_until_they_are_listed(monkeypatch, caplog):
    @provide
    def admin() -> Agent:
        return Agent(name="admin")

    several = {"agents": {"support": {}, "admin": {}}}
    with pytest.raises(InvalidInput, match=r"several agents \(admin, support\)"):
        asgi_app(Kernel(several), lambda request: None)
    monkeypatch.setenv("CHAT_TOKEN", "sesame")
    with pytest.raises(PluginError, match=r"\[http\] there are several agents"):
        async with kernel_with(config=several | {"http": {"token_env": "CHAT_TOKEN"}}):
            pass
    async with serving(Caller("ann"), admin, agents={"support": {}}) as (kernel, http):
        refused = await say(http, "connect", "admin")
        assert (refused.status_code, await kernel.sessions()) == (503, [])
    assert "set `agents`" in caplog.text and "support" not in refused.text
