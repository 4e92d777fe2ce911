"""The commands for backups, and for the turns that a restore has held."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from .. import InvalidInput, Kernel, admin
from ._command import ConfigOption, JsonOption, harmless, open_kernel, show, show_table, synchronous

_Sessions = Annotated[list[str] | None, typer.Argument(help="The sessions.")]
_All = Annotated[bool, typer.Option("--all", help="Every session that is held.")]


@synchronous
async def backup(file: Annotated[Path, typer.Argument(help="The file to write.")], config: ConfigOption = None) -> None:
    """Write all stored data to a file, as it was at one moment. Workers go on."""
    async with open_kernel(config) as kernel:
        show(f"backed up {await admin.backup(kernel, file):,} keys and records to {file}")


@synchronous
async def restore(
    file: Annotated[Path, typer.Argument(help="A file that `backup` wrote.")],
    hold: Annotated[bool, typer.Option("--hold", help="Run no unfinished turn until it is released.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Fill an empty ledger from a backup, and say which turns could repeat an effect."""
    async with open_kernel(config) as kernel:
        restored = await admin.restore_backup(kernel, file, hold=hold)
    if as_json:
        show(restored, as_json=True)
        return
    taken = "" if restored.taken is None else f", as of {datetime.fromtimestamp(restored.taken, UTC):%F %T} UTC"
    show(f"restored {restored.count:,} keys and records from {file}{taken}")
    show("Sources and schedules have gone back to their positions of then, so what they did since can happen again.")
    if not restored.sessions:
        return
    show('These turns had not ended. Any effect of theirs that is not under "done" may have happened since:')
    _show_sessions(restored.sessions)
    if hold:
        show("Go on with `quiesce held release` or `quiesce held cancel`.")
    else:
        show("They resume when a worker starts. To review them first, restore into a new ledger with --hold.")


def _show_sessions(sessions: list[admin.RestoredSession]) -> None:
    rows = [msgspec.structs.asdict(session) | {"turns": len(session.turns)} for session in sessions]
    show_table(rows, ["name", "handler", "turns", "done", "begun", "held"], as_json=False)


@synchronous
async def held_list(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show the sessions that a restore has held, and the effects that their journals have."""
    async with open_kernel(config) as kernel:
        sessions = await admin.held_sessions(kernel)
    if as_json:
        show(sessions, as_json=True)
    else:
        _show_sessions(sessions)


@synchronous
async def held_release(sessions: _Sessions = None, every: _All = False, config: ConfigOption = None) -> None:
    """Let held sessions run."""
    await _each(admin.release_held, "released", sessions or [], every, config)


@synchronous
async def held_cancel(sessions: _Sessions = None, every: _All = False, config: ConfigOption = None) -> None:
    """Cancel the turns that held sessions had in the backup."""
    await _each(admin.cancel_held, "cancelled", sessions or [], every, config)


async def _each(
    act: Callable[[Kernel, str], Awaitable[None]], done: str, names: list[str], every: bool, config: Path | None
) -> None:
    if bool(names) == every:
        raise InvalidInput("name some sessions, or give --all")
    async with open_kernel(config) as kernel:
        if every:
            names = [session.name for session in await admin.held_sessions(kernel)]
        for name in names:
            try:
                await act(kernel, name)
            except InvalidInput:
                if not every:  # or else it has gone with its parent's cancel
                    raise
            else:
                print(harmless(f"{done} {name}"))
