"""Search, composition and MCP."""

import json
import sys

from mcp import Client, StdioServerParameters

from quiesce.contracts.search import Search
from quiesce.contracts.tools import View
from quiesce_plugins.tools.mcp._server import Offering
from tests.support import QUIESCE, ROOT

from .case import PLUGIN, call, case, result, served

PROGRAM = "total = 0\nfor number in range({}):\n    total += await double(number=number)\ntotal"


def write_documents(project, size):
    folder = project.folder / "docs"
    folder.mkdir()
    for number in range(size):
        words = " ".join(f"word{number * step % 997}" for step in range(1, 60))
        (folder / f"{number}.md").write_text(f"The part serial{number} is made of {words}.")


@case("search", "CLI", usual=100, each={"row": 2}, once={"start": 1})
async def index(project, size):
    """`index` of {} documents"""
    write_documents(project, size)
    with project.timed():
        await project.command("index", "docs")
    async with project.kernel("inspector") as kernel:
        assert await best_hit(kernel, size - 1) == f"docs/{size - 1}.md:1"


async def best_hit(kernel, number):
    search = kernel.mounts.services(Search)["search"]
    hits = await search.search(View(kernel.mounts, None, {}), f"serial{number}")
    return hits[0].name.partition("-")[0]


@case("search", "CLI", usual=100, each={"row": 1}, once={"start": 1})
async def one_search(project, size):
    """`search` among {} documents"""
    write_documents(project, size)
    await project.command("index", "docs")
    with project.timed():
        hits = await project.json("search", "serial1")
    assert hits[0]["name"].startswith("docs/1.md")


@case("search", "library", usual=100, once={"turn": 50})
async def searches(project, size):
    """50 searches among {} documents"""
    write_documents(project, size)
    await project.command("index", "docs")
    async with project.kernel() as kernel:
        await best_hit(kernel, 0)
        with project.timed():
            for number in range(50):
                assert await best_hit(kernel, number % size) == f"docs/{number % size}.md:1"


@case("compose", "library", usual=10, each={"turn": 2})
async def programs(project, size):
    """{} new programs, each checked and run"""
    async with project.kernel() as kernel:
        await result(kernel, *call("compose", code="1"))
        with project.timed():
            for number in range(size):
                assert await result(kernel, *call("compose", code=f"await double(number={number})")) == 2 * number


@case("compose", "CLI", usual=100, each={"commit": 1}, once={"start": 1, "turn": 1})
async def program(project, size):
    """`call compose` of a program that makes {} calls"""
    with project.timed():
        total = await project.json("call", "compose", json.dumps({"code": PROGRAM.format(size)}))
    assert total == 2 * sum(range(size))


@case("MCP", "library", usual=30, each={"request": 1, "turn": 1})
async def use_server(project, size):
    """{} turns that each call a server over stdio"""
    script = ROOT / "tests/plugins/tools/upstream.py"
    command = f"command = {json.dumps(sys.executable)}, args = [{json.dumps(str(script))}]"
    project.configure(f'mcp.servers.web = {{ {command}, tools = ["fetch-page"] }}')
    async with project.kernel() as kernel:
        with project.timed():
            for number in range(size):
                assert await result(kernel, *call("web_fetch-page", url=str(number))) == "fetch-page"


@case("MCP", "CLI", usual=30, each={"request": 1, "turn": 1}, once={"start": 1})
async def serve_stdio(project, size):
    """`mcp serve`, and {} calls from the SDK's client"""
    arguments = [*QUIESCE[1:], "mcp", "serve", "--tool", "double"]
    with project.timed():
        async with Client(StdioServerParameters(command=QUIESCE[0], args=arguments, cwd=project.folder)) as client:
            for number in range(size):
                answer = await client.call_tool("double", {"number": number})
                assert answer.content[0].text == str(2 * number)


@case("MCP", "HTTP", usual=20, each={"request": 1, "turn": 1})
async def serve_http(project, size):
    """{} calls from the SDK's client"""
    async with project.kernel() as kernel:
        server = Offering(kernel, ["double"], []).server()
        app = server.streamable_http_app()
        async with server.session_manager.run(), served(app) as http, Client(f"{http.base_url}/mcp") as client:
            with project.timed():
                for number in range(size):
                    answer = await client.call_tool("double", {"number": number})
                    assert answer.content[0].text == str(2 * number)


@case("isolation", "library", usual=100, each={"turn": 1})
async def isolated_calls(project, size):
    """{} turns, each with a call into an isolated plugin"""
    project.configure(f"isolated.far.plugin = {json.dumps(str(PLUGIN.with_name('isolated_plugin.py')))}")
    async with project.kernel() as kernel:
        with project.timed():
            for number in range(size):
                assert await result(kernel, *call("triple", number=number)) == 3 * number
