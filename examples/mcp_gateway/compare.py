"""What an MCP client is sent by two servers directly, and through `quiesce mcp serve --gateway`."""

import os
import sys
import tomllib
from pathlib import Path

import anyio
from mcp import Client, StdioServerParameters

HERE = Path(__file__).parent
PROGRAM = """
config = await files_read_text_file(path="quiesce.toml")
await everything_get_sum(a=config["content"].count("[mcp.servers."), b=40)
"""


async def measure(client: Client) -> tuple[int, int]:
    tools = (await client.list_tools()).tools
    sent = [tool.model_dump_json(by_alias=True, include={"name", "description", "input_schema"}) for tool in tools]
    return len(tools), len("".join(sent).encode())


async def main() -> None:
    sizes = []
    for server in tomllib.loads((HERE / "quiesce.toml").read_text())["mcp"]["servers"].values():
        async with Client(StdioServerParameters(**server, cwd=HERE)) as client:
            sizes.append(await measure(client))
    print("direct:  {} tools, {:,} bytes".format(*map(sum, zip(*sizes, strict=True))))

    command = ["-m", "quiesce", "mcp", "serve", "--gateway"]
    gateway = StdioServerParameters(command=sys.executable, args=command, cwd=HERE, env=dict(os.environ))
    async with Client(gateway) as client:
        print("gateway: {} tools, {:,} bytes".format(*await measure(client)))
        found = await client.call_tool("contextual_search", {"query": "add two numbers", "limit": 1})
        print("search: ", found.content[0].text)
        print("compose:", (await client.call_tool("compose", {"code": PROGRAM})).content[0].text)


anyio.run(main)
