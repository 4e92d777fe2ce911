"""`quiesce memory`."""

from typing import Annotated

import typer

from quiesce import Committed, InvalidInput, Kernel
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show, show_table, synchronous
from quiesce.contracts.search import Source
from quiesce.contracts.tools import View

from ._consolidation import CONSOLIDATE
from ._memories import Memories

memory = typer.Typer(help="List or consolidate what agents remember.", no_args_is_help=True, rich_markup_mode=None)

_Scope = Annotated[str | None, typer.Option(help="Whose memories. By default, those of no scope.")]
_Agent = Annotated[str, typer.Option(help="Which agent's.")]


def _memories(kernel: Kernel) -> Memories:
    held = kernel.mounts.services(Source).get("memories")
    if not isinstance(held, Memories) or CONSOLIDATE not in kernel.mounts.handlers:
        raise InvalidInput("memory is off: set enabled = true in [plugin.memory]")
    return held


@memory.command("list")
@synchronous
async def list_memories(
    scope: _Scope = None, agent: _Agent = "default", as_json: JsonOption = False, config: ConfigOption = None
) -> None:
    """Show each memory, and where it came from."""
    async with open_kernel(config, role="inspector") as kernel:
        found = await _memories(kernel).committed(View(kernel.mounts, scope, {"agent": agent}))
    rows = [{"id": id, "date": each.date, "text": each.text, "origins": each.origins} for id, each in found.items()]
    show_table(sorted(rows, key=lambda row: str(row["date"])), ["id", "date", "text"], as_json=as_json)


@memory.command()
@synchronous
async def consolidate(
    scope: _Scope = None, agent: _Agent = "default", as_json: JsonOption = False, config: ConfigOption = None
) -> None:
    """Have a model merge duplicates and replace outdated facts."""
    async with open_kernel(config, role="caller") as kernel:
        _memories(kernel)
        ending = await kernel.run(CONSOLIDATE, {"agent": agent}, scope=scope, through_waits=True)
    if not isinstance(ending, Committed):
        raise typer.Exit(1)  # the kernel has logged why
    show(ending.result if as_json else "{before} memories are now {after}".format(**ending.result))
