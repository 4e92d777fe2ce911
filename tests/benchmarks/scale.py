"""Runs quiesce's workloads at ten times their size, and a worker among 100,000 idle or waiting sessions.

It exits 1 if a run fails, and 0 if a target is merely missed.
"""

import argparse
import math
import statistics
import sys

import launch
import plan
import workload
from tables import machine, number, section, spread
from targets import verdict

TIMES = 10
NOISE = 1.2
GROWING = {"wall_s": "seconds", "peak_rss_mb": "peak MiB", "bytes_stored": "bytes stored"}
FLAT = {
    "start_ms": "start-up, ms",
    "peak_rss_mb": "peak MiB",
    "idle_cpu_ms_per_s": "idle CPU, ms a second",
    "new_turn_ms": "a new session's turn, ms",
    "wake_ms": "waking one, ms",
}


def workloads(sizes, port):
    """Each one's name, its size, and its flags for a size of N."""

    def crowd(n):
        return f"--turns {n} --concurrency {n} --latency-ms {sizes.latency_ms}"

    return {
        "w1": ("W1", sizes.turns, lambda n: f"--turns {n}"),
        "once": ('W1 with `effect="once"`', sizes.turns, lambda n: f"--turns {n} --effect once"),
        "history": ("One session", sizes.length, lambda n: f"--turns {n} --history {n - 1}"),
        "crowd": ("All at once", sizes.crowd, crowd),
        "sdk": ("W1 through the SDK", sizes.sdk_turns, lambda n: f"--turns {n} --loopback {port}"),
    }


def measure(*command):
    print(*command, file=sys.stderr)
    return launch.figures_of(*command)


def compare(name, commands, rounds, labels, limit):
    """Run a small and a large command by turns, and yield a row for each figure."""
    runs = list(zip(*([measure(*command) for command in commands] for _ in range(rounds)), strict=True))
    for key, label in labels.items():
        small, large = ([run[key] for run in side] for side in runs)
        before, after = statistics.median(small), statistics.median(large)
        ratio = after / before if before else math.inf if after else 1.0
        yield [f"{name}: {label}", spread(small), spread(large), *verdict(ratio, "at most", limit)]


def print_growth(chosen, rounds):
    rows = []
    for name, size, flags in chosen:
        commands = [["w1.py", "--durable", *flags(n).split()] for n in (size, TIMES * size)]
        rows += compare(f"{name}, {size:,} turns", commands, rounds, GROWING, TIMES * NOISE)
    method = (
        "Growing as fast as the job is 10 times, and the target allows a fifth more for noise. `worker.concurrency` is"
        " raised to the number of sessions. The long session's compaction budget is raised, so that every request"
        " holds its whole history."
    )
    section("Ten times the size", method, ["", "At that size", "At ten times", "Ratio", "Target", ""], rows)


def print_dormant(kind, counts, folder, rounds, options):
    ledgers = [[kind, count, folder / f"{kind}-{side}.db"] for side, count in enumerate(counts)]
    _, filled = (measure("dormant.py", "fill", *ledger) for ledger in ledgers)
    commands = [["dormant.py", "probe", *ledger, *options] for ledger in ledgers]
    method = (
        f"Real turns made the larger ledger in {number(filled['fill_s'])} s and {number(filled['bytes_stored'] / 1e6)}"
        " MB. Each run is then a fresh worker with the default plugins. Start-up is from making the kernel until it is"
        " idle. Waking runs from a message, or from setting the key that a turn waits for, to that turn's commit."
        " Flat is 1, and the target allows a fifth more for noise."
    )
    head = ["", *(f"{count:,} sessions" for count in counts), "Ratio", "Target", ""]
    section(f"{kind.title()} sessions", method, head, list(compare(kind.title(), commands, rounds, FLAT, NOISE)))


def main():
    names = [*workloads(plan.QUICK, None), "idle", "waiting"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these workloads")
    parser.add_argument("--rounds", type=workload.positive, help="3, or 1 with --quick")
    parser.add_argument("--sessions", type=workload.positive, help="idle or waiting: 100,000, or 50 with --quick")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, which only show that everything runs")
    flags = parser.parse_args()
    rounds = flags.rounds or (1 if flags.quick else 3)
    counts = (5, flags.sessions or 50) if flags.quick else (100, flags.sessions or 100_000)
    options = ["--probes", 2, "--rest", 0.2] if flags.quick else []

    with launch.scratch() as folder, launch.loopback() as port:
        print(f"# Scale\n\n{machine(folder)} Rounds: {rounds}. A figure is a median and its range.")
        known = workloads(plan.QUICK if flags.quick else plan.Sizes(), port)
        if chosen := [known[name] for name in flags.only if name in known]:
            print_growth(chosen, rounds)
        for kind in [name for name in flags.only if name not in known]:
            print_dormant(kind, counts, folder, rounds, options)


if __name__ == "__main__":
    try:
        main()
    except launch.Failed as failure:
        sys.exit(str(failure))
