"""A PDF reaches the model from each place that one can come from."""

import base64
import os
import zlib

import pytest
from mcp import Client, types

from quiesce import InvalidInput, tool
from quiesce.contracts.messages import Image, ToolCall, ToolResult
from quiesce.shared.documents import LARGEST_DOCUMENT, document, read_attachment
from quiesce_plugins.tools.mcp._server import Offering
from tests.plugins.tools.rig import UPSTREAM, failure, web_server
from tests.support import kernel_with, quiesce, scripted

DATA = b"%PDF-1.4\n\xff report"
PDF = Image("application/pdf", base64.b64encode(DATA).decode(), name="Q3 report.PDF")
FETCH = {"allow_private": ["127.0.0.1/32"]}


async def result_of(call, **config):
    seen = []

    def model(request):
        seen.extend(block for block in request.messages[-1].content if isinstance(block, ToolResult))
        return "ok" if seen else [call]

    async with kernel_with(config=scripted(model) | config) as kernel:
        await kernel.run("agent:default", "read it")
    return seen[0].content


async def test_from_the_workspace(tmp_path):
    (tmp_path / PDF.name).write_bytes(DATA)
    call = ToolCall("", "read_file", {"path": PDF.name})
    assert await result_of(call, tools={"files": {"root": str(tmp_path)}}) == [PDF]


@pytest.mark.parametrize("label", ["application/pdf; x=1", "application/octet-stream"])
async def test_from_the_web_and_never_half_of_one(label):
    with web_server(lambda request: (200, {"content-type": label}, DATA)) as url:
        call = ToolCall("", "web_fetch", {"url": f"{url}/a/Q3%20report.PDF"})
        assert await result_of(call, tools={"fetch": FETCH}) == [PDF]
        async with kernel_with(config={"tools": {"fetch": FETCH | {"max_bytes": 5}}}) as kernel:
            assert "max_bytes" in await failure(kernel, "web_fetch", **call.arguments)


async def test_from_an_mcp_server():
    assert await result_of(ToolCall("", "up_report"), mcp={"servers": {"up": UPSTREAM}}) == [PDF]


async def test_to_an_mcp_client():
    @tool(effect="none")
    async def report() -> Image:
        return document(DATA, "application/pdf", PDF.name)

    async with kernel_with(report) as kernel, Client(Offering(kernel, ["report"]).server()) as client:
        [block] = (await client.call_tool("report", {})).content
    assert isinstance(block, types.EmbeddedResource) and block.resource.blob == PDF.data


def test_from_the_command_line_beside_a_text_file(tmp_path):
    (tmp_path / PDF.name).write_bytes(DATA)
    (tmp_path / "rows.csv").write_text("é,1\r\n", "utf-16")
    (tmp_path / "seer.py").write_text("def reply(request):\n    return repr(request.messages[0].content)")
    config = 'plugins = ["seer.py"]\n[models.default]\nbackend = "scripted"\nfunction = "seer:reply"'
    (tmp_path / "quiesce.toml").write_text(config)
    said = quiesce("run", "Sum up", "--attach", PDF.name, "--attach", "rows.csv", cwd=tmp_path).stdout
    assert "Sum up" in said and repr(PDF) in said and '"rows.csv":\\né,1\\n' in said


@pytest.mark.parametrize(
    ("name", "make", "problem"),
    [
        ("a.pdf", lambda path: None, "No such file"),
        ("a.pdf", lambda path: path.touch(), "is empty"),
        ("a.pdf", lambda path: path.write_bytes(bytes(LARGEST_DOCUMENT + 1)), "larger than"),
        ("a.pdf", os.mkfifo, "not a regular file"),
        ("a.zip", lambda path: path.write_bytes(DATA), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_attached_is_named(tmp_path, name, make, problem):
    make(tmp_path / name)
    with pytest.raises(InvalidInput, match=f"{name}: .*{problem}"):
        read_attachment(tmp_path / name)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "data": PDF.data, "name": PDF.name},
        {
            "type": "document",
            "title": PDF.name,
            "source": {"type": "base64", "media_type": PDF.media_type, "data": PDF.data},
        },
    ],
)
async def test_a_prompt_may_call_it_a_document_and_an_empty_one_is_refused(block):
    seen = []
    async with kernel_with(config=scripted(lambda request: seen.extend(request.messages[0].content) or "ok")) as kernel:
        await kernel.run("agent:default", [block])
        assert 'needs "data"' in (await kernel.run("agent:default", [{"type": "document", "path": "a.pdf"}])).error
    assert seen == [PDF]


async def test_a_program_is_told_that_it_cannot_read_one(tmp_path):
    (tmp_path / "a.pdf").write_bytes(DATA)
    call = ToolCall("", "compose", {"code": "len(await read_file(path='a.pdf'))"})
    assert "a program cannot read" in await result_of(call, tools={"files": {"root": str(tmp_path)}})


async def test_a_long_one_stays_for_its_own_turn_and_is_then_compacted():
    pages = b"<</Type/ObjStm>>stream\n" + zlib.compress(b"<</Type /Page>>" * 50) + b"<</Type/Page>>" * 50
    long, seen = document(pages, "application/pdf", "long.pdf"), []

    def model(request):
        if not request.tools:
            return "A summary."
        seen.append(any(long in message.content for message in request.messages))
        return [ToolCall("", "look")] if len(seen) == 1 else "ok"

    async with kernel_with(tool(name="look")(lambda: "nothing"), config=scripted(model)) as kernel:
        await kernel.run("agent:default", [long], session="s")
        await kernel.run("agent:default", "Thanks", session="s")
    assert seen == [True, True, False]
