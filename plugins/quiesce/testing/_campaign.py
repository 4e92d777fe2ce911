"""Many seeds of generated applications or of the kernel's own jobs, over several processes."""

import gc
import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from quiesce.lowlevel import digest

from ._generated import generated_applications
from ._invariants import Violation
from ._plans import Plan, Scenario, draw_plan
from ._search import shrink, told
from ._seeded import KernelJobs

_AHEAD = 8  # seeds for each process, so that one long story leaves no other process idle


class _Run(NamedTuple):
    seed: int
    turns: int
    digest: str
    has_failed: bool
    cpu: float


@dataclass
class Campaign:
    seed: int
    runs: int = 0
    turns: int = 0
    digest: str = ""  # of every turn, with its times. It is the same in any process.
    cpu: float = 0.0  # seconds, over all processes

    def __str__(self) -> str:
        seeds = f"Seeds {self.seed:,} to {self.seed + self.runs - 1:,}"
        rate = f"{self.turns * 60 / self.cpu:,.0f} turns a minute of CPU"
        return f"{seeds}: {self.turns:,} turns, no violation. Digest {self.digest}.\n{rate}"


def _scenario(kind: str) -> Scenario:
    return KernelJobs() if kind == "kernel" else generated_applications()


def _run(kind: str, seed: int) -> _Run:
    began = time.process_time()
    scenario = _scenario(kind)
    try:
        outcome = scenario.play(draw_plan(scenario, seed))
    except Exception as error:
        error.add_note(f"To see it again: quiesce simulate --{kind} --seed {seed} --runs 1")
        raise
    return _Run(seed, outcome.turns, outcome.digest, outcome.failure is not None, time.process_time() - began)


def _runs(kind: str, seeds: Iterator[int], processes: int) -> Generator[_Run, None, None]:
    """In the order of the seeds."""
    if processes == 1:
        yield from (_run(kind, seed) for seed in seeds)
    spawning = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(processes, spawning, gc.set_threshold, gc.get_threshold())
    coming: deque[Future[_Run]] = deque()
    try:
        for seed in seeds:
            coming.append(pool.submit(_run, kind, seed))
            if len(coming) == _AHEAD * processes:
                yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def run_campaign(
    kind: str, seed: int, runs: int, turns: int, processes: int, rerun: str | None, show: Callable[[int, int], None]
) -> Campaign:
    """Raises `Violation` with a short story, at the first seed that fails."""
    scenario = _scenario(kind)
    command = f"quiesce simulate --{kind} --rerun"
    if rerun is not None:
        plan = Plan.from_text(rerun)
        outcome = scenario.play(plan)
        if outcome.failure:
            raise Violation(told(outcome, f"{command} {rerun}"))
        return Campaign(plan.seed, 1, outcome.turns, outcome.digest, time.process_time())
    campaign = Campaign(seed)
    with closing(_runs(kind, count(seed), processes)) as results:
        for run in results:
            if run.has_failed:
                break
            campaign.runs += 1
            campaign.turns += run.turns
            campaign.digest = digest((campaign.digest + run.digest).encode())
            campaign.cpu += run.cpu
            show(campaign.runs, campaign.turns)
            if campaign.runs >= runs and campaign.turns >= turns:
                return campaign
    plan = draw_plan(scenario, run.seed)
    outcome = scenario.play(plan)
    if not outcome.failure:
        raise Violation(f"seed {run.seed} failed once, and not when it was run again: something in it is not seeded")
    plan, outcome = shrink(scenario, plan, outcome)
    raise Violation(f"Seed {run.seed}, after {campaign.turns:,} turns. " + told(outcome, f"{command} {plan.as_text()}"))
