"""As a server: a call that waits or runs long, for clients with each of the protocol's means."""

import json
from contextlib import asynccontextmanager
from typing import Literal

import anyio
import pytest
from mcp import Client, MCPError, types
from mcp.client.extension import ClientExtension, ResultClaim
from pydantic import ConfigDict, TypeAdapter

from quiesce import Kernel, Turn, tool
from quiesce.chat import Desk
from quiesce.shared.http import listening
from quiesce.shared.http import serving as http_serving
from quiesce_plugins.context.search import _finder
from quiesce_plugins.tools.mcp import _answering
from quiesce_plugins.tools.mcp._server import Offering
from tests.plugins.tools.rig import need_peers
from tests.support import ROOT, plugin, until

ERAS = pytest.mark.parametrize("mode", ["auto", "legacy"])


@tool
async def refund(turn: Turn) -> str:
    turn.output("progress", "calling the bank")
    turn.state.add("refunds")
    return "refunded"


@asynccontextmanager
async def serving(url="memory://", **options):
    config = {"url": url, "permissions": {"ask": ["refund"]}, "plugin": {"approvals": {"ask_user": True}}}
    async with Kernel(config, plugins=[plugin(refund)], role="caller") as kernel:
        yield kernel, Offering(kernel, ["refund", "ask_user", "late"], **options).server()


async def approve(kernel):
    [question] = await until(Desk(kernel).pending)
    await Desk(kernel).answer(question.id, True, by="ada")


def replying(asked, action="accept", **content):
    async def reply(context, params):
        asked.append(params.message)
        return types.ElicitResult(action=action, content=content)

    return reply


@ERAS
async def test_a_client_that_hears_progress_waits_for_the_approval_and_gets_the_result(mode):
    heard = []

    async def hear(progress, total, message):
        heard.append(message)
        if "awaits approval" in message:
            await approve(kernel)

    async with serving() as (kernel, server), Client(server, mode=mode) as client:
        assert (await client.call_tool("refund", progress_callback=hear)).content[0].text == "refunded"
    assert "calling the bank" in heard


async def test_a_client_with_no_other_means_is_asked_to_come_back(monkeypatch):
    monkeypatch.setattr(_answering, "_A_POLL", 0)
    async with serving() as (kernel, server), Client(server) as client:
        state = (await client.session.call_tool("refund", allow_input_required=True)).request_state
        await approve(kernel)
        assert (await client.call_tool("refund", request_state=state)).content[0].text == "refunded"
        async with Client(Offering(kernel, ["refund"], scope="another").server()) as stranger:
            for forged in (state, "!"):
                with pytest.raises(MCPError, match="no such call"):
                    await stranger.call_tool("refund", request_state=forged)
        assert await kernel.get("refunds") == 1


@ERAS
async def test_the_clients_user_answers_questions_and_approves_only_if_that_is_allowed(mode):
    reply = replying(asked := [], answer="Oslo")
    async with serving(client_approves=True) as (kernel, server):
        async with Client(server, mode=mode, elicitation_callback=reply) as client:
            assert (await client.call_tool("ask_user", {"question": "Where?"})).content[0].text == "Oslo"
            assert (await client.call_tool("refund")).content[0].text == "refunded"
        assert asked == ["Where?", "Allow refund {}?"]
        guarded = Offering(kernel, ["refund"]).server()
        async with Client(guarded, mode=mode, elicitation_callback=reply) as client, anyio.create_task_group() as tasks:
            tasks.start_soon(client.call_tool, "refund")
            await until(lambda: "Accept to go on waiting" in asked[-1])
            await approve(kernel)
        async with Client(guarded, mode=mode, elicitation_callback=replying([], "decline")) as client:
            assert "denied by the MCP client" in (await client.call_tool("refund")).content[0].text
        verdicts = [value["by"] for key, value in (await kernel.scan()).items() if "approvals/answers" in key]
        assert await kernel.get("refunds") == 2 and "ada" in verdicts


