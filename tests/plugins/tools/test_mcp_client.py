import json
import os
import sys

import pytest

from quiesce import QuiesceError
from tests.plugins.tools.rig import UPSTREAM, call, failure, web_server
from tests.support import kernel_with, until


def with_servers(**servers):
    return kernel_with(config={"mcp": {"servers": servers}})


async def test_tools_mount_with_their_schemas_effects_and_usable_names(caplog):
    async with with_servers(up=UPSTREAM) as kernel:
        tools = kernel.mounts.tools
        assert [tools[f"up_{n}"].effect for n in ("fetch-page", "fetch_page", "die")] == ["none", "idempotent", "once"]
        assert "up_broken" not in tools and 'left out tool "up_broken"' in caplog.text
        assert '"url" is a required property' in await failure(kernel, "up_fetch-page")
        [odd] = [name for name in tools if name.startswith("up_gr_")]
        assert await call(kernel, odd) == "größe ändern"
        assert 'MCP server "up" reports: refuse' in await failure(kernel, "up_refuse")


async def test_a_program_uses_an_alias_and_the_server_gets_the_original_name():
    async with with_servers(up=UPSTREAM | {"prefix": "", "tools": ["fetch-*"]}) as kernel:
        assert await call(kernel, "compose", code="await fetch_page(url='u')") == "fetch-page"
        assert "die" not in kernel.mounts.tools


async def test_two_servers_with_one_name_for_a_tool_both_keep_it():
    same = UPSTREAM | {"prefix": "", "tools": ["pid"]}
    async with with_servers(a=same, b=same) as kernel:
        names = [name for name in kernel.mounts.tools if name.startswith("pid")]
        assert len({await call(kernel, name) for name in names}) == 2
        assert kernel.mounts.tools["pid"].meta["mcp"]["server"] == "a"


async def test_a_changed_list_is_followed():
    async with with_servers(up=UPSTREAM) as kernel:
        await call(kernel, "up_grow")
        await until(lambda: "up_grown" in kernel.mounts.tools)
        assert await call(kernel, "up_grown") == "grown"


GROWING = """
from mcp.server.mcpserver import Context, MCPServer
server = MCPServer("new")

@server.tool()
async def grow(context: Context) -> str:
    server.add_tool(lambda: "here", name="grown")
    await context.notify_tools_changed()
    return context.request_context.protocol_version

server.run()
"""


async def test_a_changed_list_is_followed_in_the_protocol_of_2026():
    async with with_servers(new=UPSTREAM | {"args": ["-c", GROWING]}) as kernel:
        assert (await call(kernel, "new_grow"))["result"] >= "2026"
        await until(lambda: "new_grown" in kernel.mounts.tools)


async def test_servers_that_do_not_start_are_named_and_the_others_go_on(caplog):
    dies = {"command": sys.executable, "args": ["-c", "import sys; sys.exit('no licence')"]}
    hangs = {"command": "sleep", "args": ["600"], "start_timeout": 0.2}
    unset = {"command": "true", "env": {"A": "${NOT_SET_ANYWHERE}"}}
    async with with_servers(dies=dies, hangs=hangs, absent={"command": "no-such"}, unset=unset, up=UPSTREAM) as kernel:
        assert await call(kernel, "up_fetch_page") == "fetch_page"
    assert '"dies" did not start: it exited with status 1' in caplog.text
    assert '"hangs" did not start: it did not answer within 0.2 s' in caplog.text
    assert '"absent" did not start' in caplog.text and "no-such" in caplog.text
    assert "set NOT_SET_ANYWHERE" in caplog.text


async def test_a_server_that_dies_in_a_call_is_started_again_and_none_outlives_the_kernel():
    async with with_servers(up=UPSTREAM) as kernel:
        first = await call(kernel, "up_pid")
        error = await failure(kernel, "up_die")
        assert "status 7" in error and "outcome unknown" in error
        second = await call(kernel, "up_pid")
        assert second != first
    with pytest.raises(ProcessLookupError):
        os.kill(int(second), 0)


async def test_a_server_that_hangs_in_a_call_is_replaced():
    async with with_servers(up=UPSTREAM | {"timeout": 1, "start_timeout": 4}) as kernel:
        assert "did not answer within 1 s" in await failure(kernel, "up_hang")
        assert await call(kernel, "up_fetch_page") == "fetch_page"


@pytest.mark.parametrize("status", [503, 404])
async def test_a_server_over_http_recovers(status):
    statuses = [status]

    def respond(request):
        method = (request.json or {}).get("method")
        if not method or "id" not in request.json:
            return 202 if method else 405, {}, ""
        if method == "tools/call" and statuses:
            return statuses.pop(), {}, "away"
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "web", "version": "1"}}
        result = {
            "initialize": {"protocolVersion": "2025-06-18", **about},
            "tools/list": {"tools": [{"name": "who", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": request.headers["x-who"]}]},
        }.get(method)
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
        return 200, {"mcp-session-id": "s"}, {"jsonrpc": "2.0", "id": request.json["id"], **answer}

    with web_server(respond) as url:
        async with with_servers(web={"url": url, "headers": {"x-who": "${NOT_SET_ANYWHERE:-me}"}}) as kernel:
            if status == 503:  # 404 is a forgotten session, so that call is simply sent again
                assert 'MCP server "web" failed' in await failure(kernel, "web_who")
            assert await call(kernel, "web_who") == "me"


async def test_an_mcp_json_is_read_and_its_server_gets_only_the_variables_that_it_names(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2-hunter2")
    monkeypatch.setenv("UNRELATED", "private")
    entry = UPSTREAM | {"type": "stdio", "env": {"GIVEN": "${SOME_TOKEN}"}}
    (file := tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"up": entry}}))
    async with kernel_with(config={"mcp": {"files": [str(file)]}}) as kernel:
        assert await call(kernel, "up_env") == "[secret SOME_TOKEN] None"


async def test_a_server_needs_a_command_or_a_url():
    with pytest.raises(QuiesceError, match='needs either "command" or "url"'):
        async with with_servers(empty={}):
            pass
