"""The commands that change something: emit, cancel, state set and state delete. They load no plugin."""

from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any

import typer

from .. import Committed, InvalidInput
from .._values import _json
from .._values._event import check_subject
from ._command import ConfigOption, JsonOption, open_kernel, show, synchronous
from ._input import parse_json, read_json, read_lines

_IN_MEMORY = 8 << 20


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
    with ExitStack() as stack:
        if lines:
            events = _checked_lines(stack.enter_context(SpooledTemporaryFile(_IN_MEMORY)), id)
        else:
            events = iter([(None if data is None else read_json(data, "DATA"), id)])
        async with open_kernel(config) as kernel:
            for value, name in events:
                if wait:
                    ending = await kernel.ask(subject, value)
                    show(ending, as_json=True)
                    raise typer.Exit(not isinstance(ending, Committed))
                stored = await kernel.emit(subject, value, id=name)
                show({"id": stored} if as_json else stored)


def _checked_lines(spool: IO[bytes], id: str | None) -> Iterator[tuple[Any, str | None]]:
    """Each line's data and id. All are checked first, so that a bad line stores none, and they wait in the spool."""
    for number, line in enumerate(read_lines(), 1):
        if line.strip():
            event = parse_json(line, f"line {number}"), id and f"{id}:{number}"
            try:
                spool.write(_json.dumps(event) + b"\n")
            except OSError as error:
                raise InvalidInput(f"cannot keep line {number} in a temporary file: {error.strerror}") from None
    spool.seek(0)
    return map(_json.decode, spool)


@synchronous
async def cancel(session: str, config: ConfigOption = None) -> None:
    """Cancel a session's current turn, and the turns that it started."""
    async with open_kernel(config) as kernel:
        if not await kernel.cancel(session):
            raise InvalidInput(f'session "{session}" has no unfinished turn')


@synchronous
async def state_set(
    key: str,
    value: Annotated[str, typer.Argument(help='JSON, "@FILE", or "-" for standard input.')],
    if_unset: Annotated[bool, typer.Option("--if-unset", help="Leave a value that is there, and exit 1.")] = False,
    config: ConfigOption = None,
) -> None:
    """Set a key, and wake the turns that wait for it."""
    data = read_json(value, "VALUE")
    async with open_kernel(config) as kernel:
        if not await kernel.put(key, data, replace=not if_unset):
            typer.echo(f'"{key}" is set already', err=True)
            raise typer.Exit(1)


@synchronous
async def state_delete(key: str, config: ConfigOption = None) -> None:
    """Delete a key."""
    async with open_kernel(config) as kernel:
        await kernel.delete(key)
