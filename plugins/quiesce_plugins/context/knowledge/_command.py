"""`quiesce index`."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from quiesce import InvalidInput
from quiesce.cli import ConfigOption, JsonOption, harmless, open_kernel, show, synchronous
from quiesce.contracts.search import Search, Source
from quiesce.contracts.tools import View
from quiesce.shared.progress import progress_bar

from ._formats import KINDS
from ._library import Library

_LISTED = 10


@synchronous
async def index(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Files or folders. By default, those given before.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take these paths out of the index.")] = False,
    scope: Annotated[str | None, typer.Option(help="The only scope that finds them. By default, all do.")] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Make text, PDF, Word and HTML files and notebooks searchable. Exits 1 if one of them cannot be read."""
    async with open_kernel(config, role="inspector") as kernel:
        library = kernel.mounts.services(Source).get("documents")
        search = kernel.mounts.services(Search).get("search")
        if not isinstance(library, Library) or not search:
            raise InvalidInput('indexing needs the plugins "knowledge" and "search": see `quiesce plugins`')
        if scope is not None and not scope.strip():
            raise InvalidInput("--scope is empty")
        if remove and not paths:
            raise InvalidInput("--remove needs the paths to take out")
        with progress_bar() as advance:
            if remove:
                report = await library.remove(paths or [], scope)
            else:
                report = await library.index(paths or [], partial(advance, "files"), scope)
            if report.files or report.removed or remove:
                await search.prepare(View(kernel.mounts, scope), partial(advance, "passages"))
    for line in (*([] if remove else _skipped(report.skipped)), *report.problems):
        print(harmless(line), file=sys.stderr)
    if not (report.files or report.removed or report.problems or remove):
        raise InvalidInput(f"there is nothing to index: give files, or folders that hold {KINDS} files")
    summary = f"{report.files} files in {report.passages} passages ({report.changed} read, {report.removed} removed)"
    show(report if as_json else summary)
    raise typer.Exit(1 if report.problems else 0)


def _skipped(skipped: dict[str, str]) -> Iterator[str]:
    """A few of each type, since a folder may hold thousands of images."""
    by_type = defaultdict[str, list[str]](list)
    for name in skipped:
        by_type[Path(name).suffix.lower()].append(name)
    for suffix, names in by_type.items():
        yield from (f"skipped {name}: {skipped[name]}" for name in names[:_LISTED])
        if names[_LISTED:]:
            yield f"skipped {len(names) - _LISTED} more {suffix or 'such'} files, which --json lists"
