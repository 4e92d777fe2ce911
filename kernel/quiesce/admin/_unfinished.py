"""The turns of a session that have not ended."""

from typing import Any, Literal

import msgspec

from .._kernel import Kernel, core_of
from .._storage import _inbox
from .._storage._paging import check_limit
from .._storage._runtime import Runtime
from .._storage._session import Session
from .._values import _json
from .._values._decoding import decode_delivery
from .._values._errors import Fenced
from .._values._event import Event
from .._values._records import INBOX, LogEntry, Usage


class UnfinishedTurn(msgspec.Struct, frozen=True):
    """`log` is what the turn had staged when it last waited. It binds nothing: the turn may end with another."""

    id: str
    handler: str
    event: Event
    context: dict[str, Any]
    state: Literal["queued", "running", "waiting"] = "queued"
    log: list[LogEntry] = []
    children: list[tuple[str, str]] = []
    usage: list[Usage] = []  # as of its last effect or wait
    trigger: str | None = None


async def is_cancelled(kernel: Kernel, turn: str) -> bool:
    """Whether an unfinished turn has been cancelled. One that is queued keeps its place, and will not run."""
    return await _inbox.is_cancelled(core_of(kernel).runtime.ledger, _json.check_name(turn, "a turn"))


async def unfinished_turns(kernel: Kernel, session: str, *, limit: int | None = None) -> list[UnfinishedTurn]:
    """The turn in progress, then those that are queued. The first is "running" even while it needs a worker."""
    runtime = core_of(kernel).runtime
    name = _json.check_name(session, "a session")
    while True:
        try:
            return await _read(runtime, await Session(runtime, name).load(), check_limit(limit))
        except Fenced:  # a turn ended between the reads
            continue


async def _read(runtime: Runtime, session: Session, limit: int | None) -> list[UnfinishedTurn]:
    ledger = runtime.ledger
    records = await ledger.read(INBOX + session.name, session.head.cursor, limit)
    inbox = [decode_delivery(record.value) for record in records]
    if not inbox:
        return []
    scope = session.head.scope_for(inbox[0].scope)
    turns = [
        UnfinishedTurn(each.id, each.handler, each.event, each.context, trigger=each.trigger)
        for each in inbox
        if each.scope in (None, scope)
    ]
    if turns and turns[0].id == inbox[0].id:
        journal = await session.journal(inbox[0])
        parked = await _inbox.still_waiting(ledger, journal.status, runtime.clock())
        turns[0] = msgspec.structs.replace(
            turns[0],
            state="waiting" if parked and not await _inbox.is_cancelled(ledger, journal.turn) else "running",
            log=[_json.decode(entry, LogEntry) for entry in journal.log],
            children=journal.children(),
            usage=journal.usage,
        )
    return turns
