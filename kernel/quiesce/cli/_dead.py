"""`quiesce dead`."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
import typer

from .. import InvalidInput, Kernel, admin
from .._values._ages import seconds_in
from ._command import ConfigOption, JsonOption, harmless, open_kernel, show, show_table, synchronous

_Ids = Annotated[
    list[str], typer.Argument(help='Ids from `quiesce dead list`, or "all" for those that fit the filters.')
]
_Handler = Annotated[str | None, typer.Option(help="Only this handler's. It may be a pattern, such as 'shop.*'.")]
_Session = Annotated[str | None, typer.Option(help="Only this session's. It may be a pattern.")]
_Error = Annotated[str | None, typer.Option(help="Only those whose error holds this text.")]
_Older = Annotated[str | None, typer.Option(help="Only those older than this, such as 90m or 7d.", metavar="AGE")]
_Newer = Annotated[str | None, typer.Option(help="Only those newer than this.", metavar="AGE")]


def _filters(
    kernel: Kernel, handler: str | None, session: str | None, error: str | None, older: str | None, newer: str | None
) -> dict[str, Any]:
    before, since = (None if age is None else kernel.clock() - seconds_in(age) for age in (older, newer))
    given = {"handler": handler, "session": session, "error": error, "before": before, "since": since}
    empty = [name for name, value in given.items() if value == ""]
    if empty:  # such as an unset variable of the shell
        raise InvalidInput(f"--{empty[0]} is empty")
    return {name: value for name, value in given.items() if value is not None}


@synchronous
async def list_(
    handler: _Handler = None,
    session: _Session = None,
    error: _Error = None,
    older_than: _Older = None,
    newer_than: _Newer = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Show one page, in the order of the ids.")] = None,
    after: Annotated[str, typer.Option(help="The last id of the page before.", metavar="ID")] = "",
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show the turns that failed for good."""
    async with open_kernel(config) as kernel:
        filters = _filters(kernel, handler, session, error, older_than, newer_than)
        letters = await admin.dead_letters(kernel, **filters, after=after, limit=limit)
    rows = [msgspec.structs.asdict(letter) for letter in letters]
    show_table(rows, ["id", "session", "handler", "effects", "error"], as_json=as_json)


@synchronous
async def retry(
    ids: _Ids,
    fresh: Annotated[bool, typer.Option("--fresh", help="Drop the journal, and so repeat the effects.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Make the call that failed again, and no other.")] = False,
    handler: _Handler = None,
    session: _Session = None,
    error: _Error = None,
    older_than: _Older = None,
    newer_than: _Newer = None,
    config: ConfigOption = None,
) -> None:
    """Put dead letters back in their inboxes."""

    async def retry_one(letter: admin.DeadLetter) -> None:
        await admin.retry_dead_letter(kernel, letter.id, fresh=fresh, again=again)
        if letter.failed_calls and not (fresh or again):
            calls = ", ".join(f'"{name}"' for name in dict.fromkeys(letter.failed_calls))
            warning = (
                f"{letter.id}: this retry only replays the recorded failure of {calls}, unless the code has changed."
            )
            typer.echo(harmless(f"{warning} To make that call again: quiesce dead retry {letter.id} --again"), err=True)

    async with open_kernel(config) as kernel:
        await _each(
            kernel, ids, _filters(kernel, handler, session, error, older_than, newer_than), retry_one, "retried"
        )


@synchronous
async def discard(
    ids: _Ids,
    handler: _Handler = None,
    session: _Session = None,
    error: _Error = None,
    older_than: _Older = None,
    newer_than: _Newer = None,
    config: ConfigOption = None,
) -> None:
    """Delete dead letters."""
    async with open_kernel(config) as kernel:
        filters = _filters(kernel, handler, session, error, older_than, newer_than)
        await _each(kernel, ids, filters, lambda letter: admin.discard_dead_letter(kernel, letter.id), "discarded")


async def _each(
    kernel: Kernel,
    ids: list[str],
    filters: dict[str, Any],
    act: Callable[[admin.DeadLetter], Awaitable[None]],
    verb: str,
) -> None:
    if ids != ["all"]:
        if filters:
            raise InvalidInput('filters go with "all", in place of the ids')
        for id in ids:
            await act(await admin.dead_letter(kernel, id))
        return
    done = refused = 0
    for letter in await admin.dead_letters(kernel, **filters):  # oldest first, so a session's keep their order
        try:
            await act(letter)
            done += 1
        except InvalidInput as problem:
            refused += 1
            typer.echo(harmless(f"{letter.id}: {problem}"), err=True)
    show(f"{verb} {done:,}" + (f", and left {refused:,}" if refused else ""))
    raise typer.Exit(bool(refused))
