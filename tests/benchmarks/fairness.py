"""How long one tenant's events wait for a turn, alone and while another tenant queues a flood. No model is involved.

Each of the flood's events has a session of its own and a turn that sleeps, as one that waits for a model does. The
flood comes from another process. The quiet tenant sends an event every 20 ms, until all of the flood is handled.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

from quiesce import Kernel, Turn, on
from tests.nats_servers import Server, config_for
from tests.support import plugin

GAP = 0.02


def flood(config, count, go):
    async def send():
        async with Kernel(config, role="client") as kernel:
            await asyncio.to_thread(go.wait)
            for start in range(0, count, 20):
                await asyncio.gather(*(kernel.emit("jobs.flood") for _ in range(min(20, count - start))))

    asyncio.run(send())


async def measure(config, options, scope):
    waits, handled = [], 0

    @on("jobs.*", session="{id}", scope=scope)
    async def job(turn: Turn) -> None:
        nonlocal handled
        if turn.event.subject == "jobs.quiet":
            waits.append(1000 * (time.time() - turn.event.time))
        else:
            await asyncio.sleep(options.seconds)
            handled += 1

    async def sample(until):
        waits.clear()
        while not until():
            await kernel.emit("jobs.quiet")
            await asyncio.sleep(GAP)
        await kernel.idle()
        return statistics.median(waits), sorted(waits)[-(len(waits) // 100) - 1]

    context = multiprocessing.get_context("spawn")
    sender = context.Process(target=flood, args=(config, options.events, go := context.Event()), daemon=True)
    async with Kernel(config, plugins=[plugin(job)]) as kernel:
        sender.start()
        await asyncio.sleep(options.events / 5000)
        alone = await sample(lambda: len(waits) > options.events / 20)
        go.set()
        return alone, await sample(lambda: handled >= options.events)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=0.5, help="that each of the flood's turns takes")
    parser.add_argument("--drivers", nargs="+", choices=["sqlite", "nats"], default=["sqlite", "nats"])
    parser.add_argument("--one-scope", action="store_true", help="give the tenants no scopes, to compare")
    options = parser.parse_args()
    print("| | Alone: p50, ms | p99 | In the flood: p50 | p99 | Ratio of p99 |\n|---|---|---|---|---|---|")
    for driver in options.drivers:
        with tempfile.TemporaryDirectory() as folder, Server(Path(folder), jetstream="sync_interval: always") as server:
            config = config_for(server) if driver == "nats" else {"url": f"sqlite:///{folder}/db"}
            alone, flooded = asyncio.run(measure(config, options, None if options.one_scope else "{tokens.1}"))
        figures = " | ".join(f"{figure:.1f}" for figure in (*alone, *flooded, flooded[1] / alone[1]))
        print(f"| {driver} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
