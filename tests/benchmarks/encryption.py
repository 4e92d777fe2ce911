"""What encryption costs: the same turns with and without a key, in alternating rounds. No model is involved.

Each turn reads and writes a key, makes one call with an effect, and returns its message. 20 sessions run at once.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from quiesce import Event, Kernel, Turn, handler, tool
from quiesce._storage._encryption import new_key
from tests.benchmarks.wide.drivers import DRIVERS, installed
from tests.support import ROOT, plugin

SESSIONS = 20
SIZES = (200, 20_000)


@tool
async def act(text: str) -> int:
    return len(text)


@handler
async def work(turn: Turn, event: Event):
    key = f"notes/{turn.session}"
    await turn.state.get(key)
    turn.state.put(key, event.data)
    await turn.call(act, text=event.data)
    return event.data


async def measure(url, key, text, turns):
    """The CPU of this process for a turn, in microseconds, and turns a second."""

    async def talk(session, count):
        for _ in range(count):
            assert (await kernel.run("test.work", text, session=f"s{session}")).result == text

    async with Kernel({"url": url, "encryption": {"key": key}}, plugins=[plugin(act, work)]) as kernel:
        await talk(0, 3)
        cpu = time.process_time()
        clock = time.perf_counter()
        await asyncio.gather(*(talk(session, turns) for session in range(SESSIONS)))
        count = SESSIONS * turns
        return 1e6 * (time.process_time() - cpu) / count, count / (time.perf_counter() - clock)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drivers", nargs="+", choices=DRIVERS, default=installed())
    parser.add_argument("--turns", type=int, default=50, help="of each session")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    prose = (ROOT / "docs" / "architecture.md").read_text()
    print("| Driver | Message, bytes | CPU a turn, µs | with a key | Turns a second | with a key |")
    print("|---|---|---|---|---|---|")
    for driver in options.drivers:
        for size in SIZES:
            found = {"": [], new_key(): []}
            for key in [*found] * options.rounds:
                with tempfile.TemporaryDirectory() as folder, DRIVERS[driver](Path(folder)) as url:
                    found[key].append(asyncio.run(measure(url, key, prose[:size], options.turns)))
            medians = [statistics.median(each[at] for each in rounds) for at in (0, 1) for rounds in found.values()]
            print(f"| {driver} | {size:,} | {' | '.join(f'{median:,.0f}' for median in medians)} |", flush=True)


if __name__ == "__main__":
    main()
