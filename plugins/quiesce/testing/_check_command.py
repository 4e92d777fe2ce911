"""`quiesce check`."""

import logging
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated

import typer

from quiesce import Event, check_subject
from quiesce.cli import ConfigOption, JsonOption, open_kernel, read_json, show_table, synchronous


@synchronous
async def check(
    plugin: Annotated[str, typer.Argument(help="A file, a package's folder, a module, or an installed plugin.")],
    event: Annotated[list[str] | None, typer.Option(help="SUBJECT=DATA, to try its triggers with. Repeatable.")] = None,
    elsewhere: Annotated[
        list[str] | None, typer.Option(help="A tool or a handler that only other workers have. Takes *. Repeatable.")
    ] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Check a plugin with no test code. It runs no tool that has an effect. Exits 1 on a problem."""
    from ._offline_checkup import check_offline  # the list of commands is printed without it

    given = [each.partition("=") for each in event or ()]
    events = [
        Event(check_subject(subject), read_json(data or "null", "DATA"), "event", 1e9) for subject, _, data in given
    ]
    project = sorted(Path(plugin).glob("src/*/__init__.py"))  # as `new plugin` lays it out
    installed = entry_points(group="quiesce")
    logging.getLogger("quiesce").setLevel(logging.ERROR)
    target = plugin
    if plugin in installed.names:
        target = installed[plugin].module
    elif project:
        target = str(project[0].parent)
    findings = await check_offline(open_kernel(config).config, target, events, elsewhere or ())
    show_table([finding._asdict() for finding in findings], ["check", "status", "detail"], as_json=as_json)
    raise typer.Exit(any(finding.status == "problem" for finding in findings))
