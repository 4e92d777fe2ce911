"""What anyone may do to a session from outside: find it, send to it, and cancel its turn."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Literal

import anyio.lowlevel

from .._values import _json, _records
from .._values._decoding import decode_delivery, decode_head
from .._values._errors import Conflict
from .._values._records import CANCEL, DEAD, IDS, INBOX, SEEN, SESSION, Dead, Delivery, Head, Progress, Status
from ._at_rest import pages_of
from ._ledger import Batch, Ledger, Record, enqueue, read_page
from ._paging import Span, check_limit
from ._runtime import Runtime, derive_id
from ._session import Session, change_from_outside
from ._state import read_cell
from ._strays import foreign

# What the sender of a message waits for: that it is stored, each update of its turn, or only the turn's ending.
Awaits = Literal["receipt", "updates", "ending"]


def event_key(id: str) -> str:
    return f"event/{id}"


def message_key(session: str, scope: str | None, id: str) -> str:
    return f"message/{derive_id(session, scope, id)}"


def remember(runtime: Runtime, batch: Batch, key: str, receipt: str) -> None:
    """Note that an id has been seen, until it expires."""
    now = runtime.clock()
    batch.puts[key] = _json.dumps((receipt, now))
    batch.appends.append((IDS, _json.dumps((now, key))))


async def accept(runtime: Runtime, batch: Batch, id: str | None, receipt: str) -> tuple[str, dict[str, int] | None]:
    """Commit a batch, and return the receipt and its positions. If its id has been seen, return the first's receipt."""
    if id is None:
        return receipt, await runtime.commit(batch)
    key = SEEN + id
    remember(runtime, batch, key, receipt)
    while True:
        seen = await runtime.ledger.get(key)
        if seen.value is not None:
            first_receipt, _ = _json.decode(seen.value)
            return str(first_receipt), None
        batch.expect_keys[key] = seen.version
        with suppress(Conflict):
            return receipt, await runtime.commit(batch)


async def send(
    runtime: Runtime, name: str, delivery: Delivery, id: str | None, awaits: Awaits = "receipt"
) -> tuple[str, int | None]:
    """Returns the turn, and its place in the inbox: 0 if it was refused, or None if it had been sent before."""
    error = await refusal(runtime, name, delivery.scope)
    if error:
        batch = Batch(puts={DEAD + delivery.id: _json.dumps(Dead(name, delivery, error, runtime.clock()))})
    else:
        batch = enqueue(Batch(is_awaited=awaits != "receipt"), name, delivery)
        # A sender that awaits only the ending is told nothing until a wait or the edge has synced this too, and no
        # effect begins before a sync. But a second sender of the same id would be told that it is stored.
        batch.durable = awaits != "ending" or id is not None
    dedupe_key = id and message_key(name, delivery.scope, id)
    turn, positions = await accept(runtime, batch, dedupe_key, delivery.id)
    if positions is None:
        return turn, None
    return turn, positions.get(INBOX + name, 0)


async def refusal(runtime: Runtime, name: str, scope: str | None) -> str | None:
    """Why a session cannot take a message of some scope, if it cannot."""
    if scope is None:
        return None
    while True:
        session = await Session(runtime, name).load()
        if session.head.turns:
            if session.head.scope == scope:
                return None
            return foreign(name, scope)
        # No turn has ended, so the first message in the inbox will fix the scope.
        first = await session.next_delivery()
        if not first or first.scope == scope:
            return None
        again = await Session(runtime, name).load()
        if again.version == session.version:  # or that message may have been handled between the two reads
            return foreign(name, scope)


async def place_of(ledger: Ledger, name: str, turn: str, after: int = 0) -> int:
    """Where a turn is in an inbox, or 0."""
    while page := await read_page(ledger, INBOX + name, after):
        for record in page:
            if decode_delivery(record.value).id == turn:
                return record.position
        after = page[-1].position
    return 0


async def is_cancelled(ledger: Ledger, turn: str) -> bool:
    return (await ledger.get(CANCEL + turn)).value is not None


