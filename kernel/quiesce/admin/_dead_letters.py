"""Listing, retrying and discarding the turns that failed for good."""

import msgspec

from .._kernel import Kernel, core_of
from .._storage._ledger import Batch, Ledger
from .._storage._runtime import Runtime
from .._triggers._bridge import PUBLISH, letter_of
from .._triggers._registry import read_triggers
from .._triggers._router import deliver
from .._values import _json
from .._values._decoding import UNREADABLE, stand_in_event
from .._values._errors import Conflict, InvalidInput
from .._values._event import Event
from .._values._records import CANCEL, DEAD, INBOX, Dead, Delivery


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


def _decode_dead(key: str, record: bytes) -> Dead:
    try:
        dead: Dead = _json.decode(record, Dead)
    except InvalidInput:
        dead = Dead(None, Delivery(key.removeprefix(DEAD), stand_in_event(record), ""), UNREADABLE, 0.0)
    return dead


async def read_dead(ledger: Ledger) -> list[tuple[str, Dead]]:
    return [(key, _decode_dead(key, stored.value or b"")) for key, stored in await ledger.scan(DEAD)]


async def dead_letters(kernel: Kernel) -> list[DeadLetter]:
    """Oldest first."""
    letters = []
    for _, dead in await read_dead(core_of(kernel).runtime.ledger):
        turn, effects = dead.delivery, [entry.name for entry in dead.delivery.journal if entry.effect != "none"]
        letters.append(
            DeadLetter(turn.id, dead.session, turn.handler, turn.trigger, turn.event, dead.error, dead.time, effects)
        )
    return sorted(letters, key=lambda letter: letter.time)


async def retry_dead_letter(kernel: Kernel, id: str, *, fresh: bool = False) -> None:
    """Run a dead letter again from its journal. With `fresh` it starts over, and so repeats its effects."""
    await _remove(core_of(kernel).runtime, id, retry=True, fresh=fresh)


async def discard_dead_letter(kernel: Kernel, id: str) -> None:
    await _remove(core_of(kernel).runtime, id, retry=False)


async def _remove(runtime: Runtime, id: str, *, retry: bool, fresh: bool = False) -> None:
    """Remove a dead letter, and perhaps put it back at the end of its inbox."""
    while (stored := await runtime.ledger.get(DEAD + _json.check_name(id, "an id"))).value is not None:
        batch = Batch(expect_keys={DEAD + id: stored.version}, puts={DEAD + id: None, CANCEL + id: None})
        if retry:
            await _requeue(runtime, batch, _decode_dead(DEAD + id, stored.value), fresh)
        try:
            await runtime.commit(batch)
            return
        except Conflict:
            continue
    raise InvalidInput(f'there is no dead letter "{id}"')


async def _requeue(runtime: Runtime, batch: Batch, dead: Dead, fresh: bool) -> None:
    delivery: Delivery = dead.delivery
    if dead.error == UNREADABLE:
        raise InvalidInput(f"this dead letter cannot be retried, since {UNREADABLE}: send it again, and discard it")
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
    elif delivery.handler == PUBLISH and runtime.outside:
        for error in (await runtime.outside.publish([letter_of(delivery.event)])).values():
            raise InvalidInput(f"the event still cannot be published: {error}")
    elif delivery.trigger is None:
        raise InvalidInput(f"this dead letter cannot be retried here: {dead.error}")
    else:
        raise InvalidInput(f'the trigger "{delivery.trigger}" of this dead letter no longer exists')
