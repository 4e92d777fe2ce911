import re

import anyio
import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters

from quiesce import Turn, tool
from quiesce.contracts.control import Approvals
from quiesce_plugins.tools.mcp._server import Offering
from tests.plugins.tools.rig import UPSTREAM, call, serving_http
from tests.support import QUIESCE, kernel_with, quiesce, scripted, until

TOKEN = "a-token-for-this-test"
PLUGIN = """
from quiesce import tool
print("loading")

@tool(effect="none")
async def add(a: int, b: int) -> dict[str, int]:
    print("adding")
    return {"sum": a + b}
"""


@tool(effect="none")
async def note(turn: Turn, text: str) -> str:
    turn.state.put("note", [turn.scope, text])
    return "noted"


@tool(effect="none")
async def hidden() -> str:
    return "hidden"


async def text(client, name, /, error=False, **args):
    result = await client.call_tool(name, args)
    assert bool(result.is_error) == error, result
    return result.content[0].text


async def test_only_what_is_chosen_is_offered_even_to_a_program():
    async with (
        kernel_with(note, hidden, config=scripted(lambda request: str(len(request.messages)))) as kernel,
        Client(Offering(kernel, ["note", "compose"], ["default"], scope="ann").server()) as client,
    ):
        assert [tool.name for tool in (await client.list_tools()).tools] == ["compose", "note", "ask_default"]
        assert await text(client, "note", text="hi") == "noted" and await kernel.get("note") == ["ann", "hi"]
        assert "invalid arguments" in await text(client, "note", error=True, text=1)
        assert "hidden" in await text(client, "compose", error=True, code="await hidden()")
        with pytest.raises(MCPError, match="no tool"):
            await client.call_tool("hidden")
        assert [await text(client, "ask_default", prompt="hi", conversation=name) for name in "aab"] == ["1", "3", "1"]


async def test_permissions_hold_and_a_call_runs_once_it_is_approved():
    async with (
        kernel_with(
            note, hidden, config={"permissions": {"ask": ["note"], "deny": ["hidden"]}}, role="caller"
        ) as kernel,
        Client(Offering(kernel, ["*"]).server(), mode="legacy") as client,
    ):
        assert "denied" in await text(client, "hidden", error=True)
        [id] = re.findall(r"awaits approval (\S+),", await text(client, "note", error=True, text="hi"))
        assert await kernel.get("note") is None
        await kernel.mounts.services(Approvals)["approvals"].answer(id, True, by="ann")
        await until(lambda: kernel.get("note"))


async def test_a_client_that_gives_up_cancels_the_turn():
    started, ended = anyio.Event(), anyio.Event()

    @tool(effect="none")
    async def slow() -> None:
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            ended.set()

    async with kernel_with(slow) as kernel, Client(Offering(kernel, ["slow"]).server()) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.call_tool, "slow")
            await started.wait()
            tasks.cancel_scope.cancel()
        await ended.wait()
        [session] = await kernel.sessions()
        assert (await until(lambda: kernel.history(session)))[0].status == "cancelled"


async def test_a_gateway_reaches_upstream_tools_and_no_others():
    config = {"mcp": {"servers": {"up": UPSTREAM}}, "permissions": {"deny": ["up_pid"]}}
    async with kernel_with(hidden, config=config) as kernel, Client(Offering(kernel, gateway=True).server()) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["compose", "contextual_search"]
        assert await text(client, "compose", code="await up_fetch_page()") == "fetch_page"
        assert "denied" in await text(client, "compose", error=True, code="await up_pid()")
        assert "hidden" in await text(client, "compose", error=True, code="await hidden()")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "sums.py").write_text(PLUGIN)
    (tmp_path / "quiesce.toml").write_text('plugins = ["sums.py"]')
    return tmp_path


async def test_it_serves_a_client_of_the_older_protocol_over_stdio(project):
    server = StdioServerParameters(
        command=QUIESCE[0], args=[*QUIESCE[1:], "mcp", "serve", "--tool", "add"], cwd=project
    )
    async with Client(server, mode="legacy") as client:
        assert (await client.call_tool("add", {"a": 1, "b": 2})).structured_content == {"sum": 3}


async def test_over_http_it_needs_its_token(project):
    assert "needs a token" in quiesce("mcp", "serve", "--tool", "add", "--http", "0", cwd=project, status=2).stderr
    with serving_http(project, TOKEN, "--tool", "add") as port:
        url = f"http://127.0.0.1:{port}/mcp"
        for headers in ({}, {"authorization": "Bearer wrong"}):
            assert httpx2.post(url, headers=headers, json={}, trust_env=False).status_code == 401
        remote = {"url": url, "headers": {"authorization": f"Bearer {TOKEN}"}}
        async with kernel_with(config={"mcp": {"servers": {"remote": remote}}}) as kernel:
            assert await call(kernel, "remote_add", a=1, b=2) == {"sum": 3}