async def still_waiting(ledger: Ledger, status: Status, now: float) -> bool:
    delay = status.due_in(now)
    is_due = delay is not None and delay <= 0
    if is_due or not status.waiting:
        return False
    return all([(await read_cell(ledger, key)).value is None for key in status.waiting])


async def cancel_unfinished(runtime: Runtime, name: str, turn: str | None) -> bool:
    """Cancel a turn, by default the session's current one. False if it has ended."""

    async def cancel(session: Session) -> bool:
        first = await session.next_delivery()
        if first and (not turn or await place_of(runtime.ledger, name, turn, session.head.cursor)):
            await runtime.commit(_cancel(session, first.id, turn or first.id))
            return True
        if not turn and (await Session(runtime, name).load()).version != session.version:
            raise Conflict("a turn ended between the two reads")
        return False

    if not await change_from_outside(runtime, name, cancel):
        return False
    runtime.bus.publish(_records.CANCELLED, b"")
    return True


def _cancel(session: Session, current: str, turn: str) -> Batch:
    """A turn looks for its key before it begins. For one that may have begun, a record moves the fence."""
    log = SESSION + session.name
    status = session.latest.status if session.latest else Status()
    batch = Batch(
        expect_logs={log: session.version}, puts={CANCEL + turn: b"1"}, wakes=[(session.name, _records.ANY_WORKER)]
    )
    if turn == current:
        batch.appends.append((log, _json.dumps(Progress(session.head, session.since, turn, status, CANCEL + turn))))
    return batch


async def waiting_sessions(runtime: Runtime, handlers: Collection[str], most: int = 5) -> dict[str, list[str]]:
    """For each of the handlers, the first few sessions that wait in it. It reads every unfinished session."""
    found: dict[str, list[str]] = {}
    for name in await _names_under(runtime.ledger, INBOX, "", None):
        session = await Session(runtime, name).load()
        if session.latest and session.latest.status.waits:
            delivery = await session.next_delivery()
            if delivery and delivery.handler in handlers and len(found.setdefault(delivery.handler, [])) < most:
                found[delivery.handler].append(name)
        await anyio.lowlevel.checkpoint()
    return found


async def list_sessions(
    runtime: Runtime, containing: str = "", after: str = "", limit: int | None = None, scope: str | None = None
) -> list[str]:
    check_limit(limit)
    found: list[str] = []
    wanted = limit if scope is None and not containing else None  # a search may have to pass any number of names
    while len(found) != limit:
        names = await names_with_logs(runtime.ledger, after, wanted)
        for page in pages_of([name for name in names if containing in name]):
            found += await _existing(runtime, page, scope)
            if limit is not None and len(found) >= limit:
                return found[:limit]
        if len(names) != wanted:
            break
        after = names[-1]
    return found


async def _existing(runtime: Runtime, names: Sequence[str], scope: str | None) -> list[str]:
    lasts = await runtime.last_of_each([SESSION + name for name in names])
    return [name for name, last in zip(names, lasts, strict=True) if await _exists(runtime.ledger, name, last, scope)]


async def names_with_logs(ledger: Ledger, after: str = "", limit: int | None = None) -> list[str]:
    """In order. Some may be of sessions that have been removed."""
    with_log = await _names_under(ledger, SESSION, after, limit)
    with_inbox = await _names_under(ledger, INBOX, after, limit)
    return sorted({*with_log, *with_inbox})[:limit]


async def _names_under(ledger: Ledger, prefix: str, after: str, limit: int | None) -> list[str]:
    span = Span(prefix, prefix + after, limit=limit)
    if limit is None:
        logs = span.cut(await ledger.logs(prefix))
    else:
        logs = await ledger.logs_page(span)
    return [log.removeprefix(prefix) for log in logs]


async def session_exists(ledger: Ledger, name: str, scope: str | None = None) -> bool:
    return await _exists(ledger, name, await ledger.last(SESSION + name), scope)


async def _exists(ledger: Ledger, name: str, last: Record | None, scope: str | None) -> bool:
    head = decode_head(last.value).head if last else Head()
    if head.turns:
        return scope in (None, head.scope)
    first = await ledger.read(INBOX + name, head.cursor, 1)
    return bool(first) and (scope is None or scope == decode_delivery(first[0].value).scope)
