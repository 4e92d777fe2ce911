"""What ten times the steps cost in one turn, on SQLite: `make bench-growth`."""

import argparse
import asyncio
import tempfile
import time
from importlib.metadata import entry_points
from types import SimpleNamespace

from quiesce import Event, Kernel, Permanent, Turn, Waiting, handler, tool


@tool
async def act(turn: Turn, step: int) -> None:
    turn.state.put(f"steps/{step}", await turn.state.get(f"steps/{step}", 0) + 1)


@handler
async def writes(turn: Turn, event: Event) -> None:
    for step in range(event.data):
        await turn.call("act", {"step": step})


@handler
async def parallel(turn: Turn, event: Event) -> None:
    await asyncio.gather(*(turn.call("act", {"step": step}) for step in range(event.data)))


@handler
async def sleeps(turn: Turn, event: Event) -> None:
    for step in range(event.data):
        await turn.call("act", {"step": step})
        await turn.sleep(0.001)


@handler
async def waits(turn: Turn, event: Event) -> None:
    for step in range(event.data):
        turn.log("step", await turn.wait(f"go/{step}"))


@handler
async def undos(turn: Turn, event: Event) -> None:
    for step in range(event.data):
        turn.undo("act", {"step": step})
    raise Permanent("to be undone")


KINDS = {
    "writes": '"once" calls that each read and write a key',
    "parallel": "the same in one gather",
    "sleeps": "the same with a sleep of 1 ms after each",
    "waits": "waits, each answered once the turn is parked",
    "undos": "undo calls, registered and then run",
}


async def measure(kind, steps):
    """Seconds of CPU, and by the clock."""
    plugin = SimpleNamespace(**{**globals(), "__name__": "growth"})
    bundled = [point.name for point in entry_points(group="quiesce")]
    with tempfile.TemporaryDirectory() as folder:
        async with Kernel({"url": f"sqlite:///{folder}/state.db", "disabled": bundled}, plugins=[plugin]) as kernel:
            cpu, clock = time.process_time(), time.monotonic()
            options = {"session": "s", "id": "m", "through_waits": kind != "waits"}
            while isinstance(ending := await kernel.run(f"growth.{kind}", steps, **options), Waiting):
                await kernel.put(ending.keys[0], True)
            assert kind == "undos" or not hasattr(ending, "error"), ending
            return time.process_time() - cpu, time.monotonic() - clock


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of the smaller turn")
    parser.add_argument("--only", choices=KINDS, nargs="+", default=KINDS)
    args = parser.parse_args()
    print(f"| Steps | CPU for {args.steps:,} | CPU for {10 * args.steps:,} | Ratio | By the clock |")
    print("|---|---|---|---|---|")
    for kind in args.only:
        small, _ = await measure(kind, args.steps)
        large, clock = await measure(kind, 10 * args.steps)
        print(f"| {KINDS[kind]} | {small:.2f} s | {large:.1f} s | {large / small:.1f} | {clock:.1f} s |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
