"""A call into an isolated plugin, beside one through the MCP SDK. And what a plugin's faults cost other turns."""

import argparse
import asyncio
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

from mcp import Client, StdioServerParameters

from quiesce import Committed, Config, Kernel, Turn, handler
from tests.benchmarks.tables import number, section

GUEST = """
import asyncio, ctypes, os, sys, time
from quiesce import Turn, tool

@tool(effect="none")
async def echo(text: str) -> str:
    return text

@tool(effect="none")
async def echo_with_turn(text: str, turn: Turn) -> str:
    return text

@tool(timeout=2)
async def misbehave(how: str, turn: Turn) -> None:
    kept = []
    while True:
        if how == "exits":
            os._exit(1)
        elif how == "segfaults":
            ctypes.string_at(0)
        elif how == "blocks":
            time.sleep(60)
        elif how == "leaks":
            kept.append(b"x" * 2**20)
        elif how == "prints without end":
            print("line\\n" * 1000, file=sys.stderr)
        elif how == "streams without end":
            turn.output("text", "word")
"""
SERVER = """
from mcp.server import MCPServer

server = MCPServer("echo")

@server.tool()
async def echo(text: str) -> str:
    return text

server.run()
"""
CONFIG = 'url = "sqlite:///state.db"\n[worker]\nretries = 0\n[isolated.guest]\nplugin = "guest.py"\nmemory_mb = 500'
FAULTS = ["exits", "segfaults", "blocks", "leaks", "prints without end", "streams without end"]


class Jobs:
    @handler(name="calls")
    async def calls(self, turn: Turn) -> float:
        """The kernel's own work for each call, with its hooks and its journal, is counted too."""
        tool, size, count = turn.event.data
        began = time.perf_counter()
        for at in range(count):
            assert len(await turn.call(tool, {"text": f"{at:0{size}}"})) == size
        return (time.perf_counter() - began) / count

    @handler(name="neighbour")
    async def neighbour(self, turn: Turn) -> None:
        turn.state.add("turns")


async def through_mcp(client, size, count):
    began = time.perf_counter()
    for at in range(count):
        assert len((await client.call_tool("echo", {"text": f"{at:0{size}}"})).content[0].text) == size
    return (time.perf_counter() - began) / count


async def costs(kernel, folder, rounds):
    server = StdioServerParameters(command=sys.executable, args=[str(folder / "server.py")])
    async with Client(server) as client:
        for size, count in ((10, 200), (100_000, 20)):
            taken = []
            for _ in range(rounds):
                ours = [(await kernel.run("calls", [tool, size, count])).result for tool in ("echo", "echo_with_turn")]
                taken.append([*ours, await through_mcp(client, size, count)])
            plain, with_turn, mcp = map(statistics.median, zip(*taken, strict=True))
            times = [1000 * plain, 1000 * with_turn, 1000 * mcp]
            yield [number(each) for each in (size, *times, plain / mcp, with_turn / mcp)]


async def delay_of_others(kernel, how):
    fault = asyncio.create_task(kernel.run("call", {"tool": "misbehave", "args": {"how": how}}))
    delays = []
    quiet_from = float("inf")
    while time.perf_counter() < quiet_from:
        began = time.perf_counter()
        await asyncio.sleep(0.005)
        assert isinstance(await kernel.run("neighbour"), Committed)
        delays.append(time.perf_counter() - began - 0.005)
        if fault.done():
            quiet_from = min(quiet_from, began + 1)
    assert not isinstance(fault.result(), Committed)
    return [how, number(len(delays)), number(1000 * statistics.median(delays)), number(1000 * max(delays))]


async def main(folder, flags):
    for name, text in {"guest.py": GUEST, "server.py": SERVER, "quiesce.toml": CONFIG}.items():
        (folder / name).write_text(text)
    async with Kernel(Config.load(folder / "quiesce.toml"), plugins=[Jobs()]) as kernel:
        head = ["Bytes", "Isolated, ms", "Taking the turn, ms", "MCP, ms", "Over MCP", "Taking the turn, over MCP"]
        section("A call", "Medians.", head, [row async for row in costs(kernel, folder, flags.rounds)])
        head = ["The plugin", "Other turns", "Their median, ms", "The slowest, ms"]
        section("Faults", "No model.", head, [await delay_of_others(kernel, how) for how in flags.faults])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=FAULTS)
    logging.getLogger("quiesce").addHandler(logging.NullHandler())
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name), parser.parse_args()))
