"""The time to check and start a program, with 10 and with 1,000 tools mounted, as whole turns in memory."""

import asyncio
import json
import statistics
import time
from types import SimpleNamespace

from quiesce import Committed, Kernel, Plugin, Tool, lifespan

SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}}}
RESULT = {
    "type": "array",
    "items": {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]},
}
PROGRAM = 'hits = await tool_3(query="{}")\n[hit["title"] for hit in hits]'
SAVED = 'async def titles(query: str) -> list[str]:\n    return [hit["title"] for hit in await tool_3(query=query)]'


async def median_ms(kernel, tool, arguments):
    times = []
    for args in arguments:
        start = time.perf_counter()
        ending = await kernel.run("call", {"tool": tool, "args": args})
        times.append((time.perf_counter() - start) * 1000)
        assert isinstance(ending, Committed), ending
    return round(statistics.median(times), 1)


async def measure(count):
    async def run(turn, args):
        return [{"title": args["query"]}]

    @lifespan
    def mount(plugin: Plugin):
        for number in range(count):
            plugin.mount(Tool(f"tool_{number}", run, "", "none", input_schema=SCHEMA, output_schema=RESULT))

    async with Kernel({"url": "memory://"}, plugins=[SimpleNamespace(mount=mount)]) as kernel:
        cold = await median_ms(kernel, "compose", [{"code": PROGRAM.format("first")}])
        fresh = await median_ms(kernel, "compose", [{"code": PROGRAM.format(number)} for number in range(30)])
        await median_ms(kernel, "save_program", [{"code": SAVED}])
        await kernel.idle()
        saved = await median_ms(kernel, "titles", [{"query": str(number)} for number in range(30)])
        direct = await median_ms(kernel, "tool_3", [{"query": str(number)} for number in range(30)])
    return {
        "tools": count,
        "cold_ms": cold,
        "new_program_ms": fresh,
        "saved_program_ms": saved,
        "direct_call_ms": direct,
    }


if __name__ == "__main__":
    for count in (10, 1000):
        print(json.dumps(asyncio.run(measure(count))))
