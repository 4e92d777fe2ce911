"""What sessions that do nothing cost a worker. `fill` makes them by real turns, and `probe` then measures a worker.

Each prints one line of JSON. Half of the waiting turns have a timeout, a day away.
"""

import argparse
import asyncio
import json
import statistics
import uuid
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

import workload
from workload import Stopwatch

from quiesce import Committed, Event, Kernel, Turn, Waiting, handler

DAY = 86400
FILLERS = 500


@handler(name="idle")
async def note(turn: Turn, event: Event) -> None:
    turn.log("note", event.data)


@handler(name="waiting")
async def park(turn: Turn, event: Event) -> None:
    turn.log("note", await turn.wait(f"wake/{event.data}", timeout=DAY if event.data % 2 else None))


PLUGIN = SimpleNamespace(__name__="dormant", note=note, park=park)


async def make_dormant(kernel, kind, number):
    ending = await kernel.run(kind, number, session=f"session-{number}")
    assert isinstance(ending, Waiting if kind == "waiting" else Committed), ending


async def fill(kernel, flags):
    numbers = iter(range(flags.sessions))

    async def filler():
        for number in numbers:
            await make_dormant(kernel, flags.kind, number)

    with Stopwatch() as watch:
        await asyncio.gather(*(filler() for _ in range(FILLERS)))
    return {"fill_s": watch.ms / 1000, "bytes_stored": workload.size_of(flags.database)}


async def new_turn_ms(kernel):
    with Stopwatch() as watch:
        ending = await kernel.run("idle", 0, session=uuid.uuid4().hex)
    assert isinstance(ending, Committed), ending
    return watch.ms


async def wake_ms(kernel, kind, number):
    """From a message, or the key that a turn waits for, to the turn's commit. The session is left as it was found."""
    session, committed = f"session-{number}", asyncio.Event()
    assert kind == "waiting" or await kernel.history(session), f"{session} is missing: run fill first"
    async with kernel.watch(session, lambda update: committed.set() if isinstance(update, Committed) else None):
        with Stopwatch() as watch:
            await (kernel.put(f"wake/{number}", 0) if kind == "waiting" else kernel.send(kind, 0, session=session))
            await asyncio.wait_for(committed.wait(), 60)
    if kind == "waiting":
        await kernel.delete(f"wake/{number}")
        await make_dormant(kernel, kind, number)
    return watch.ms


async def probe(kernel, flags):
    with Stopwatch() as rest:
        await asyncio.sleep(flags.rest)
    chosen = [at * flags.sessions // flags.probes for at in range(flags.probes)]
    return {
        "idle_cpu_ms_per_s": rest.cpu_ms * 1000 / rest.ms,
        "new_turn_ms": statistics.median([await new_turn_ms(kernel) for _ in chosen]),
        "wake_ms": statistics.median([await wake_ms(kernel, flags.kind, number) for number in chosen]),
        "peak_rss_mb": workload.memory_mib("VmHWM"),
    }


async def main(flags):
    config = {"url": f"sqlite:///{flags.database}", "worker": {"concurrency": FILLERS} if flags.step == "fill" else {}}
    async with AsyncExitStack() as stack:
        with Stopwatch() as start:
            kernel = await stack.enter_async_context(Kernel(config, plugins=[PLUGIN]))
            await kernel.idle()
        return {"start_ms": start.ms} | await (fill if flags.step == "fill" else probe)(kernel, flags)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["fill", "probe"])
    parser.add_argument("kind", choices=["idle", "waiting"])
    parser.add_argument("sessions", type=workload.positive)
    parser.add_argument("database", type=Path)
    parser.add_argument("--probes", type=workload.positive, default=30, help="turns behind each latency")
    parser.add_argument("--rest", type=float, default=3, help="seconds over which idle CPU is measured")
    workload.go_offline()
    print(json.dumps(asyncio.run(main(parser.parse_args()))))
