"""quiesce, DBOS and Absurd on one PostgreSQL server, in turns, each with a new database. Then W1 on that server."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.benchmarks import workload
from tests.benchmarks.processes import cpu_seconds
from tests.postgres_servers import Server

from .__main__ import measure_at

W1_RUNS = {"one at a time": ["--concurrency", "1"], "100 at once": ["--concurrency", "100"]}


def new_database(server):
    name = f"race_{time.monotonic_ns()}"
    server.admin(f"CREATE DATABASE {name} OWNER app")
    return f"{server.url.rpartition('/')[0]}/{name}"


def race(server, options):
    rounds = {name: [] for name in ["quiesce", *options.peers]}
    for _ in range(options.rounds):
        for name, found in rounds.items():
            found.append(measure_at(name, new_database(server), server.process.pid, options.share, options.samples))
    print("| | Jobs a second | quiesce over it, by round | p50, ms | p99, ms | CPU a job, ms | The server's part |")
    print("|---|---|---|---|---|---|---|")
    for name, found in rounds.items():
        usual = {figure: statistics.median(each[figure] for each in found) for figure in found[0]}
        pairs = zip(rounds["quiesce"], found, strict=True)
        leads = ", ".join(f"{ours['jobs_per_s'] / theirs['jobs_per_s']:.1f}" for ours, theirs in pairs)
        figures = usual["p50_ms"], usual["p99_ms"], usual["worker_ms"] + usual["server_ms"], usual["server_ms"]
        cells = [name, f"{usual['jobs_per_s']:.0f}", leads * (name != "quiesce"), *(f"{each:.1f}" for each in figures)]
        print(f"| {' | '.join(cells)} |", flush=True)


def w1(server, options):
    turns = max(round(1000 * options.share), 1)
    print("\n| W1 | Turns a second | On SQLite | Ratio | The server's CPU a turn, ms |\n|---|---|---|---|---|")
    for title, flags in W1_RUNS.items():
        rates = {"postgres": [], "sqlite": []}
        used = []
        for _ in range(options.rounds):
            ledger = ["--postgres", new_database(server)]
            before = cpu_seconds(server.process.pid)
            rates["postgres"].append(turns_a_second(turns, *flags, *ledger))
            used.append(1000 * (cpu_seconds(server.process.pid) - before) / turns)
            rates["sqlite"].append(turns_a_second(turns, *flags, "--durable"))
        ours, local = map(statistics.median, rates.values())
        print(
            f"| {title} | {ours:.0f} | {local:.0f} | {ours / local:.2f} | {statistics.median(used):.2f} |", flush=True
        )


def turns_a_second(turns, *flags):
    command = [sys.executable, Path(__file__).parents[1] / "w1.py", "--turns", str(turns), *flags]
    return json.loads(subprocess.check_output(command).splitlines()[-1])["turns_per_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=["dbos", "absurd"], default=["dbos", "absurd"])
    parser.add_argument("--rounds", type=workload.positive, default=3)
    parser.add_argument("--share", type=float, default=1.0, help="of the usual number of jobs")
    parser.add_argument("--samples", type=workload.positive, default=100, help="jobs sent one at a time, for latency")
    options = parser.parse_args()
    workload.go_offline()
    print(f"{os.cpu_count()} cores; load {os.getloadavg()[0]:.1f}\n")
    with Server(synced=True) as server:
        race(server, options)
        w1(server, options)
    print(f"\nload {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
