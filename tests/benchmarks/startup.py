"""Start-up: whole processes, from their launch to their exit."""

import sys
from pathlib import Path

from launch import Failed, output_of
from plan import HELP, IMPORTS, SCRIPTED_RUN, Runner
from workload import Stopwatch

QUIESCE = Path(sys.executable).with_name("quiesce")


def measure(project, pythons, times):
    """Yield each runner and its seconds, in turn. An unmeasured run writes quiesce's bytecode and makes its ledger."""
    commands = {
        Runner(HELP, ""): ([QUIESCE, "--help"], "Usage"),
        Runner(SCRIPTED_RUN, ""): ([QUIESCE, "run", "Remember the milk"], "Noted: the milk"),
    }
    output_of(QUIESCE, "init", project)
    for command, _ in commands.values():
        output_of(*command, cwd=project)
    for runner, imports in IMPORTS.items():
        if runner.peer in pythons:
            commands[runner] = [pythons[runner.peer], "-c", f"{imports}; print('imported')"], "imported"

    for _ in range(times):
        for runner, (command, expected) in commands.items():
            with Stopwatch() as watch:
                printed = output_of(*command, cwd=project)
            if expected not in printed:
                raise Failed(f"{runner.name} printed {printed!r}, without {expected!r}")
            yield runner, watch.ms / 1000
