"""`quiesce triggers test` and `list`."""

from typing import Annotated, Any

import msgspec
import typer

from quiesce import Committed, Event, InvalidInput, admin
from quiesce.cli import ConfigOption, JsonOption, open_kernel, read_json, show_table, synchronous
from quiesce.contracts.agent import FILTERED_OPTION
from quiesce.contracts.names import agent_handler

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
        ending = await kernel.run(EXPLAIN, event, through_waits=True)
    if not isinstance(ending, Committed):
        raise typer.Exit(1)
    show_table(ending.result, ["name", "fires", "session", "why"], as_json=as_json)


@synchronous
async def list_(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show the triggers of this config, and those that other workers have recorded."""
    async with open_kernel(config, role="inspector") as kernel:
        recorded = {trigger.name: trigger for trigger in await admin.triggers(kernel)}
        triggers = recorded | dict(kernel.mounts.triggers)
    rows: list[dict[str, Any]] = [
        msgspec.structs.asdict(trigger) | {"recorded": name in recorded} for name, trigger in triggers.items()
    ]
    for row in rows:  # a filtered trigger is mounted as its gate, which carries what the config said
        entry = row["options"].get(FILTERED_OPTION)
        if entry:
            row |= {"session": None, "handler": agent_handler(entry.get("agent", "default")), **entry, "options": {}}
    filters = [name for name in ("when", "cooldown", "rule", "debounce", "batch") if any(name in row for row in rows)]
    show_table(rows, ["name", "subject", "handler", "session", "recorded", *filters], as_json=as_json)
