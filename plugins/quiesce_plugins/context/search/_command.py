"""`quiesce search`."""

import sys
from contextlib import nullcontext
from functools import partial
from typing import Annotated

import msgspec
import typer

from quiesce import InvalidInput
from quiesce.cli import ConfigOption, JsonOption, open_kernel, read_lines, show, show_table, synchronous
from quiesce.contracts.search import Search
from quiesce.contracts.tools import View
from quiesce.shared.progress import progress_bar


@synchronous
async def search(
    query: Annotated[str | None, typer.Argument(help="What you need, in words.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most hits to show.")] = 5,
    kind: Annotated[list[str] | None, typer.Option(help="Only tool, skill, document or memory.")] = None,
    scope: Annotated[str | None, typer.Option(help="Search as a turn of this scope does.")] = None,
    agent: Annotated[str, typer.Option(help="Whose memories to search.")] = "default",
    lines: Annotated[bool, typer.Option("--lines", help="Read one query a line from standard input.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Search tools, skills, documents and memories."""
    if lines == (query is not None):
        raise InvalidInput("give either a query or --lines")
    async with open_kernel(config, role="inspector") as kernel:
        finder = kernel.mounts.services(Search).get("search")
        if not finder:
            raise InvalidInput('the plugin "search" is not active: see `quiesce plugins`')
        view = View(kernel.mounts, scope, {"agent": agent})
        with progress_bar() if sys.stderr.isatty() else nullcontext() as advance:
            await finder.prepare(view, partial(advance, "indexing") if advance else None)
        queries = read_lines(errors="replace") if query is None else [query]
        for text in queries:
            blank = lines and not text.strip()  # it gets an answer too, so that the lines stay in step
            hits = [] if blank else await finder.search(view, text.strip(), limit, kind or ())
            show_table([msgspec.structs.asdict(hit) for hit in hits], ["name", "kind", "score"], as_json=as_json)
            if not hits and not as_json:
                show("nothing matches")
            sys.stdout.flush()
