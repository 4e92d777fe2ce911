"""What comes back from a server over HTTP, however odd."""

import base64
import json
import sys
from contextlib import asynccontextmanager

import httpx2
import msgspec
import pytest
from mcp import types

from quiesce import tool
from quiesce.contracts.messages import ToolCall
from quiesce_plugins.tools.mcp._halves import mend_halves
from quiesce_plugins.tools.mcp._results import for_a_model
from tests.plugins.tools.rig import call, failure, web_server
from tests.support import kernel_with, scripted

LONG, PIXELS = "word " * 30, "QUJD" * 30
NAMED = {"type": "object", "properties": {"name": {"type": "string"}}}
TOOLS = [
    {"name": "pay", "inputSchema": {"type": "object"}},
    {"name": "read", "inputSchema": {}, "outputSchema": NAMED, "annotations": {"readOnlyHint": True}},
    {"name": "bare", "description": None},
    {"name": "odd", "inputSchema": "none"},
]


def text(words):
    return {"type": "text", "text": words}


@asynccontextmanager
async def serving(answers, config=None, **settings):
    """Each call gets the next answer: a result, or else a whole response or a function that gives one."""

    def respond(request):
        method = (request.json or {}).get("method")
        if not method or "id" not in request.json:
            return 202 if method else 405, {}, ""
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "web", "version": "1"}}
        known = {"initialize": {"protocolVersion": "2025-06-18", **about}, "tools/list": {"tools": TOOLS}}
        answer = known.get(method) or answers.pop(0)
        if isinstance(answer, dict):
            return 200, {}, {"jsonrpc": "2.0", "id": request.json["id"], "result": answer}
        return answer(request) if callable(answer) else answer

    with web_server(respond) as url:
        servers = {"mcp": {"servers": {"web": {"url": url, "legacy": True, **settings}}}}
        async with kernel_with(config=servers | (config or {})) as kernel:
            yield kernel


@pytest.mark.parametrize(
    ("content", "typed", "shown"),
    [
        ([text("The file.")], {"name": "a.txt"}, 'The file.\n{"name":"a.txt"}'),
        ([text('{\n "n": 1}')], {"n": 1}, {"n": 1}),
        ([text("1"), text("two")], {"result": [1, "two"]}, {"result": [1, "two"]}),
        ([text("Found one."), text('{"n": 1}')], {"n": 1}, 'Found one.\n{"n":1}'),
        ([text('Found: {"n": 1}')], {"n": 1}, 'Found: {"n": 1}'),
        ([text(f"# A\n{LONG}")], {"n": 1, "body": LONG}, f'# A\n{LONG}\n{{"n":1,"body":"[as above]"}}'),
        ([{"type": "resource", "resource": {"uri": "file:///a", "text": "A"}}], None, "[resource file:///a]\nA"),
        (
            [{"type": "image", "mimeType": "image/png", "data": PIXELS}],
            {"data": PIXELS},
            [{"type": "image", "media_type": "image/png", "data": PIXELS}, text('{"data":"[as above]"}')],
        ),
    ],
)
def test_a_model_gets_all_of_a_result_and_nothing_twice(content, typed, shown):
    result = types.CallToolResult.model_validate({"content": content, "structuredContent": typed})
    assert msgspec.to_builtins(for_a_model(result)) == shown


async def test_a_model_gets_both_parts_by_any_route_and_a_program_the_typed_one(caplog):
    def model(request):
        results = [block.content for block in request.messages[-1].content if hasattr(block, "call_id")]
        calls = [("web_read", {}), ("call_tool", {"name": "web_read"}), ("compose", {"code": "await web_read()"})]
        return json.dumps(results) if results else [ToolCall("", *each) for each in calls]

    both = {"content": [text("The file.")], "structuredContent": {"name": "a.txt"}}
    unheard_of = {"content": [{"type": "video", "url": "u"}, text("kept")], "structuredContent": None}
    async with serving([both] * 3 + [both | {"isError": True}, unheard_of], scripted(model)) as kernel:
        whole = 'The file.\n{"name":"a.txt"}'
        assert json.loads((await kernel.run("agent:default", "go")).result["text"]) == [
            whole,
            whole,
            '{"name":"a.txt"}',
        ]
        assert whole in await failure(kernel, "web_read")
        assert await call(kernel, "web_bare") == '{"type":"video","url":"u"}\nkept'
    assert 'left out "odd": inputSchema' in caplog.text


