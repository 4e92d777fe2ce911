"""Running every case, on several benches at once."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager

import anyio

from quiesce import Config, InvalidInput, suggest

from ._bench import Bench, Options, open_bench
from ._cases import Case, CaseFile
from ._report import Outcome, Report, Result, summarise

_logger = logging.getLogger("quiesce")


async def evaluate(
    config: Config,
    file: CaseFile,
    cases: Sequence[Case],
    options: Options,
    repeat: int,
    parallel: int,
    finished: Callable[[Outcome], None],
) -> Report:
    outcomes: list[list[Outcome]] = [[] for _ in cases]
    queue = iter([at for _ in range(repeat) for at in range(len(cases))])

    async def work(bench: Bench) -> None:
        for at in queue:
            outcomes[at].append(outcome := await bench.run(cases[at]))
            finished(outcome)

    async with AsyncExitStack() as stack:
        stack.enter_context(_quiet_log())
        first = await stack.enter_async_context(open_bench(config, options))
        _check(first, file, cases, options)
        more = range(min(parallel, len(cases) * repeat) - 1)
        benches = [first, *[await stack.enter_async_context(open_bench(config, options)) for _ in more]]
        began = time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for bench in benches:
                tasks.start_soon(work, bench)
        models = sorted({model for runs in outcomes for run in runs for model in run.models})
        results = [
            Result(str(case.name), all(run.passed for run in runs), runs)
            for case, runs in zip(cases, outcomes, strict=True)
        ]
        return summarise(results, time.perf_counter() - began, [*filter(first.is_scripted, models)])


def _check(bench: Bench, file: CaseFile, cases: Sequence[Case], options: Options) -> None:
    if not all(case.agent for case in cases) and (problem := bench.missing_agent(options.agent)):
        raise InvalidInput(problem)
    file.check(bench.problem_of)
    if options.agent != "default" and (others := [case for case in cases if case.agent not in (None, options.agent)]):
        _logger.warning(
            '%d of the cases name an agent of their own, and do not run on "%s"', len(others), options.agent
        )
    for case in {case.scope: case for case in cases}.values():
        tools = bench.tools(case)
        own = [each for each in cases if each.scope == case.scope]
        forbidden = [call for each in own for checks in (each, *each.steps) for call in checks.forbidden_calls]
        for problem in filter(None, map(tools.unknown_argument, forbidden)):
            raise InvalidInput(f'a "forbidden" call could never be made: {problem}')
        given = [call for each in own for call in each.stand_ins]
        for name in dict.fromkeys([*options.allowed, *(call.name for call in (*forbidden, *given))]):
            if not tools.knows(name):
                _logger.warning('"%s" is no tool here.%s', name, suggest(name, tools.offered))


@contextmanager
def _quiet_log() -> Iterator[None]:
    """Every bench gives the same warnings, and the report tells of failed turns, which nobody can retry."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        new = message not in said and "dead letter" not in message
        said.add(message)
        return new

    _logger.addFilter(is_new)
    try:
        yield
    finally:
        _logger.removeFilter(is_new)
