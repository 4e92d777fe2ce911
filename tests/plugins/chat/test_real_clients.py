"""The real clients against `[http]`, on a worker in this process. The model is scripted."""

import base64
import json
import os
import subprocess
from contextlib import nullcontext
from unittest.mock import patch

import anyio
import anyio.from_thread
import httpx2
import pytest
from msgspec.structs import replace

from quiesce import CallError, Kernel, provide, tool
from quiesce.contracts.messages import Image, Message, Text, Thinking, ToolCall
from quiesce.contracts.model import Backend, Reply
from tests.nats_servers import free_port
from tests.plugins.chat.real_clients import FOLDER, KINDS
from tests.plugins.chat.real_clients import node as node
from tests.plugins.chat.rig import Shop
from tests.plugins.ops.inspector.stage import chromium
from tests.support import plugin

PIXEL = base64.b64encode(b"\x89PNG").decode()


class Streaming:
    """Thinks aloud. The model "flaky" breaks off when asked for a failover, and "slowly" never ends."""

    def __init__(self, shop, name):
        self._shop, self._name = shop, name

    async def reply(self, request, listener):
        prompt = request.messages[-1].text
        if prompt == "failover" and self._name == "flaky":
            listener.output("thinking", "Unsure.")
            listener.output("text", "Half a ")
            await anyio.sleep(0.3)
            raise CallError("overloaded", code="overloaded")
        if prompt == "slowly":
            listener.output("text", "Once upon ")
            await anyio.sleep_forever()
        said = self._shop.reply(request)
        said = said.message.content if isinstance(said, Reply) else [Text(said)] if isinstance(said, str) else said
        blocks = [Thinking("Let me see.")] if prompt == "ponder" else []
        for at, block in enumerate(said):
            needs_id = isinstance(block, ToolCall) and not block.id
            blocks.append(replace(block, id=f"c{len(request.messages)}_{at}") if needs_id else block)
        for block in blocks:
            for letter in getattr(block, "text", ""):
                listener.output("text" if isinstance(block, Text) else "thinking", letter)
                await anyio.lowlevel.checkpoint()
        message = Message("assistant", blocks)
        return Reply(message, "tool_calls" if message.calls else "end")


@pytest.fixture(scope="module")
def served():
    shop, port = Shop(), free_port()

    @provide
    def streaming() -> Backend:
        return Backend("streaming", dict, lambda settings: nullcontext(Streaming(shop, settings["name"])))

    @tool
    async def refund(order: str) -> dict:
        shop.refunds.append(order)
        return {"refunded": order}

    @tool(effect="none")
    async def chart() -> list:
        return [Text("Sales."), Image("image/png", PIXEL)]

    flaky = [f"flaky-{kind}" for kind in KINDS]  # one each, since a model that has failed is rested
    models = {name: {"backend": "streaming", "name": "flaky", "fallback": ["default"]} for name in flaky}
    models["default"] = {"backend": "streaming", "name": "default"}
    config = shop.config | {
        "url": "memory://",
        "http": {"port": port, "token_env": "CHAT_TOKEN", "agents": ["default", *flaky], "may_approve": True},
        "models": models,
        "agents": {name: {"model": name} for name in ["default", *flaky]},
        "plugin": {"approvals": {"ask_user": True}, "children": {"agents": {"default": "Helps."}}},
    }

    with (
        patch.dict(os.environ, CHAT_TOKEN="secret\n"),
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Kernel(config, plugins=[plugin(streaming, refund, chart)])),
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as shop.http,
    ):
        yield shop


@pytest.fixture(params=KINDS)
def client(request, served, node):
    served.refunds.clear()
    return node.client(request.param, str(served.http.base_url).rstrip("/"), "default", "secret")


def test_text_reasoning_calls_and_files_arrive_as_they_are_stored(client, served):
    client.send("hello", {"type": "image/png", "name": "a.png", "data": PIXEL})
    assert served.requests[-1].messages[0].content == [Image("image/png", PIXEL, name="a.png"), Text("hello")]
    for prompt in ("ponder", "think", "call chart", "ünï\n\ndata: \u2028"):
        client.send(prompt)
        said = client.agrees()
    assert (
        all(words in said for words in ("Let me see.", "Hmm.", "there is no tool", "Sales.")) and said.count(PIXEL) > 1
    )
    client.resume()
    assert client.agrees() == said
    client.reload()
    assert client.agrees() == said


@pytest.mark.parametrize("prompt", ["refund 7", "refund 7 8", "call ask_default prompt refund 7"])
@pytest.mark.parametrize("approved", [True, False])
def test_an_approval_is_answered_from_the_client_also_after_a_reload(client, served, prompt, approved):
    client.send(prompt)
    client.agrees()
    if approved:
        client.reload()
        client.agrees()
    client.answer(approved, "my reason")
    assert ("my reason" if not approved else "refunded") in client.agrees()
    assert sorted(served.refunds) == [word for word in prompt.split() if word.isdigit() and approved]


def test_a_question_is_answered(client):
    client.send("call ask_user question Which order?")
    client.answer(True, "the blue one")
    assert "Done: the blue one" in client.agrees()


def test_an_edit_and_a_regeneration_leave_the_client_and_the_model_with_the_same(client, served):
    for word in ("one", "ponder", "three"):
        client.send(word)
    client.edit(1, "deux")
    client.regenerate()
    assert "three" not in client.agrees() and served.heard() == ["one", "one!", "deux"]


