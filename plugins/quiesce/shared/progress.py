"""How a long command shows its progress: on standard error, as a bar in a terminal and as a few lines in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

__all__ = ["Advance", "progress_bar"]

_LINES = 10  # in a log, for each kind of thing that is counted


class Advance(Protocol):
    def __call__(self, what: str, done: int, total: int, note: str = "") -> None: ...


@contextmanager
def progress_bar() -> Iterator[Advance]:
    with _bars() if sys.stderr.isatty() else _lines() as advance:
        yield advance


@contextmanager
def _bars() -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    what, note = (progress.TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}"))
    columns = what, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), note
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:

        def advance(what: str, done: int, total: int, note: str = "") -> None:
            if total:
                if what not in tasks:
                    tasks[what] = bars.add_task(what, note="")
                bars.update(tasks[what], completed=done, total=total, note=note)

        yield advance


@contextmanager
def _lines() -> Iterator[Advance]:
    printed: dict[tuple[str, int], int] = {}

    def advance(what: str, done: int, total: int, note: str = "") -> None:
        if total and (part := done * _LINES // total) > printed.get((what, total), 0):
            printed[what, total] = part
            print(f"{what}: {done} of {total}" + (note and f", {note}"), file=sys.stderr)

    yield advance
