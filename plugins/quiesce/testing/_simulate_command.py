"""`quiesce simulate`."""

import os
import shlex
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from quiesce import Config, Event, InvalidInput, check_subject
from quiesce.cli import ConfigOption, JsonOption, open_kernel, read_json, show

_STORIES = 200  # of a project
_RUNS = 20  # of generated applications


class _Progress:
    """A line on standard error: rewritten on a terminal, and seldom elsewhere."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._began = time.monotonic()
        self._shown = self._began

    def show(self, stories: int, turns: int) -> None:
        now = time.monotonic()
        if now - self._shown >= (0.2 if self._is_terminal else min(2 + (now - self._began) / 4, 30)):
            self._shown = now
            line = f"{stories:,} stories, {turns:,} turns, {now - self._began:.0f} s"
            typer.echo(f"\r{line}" if self._is_terminal else line, err=True, nl=not self._is_terminal)

    def clear(self) -> None:
        if self._is_terminal:
            typer.echo("\r\x1b[K", err=True, nl=False)


def simulate(
    event: Annotated[list[str] | None, typer.Option(help="SUBJECT=DATA, in place of guesses. Repeatable.")] = None,
    answer: Annotated[list[str] | None, typer.Option(help="PATTERN=VALUE, for keys that turns wait for.")] = None,
    allow: Annotated[list[str] | None, typer.Option(help="Text of a dead letter that is meant. Repeatable.")] = None,
    workers: Annotated[int, typer.Option(min=1, help="Of the project.")] = 2,
    seed: Annotated[int, typer.Option(help="Where the search starts.")] = 0,
    runs: Annotated[int | None, typer.Option(min=1, help="How many stories.")] = None,
    turns: Annotated[int, typer.Option(help="Go on until this many turns have ended.")] = 0,
    rerun: Annotated[str | None, typer.Option(help="The one story that a failure printed.")] = None,
    generated: Annotated[bool, typer.Option("--generated", help="Generated applications, even in a project.")] = False,
    kernel: Annotated[bool, typer.Option("--kernel", help="The kernel's own jobs.")] = False,
    processes: Annotated[int, typer.Option(min=1, help="For --generated and --kernel.")] = 1,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Run this folder's project under faults, in virtual time. With no project, test quiesce itself.

    No tool with an effect runs, and no model, network or ledger is reached. Exits 1 if something goes wrong.
    """
    from ._invariants import Violation  # the list of commands is printed without these

    _fix_the_order_of_sets()
    loaded = open_kernel(config).config
    progress = _Progress()
    try:
        if loaded.path and not (generated or kernel):
            given = _Given(event or [], answer or [], allow or [], workers)
            result = _check_project(loaded, given, seed, runs or (1 if turns else _STORIES), turns, rerun, progress)
        elif event or answer or allow:
            raise InvalidInput("--event, --answer and --allow are for a project: run this beside its quiesce.toml")
        else:
            from ._campaign import run_campaign

            kind = "kernel" if kernel else "generated"
            result = run_campaign(kind, seed, runs or (1 if turns else _RUNS), turns, processes, rerun, progress.show)
    except Violation as violation:
        progress.clear()
        show({"violation": str(violation)} if as_json else str(violation), as_json=as_json)
        raise typer.Exit(1) from None
    progress.clear()
    show(result if as_json else str(result), as_json=as_json)


def _fix_the_order_of_sets() -> None:
    """Python orders a set of texts differently in each process, and a story must be the same in all. So start again."""
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})


class _Given:
    def __init__(self, events: list[str], answers: list[str], allow: list[str], workers: int) -> None:
        self.events = [Event(check_subject(subject), data) for subject, data in map(_pair, events)]
        self.answers: dict[str, list[Any]] = {}
        for pattern, value in map(_pair, answers):
            self.answers.setdefault(pattern, []).append(value)
        self.allow = allow
        self.workers = workers
        self.flags = ["--workers", str(workers)]
        for flag, values in (("--event", events), ("--answer", answers), ("--allow", allow)):
            self.flags += [word for value in values for word in (flag, value)]


def _pair(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    return name, read_json(value or "null", f'the value of "{name}"')


def _check_project(
    config: Config, given: _Given, seed: int, runs: int, turns: int, rerun: str | None, progress: _Progress
) -> Any:
    from ._project import Project
    from ._report import Report, check_project

    def go_on(report: Report) -> bool:
        progress.show(report.stories, report.turns)
        return report.stories < runs or (report.turns < turns and (report.turns > 0 or report.stories < _STORIES))

    flags = given.flags
    if config.path != Path("quiesce.toml").absolute():
        flags = [*flags, "--config", str(config.path)]
    project = Project(
        config=config,
        events=given.events or None,
        workers=given.workers,
        allow=given.allow,
        answers=given.answers,
        runs_effects=False,
    )
    return check_project(
        project,
        seed=seed,
        go_on=go_on,
        rerun=rerun,
        how_to_rerun=lambda story: shlex.join(["quiesce", "simulate", *flags, "--rerun", story]),
    )
