"""What a document costs to load: `python contrib/openapi/measure.py DOCUMENT [OPERATION]`. Nothing is called."""

import asyncio
import resource
import sys
import time

from quiesce import Kernel


async def load(apis):
    began = time.perf_counter()
    async with Kernel({"url": "memory://", "plugin": {"openapi": {"apis": apis}}}) as kernel:
        tools = [tool for name, tool in kernel.mounts.tools.items() if name.startswith("api_")]
        return tools, time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


async def main(document, *operations):
    _, _, before = await load({})
    api = {"document": document, "base_url": "http://127.0.0.1:1", "operations": operations or ["*"]}
    tools, seconds, after = await load({"api": api})
    bodies = sum("body" in tool.input_schema["properties"] for tool in tools)
    print(f"{len(tools)} tools, {bodies} with a body, in {seconds:.2f} s and {after - before:.0f} MiB more")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
