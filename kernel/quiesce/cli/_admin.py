"""The commands over `quiesce.admin`: workers and their plugins, backups and triggers."""

import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from .. import Kernel, admin
from .._scheduler._control import Action
from ._command import ConfigOption, JsonOption, harmless, open_kernel, show, show_table, synchronous

_Name = Annotated[str, typer.Argument(help="The plugin's name.")]
_Keep = Annotated[bool, typer.Option("--keep", help="Have workers that start later do the same.")]
_Workers = Annotated[
    list[str] | None, typer.Option("--worker", help="Only this worker. Repeat it for more.", metavar="ID")
]


@synchronous
async def workers(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show the workers that are alive."""
    async with open_kernel(config) as kernel:
        rows = [{"name": worker.id, **msgspec.structs.asdict(worker)} for worker in await admin.workers(kernel)]
    show_table(rows, ["name", "host", "pid", "handlers"], as_json=as_json)


@synchronous
async def export(
    file: Annotated[Path, typer.Argument(help="The file to write.")],
    plain: Annotated[bool, typer.Option("--plain", help="Do not encrypt it, though the ledger is.")] = False,
    config: ConfigOption = None,
) -> None:
    """Write all stored data to a file. Stop the workers first."""
    async with open_kernel(config) as kernel:
        show(f"exported {await admin.export(kernel, file, plain=plain):,} keys and records to {file}")


@synchronous
async def import_(
    file: Annotated[Path, typer.Argument(help="A file that `export` wrote.")], config: ConfigOption = None
) -> None:
    """Fill an empty ledger, on SQLite, PostgreSQL or NATS, from an export."""
    async with open_kernel(config) as kernel:
        show(f"imported {await admin.restore(kernel, file):,} keys and records from {file}")


@synchronous
async def plugins_load(
    name: _Name, worker: _Workers = None, keep: _Keep = False, as_json: JsonOption = False, config: ConfigOption = None
) -> None:
    """Have running workers load a plugin that is installed or configured there."""
    await _command("load", name, worker, as_json, config, keep=keep)


@synchronous
async def plugins_reload(
    name: _Name, worker: _Workers = None, as_json: JsonOption = False, config: ConfigOption = None
) -> None:
    """Have running workers import a plugin afresh. One that cannot keeps its version."""
    await _command("reload", name, worker, as_json, config)


@synchronous
async def plugins_unload(
    name: _Name, worker: _Workers = None, keep: _Keep = False, as_json: JsonOption = False, config: ConfigOption = None
) -> None:
    """Have running workers unload a plugin."""
    await _command("unload", name, worker, as_json, config, keep=keep)


@synchronous
async def plugins_forget(name: _Name, config: ConfigOption = None) -> None:
    """Drop a plugin's kept order, so that workers which start go by their config."""
    async with open_kernel(config) as kernel:
        await admin.forget_order(kernel, name)


async def _command(
    action: Action, name: str, chosen: list[str] | None, as_json: bool, config: Path | None, *, keep: bool = False
) -> None:
    async with open_kernel(config) as kernel:
        outcomes = await admin.tell_workers(kernel, action, name, workers=chosen or (), keep=keep)
        if action == "unload":
            await _warn_of_stranded_sessions(kernel)
    if as_json:
        show([{"name": worker, "error": error} for worker, error in outcomes.items()], as_json=True)
    elif not outcomes:
        print(
            harmless(
                f"no worker is running. Those that start will {'load' if action == 'load' else 'leave out'} {name}."
            )
        )
    else:
        for worker, error in outcomes.items():
            if error:
                print(harmless(f"{worker}: {error}"), file=sys.stderr)
            else:
                print(harmless(f"{worker}: {action}ed {name}"))
    if any(outcomes.values()):
        raise typer.Exit(1)


async def _warn_of_stranded_sessions(kernel: Kernel) -> None:
    for status in await admin.find_sessions(kernel, states=["handler"], limit=10):
        warning = f'session "{status.name}" cannot go on until a worker has the handler "{status.handler}"'
        print(harmless(warning), file=sys.stderr)


@synchronous
async def triggers_forget(name: str, config: ConfigOption = None) -> None:
    """Stop routing for a trigger whose plugin has gone."""
    async with open_kernel(config) as kernel:
        await admin.forget_trigger(kernel, name)
