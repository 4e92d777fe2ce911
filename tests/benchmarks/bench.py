"""Runs quiesce and its peers on the same workloads, and prints Markdown tables and which targets are met.

It exits 1 if a run fails, and 0 if a target is merely missed.
"""

import argparse
import sys
import time
from collections import defaultdict
from contextlib import contextmanager

import launch
import plan
import startup
import workload
from environments import PINS, python_of
from report import print_tables
from tables import machine
from targets import print_targets


def measure(flags, sizes, pythons, folder, port):
    """Each round goes through every workload, so that a slow minute of the machine falls on all sides."""
    results, failures = defaultdict(lambda: defaultdict(list)), []

    @contextmanager
    def noting_failure(name):
        try:
            yield
        except launch.Failed as failure:
            print(failure, file=sys.stderr)
            failures.append(name)

    jobs = [job for name in flags.only for job in plan.jobs(name, sizes) if job.runner.peer in (None, *pythons)]
    for number in range(flags.rounds):
        for job in jobs if number == flags.rounds // 2 else [job for job in jobs if job.each_round]:
            command = f"{job.runner.command} {job.arguments}" + f" --loopback {port}" * job.table.startswith("sdk")
            print(f"round {number + 1}: {command}", file=sys.stderr)
            with noting_failure(f"{job.runner.name} on {job.table}"):
                figures = launch.figures_of(*command.split(), python=pythons.get(job.runner.peer, sys.executable))
                results[job.table][job.runner].append(figures)
        if "startup" in flags.only:
            print(f"round {number + 1}: start-up", file=sys.stderr)
            with noting_failure("start-up"):
                for runner, seconds in startup.measure(folder / f"project-{number}", pythons, sizes.starts):
                    results["startup"][runner].append({"wall_s": seconds})
    return results, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=plan.WORKLOADS, default=plan.WORKLOADS, help="these workloads")
    parser.add_argument("--peers", nargs="*", choices=list(PINS), default=list(PINS), help="these peers, or none")
    parser.add_argument("--rounds", type=workload.positive, help="of the cheap rows: 3, or 1 with --quick")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, which only show that everything runs")
    flags = parser.parse_args()
    flags.rounds = flags.rounds or (1 if flags.quick else 3)
    sizes = plan.QUICK if flags.quick else plan.Sizes()

    with launch.scratch() as folder, launch.loopback() as port:
        pythons = {peer: python_of(peer) for peer in flags.peers}
        where, started = machine(folder), time.monotonic()
        results, failures = measure(flags, sizes, pythons, folder, port)

    print(f"# Benchmarks\n\n{where} Measuring took {time.monotonic() - started:.0f} s.")
    print(f"Rounds: {flags.rounds}. A figure is a median and its range, or a single run where a run is slow.")
    if pythons:
        print("Peers:", ", ".join(f"`{PINS[peer][0]}`" for peer in pythons) + ".")
    if flags.quick:
        print("\n**These sizes are too small to mean anything.**")
    print_tables(results, sizes)
    print_targets(results, sizes)
    if failures:
        sys.exit(f"\nThese failed, and are left out of the tables and targets: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
