"""Keeps one worker busy while its plugin reloads. It exits 1 if a turn is lost, or if anything but history grows.

With --retention, history must level off too.
"""

import argparse
import asyncio
import gc
import os
import statistics
import sys
import threading
from typing import NamedTuple

import launch
import workload
from soak_load import open_load
from tables import machine, number, section, spread

SAMPLES = 40
RETENTION = 10.0


class Gauge(NamedTuple):
    label: str
    share: float = 0  # by which it may grow, with `slack` on top
    slack: float = 0

    def limit(self, early):
        return max(early) * (1 + self.share) + self.slack

    def grew(self, early, late):
        return statistics.median(late) > self.limit(early)


GAUGES = {
    "rss": Gauge("Resident memory, MiB", 0.05),
    "blocks": Gauge("Python's allocated blocks", 0.02),
    "files": Gauge("Open files"),
    "threads": Gauge("Threads", slack=1),
    "tasks": Gauge("Tasks", slack=1),
    "other_rows": Gauge("The ledger without history, rows", 0.25),  # events expire in batches, so it saws
    "other_kb": Gauge("The ledger without history, kB", 0.25),
    "free_kb": Gauge("The ledger's free pages, kB", 0.25, 100),
    "wal_kb": Gauge("Its write-ahead log, kB", 0.25),
    "bus_kb": Gauge("The bus and its log, kB", 0.25),
}
HISTORY = {"edges": "History, turns", "file_kb": "The ledger with history, kB"}


async def sample(database):
    def kilobytes(pattern):
        return sum(file.stat().st_size for file in database.parent.glob(database.name + pattern)) / 1000

    gc.collect()
    own = {
        "rss": workload.memory_mib("VmRSS"),
        "blocks": sys.getallocatedblocks(),
        "files": len(os.listdir("/dev/fd")),
        "threads": threading.active_count(),
        "tasks": len(asyncio.all_tasks()),
        "wal_kb": kilobytes("-wal"),
        "bus_kb": kilobytes("-bus*"),
    }
    # In another process, so that reading the ledger does not add to the memory that is being measured.
    return own | await asyncio.to_thread(launch.figures_of, "ledger_size.py", database)


async def soak(database, seconds, rate, expiring):
    count, samples = min(SAMPLES, max(4, int(seconds / 10))), []
    async with open_load(database, min(RETENTION, seconds / 20), expiring=expiring) as load:
        for at in range(1, count + 1):
            await load.run(round(seconds * rate * at / count) - load.sent.total(), rate)
            samples.append(await sample(database))
            print(f"{at}/{count}", *(f"{key}={number(value)}" for key, value in samples[-1].items()), file=sys.stderr)
        problems = await load.finish()
    edges = launch.figures_of("ledger_size.py", database)["edges"]
    if not expiring and edges != load.sent.total():
        problems.append(f"{edges} turns in the history, and not {load.sent.total()}")
    return samples, load, problems


def judge(samples, expiring=False):
    """Print the second quarter of the samples against the last, and return the names of the gauges that grew."""
    quarter, rows, grown = len(samples) // 4, [], []

    def ends(key):
        return [[sample[key] for sample in part] for part in (samples[quarter : 2 * quarter], samples[-quarter:])]

    gauges = GAUGES | ({key: Gauge(label, 0.1) for key, label in HISTORY.items()} if expiring else {})
    for key, gauge in gauges.items():
        early, late = ends(key)
        grown += [gauge.label] if (grew := gauge.grew(early, late)) else []
        rows.append(
            [gauge.label, spread(early), spread(late), number(gauge.limit(early)), "**grew**" if grew else "flat"]
        )
    rows += [[label, *map(spread, ends(key)), "", "kept"] for key, label in HISTORY.items() if key not in gauges]
    method = (
        f"{len(samples)} samples, each with the worker idle. Early is their second quarter, after warming up, and late"
        " their last. The late median may pass the early peak by no more than an allowance for noise."
    )
    section("Early against late", method, ["", "Early", "Late", "Limit", ""], rows)
    return grown


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="of load; in a short run, bounded caches still grow")
    parser.add_argument("--rate", type=workload.positive, default=15, help="turns a second")
    parser.add_argument("--allow-growth", action="store_true", help="only report it, in a run too short to warm up")
    parser.add_argument("--retention", action="store_true", help="add children and timers, and let history expire")
    flags = parser.parse_args()
    if flags.minutes * 60 * flags.rate < 4:
        parser.error("that is too few turns to sample: raise --minutes or --rate")
    with launch.scratch() as folder:
        print(f"# Soak\n\n{machine(folder)}", flush=True)
        samples, load, problems = asyncio.run(
            soak(folder / "state.db", flags.minutes * 60, flags.rate, flags.retention)
        )
    print(f"{load.sent.total():,} turns at {flags.rate} a second, under {load.reloads:,} reloads.")
    print(f"**Wrong: {'; '.join(problems)}.**" if problems else "No turn was lost, and no effect was repeated.")
    grown = judge(samples, flags.retention)
    if not flags.allow_growth:
        problems += [f"grew: {label}" for label in grown]
    if problems:
        sys.exit("; ".join(problems))


if __name__ == "__main__":
    main()
