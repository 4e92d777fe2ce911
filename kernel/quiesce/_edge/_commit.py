"""The edge: the one commit that ends a turn, and the one that parks it."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import msgspec

from .._mounts._hooks import Hooks
from .._storage._family import cancel_family
from .._storage._ledger import Batch
from .._storage._runtime import derive_id, logger
from .._storage._state import Reads, Writes, check_key, commit_state, fold, read_cell
from .._triggers._router import deliver
from .._values import _json
from .._values._errors import Cancelled, InvalidInput, explain, locate
from .._values._event import Event
from .._values._records import CANCEL, DEAD, ENDED, ENDING, EVENTS, Dead, TurnRecord, Wait
from .._values._traceparent import passed_on
from .._values._updates import Failed, Waiting, ending_of
from ._attempt import Attempt
from ._keeping import kept_calls
from ._timers import store_deadlines


async def commit(attempt: Attempt, hooks: Hooks, result: msgspec.Raw) -> TurnRecord:
    """Apply all that the turn staged, or raise `Conflict` or `Diverged` and apply nothing."""
    attempt.replay.check_effects()
    root = attempt.root
    replaced = await attempt.claims.check_all(root)
    staged = Batch()
    events = [attempt.chained(event, _event_id(attempt, index)) for index, event in enumerate(root.events)]
    record = msgspec.structs.replace(
        _record(attempt, is_committed=True),
        result=result,
        wrote=list(root.writes),
        emitted=[event.id for event in events],
    )
    for index, (trigger, event) in enumerate(root.deliveries):
        id = derive_id(record.id, record.number, "delivery", index)
        if not event.id:
            event = attempt.chained(event, id)
        elif record.event.headers and event.cause == record.event.id:  # a plugin has put it in the chain itself
            event = msgspec.structs.replace(event, headers=passed_on(record.event.headers, record.id) | event.headers)
        deliver(staged, trigger, event, id, attempt.delivery.priority)
    staged.appends += [(EVENTS, _json.dumps(event)) for event in events]
    return await _end(attempt, hooks, record, staged, attempt.reads, root.writes, replaced)


async def fail(attempt: Attempt, hooks: Hooks, error: BaseException) -> TurnRecord:
    """Commit the log and the usage, and drop the rest. Unless it was cancelled, the turn becomes a dead letter."""
    runtime = attempt.runtime
    delivery = attempt.delivery
    journal = attempt.journal
    staged = Batch()
    ending = journal.entries.get(ENDING)
    if ending:  # it has been undone since, and its children have ended
        attempt.root.log = list(ending.log)
    if isinstance(error, Cancelled):
        if not ending:
            await cancel_family(runtime, journal.children())  # first, so that a crash here leaves no child running
        record = msgspec.structs.replace(_record(attempt), status="cancelled", error="the turn was cancelled")
        staged.puts[CANCEL + delivery.id] = None
    else:
        whole = await hooks.run_redact_error(explain(error))
        if ending:
            shown = _json.decode(ending.result)
        else:
            shown = await hooks.run_show_error(error, locate(error))
        record = msgspec.structs.replace(_record(attempt), status="failed", error=shown)
        kept = msgspec.structs.replace(delivery, journal=list(journal.entries.values()))
        staged.puts[DEAD + delivery.id] = _json.dumps(Dead(attempt.session.name, kept, whole, record.time))
    return await _end(attempt, hooks, record, staged, Reads(runtime.ledger), {}, set())


async def park(attempt: Attempt, wake_at: float | None) -> None:
    """Store the journal, and have each awaited key wake the session. It binds unless the turn is only held."""
    journal = attempt.journal
    status = journal.status
    waiters = attempt.flight.waiters
    held = [above for frame, waiter in waiters.items() if waiter.wait.held for above in frame.lineage()]
    journal.take_back([usage for frame in held for usage in frame.usage])  # their hooks will record it again
    status.waits = [_with_first_start(wait, journal.since) for wait in attempt.flight.waits]
    status.stalls = 0
    # A turn that is only held does not count as waiting: it needs nothing from outside, and goes on by itself.
    if not all(wait.held for wait in status.waits):
        status.waiting = sorted({wait.key for wait in status.waits})
    ends = [end for end in (wake_at, *(wait.until for wait in status.waits)) if end is not None]
    status.resume_at = min(ends, default=None)
    status.noted_at = max(attempt.runtime.clock(), *(wait.since for wait in attempt.flight.waits))
    status.log = journal.log_change(attempt.root.log, attempt.log_stored)
    try:
        await _store_waiters(attempt, status.waits, binds=bool(status.waiting))
    except BaseException:
        status.clear_waits()
        status.log = None
        raise
    journal.note_since()
    journal.note_log_stored()
    attempt.log_stored = len(attempt.root.log)
    if status.waiting:
        waiting = Waiting(attempt.delivery.id, attempt.session.name, status.waiting)
        attempt.runtime.show(attempt.session.name, _json.dumps(waiting))


async def store_waits(attempt: Attempt) -> None:
    """The same, for a turn that waits and stays awake."""
    for frame, waiter in attempt.flight.waiters.items():
        if not waiter.wait.held:
            store_deadlines(frame, binding=True)
    async with attempt.session.lock:
        await _store_waiters(attempt, [wait for wait in attempt.flight.waits if not wait.held], binds=True)
    attempt.session.place.leave()


def _with_first_start(wait: Wait, since: Mapping[str, float]) -> Wait:
    return msgspec.structs.replace(wait, since=since.get(wait.key, wait.since))


async def _store_waiters(attempt: Attempt, waits: list[Wait], *, binds: bool) -> None:
    session = attempt.session
    status = attempt.journal.status
    waiters = [*attempt.flight.waiters.values()]
    keys = sorted({wait.key for wait in waits})
    before = status.watched
    flush: Callable[[Batch], Awaitable[None]] = partial(session.flush, attempt.journal)
    reads = Reads(attempt.runtime.ledger)
    staked = set()
    if binds:
        flush = attempt.flush_binding
        reads = attempt.reads
        staked = await attempt.claims.check_latest([attempt.root])
    status.watched = keys
    try:
        await commit_state(
            attempt.runtime,
            flush,
            reads,
            {},
            replaced=staked,
            waiter=(session.name, attempt.delivery.handler),
            watch=dict.fromkeys(before, False) | dict.fromkeys(keys, True),
            place=session.place,
        )
    except BaseException:
        status.watched = before
        raise
    for waiter in waiters:
        waiter.is_stored = True


async def refuse(attempt: Attempt, error: str) -> None:
    """Make a dead letter of a delivery that is not the session's to handle, and tell its sender."""
    runtime = attempt.runtime
    session = attempt.session
    delivery = attempt.delivery
    ending = msgspec.Raw(_json.dumps(Failed(delivery.id, session.name, error, False, [])))
    dead = _json.dumps(Dead(session.name, delivery, error, runtime.clock()))

    async def skip(batch: Batch) -> None:
        batch.puts |= {DEAD + delivery.id: dead, CANCEL + delivery.id: None}
        reply = _reply(attempt, ending)
        if reply:
            batch.appends.append((EVENTS, _json.dumps(msgspec.structs.replace(reply, scope=delivery.scope))))
        await session.skip(batch)

    writes: Writes = {}
    if delivery.reply_key:
        writes[delivery.reply_key] = [("put", ending)]
    await commit_state(runtime, skip, attempt.reads, writes)
    runtime.show(session.name, bytes(ending))
    logger.warning('a message to session "%s" is now dead letter %s: %s', session.name, delivery.id, error)


