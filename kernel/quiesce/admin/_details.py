"""What one session is doing, and why it is not moving."""

from typing import Literal

import msgspec

from .._kernel import Kernel, core_of
from .._storage._inbox import is_cancelled
from .._storage._journal import Journal
from .._storage._runtime import Runtime
from .._storage._session import Session, read_turns
from .._storage._state import read_cell
from .._values._decoding import decode_delivery
from .._values._errors import Fenced
from .._values._json import decode
from .._values._records import ENDING, INBOX, UNDO, Entry
from ._dead_letters import with_whole_errors
from ._overview import SessionStatus, SessionWait, count_after, session_status
from ._sessions import require_session
from ._workers import handlers

_LISTED = 20


class QueuedTurn(msgspec.Struct, frozen=True):
    turn: str
    handler: str
    subject: str
    time: float


class CallStatus(msgspec.Struct, frozen=True):
    """`parent` is the id of the call that made it. `since` is when one that is "running" started."""

    id: str
    name: str
    parent: str | None
    effect: str
    state: Literal["running", "done", "failed"]
    since: float | None = None
    error: str | None = None


class PastError(msgspec.Struct, frozen=True):
    turn: str
    time: float
    error: str


class SessionDetails(msgspec.Struct):
    """All but `status`, `children` and `errors` is about the unfinished turn, and is empty if there is none.

    `waits` is what still holds it back. `wakes` is when it goes on by itself. `queued` counts the turns behind it, and
    `queue` has the first few. `calls` are those that its journal has saved, and `undos` what a failure would call.
    """

    status: SessionStatus
    waits: list[SessionWait] = []
    wakes: float | None = None
    attempts: int = 0
    queued: int = 0
    queue: list[QueuedTurn] = []
    calls: list[CallStatus] = []
    undos: list[str] = []
    children: list[SessionStatus] = []
    errors: list[PastError] = []  # of its earlier attempts, and of the session's last few turns


async def session_details(kernel: Kernel, session: str) -> SessionDetails:
    """It reads the session's journal and queue, and little of its history."""
    runtime = core_of(kernel).runtime
    await require_session(runtime, session)
    found = SessionDetails(await session_status(kernel, session))
    ended = await read_turns(runtime.ledger, session, limit=_LISTED, reverse=True)
    failed = await with_whole_errors(kernel, [turn for turn in ended[::-1] if turn.status == "failed"])
    found.errors = [PastError(turn.id, turn.time, turn.error or "") for turn in failed]
    children = ended[0].children if ended else []
    loaded = await Session(runtime, session).load()
    delivery = await loaded.next_delivery()
    if delivery:
        try:
            journal = await loaded.journal(delivery)
        except Fenced:  # the turn has just ended
            return await session_details(kernel, session)
        children = journal.children()
        await _add_queue(found, loaded)
        _add_journal(found, journal)
        await _add_waits(found, runtime, journal)
        if delivery.handler not in await handlers(kernel, running=True):
            found.waits.append(SessionWait("handler", delivery.handler, None, delivery.event.time))
    found.children = [await session_status(kernel, name) for name in dict.fromkeys(name for name, _ in children)]
    return found


async def _add_queue(found: SessionDetails, session: Session) -> None:
    ledger = session.runtime.ledger
    inbox = INBOX + session.name
    first = [decode_delivery(each.value) for each in await ledger.read(inbox, session.head.cursor, _LISTED + 1)]
    found.queue = [QueuedTurn(each.id, each.handler, each.event.subject, each.event.time) for each in first[1:]]
    found.queued = max(await count_after(ledger, inbox, session.head.cursor) - 1, 0)


def _add_journal(found: SessionDetails, journal: Journal) -> None:
    found.attempts = journal.status.attempts
    found.calls = [_call(entry) for entry in journal.entries.values() if not entry.name.endswith("()")]
    found.undos = [decode(entry.result)["tool"] for entry in journal.entries.values() if entry.name == UNDO][::-1]
    found.errors += [PastError(journal.turn, time, error) for time, error in journal.status.errors]
    ending = journal.entries.get(ENDING)
    if ending and ending.error and ending.error.code == "failed":
        found.errors.append(PastError(journal.turn, ending.time, ending.error.message))


def _call(entry: Entry) -> CallStatus:
    parent = entry.path[-1] if len(entry.path) > 1 else None
    if entry.abandoned:
        return CallStatus(entry.id, entry.name, parent, entry.effect, "failed", error="its caller gave it up")
    if not entry.done:
        return CallStatus(entry.id, entry.name, parent, entry.effect, "running", entry.time or None)
    if entry.error:
        return CallStatus(entry.id, entry.name, parent, entry.effect, "failed", error=entry.error.whole)
    return CallStatus(entry.id, entry.name, parent, entry.effect, "done")


async def _add_waits(found: SessionDetails, runtime: Runtime, journal: Journal) -> None:
    """The last record says what the turn parked on. It may have been woken since, and have saved nothing yet."""
    waits = found.status.waits
    if ENDING not in journal.entries and await is_cancelled(runtime.ledger, journal.turn):
        waits = []
    if any([wait.key and (await read_cell(runtime.ledger, wait.key)).value for wait in waits]):
        waits = []
    if not waits and found.status.state == "waiting":
        found.status.state = "busy"
    found.waits = list(waits)
    found.wakes = min((wait.until for wait in waits if wait.until is not None), default=None)
