"""`quiesce call`."""

from typing import Annotated

import typer

from quiesce import InvalidInput, suggest
from quiesce.cli import ConfigOption, JsonOption, ScopeOption, SessionOption, open_kernel, read_json, show, synchronous
from quiesce.contracts.names import CALL
from quiesce.shared.terminal import follow_turn


@synchronous
async def call(
    tool: Annotated[str, typer.Argument(help="The tool's name.")],
    args: Annotated[str, typer.Argument(help='A JSON object, "@FILE", or "-" for standard input.')] = "{}",
    session: SessionOption = None,
    scope: ScopeOption = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Make one tool call as a turn of its own, and print its result."""
    arguments = read_json(args, "ARGS")
    if not isinstance(arguments, dict):
        raise InvalidInput("""ARGS must be a JSON object, such as '{"a": 1}'""")
    async with open_kernel(config, role="caller") as kernel:
        if not any(tool in (name, found.meta.get("name")) for name, found in kernel.mounts.tools.items()):
            raise InvalidInput(f'no tool "{tool}" is mounted.{suggest(tool, kernel.mounts.tools)}')
        if CALL not in kernel.mounts.handlers:
            raise InvalidInput('this command needs the plugin "call", which is disabled')
        ending = await follow_turn(kernel, CALL, {"tool": tool, "args": arguments}, session=session, scope=scope)
    show(ending.result, as_json=as_json)
