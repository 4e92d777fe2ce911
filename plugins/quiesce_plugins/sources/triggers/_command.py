"""`quiesce triggers test`."""

from typing import Annotated

import typer

from quiesce import Committed, Event, InvalidInput
from quiesce.cli import ConfigOption, JsonOption, open_kernel, read_json, show_table, synchronous

from ._gate import EXPLAIN


@synchronous
async def test(
    subject: str,
    data: Annotated[str, typer.Argument(help='JSON, "@FILE", or "-" for standard input.')] = "null",
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show which triggers an event would fire, and why. Nothing fires, but the model does judge any rules."""
    event = Event(subject, read_json(data, "DATA"))
    async with open_kernel(config, role="caller") as kernel:
        if EXPLAIN not in kernel.mounts.handlers:
            raise InvalidInput('this command needs the plugin "triggers", which is not active')
        ending = await kernel.run(EXPLAIN, event)
    if not isinstance(ending, Committed):
        raise typer.Exit(1)
    show_table(ending.result, ["name", "fires", "session", "why"], as_json=as_json)
