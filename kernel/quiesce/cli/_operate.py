"""The commands emit and cancel. They load no plugin."""

from typing import Annotated

import typer

from .. import Committed, InvalidInput
from .._values._event import check_subject
from ._command import ConfigOption, JsonOption, open_kernel, parse_json, read_json, read_text, show, synchronous


@synchronous
async def emit(
    subject: Annotated[str, typer.Argument(help="Such as github.issues.opened.")],
    data: Annotated[str | None, typer.Argument(help='JSON, "@FILE", or "-" for standard input.')] = None,
    id: Annotated[str | None, typer.Option(help="A repeated id is ignored. With --lines, line N gets ID:N.")] = None,
    lines: Annotated[bool, typer.Option("--lines", help="Read one DATA a line from standard input.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for a trigger's reply, and print it.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Store an event durably, and print its id. No worker need be running."""
    check_subject(subject)
    if lines and data not in (None, "-"):
        raise InvalidInput("--lines reads standard input, so it takes no DATA")
    if wait and (lines or id):
        raise InvalidInput("--wait goes with neither --lines nor --id")
    if lines:  # all are read first, so that a bad line stores none
        numbered = [(number, line) for number, line in enumerate(read_text("-").split("\n"), 1) if line.strip()]
        events = [(parse_json(line, f"line {number}"), id and f"{id}:{number}") for number, line in numbered]
    else:
        events = [(None if data is None else read_json(data, "DATA"), id)]
    async with open_kernel(config) as kernel:
        if wait:
            show(ending := await kernel.ask(subject, events[0][0]), as_json=True)
            raise typer.Exit(not isinstance(ending, Committed))
        for value, name in events:
            stored = await kernel.emit(subject, value, id=name)
            show({"id": stored} if as_json else stored)


@synchronous
async def cancel(session: str, config: ConfigOption = None) -> None:
    """Cancel a session's current turn, and the turns that it started."""
    async with open_kernel(config) as kernel:
        if not await kernel.cancel(session):
            raise InvalidInput(f'session "{session}" has no unfinished turn')
