"""`quiesce prune`."""

from typing import Annotated

import typer

from quiesce import InvalidInput
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show, synchronous

from ._sweep import Retention


@synchronous
async def prune(
    vacuum: Annotated[bool, typer.Option("--vacuum", help="Rewrite a SQLite file, however long writers wait.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Remove now what [retention] says is too old, and give free space back to the disk."""
    async with open_kernel(config, role="inspector") as kernel:
        found = kernel.mounts.services(Retention)
        if not found:
            errors = [each.error for each in kernel.plugins if each.name == "data-retention" and each.error]
            raise InvalidInput(errors[0] if errors else 'this command needs the plugin "data-retention"')
        removed = await found["retention"].sweep(thorough=vacuum)
    if as_json:
        return show(removed, as_json=True)
    nothing = (
        "nothing is old enough" if found["retention"].ages else "nothing is removed: the config has no [retention]"
    )
    show("\n".join(f"{kind}: {count:,}" for kind, count in removed.items()) or nothing)
