"""`quiesce index`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from quiesce import InvalidInput
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show, synchronous
from quiesce.contracts.search import Search, Source
from quiesce.contracts.tools import View

from ._library import Library


@synchronous
async def index(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Files or folders. By default, those given before.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take these paths out of the index.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Make Markdown and text files searchable. Exits 1 if one of them cannot be read."""
    async with open_kernel(config, role="inspector") as kernel:
        library = kernel.mounts.services(Source).get("documents")
        search = kernel.mounts.services(Search).get("search")
        if not isinstance(library, Library) or not search:
            raise InvalidInput('indexing needs the plugins "knowledge" and "search": see `quiesce plugins`')
        if remove and not paths:
            raise InvalidInput("--remove needs the paths to take out")
        report = await (library.remove(paths or []) if remove else library.index(paths or [], partial(_show, "files")))
        if not (report.files or report.removed or report.problems or remove):
            raise InvalidInput("there is nothing to index: give files, or folders that hold .md, .txt or .rst files")
        await search.prepare(View(kernel.mounts), partial(_show, "passages"))
    for problem in report.problems:
        print(problem, file=sys.stderr)
    summary = f"{report.files} files in {report.passages} passages ({report.changed} read, {report.removed} removed)"
    show(report if as_json else summary)
    raise typer.Exit(1 if report.problems else 0)


def _show(what: str, done: int, total: int) -> None:
    if total and sys.stderr.isatty():
        print(f"\r{what}: {done} of {total}", end="\n" if done == total else "", file=sys.stderr, flush=True)
    elif done and (done % 256 == 0 or done == total):
        print(f"{what}: {done} of {total}", file=sys.stderr)