async def test_a_call_that_may_have_happened_is_not_said_to_have_failed():
    def hang_up(request):
        return None

    def error(code):
        return lambda request: (
            200,
            {},
            {"jsonrpc": "2.0", "id": request.json["id"], "error": {"code": code, "message": "no"}},
        )

    in_doubt = [*((status, {}, "") for status in (500, 502, 503, 504)), hang_up, error(-32603)]
    in_doubt.append((200, {"content-type": "text/html"}, "<p>"))
    refused = [(503, {"retry-after": 1}, ""), (429, {}, ""), (501, {}, ""), (401, {}, ""), error(-32602)]
    async with serving([*in_doubt, *refused, (504, {}, "")]) as kernel:
        errors = [await failure(kernel, "web_pay") for _ in (*in_doubt, *refused)]
        assert ["outcome unknown" in each for each in errors] == [True] * 7 + [False] * 5, errors
        assert (await failure(kernel, "web_read")).endswith("(HTTP 504)")


HALF = "Posted as 4711 \ud83d, \\ud83d and \U0001f600"
MENDED = HALF.replace("\ud83d", "\ufffd")


class Posted(msgspec.Struct):
    said: list[str]


async def test_half_of_a_character_from_a_local_tool_costs_nothing_else():
    @tool
    def plain() -> str:
        return HALF

    @tool
    def typed() -> Posted:
        return Posted([HALF])

    async with kernel_with(plain, typed) as kernel:
        assert await call(kernel, "plain") == MENDED
        assert await call(kernel, "typed") == {"said": [MENDED]}


async def test_half_of_a_character_over_http_costs_nothing_else():
    def streamed(request):
        message = {"jsonrpc": "2.0", "id": request.json["id"], "result": {"content": [text(HALF)]}}
        return 200, {"content-type": "text/event-stream"}, f"data: {json.dumps(message)}\n\n"

    async with serving([{"content": [text(HALF)]}, streamed], timeout=5) as kernel:
        assert await call(kernel, "web_pay") == await call(kernel, "web_pay") == MENDED


async def test_half_of_a_character_is_found_wherever_a_chunk_ends():
    async def one_by_one():
        for byte in json.dumps(HALF).encode():
            yield bytes([byte])

    response = httpx2.Response(200, content=one_by_one())
    await mend_halves(response)
    assert msgspec.json.decode(await response.aread()) == MENDED


async def test_half_of_a_character_over_stdio_costs_nothing_else(tmp_path):
    about = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": ""}}
    results = {"initialize": about, "tools/list": {"tools": TOOLS[:1]}, "tools/call": {"content": [text(HALF)]}}
    (tmp_path / "server.py").write_text(
        "import json, sys\n"
        "for asked in map(json.loads, sys.stdin):\n"
        "    if 'id' in asked:\n"
        f"        result = {results!a}[asked['method']]\n"
        "        print(json.dumps({'jsonrpc': '2.0', 'id': asked['id'], 'result': result}), flush=True)\n"
    )
    server = {"command": sys.executable, "args": [str(tmp_path / "server.py")], "legacy": True, "timeout": 5}
    async with kernel_with(config={"mcp": {"servers": {"up": server}}}) as kernel:
        assert await call(kernel, "up_pay") == MENDED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_in_a_blob_is_read_as_any_other_is(encoding):
    blob = base64.b64encode("café".encode(encoding)).decode()
    resource = {"type": "resource", "resource": {"uri": "file:///menu.csv", "mimeType": "text/csv", "blob": blob}}
    result = types.CallToolResult.model_validate({"content": [resource]})
    assert for_a_model(result) == "[resource file:///menu.csv]\ncafé"
