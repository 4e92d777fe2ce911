"""Usage: reloads.py [COUNT]. Reloads a plugin while turns run, checks that none is lost, and prints how memory grew."""

import asyncio
import gc
import json
import sys
import tempfile
from pathlib import Path

from quiesce import Kernel, admin

PLUGIN = """
import anyio
from quiesce import Turn, on, tool

@tool
async def effect() -> int:
    await anyio.sleep(0.002)
    return {version}

@on("work", session="{{data}}")
async def work(turn: Turn) -> None:
    await turn.call("effect")
    turn.state.add("turns")
"""


async def main(count, folder):
    (file := folder / "reloaded.py").write_text(PLUGIN.format(version=0))
    blocks = []
    async with Kernel({"url": f"sqlite:///{folder}/state.db"}, plugins=[file]) as kernel:
        for version in range(1, count + 1):
            await asyncio.gather(*(kernel.emit("work", session) for session in range(3)))
            file.write_text(PLUGIN.format(version=version))
            await kernel.reload("reloaded")
            if version in (count // 2, count):
                await kernel.idle()
                gc.collect()
                blocks.append(sys.getallocatedblocks())
        assert await kernel.get("turns") == 3 * count and not await admin.dead_letters(kernel)
    return {"reloads": count, "turns": 3 * count, "memory_at_end_over_halfway": round(blocks[1] / blocks[0], 3)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 1000, Path(temporary)))))
