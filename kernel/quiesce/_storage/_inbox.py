"""What anyone may do to a session from outside: find it, send to it, and cancel its turn."""

from .._values import _json
from .._values._decoding import decode_delivery, decode_head
from .._values._errors import Conflict
from .._values._records import ANY_WORKER, CANCEL, CANCELLED, IDS, INBOX, SEEN, SESSION, Head, Status
from ._ledger import Batch, Ledger
from ._runtime import Runtime
from ._session import Session, read_turns
from ._state import read_cell


async def accept(runtime: Runtime, batch: Batch, id: str | None, receipt: str) -> str | None:
    """Commit a batch, unless its id has been seen. Returns None, or else the receipt that the first one left."""
    if id is None:
        await runtime.commit(batch)
        return None
    key, now = SEEN + id, runtime.clock()
    batch.puts[key] = _json.dumps((receipt, now))
    batch.appends.append((IDS, _json.dumps((now, key))))
    while (seen := await runtime.ledger.get(key)).value is None:
        batch.expect_keys[key] = seen.version
        try:
            await runtime.commit(batch)
            return None
        except Conflict:
            continue
    return str(_json.decode(seen.value)[0])


async def is_cancelled(ledger: Ledger, turn: str) -> bool:
    return (await ledger.get(CANCEL + turn)).value is not None


async def still_waiting(ledger: Ledger, status: Status, now: float) -> bool:
    if not status.waiting or (status.resume_at is not None and status.resume_at <= now):
        return False
    return all([(await read_cell(ledger, key)).value is None for key in status.waiting])


async def cancel_turn(runtime: Runtime, name: str, turn: str | None) -> bool:
    """Cancel a turn, by default the session's current one. Of a turn that has ended, cancel the descendants."""
    while True:
        session = await Session(runtime, name).load()
        inbox = await runtime.ledger.read(INBOX + name, session.head.cursor, None if turn else 1)
        found = [id for record in inbox if (id := decode_delivery(record.value).id) == (turn or id)]
        if not found and (turn or (await Session(runtime, name).load()).version == session.version):
            break
        try:
            if found:
                guard = {SESSION + name: session.version}
                await runtime.commit(Batch({}, guard, {CANCEL + found[0]: b"1"}, wakes=[(name, ANY_WORKER)]))
                runtime.bus.publish(CANCELLED, b"")
                return True
        except Conflict:
            continue
    ended = [record for record in await read_turns(runtime.ledger, name) if record.id == turn] if turn else []
    return any([await cancel_turn(runtime, *child) for record in ended for child in record.children])


async def list_sessions(ledger: Ledger, containing: str = "", after: str = "", limit: int | None = None) -> list[str]:
    logs = [*await ledger.logs(SESSION), *await ledger.logs(INBOX)]
    found: list[str] = []
    for name in sorted({log.partition("/")[2] for log in logs}):
        if len(found) == limit:
            break
        if name > after and containing in name and await session_exists(ledger, name):
            found.append(name)
    return found


async def session_exists(ledger: Ledger, name: str) -> bool:
    last = await ledger.last(SESSION + name)
    head = decode_head(last.value).head if last else Head()
    return bool(head.turns or await ledger.read(INBOX + name, head.cursor, 1))