class Task(types.Result):
    model_config = ConfigDict(extra="allow")
    result_type: Literal["task"]
    task_id: str


class WithTasks(ClientExtension):
    identifier = "io.modelcontextprotocol/tasks"

    def claims(self):
        return [ResultClaim(result_type="task", model=Task, resolve=None)]


async def ask_about(client, method, task, **params):
    request = types.Request[dict, str](method=f"tasks/{method}", params={"taskId": task.task_id, **params})
    return await client.session.send_request(request, TypeAdapter(dict))


async def reaching(client, task, status):
    async def reached():
        return (found := await ask_about(client, "get", task))["status"] == status and found

    return await until(reached)


async def test_a_task_outlasts_its_server_takes_input_and_can_be_cancelled(tmp_path):
    options, url = {"extensions": [WithTasks()], "elicitation_callback": replying([])}, f"sqlite:///{tmp_path}/state.db"
    async with serving(url) as (kernel, server), Client(server, **options) as client:
        calls = [("refund", {}), ("ask_user", {"question": "Where?"}), ("ask_user", {"question": "When?"})]
        paying, asking, dropped = [await client.session.call_tool(*each, allow_claimed=True) for each in calls]
    async with serving(url) as (kernel, server), Client(server, **options) as client:
        [id] = (await reaching(client, asking, "input_required"))["inputRequests"]
        await ask_about(
            client, "update", asking, inputResponses={id: {"action": "accept", "content": {"answer": "Oslo"}}}
        )
        assert (await reaching(client, asking, "completed"))["result"]["content"][0]["text"] == "Oslo"
        await ask_about(client, "cancel", dropped)
        await reaching(client, dropped, "cancelled")
        assert "awaits approval" in (await reaching(client, paying, "working"))["statusMessage"]
        await approve(kernel)
        assert (await reaching(client, paying, "completed"))["result"]["content"][0]["text"] == "refunded"


NODE_CLIENT = """
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
const client = new Client({ name: "test", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(process.argv[1])));
await client.listTools();
for await (const step of client.experimental.tasks.callToolStream({ name: "refund", arguments: {} }))
  console.log(JSON.stringify([step.type, step.result?.content[0].text ?? step.error?.message]));
await client.close();
"""


async def test_the_typescript_sdk_gets_a_task_as_the_protocol_of_2025_had_it():
    need_peers()
    async with serving() as (kernel, server), anyio.create_task_group() as tasks:
        app = server.streamable_http_app()
        tasks.start_soon(approve, kernel)
        with listening("127.0.0.1", 0) as bound:
            async with server.session_manager.run(), http_serving(app, bound):
                node = [
                    "node",
                    "--input-type=module",
                    "-e",
                    NODE_CLIENT,
                    f"http://127.0.0.1:{bound.getsockname()[1]}/mcp",
                ]
                done = await anyio.run_process(node, cwd=ROOT / "examples/mcp_gateway", stderr=None)
    steps = [*map(json.loads, done.stdout.splitlines())]
    assert (steps[0][0], steps[-1]) == ("taskCreated", ["result", "refunded"])


async def test_clients_of_both_generations_hear_that_the_list_has_changed():
    told = anyio.Event()

    @tool
    async def late() -> None: ...

    async def hear(message):
        if isinstance(message, types.ToolListChangedNotification):
            told.set()

    async with serving() as (kernel, server), Client(server, mode="legacy", message_handler=hear) as older:
        async with Client(server) as newer, newer.listen(tools_list_changed=True) as changes:
            await kernel.load(plugin(late, name="more"))
            await anext(changes)
            await told.wait()
        assert older.server_capabilities.tools.list_changed


async def test_a_gateway_that_cannot_search_says_so(monkeypatch, caplog):
    monkeypatch.setattr(_finder, "lacking", lambda: "search needs onnxruntime")
    async with serving(gateway=True) as (_, server), Client(server):
        assert "will find no tool, as search needs onnxruntime" in caplog.text
