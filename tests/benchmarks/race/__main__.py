"""quiesce on NATS beside other durable engines, one after another on this machine. `job.py` says what a job is."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks import workload
from tests.benchmarks.environments import python_of

from . import servers

# The server of each, and the jobs that it gets for each key, so that each runs for some seconds.
ENGINES = {
    "quiesce": (servers.nats, 40),
    "dbos": (servers.postgres, 5),
    "absurd": (servers.postgres, 12),
    "temporal": (servers.temporal, 3),
    "restate": (servers.restate, 20),
}


def measure(name, share, samples):
    serve, _ = ENGINES[name]
    with tempfile.TemporaryDirectory() as folder, serve(Path(folder)) as (address, pid):
        return measure_at(name, address, pid, share, samples)


def measure_at(name, address, pid, share, samples):
    _, each = ENGINES[name]
    python = sys.executable if name == "quiesce" else python_of(f"race-{name}")
    numbers = map(str, (pid, max(round(each * share), 1), samples))
    done = subprocess.run(
        [python, Path(__file__).with_name(f"on_{name}.py"), address, *numbers], stdout=subprocess.PIPE
    )
    if done.returncode:
        raise servers.CannotRun(f"its worker ended with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=[*ENGINES][1:], default=[*ENGINES][1:])
    parser.add_argument("--share", type=float, default=1.0, help="of the usual number of jobs")
    parser.add_argument("--samples", type=workload.positive, default=100, help="jobs sent one at a time, for latency")
    options = parser.parse_args()
    workload.go_offline()
    print(f"{os.cpu_count()} cores; load {os.getloadavg()[0]:.1f}\n")
    print("| | Jobs a second | quiesce over it | p50, ms | p99, ms | CPU a job, ms | Of that, the server's |")
    print("|---|---|---|---|---|---|---|")
    ours, missing = None, []
    for name in ["quiesce", *options.peers]:
        try:
            found = measure(name, options.share, options.samples)
        except servers.CannotRun as why:
            missing.append(f"{name} did not run: {why}")
            continue
        ours = ours or (found if name == "quiesce" else None)
        lead = f"{ours['jobs_per_s'] / found['jobs_per_s']:.1f}" if ours else ""
        cpu = found["worker_ms"] + found["server_ms"]
        figures = (f"{figure:.1f}" for figure in (found["p50_ms"], found["p99_ms"], cpu, found["server_ms"]))
        print(f"| {name} | {found['jobs_per_s']:.0f} | {lead} | {' | '.join(figures)} |", flush=True)
    sys.exit("\n".join(missing) or None)


if __name__ == "__main__":
    main()
