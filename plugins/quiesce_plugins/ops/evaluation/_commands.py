"""`quiesce eval` and `quiesce cases`."""

import math
import os
import sys
from contextlib import redirect_stdout
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from quiesce import InvalidInput
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show, synchronous
from quiesce.shared.progress import progress_bar
from quiesce.shared.sections import batched_models

if TYPE_CHECKING:
    from ._report import Outcome


@synchronous
async def evaluate(
    file: Annotated[Path, typer.Argument(help="The cases, one JSON object a line.")],
    agent: Annotated[str, typer.Option(help="For the cases that name none.")] = "default",
    only: Annotated[list[str] | None, typer.Option(help="Run the cases with this name or pattern. Repeatable.")] = None,
    allow: Annotated[list[str] | None, typer.Option(help="Really run this tool, or pattern. Repeatable.")] = None,
    copy: Annotated[list[str] | None, typer.Option(help="Start with this collection of the project's ledger.")] = None,
    repeat: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each case. All must pass.")] = 1,
    parallel: Annotated[int | None, typer.Option(min=1, max=64, help="Cases at once: 4, or 64 with batches.")] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0.001, help="Seconds for one run of a case: 600, or no limit with batches.")
    ] = None,
    judge: Annotated[str | None, typer.Option(help='The model that judges. By default "judge" or "default".')] = None,
    compare: Annotated[Path | None, typer.Option(help="The report of an earlier run.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write the report here, as JSON.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Write it here, as JUnit's XML.")] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Run cases against an agent, on a scratch ledger and with no effects. Exits 1 if one fails."""
    from . import _formats, _report, _running
    from ._bench import Options
    from ._cases import CaseFile

    listed = CaseFile(file)
    cases = [each for each in listed.cases if not only or any(_is_named(str(each.name), name) for name in only)]
    if not cases:
        raise InvalidInput(f"{file} has no case named {' or '.join(map(repr, only or ()))}")
    earlier = _report.read_report(compare) if compare else None
    if earlier and not {result.name for result in earlier.cases} & {case.name for case in cases}:
        raise InvalidInput(f"{compare} has none of these cases, so there is nothing to compare")
    for path in filter(None, (out, junit)):
        _check_writable(path, file)
    project = open_kernel(config).config
    has_batches = bool(batched_models(project))  # each model call may then take hours
    parallel = parallel or (64 if has_batches else 4)
    timeout = timeout or (math.inf if has_batches else 600)
    options = Options(agent, allow or (), judge, timeout, await _copies(config, copy) if copy else {})
    outcomes: list[bool] = []
    with progress_bar() as advance, redirect_stdout(sys.stderr):  # what a tool prints is no part of the report

        def finished(outcome: "Outcome") -> None:
            outcomes.append(outcome.passed)
            advance("runs", len(outcomes), len(cases) * repeat, f"{outcomes.count(False)} failed")

        advance("runs", 0, len(cases) * repeat)
        report = await _running.evaluate(project, listed, cases, options, repeat, parallel, finished)
    report.comparison = _report.compare(earlier, report) if earlier else None
    show(report if as_json else "\n".join(_formats.as_lines(report)))
    if out:
        _write(out, msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if junit:
        _write(junit, _formats.as_junit(report, file.stem))
    raise typer.Exit(report.passed < report.total)


def _is_named(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _check_writable(path: Path, cases: Path) -> None:
    """Before the run, which may be long and costly."""
    if path.exists() and path.samefile(cases):
        raise InvalidInput(f"{path} holds the cases, and a report would replace them")
    nearest = next(each for each in path.absolute().parents if each.exists())
    if path.is_dir() or not nearest.is_dir() or not os.access(path if path.exists() else nearest, os.W_OK):
        raise InvalidInput(f"cannot write a file at {path}")


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None


async def _copies(config: Path | None, collections: list[str]) -> dict[str, Any]:
    copied: dict[str, Any] = {}
    async with open_kernel(config) as kernel:
        for collection in collections:
            found = await kernel.scan(collection)
            if not found:
                raise InvalidInput(f'the ledger has no key under "{collection}": see `quiesce state list`')
            copied |= found
    return copied


@synchronous
async def cases(
    sources: Annotated[list[str], typer.Argument(help="Sessions, or files of conversations.")],
    config: ConfigOption = None,
) -> None:
    """Print sessions, or conversations in OpenAI's or Anthropic's form, as cases for `quiesce eval`."""
    from quiesce.shared.cases import from_session, from_transcript
    from quiesce.shared.transcripts import read_transcripts

    from ._tools import Tools

    files = [source for source in sources if os.path.isfile(source)]
    found = [from_transcript(each) for source in files for each in read_transcripts(Path(source))]
    sessions = [source for source in sources if source not in files]
    if sessions:
        async with open_kernel(config, role="inspector") as kernel:
            for name in sessions:
                history = await kernel.history(name)
                found.append(
                    from_session(name, history, Tools(kernel.mounts, history[-1].scope).offered if history else [])
                )
    for case in found:
        show(case, as_json=True)
