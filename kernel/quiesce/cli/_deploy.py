"""`quiesce deploy check`."""

import fnmatch
from collections import Counter
from typing import Annotated

import msgspec
import typer

from .. import InvalidInput, PluginError, admin, suggest
from ._command import ConfigOption, JsonOption, open_kernel, show, show_table, synchronous

_HARMLESS = ("follows", "unknown")


@synchronous
async def check(
    handler: Annotated[
        list[str] | None, typer.Option(help="Only this handler's turns. It may be a pattern. Repeat it for more.")
    ] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Replay every unfinished turn against the code here, with no effect. Exits 1 if any would not go on."""
    async with open_kernel(config, role="inspector") as kernel:
        for plugin in kernel.plugins:
            if plugin.error and not plugin.source.startswith("quiesce_plugins."):
                raise PluginError(f'plugin "{plugin.name}" failed to load: {plugin.error}')
        found = await admin.rehearse(kernel, handlers=handler or ())
        for pattern in handler or ():  # a slip here would let every deploy pass
            if not fnmatch.filter([*kernel.mounts.handlers, *(each.handler for each in found)], pattern):
                raise InvalidInput(f'--handler "{pattern}" fits no handler.{suggest(pattern, kernel.mounts.handlers)}')
    rows = [msgspec.structs.asdict(each) for each in found if each.verdict != "follows"]
    if as_json:
        show({"checked": len(found), "turns": rows}, as_json=True)
    else:
        show_table(rows, ["session", "handler", "verdict", "detail"])
        counts = "".join(
            f", {verdict}: {count:,}" for verdict, count in Counter(each.verdict for each in found).items()
        )
        show(f"unfinished turns: {len(found):,}{counts}")
    raise typer.Exit(any(each.verdict not in _HARMLESS for each in found))
