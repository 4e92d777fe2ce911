"""`quiesce sessions` and `quiesce erase`."""

import sys
from datetime import UTC, datetime
from typing import Annotated

import typer

from quiesce import Committed, InvalidInput, Waiting, admin
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show, show_table, synchronous
from quiesce.contracts.names import COMPACT

sessions = typer.Typer(help="List, fork, compact or delete sessions.", no_args_is_help=True, rich_markup_mode=None)


@sessions.command("list")
@synchronous
async def list_sessions(
    scope: Annotated[str | None, typer.Option(help="Only this scope's.")] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show where each session stands."""
    async with open_kernel(config) as kernel:
        found = [await admin.session_status(kernel, name) for name in await kernel.sessions()]
    rows = [
        {
            "name": each.name,
            "scope": each.scope,
            "turns": each.turns,
            "handler": each.handler,
            "state": each.state,
            "time": each.time and datetime.fromtimestamp(each.time, UTC).isoformat(timespec="seconds"),
        }
        for each in found
        if scope in (None, each.scope)
    ]
    show_table(rows, ["name", "scope", "turns", "handler", "state", "time"], as_json=as_json)


@sessions.command()
@synchronous
async def fork(
    session: str,
    new: str,
    turn: Annotated[int | None, typer.Option(help="The last turn to copy. By default, all.")] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Start a new session from a copy of another's history."""
    async with open_kernel(config) as kernel:
        turns = await admin.fork_session(kernel, session, new, turn=turn)
    show({"session": new, "turns": turns} if as_json else f'"{new}" goes on from turn {turns} of "{session}"')


@sessions.command()
@synchronous
async def compact(session: str, as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Summarise all but the last messages of a session. Its log stays whole."""
    async with open_kernel(config, role="caller") as kernel:
        if COMPACT not in kernel.mounts.handlers:
            raise InvalidInput('compacting needs the plugins "agent" and "compaction": see `quiesce plugins`')
        if not await kernel.history(session):
            raise InvalidInput(f'session "{session}" has no finished turn')
        ending = await kernel.run(COMPACT, session=session)
    if not isinstance(ending, Committed):
        show("the session is waiting, and is compacted after that" if isinstance(ending, Waiting) else ending.error)
        raise typer.Exit(1)
    show(ending.result if as_json else "{before} messages are now {after}".format(**ending.result))


@sessions.command()
@synchronous
async def delete(session: str, config: ConfigOption = None) -> None:
    """Remove a session's log, inbox, journal, dead letters and recordings, and stop its turn."""
    async with open_kernel(config) as kernel:
        await admin.delete_session(kernel, session)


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