def _reply(attempt: Attempt, ending: msgspec.Raw) -> Event | None:
    delivery = attempt.delivery
    if delivery.reply and delivery.event.depth <= attempt.runtime.settings.max_depth:  # or replies could go on for ever
        return attempt.chained(Event(delivery.reply, ending), _event_id(attempt, -1))
    return None


def _event_id(attempt: Attempt, index: int) -> str:
    return derive_id(attempt.delivery.id, attempt.session.head.turns, index)


def _record(attempt: Attempt, *, is_committed: bool = False) -> TurnRecord:
    delivery = attempt.delivery
    journal = attempt.journal
    handler = delivery.handler
    if delivery.undoes:
        handler = f"undo:{handler}"
    context = delivery.context
    if "origin" in context:  # a child's context is inherited, and not a sender's
        context = {}
    return TurnRecord(
        id=delivery.id,
        number=attempt.session.head.turns + 1,
        handler=handler,
        event=delivery.event,
        status="committed",
        time=attempt.runtime.clock(),
        scope=attempt.scope,
        log=attempt.root.log,
        usage=journal.usage,
        children=journal.children(),
        calls=journal.tallies(),
        context=context,
        trigger=delivery.trigger,
        kept_calls=kept_calls(journal, is_committed=is_committed),
    )


async def _with_counts(attempt: Attempt, hooks: Hooks, record: TurnRecord, writes: Writes) -> Writes:
    readable = _json.decode(_json.dumps(record), TurnRecord)
    for amounts in await hooks.run_count_turn(attempt.session.name, readable, attempt.delivery.context):
        counted = dict(writes)
        try:  # tried out here, since an edge that cannot be written would hold its session for ever
            for key, amount in _json.decode(_json.encode(amounts), dict[str, int | float]).items():
                counted[check_key(key)] = [*counted.get(key, ()), ("add", msgspec.Raw(_json.dumps(amount)))]
                fold(key, (await read_cell(attempt.runtime.ledger, key)).value, counted[key])
            writes = counted
        except InvalidInput as error:
            logger.error('the amounts from a "count_turn" hook were skipped: %s', error)
    return writes


async def _end(
    attempt: Attempt, hooks: Hooks, record: TurnRecord, staged: Batch, reads: Reads, writes: Writes, replaced: set[str]
) -> TurnRecord:
    session = attempt.session
    delivery = attempt.delivery
    ending = msgspec.Raw(_json.dumps(ending_of(session.name, record)))
    if delivery.reply_key:
        writes = {**writes, delivery.reply_key: [("put", ending)]}
    if delivery.undoes and not delivery.more_undos:
        staged.wakes.append((delivery.undoes, delivery.handler))
    if hooks.count_turn:
        writes = await _with_counts(attempt, hooks, record, writes)
    reply = _reply(attempt, ending)
    if reply:
        staged.appends.append((EVENTS, _json.dumps(reply)))

    async def end_turn(batch: Batch) -> None:
        batch.puts.update(staged.puts)
        batch.appends += staged.appends
        batch.wakes += staged.wakes
        batch.lanes = staged.lanes
        await session.end_turn(record, batch)

    watch = dict.fromkeys(attempt.journal.status.watched, False)
    waiter = (session.name, delivery.handler)
    await commit_state(
        attempt.runtime, end_turn, reads, writes, replaced=replaced, waiter=waiter, watch=watch, place=session.place
    )
    attempt.runtime.show(session.name, bytes(ending))
    attempt.runtime.bus.publish(ENDED, session.name.encode())
    return record
