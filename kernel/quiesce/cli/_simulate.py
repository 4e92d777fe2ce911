"""`quiesce simulate`."""

import logging
import time
from typing import Annotated

import typer

from .._storage._runtime import logger
from ._command import JsonOption, show


def simulate(
    seed: Annotated[int, typer.Option(help="Of the first run; each further run takes the next.")] = 0,
    runs: Annotated[int, typer.Option(min=1)] = 20,
    turns: Annotated[int, typer.Option(help="Go on until this many turns have ended.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Run three real kernels in virtual time under seeded faults, and check the invariants. Exits 1 if one breaks."""
    from .._values._json import digest
    from ..testing._invariants import Violation
    from ..testing._seeded import run_seed

    logger.setLevel(logging.CRITICAL)  # the faults are meant
    done = 0
    ended = 0
    trace = ""
    started = time.process_time()
    while done < runs or ended < turns:
        try:
            run = run_seed(seed + done)
        except Violation as violation:
            show(f"{violation}\nTo see it again: quiesce simulate --seed {seed + done} --runs 1")
            raise typer.Exit(1) from None
        done += 1
        ended += run.turns
        trace = digest((trace + run.digest).encode())
    rate = round(ended * 60 / (time.process_time() - started))
    if as_json:
        return show({"seed": seed, "runs": done, "turns": ended, "digest": trace}, as_json=True)
    show(f"{done} runs, {ended:,} turns, no violation. Digest {trace}.")
    typer.echo(f"{rate:,} turns a minute of one core", err=True)
