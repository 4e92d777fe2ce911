"""Listing, retrying and discarding the turns that failed for good."""

from collections.abc import AsyncIterator, Iterable
from fnmatch import fnmatchcase

import anyio.lowlevel
import msgspec

from .._kernel import Kernel, core_of
from .._storage._ledger import Batch, Ledger, Stored, enqueue
from .._storage._paging import Span, check_limit
from .._storage._runtime import Runtime
from .._storage._state import write_key
from .._triggers._bridge import PUBLISH, letter_of
from .._triggers._registry import read_triggers
from .._triggers._router import deliver
from .._values import _json
from .._values._decoding import UNREADABLE, stand_in_event
from .._values._errors import Conflict, InvalidInput
from .._values._event import Event
from .._values._records import (
    CANCEL,
    DEAD,
    ENDING,
    ID,
    NOW,
    NULL,
    READ,
    SLEEP,
    TIMER,
    UNDO,
    VERSION,
    WAIT,
    Dead,
    Delivery,
    Entry,
    TurnRecord,
)
from .._values._updates import Failed

_PAGE = 100
_NO_CALLS = (ENDING, UNDO, SLEEP, NOW, VERSION, READ, TIMER, ID)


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
    failed_calls: list[str] = []  # a retry gets their failures from the journal, unless it makes them `again`
    undone: bool = False  # its undo calls have run, so it can only start afresh
    scope: str | None = None  # that its sender or trigger named


def _decode_dead(key: str, record: bytes) -> Dead:
    try:
        dead: Dead = _json.decode(record, Dead)
    except InvalidInput:
        dead = Dead(None, Delivery(key.removeprefix(DEAD), stand_in_event(record), ""), UNREADABLE, 0.0)
    return dead


async def read_dead(ledger: Ledger) -> list[tuple[str, Dead]]:
    return [each async for each in each_dead(ledger)]


async def each_dead(ledger: Ledger) -> AsyncIterator[tuple[str, Dead]]:
    async for page in pages_of_dead(ledger):
        for key, stored in page:
            yield key, _decode_dead(key, stored.value or b"")


async def pages_of_dead(ledger: Ledger, after: str = "", size: int = _PAGE) -> AsyncIterator[list[tuple[str, Stored]]]:
    while page := await ledger.scan_page(Span(DEAD, DEAD + after, limit=size)):
        yield page
        after = page[-1][0].removeprefix(DEAD)
        await anyio.lowlevel.checkpoint()


def is_within(time: float, since: float | None, before: float | None) -> bool:
    return (since is None or time >= since) and (before is None or time < before)


async def dead_letters(
    kernel: Kernel,
    *,
    handler: str | None = None,
    session: str | None = None,
    error: str | None = None,
    before: float | None = None,
    since: float | None = None,
    after: str = "",
    limit: int | None = None,
) -> list[DeadLetter]:
    """Oldest first. A page, which `after` (an id) or `limit` asks for, is in the order of the ids.

    `handler` and `session` may be patterns, `error` is text that it holds, and `before` and `since` bound its time.
    """

    def fits(letter: DeadLetter) -> bool:
        named = fnmatchcase(letter.handler, handler or "*") and fnmatchcase(letter.session or "", session or "*")
        return named and is_within(letter.time, since, before) and (error or "").lower() in letter.error.lower()

    letters: list[DeadLetter] = []
    async for page in pages_of_dead(core_of(kernel).runtime.ledger, after, min(check_limit(limit) or _PAGE, _PAGE)):
        letters += filter(fits, (_letter(_decode_dead(key, stored.value or b"")) for key, stored in page))
        if limit is not None and len(letters) >= limit:
            break
    if after or limit is not None:
        return letters[:limit]
    return sorted(letters, key=lambda letter: letter.time)


async def dead_letter(kernel: Kernel, id: str) -> DeadLetter:
    """Raises `InvalidInput` if there is none with that id."""
    stored = await core_of(kernel).runtime.ledger.get(DEAD + _json.check_name(id, "an id"))
    if stored.value is None:
        raise InvalidInput(f'there is no dead letter "{id}"')
    return _letter(_decode_dead(DEAD + id, stored.value))


async def with_whole_errors(kernel: Kernel, turns: Iterable[TurnRecord]) -> list[TurnRecord]:
    """A record holds the error that its caller was told. These hold the whole one, while its dead letter is kept."""
    ledger = core_of(kernel).runtime.ledger
    found = []
    for turn in turns:
        stored = None
        if turn.status == "failed":
            stored = (await ledger.get(DEAD + turn.id)).value
        if stored:
            dead = _decode_dead(DEAD + turn.id, stored)
            if dead.time == turn.time:  # or else it has been retried, and has failed again
                turn = msgspec.structs.replace(turn, error=dead.error)
        found.append(turn)
    return found


async def whole_error(kernel: Kernel, ending: Failed) -> str:
    """The error of a turn that has just failed, as its dead letter has it."""
    stored = (await core_of(kernel).runtime.ledger.get(DEAD + ending.turn)).value
    if stored:
        return _decode_dead(DEAD + ending.turn, stored).error
    return ending.error


