"""Answers about the ledger, for whoever watches it."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import anyio
import msgspec

from .._kernel import Kernel, core_of
from .._storage._at_rest import last_edges, pages_of
from .._storage._ledger import Ledger, read_page
from .._storage._many import read_many
from .._storage._strays import without_stray
from .._values import _json
from .._values._decoding import decode_delivery, decode_session
from .._values._event import Event
from .._values._records import INBOX, SESSION, Edge, Head, Progress, Status, TurnRecord, Wait


class SessionWait(msgspec.Struct, frozen=True):
    """`kind` is "key", "time", "retry", "calm", "handler", "undo", or a plugin's, such as "limit" or "approval"."""

    kind: str
    about: str
    key: str | None = None
    since: float | None = None
    until: float | None = None


class SessionStatus(msgspec.Struct):
    """`state` is how the last turn ended, unless one is unfinished: then `turn` and `event` are that one's."""

    name: str
    scope: str | None
    turns: int
    version: int
    state: Literal["empty", "busy", "waiting", "committed", "failed", "cancelled"] = "empty"
    handler: str | None = None
    time: float | None = None
    turn: str | None = None
    event: Event | None = None
    waits: list[SessionWait] = []  # as of the turn's last record


async def session_status(kernel: Kernel, session: str) -> SessionStatus:
    """Where a session stands, without reading its log."""
    runtime = core_of(kernel).runtime
    name = _json.check_name(session, "a session")
    last = await runtime.ledger.last(SESSION + name)
    record = decode_session(last.value) if last else None
    head = record.head if record else Head()
    found = SessionStatus(name, head.scope, head.turns, last.position if last else 0)
    queued = await runtime.ledger.read(INBOX + name, head.cursor, 1)
    if queued:
        delivery = decode_delivery(queued[0].value)
        found.waits = _waits(record.status) if isinstance(record, Progress) else []
        found.state = "waiting" if any(wait.kind not in ("retry", "calm") for wait in found.waits) else "busy"
        found.scope = head.scope_for(delivery.scope)
        found.handler = delivery.handler
        found.time = delivery.event.time
        found.turn = delivery.id
        found.event = delivery.event
        return found
    if isinstance(record, Progress) and head.turns:  # it only passed over a message
        before = await runtime.ledger.read(SESSION + name, record.since - 1, 1)
        record = decode_session(before[0].value) if before else None
    if isinstance(record, Edge):
        found.state = record.turn.status
        found.handler = record.turn.handler
        found.time = record.turn.time
    return found


async def glance(kernel: Kernel, sessions: Sequence[str]) -> list[tuple[SessionStatus, TurnRecord | None]]:
    """The status of each session and, if it is at rest, its last turn. It costs far less than asking for each."""
    runtime = core_of(kernel).runtime
    found: list[tuple[SessionStatus, TurnRecord | None]] = []
    for page in pages_of([_json.check_name(name, "a session") for name in sessions]):
        edges = await last_edges(runtime, page)
        others = await read_many(partial(session_status, kernel), [name for name in page if name not in edges])
        unfinished = {status.name: status for status in others}
        for name in page:
            if name in edges:
                found.append((_status_at_rest(name, edges[name]), without_stray(edges[name].turn)))
            else:
                found.append((unfinished[name], None))
    return found


def _status_at_rest(name: str, edge: Edge) -> SessionStatus:
    turn = edge.turn
    return SessionStatus(name, edge.head.scope, edge.head.turns, turn.position, turn.status, turn.handler, turn.time)


def _waits(status: Status) -> list[SessionWait]:
    if status.calm_at is not None:
        deaths = f"workers have died on it {status.takeovers} times"
        return [SessionWait("calm", deaths, since=status.died_at, until=status.calm_at)]
    if status.waits:
        return [_shown(wait) for wait in status.waits]
    if status.waiting or status.resume_at is None:  # a record of format 1 may hold only the keys
        return [SessionWait("key", "", key, until=status.resume_at) for key in status.waiting]
    last_error = status.errors[-1][1] if status.errors else ""
    return [SessionWait("retry", last_error, since=status.noted_at, until=status.resume_at)]


def _shown(wait: Wait) -> SessionWait:
    until = None if wait.held else wait.until  # a held turn's time is only when it will look again
    return SessionWait(wait.kind, wait.about, wait.key or None, wait.since, until)


async def count_after(ledger: Ledger, log: str, after: int) -> int:
    total = 0
    while page := await read_page(ledger, log, after):
        total += len(page)
        after = page[-1].position
        await anyio.sleep(0)
    return total


def conflicts(kernel: Kernel) -> int:
    """How many attempts this kernel has run again because what they read had changed."""
    return core_of(kernel).runtime.conflicts
