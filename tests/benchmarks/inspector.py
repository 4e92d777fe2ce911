"""How long the inspector takes to list 10,000 sessions: `python -m tests.benchmarks.inspector [NATS_URL]`."""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

from quiesce import Config, Event, Kernel, Turn, handler
from tests.plugins.ops.inspector.rig import serving
from tests.support import plugin


@handler(name="note")
async def note(turn: Turn, event: Event) -> None:
    pass


async def fill(config):
    async with Kernel(Config.load(config), plugins=[plugin(note)]) as kernel:
        for start in range(0, 10_000, 100):
            await asyncio.gather(*(kernel.send("note", session=f"s{n:05}") for n in range(start, start + 100)))
        await kernel.idle()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "quiesce.toml")).write_text("".join(f'url = "{url}"' for url in sys.argv[1:2]))
        asyncio.run(fill(config))
        with serving(folder) as (_, client):
            for route in ("sessions", "sessions?q=9999", "session?session=s05000"):
                times = []
                for _ in range(5):
                    began = time.perf_counter()
                    client.get(route).raise_for_status()
                    times.append(time.perf_counter() - began)
                print(f"{route}: {statistics.median(times) * 1000:.0f} ms")