def _letter(dead: Dead) -> DeadLetter:
    turn = dead.delivery
    return DeadLetter(
        id=turn.id,
        session=dead.session,
        handler=turn.handler,
        trigger=turn.trigger,
        event=turn.event,
        error=dead.error,
        time=dead.time,
        effects=[entry.name for entry in turn.journal if entry.effect != "none"],
        failed_calls=[entry.name for entry in (*_recorded_failures(dead), *_last_timers(dead)) if entry.done],
        undone=_is_undone(turn),
        scope=turn.scope,
    )


def _is_undone(turn: Delivery) -> bool:
    return any(entry.name == ENDING for entry in turn.journal) and any(each.effect != "none" for each in turn.journal)


def _recorded_failures(dead: Dead) -> list[Entry]:
    """The calls and waits whose failure a retry would get from the journal, and that seem to have failed the turn."""
    ended = [entry for entry in dead.delivery.journal if entry.binding and entry.done and entry.name not in _NO_CALLS]
    last = max((entry.order for entry in ended), default=0)
    failures = [(entry, why) for entry in ended if (why := _failure(entry))]
    return [entry for entry, why in failures if why in dead.error] or [e for e, _ in failures if e.order == last]


def _last_timers(dead: Dead) -> list[Entry]:
    """The time-outs that had yet to run out, and the last that did if the turn failed of one."""
    timers = [entry for entry in dead.delivery.journal if entry.name == TIMER and not entry.waited]
    ran_out = sorted((entry for entry in timers if entry.done), key=lambda entry: entry.order)
    return [entry for entry in timers if not entry.done] + (ran_out[-1:] if "TimeoutError" in dead.error else [])


def _failure(entry: Entry) -> str | None:
    if entry.error:
        return entry.error.message
    if entry.name == WAIT and bytes(entry.result).startswith(b'{"type":"failed"'):  # the ending of a child
        return str(_json.decode(entry.result).get("error"))
    return None


async def retry_dead_letter(
    kernel: Kernel, id: str, *, fresh: bool = False, again: bool = False, time: float | None = None
) -> None:
    """Run a dead letter again from its journal. With `fresh` it starts over, and so repeats its effects.

    With `again` its `failed_calls` are made again, where the journal would only repeat their failure. Given the
    letter's `time`, it refuses one that has been retried and has failed again since.
    """
    await _remove(core_of(kernel).runtime, id, time, retry=True, fresh=fresh, again=again)


async def discard_dead_letter(kernel: Kernel, id: str, *, time: float | None = None) -> None:
    """Delete a dead letter. Given its `time`, it refuses one that has been retried and has failed again since."""
    await _remove(core_of(kernel).runtime, id, time, retry=False)


async def _remove(
    runtime: Runtime, id: str, time: float | None, *, retry: bool, fresh: bool = False, again: bool = False
) -> None:
    """Remove a dead letter, and perhaps put it back at the end of its inbox."""
    key = DEAD + _json.check_name(id, "an id")
    while True:
        stored = await runtime.ledger.get(key)
        if stored.value is None:
            raise InvalidInput(f'there is no dead letter "{id}"')
        dead = _decode_dead(key, stored.value)
        if time not in (None, dead.time):
            raise InvalidInput(f"dead letter {id} has been retried since, and has failed again: {dead.error}")
        batch = Batch(expect_keys={key: stored.version}, puts={key: None, CANCEL + id: None})
        if retry:
            await _requeue(runtime, batch, dead, fresh, again)
        try:
            await runtime.commit(batch)
            return
        except Conflict:
            continue


async def _requeue(runtime: Runtime, batch: Batch, dead: Dead, fresh: bool, again: bool) -> None:
    delivery: Delivery = dead.delivery
    if dead.error == UNREADABLE:
        raise InvalidInput(f"this dead letter cannot be retried, since {UNREADABLE}: send it again, and discard it")
    if _is_undone(delivery) and not fresh:
        raise InvalidInput(
            f"the effects of dead letter {delivery.id} have been undone, so it can only be retried --fresh"
        )
    dropped = {entry.id for entry in (*_recorded_failures(dead), *_last_timers(dead))} if again else set()
    delivery.journal = [each for each in delivery.journal if each.id not in dropped and each.name != ENDING]
    delivery.journal = [each for each in delivery.journal if not (each.name == UNDO and each.child)]
    if again and delivery.reply_key:  # so that a parent which is retried too waits for the new ending
        await write_key(runtime, delivery.reply_key, ("delete", NULL))
    # What no effect rests on runs again, or mending the cause would change nothing.
    delivery.journal = [entry for entry in delivery.journal if entry.binding or entry.effect != "none"]
    if fresh:
        delivery.id = runtime.new_id()
        delivery.journal = []
    recorded = (await read_triggers(runtime.ledger))[0].get(delivery.trigger or "")
    if dead.session is not None:
        delivery.options = recorded.trigger.options if recorded else delivery.options  # they may have been mended
        enqueue(batch, dead.session, delivery)
    elif recorded:
        deliver(batch, recorded.trigger, delivery.event, delivery.id)
    elif delivery.handler == PUBLISH and runtime.outside:
        for error in (await runtime.outside.publish([letter_of(delivery.event)])).values():
            raise InvalidInput(f"the event still cannot be published: {error}")
    elif delivery.trigger is None:
        raise InvalidInput(f"this dead letter cannot be retried here: {dead.error}")
    else:
        raise InvalidInput(f'the trigger "{delivery.trigger}" of this dead letter no longer exists')