def test_a_failure_is_an_error_once_but_no_run_of_ag_ui_s_calls_it_a_success(client):
    client.send("fail")
    client.agrees(["the model is broken"])
    for again in (client.resume, client.reload):
        again()
        client.agrees(["the model is broken"] if client.kind == "ag-ui" else [])


def test_a_client_s_tool_is_answered_also_after_a_reload_or_is_passed_over(client):
    client.declare("locate")
    client.send("call locate")
    client.agrees(asked=1)
    client.give("Oslo")
    assert "Done: Oslo" in client.agrees()
    client.send("call locate")
    client.reload()
    client.give("Rome")
    assert "Done: Rome" in client.agrees()
    client.send("call locate")
    client.send("never mind")
    assert all(words in str(client.stored()) for words in ("Done: the user went on", "never mind!"))


def test_calls_that_share_an_id_stay_apart_each_with_its_own_result(client, served, monkeypatch):
    def reply(request):
        orders = {1: ["1", "2"], 3: ["3"]}.get(len(request.messages))
        return [ToolCall("same", "refund", {"order": order}) for order in orders] if orders else "Done"

    monkeypatch.setattr(served, "override", reply)
    client.send("go")
    client.answer(True, None)
    client.answer(True, None)
    client.agrees()
    stored = client.stored()
    if client.kind == "ai-sdk":
        calls = {part["toolCallId"]: (part["input"], part["output"]) for part in stored[1]["parts"] if "input" in part}
    else:
        results = {each["toolCallId"]: json.loads(each["content"]) for each in stored if each["role"] == "tool"}
        made = [call for each in stored for call in each.get("toolCalls", ())]
        calls = {call["id"]: (json.loads(call["function"]["arguments"]), results[call["id"]]) for call in made}
    assert [*calls.values()] == [({"order": order}, {"refunded": order}) for order in "123"]


IN_A_PAGE = """
import { HttpAgent } from "@ag-ui/client";

const agent = new HttpAgent({ url: "/ag-ui/default", threadId: "page", headers: { authorization: "Bearer secret" } });
window.run = async (content) => {
  if (content) agent.addMessage({ id: content, role: "user", content });
  let ending;
  const onEvent = ({ event }) => void (ending = event.type);
  await agent.runAgent({}, { onEvent });
  return [ending, agent.messages];
};
"""


def test_in_a_browser_ag_ui_answers_after_an_error_and_keeps_calls_of_one_id_apart(served, node, monkeypatch):
    replies = [[ToolCall("same", "chart"), ToolCall("same", "absent")], [ToolCall("same", "absent")], "Done"]
    build = [FOLDER / "node_modules/.bin/esbuild", "--bundle", "--log-level=error"]
    script = subprocess.run(build, input=IN_A_PAGE, cwd=FOLDER, check=True, stdout=subprocess.PIPE, text=True).stdout
    with chromium() as browser:
        page = browser.new_page()
        page.goto(str(served.http.base_url))
        page.add_script_tag(content=script)
        assert [page.evaluate("run", said)[0] for said in ("fail", None)] == ["RUN_ERROR"] * 2
        monkeypatch.setattr(served, "override", lambda request: replies.pop(0))
        ending, messages = page.evaluate("run", None)
    assert (ending, messages[-1]["content"]) == ("RUN_FINISHED", "Done")
    calls = [call["id"] for each in messages for call in each.get("toolCalls", ())]
    assert sorted(each["toolCallId"] for each in messages if each["role"] == "tool") == sorted(set(calls))
    assert len(set(calls)) == 3


def test_copilotkit_runs_its_tools_beside_an_approval_and_its_suggestions_are_no_conversation(served, node):
    def listed():
        page = served.http.get("/conversations?limit=200", headers={"authorization": "Bearer secret"}).json()
        return {each["id"] for each in page["conversations"]}

    before = listed()
    client = node.client("copilotkit", str(served.http.base_url).rstrip("/"), "default", "secret")
    client.send("call locate")
    assert client.suggestions() == ["Go on"] and "Done: Oslo" in client.agrees()
    assert [tool.name for tool in served.requests[-1].tools] == ["copilotkitSuggest"]
    client.send("both")
    client.answer(True, None)
    assert client.suggestions() == ["Go on"] and "Done: Oslo and" in client.agrees()
    assert "Suggest" not in client.agrees() and listed() == before | {client.chat}


def test_a_failover_takes_the_first_model_s_words_back(client, served, node):
    client = node.client(client.kind, str(served.http.base_url).rstrip("/"), "flaky-" + client.kind, "secret")
    sending = client.begin("send", "failover")
    client.shows("Half a")
    sending.result(60)
    if client.kind == "ai-sdk":
        assert "Resume the stream" in client.state()["errors"][0]
        client.resume()
    assert "failover!" in client.agrees()


def test_a_client_that_leaves_finds_the_turn_running_and_a_cancel_ends_it(client, served):
    sending = client.begin("send", "slowly")
    client.shows("Once upon")
    client.stop()
    sending.result(60)
    client.state()
    following = client.begin("reload")
    client.shows("Once upon")
    cancelled = served.http.post(f"/conversations/{client.chat}/cancel", headers={"authorization": "bearer secret"})
    following.result(60)
    client.resume()
    assert cancelled.json() == {"cancelled": True} and "Once upon" not in client.agrees()


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer secre", "Basic secret", b"Bearer \xff"])
def test_without_the_token_every_path_is_a_401(served, header):
    for method, path in [("POST", "/ai-sdk/default"), ("GET", "/conversations"), ("GET", "/absent")]:
        assert served.http.request(method, path, headers={"authorization": header} if header else {}).status_code == 401
