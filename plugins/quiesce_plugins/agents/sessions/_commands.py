"""`quiesce sessions` and `quiesce erase`."""

import sys
from typing import Annotated

import msgspec
import typer

from quiesce import Committed, InvalidInput, Waiting, admin, suggest
from quiesce.cli import ConfigOption, JsonOption, harmless, open_kernel, show, show_table, synchronous
from quiesce.contracts.names import COMPACT
from quiesce.lowlevel import seconds_in

from ._describe import awaited, describe, stamp
from ._fork import fork

sessions = typer.Typer(
    help="List, show, fork, compact or delete sessions.", no_args_is_help=True, rich_markup_mode=None
)
_STATES = ("busy", "waiting", "committed", "failed", "cancelled")
_WAITS = ("key", "time", "limit", "approval", "child", "children", "retry", "calm", "undo", "review", "handler")


@sessions.command("list")
@synchronous
async def list_sessions(
    scope: Annotated[str | None, typer.Option(help="Only this scope's.")] = None,
    state: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(_STATES)}; or a wait: {', '.join(_WAITS)}. Repeatable.")
    ] = None,
    handler: Annotated[str | None, typer.Option(help="Only this handler's. It may be a pattern.")] = None,
    older_than: Annotated[str | None, typer.Option(help="Such as 90m or 7d.", metavar="AGE")] = None,
    newer_than: Annotated[str | None, typer.Option(metavar="AGE")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Show one page.")] = None,
    after: Annotated[str, typer.Option(help="The last name of the page before.", metavar="NAME")] = "",
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show where each session stands."""
    for unknown in {*(state or ())} - {*_STATES, *_WAITS}:
        hint = suggest(unknown, [*_STATES, *_WAITS]) or f" Use one of: {', '.join([*_STATES, *_WAITS])}."
        raise InvalidInput(f'there is no state "{unknown}".{hint}')
    async with open_kernel(config) as kernel:
        before, since = (None if age is None else kernel.clock() - seconds_in(age) for age in (older_than, newer_than))
        found = await admin.find_sessions(
            kernel,
            states=state or (),
            handler=handler,
            scope=scope,
            before=before,
            since=since,
            after=after,
            limit=limit,
        )
    rows = [
        {
            "name": each.name,
            "scope": each.scope,
            "turns": each.turns,
            "handler": each.handler,
            "state": each.state,
            "time": stamp(each.time),
            "waits": each.waits if as_json else [*map(awaited, each.waits[:3])],
        }
        for each in found
    ]
    waits = ["waits"] if any(each.waits for each in found) else []
    show_table(rows, ["name", "scope", "turns", "handler", "state", "time", *waits], as_json=as_json)


@sessions.command("show")
@synchronous
async def show_session(session: str, as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show what a session runs or waits for, its queue, its children, its calls so far and its errors."""
    async with open_kernel(config) as kernel:
        details = await admin.session_details(kernel, session)
        now = kernel.clock()
    if not as_json:
        return print(harmless("\n".join(describe(details, now))))
    fields = msgspec.structs.asdict(details)
    show(msgspec.structs.asdict(fields.pop("status")) | fields, as_json=True)


sessions.command()(fork)


@sessions.command()
@synchronous
async def compact(session: str, as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Summarise all but the last messages of a session. Its log stays whole."""
    async with open_kernel(config, role="caller") as kernel:
        if COMPACT not in kernel.mounts.handlers:
            raise InvalidInput('compacting needs the plugins "agent" and "compaction": see `quiesce plugins`')
        if not await kernel.history(session):
            raise InvalidInput(f'session "{session}" has no finished turn')
        ending = await kernel.run(COMPACT, session=session, through_waits=True)
    if not isinstance(ending, Committed):
        show("the session is waiting, and is compacted after that" if isinstance(ending, Waiting) else ending.error)
        raise typer.Exit(1)
    show(ending.result if as_json else "{before} messages are now {after}".format(**ending.result))


@sessions.command()
@synchronous
async def delete(
    session: str,
    undo: Annotated[bool, typer.Option(help="Wait for the undo calls of its unfinished turns.")] = True,
    config: ConfigOption = None,
) -> None:
    """Stop all that a session has started, and remove it with its children, dead letters and recordings."""
    async with open_kernel(config) as kernel:
        await admin.delete_session(kernel, session, undo=undo)


@synchronous
async def erase(scope: str, as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Remove all that belongs to one scope, for good."""
    async with open_kernel(config) as kernel:
        erased = await admin.erase(kernel, scope)
    if as_json:
        return show(erased, as_json=True)
    show(
        f"erased {erased.sessions} sessions, {erased.events} events, {erased.dead_letters} dead letters"
        f" and {erased.keys} keys"
    )
    for name in erased.kept_sessions:
        print(f"kept the session {name!r}, which is not the scope's but holds one of its events", file=sys.stderr)
    for key in erased.kept_keys:
        print(f"kept the key {key!r}, which the scope wrote outside its own collections", file=sys.stderr)
