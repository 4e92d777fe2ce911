"""What anyone may do to a session from outside: send to it, cancel its turn, and retry its dead letters."""

import msgspec

from . import _json
from ._errors import Conflict, InvalidInput
from ._event import Event
from ._ledger import Batch, Ledger
from ._records import (
    ANY_WORKER,
    CANCEL,
    CANCELLED,
    DEAD,
    IDS,
    INBOX,
    SEEN,
    SESSION,
    Dead,
    Delivery,
    Status,
    decode_delivery,
)
from ._router import deliver, read_triggers
from ._runtime import Runtime
from ._session import Session, read_turns
from ._state import read_cell


class DeadLetter(msgspec.Struct, frozen=True):
    """A turn that failed for good. `session` is None if its trigger could not name one."""

    id: str
    session: str | None
    handler: str
    trigger: str | None
    event: Event
    error: str
    time: float
    effects: list[str]  # those that it started; a retry does not repeat them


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


async def dead_letters(ledger: Ledger) -> list[DeadLetter]:
    letters = []
    for _, stored in await ledger.scan(DEAD):
        dead: Dead = _json.decode(stored.value or b"", Dead)
        turn, effects = dead.delivery, [entry.name for entry in dead.delivery.journal if entry.effect != "none"]
        letters.append(
            DeadLetter(turn.id, dead.session, turn.handler, turn.trigger, turn.event, dead.error, dead.time, effects)
        )
    return sorted(letters, key=lambda letter: letter.time)


async def settle_dead_letter(runtime: Runtime, id: str, *, retry: bool, fresh: bool = False) -> None:
    """Remove a dead letter, and perhaps put it back at the end of its inbox."""
    while (stored := await runtime.ledger.get(DEAD + _json.check_name(id, "an id"))).value is not None:
        batch = Batch(expect_keys={DEAD + id: stored.version}, puts={DEAD + id: None, CANCEL + id: None})
        if retry:
            await _requeue(runtime, batch, _json.decode(stored.value, Dead), fresh)
        try:
            await runtime.commit(batch)
            return
        except Conflict:
            continue
    raise InvalidInput(f'there is no dead letter "{id}"')


async def _requeue(runtime: Runtime, batch: Batch, dead: Dead, fresh: bool) -> None:
    delivery: Delivery = dead.delivery
    # What no effect rests on runs again, or mending the cause would change nothing.
    delivery.journal = [entry for entry in delivery.journal if entry.binding or entry.effect != "none"]
    if fresh:
        delivery.id, delivery.journal = runtime.new_id(), []
    recorded = (await read_triggers(runtime.ledger))[0].get(delivery.trigger or "")
    if dead.session is not None:
        delivery.options = recorded.trigger.options if recorded else delivery.options  # they may have been mended
        batch.appends.append((INBOX + dead.session, _json.dumps(delivery)))
        batch.wakes.append((dead.session, delivery.handler))
    elif recorded:
        deliver(batch, recorded.trigger, delivery.event, delivery.id)
    else:
        raise InvalidInput(f'the trigger "{delivery.trigger}" of this dead letter no longer exists')
