"""Copying a session, and removing a session or all that belongs to a scope."""

from collections.abc import Collection
from contextlib import suppress

import anyio
import msgspec

from . import _json
from ._errors import Conflict, InvalidInput, LedgerError, suggest
from ._event import Event
from ._ledger import Batch, Ledger, Wake
from ._records import (
    CANCEL,
    CANCELLED,
    DEAD,
    EVENTS,
    INBOX,
    LIVE,
    NULL,
    SESSION,
    Dead,
    Delivery,
    Edge,
    Head,
    Progress,
    Status,
    decode_delivery,
)
from ._router import read_triggers
from ._runtime import Runtime
from ._session import Session, read_turns
from ._state import Reads, Writes, check_collection, commit_state, read_cells
from ._updates import Committed, Failed

_PAGE = 200
_PATIENCE = 120.0
_Trim = tuple[str, int, int]


class Erased(msgspec.Struct):
    """What an erasure removed, and what it left that the scope has touched."""

    sessions: int = 0
    events: int = 0
    dead_letters: int = 0
    keys: int = 0
    kept_sessions: list[str] = []  # they handled one of its events, and are not its own
    kept_keys: list[str] = []  # its turns wrote them, outside its collections


class _Headed(msgspec.Struct):
    head: Head


async def list_sessions(ledger: Ledger, containing: str = "", after: str = "", limit: int | None = None) -> list[str]:
    logs = [*await ledger.logs(SESSION), *await ledger.logs(INBOX)]
    found: list[str] = []
    for name in sorted({log.partition("/")[2] for log in logs}):
        if len(found) == limit:
            break
        if name > after and containing in name and await _exists(ledger, name):
            found.append(name)
    return found


async def _exists(ledger: Ledger, name: str) -> bool:
    last = await ledger.last(SESSION + name)
    head = _json.decode(last.value, _Headed).head if last else Head()
    return bool(head.turns or await ledger.read(INBOX + name, head.cursor, 1))


async def _require(ledger: Ledger, name: str) -> None:
    if not await _exists(ledger, _json.check_name(name, "a session")):
        raise InvalidInput(f'there is no session "{name}".{suggest(name, await list_sessions(ledger))}')


async def fork(runtime: Runtime, name: str, new: str, through: int | None) -> int:
    await _require(runtime.ledger, name)
    turns = await read_turns(runtime.ledger, name)
    if not 1 <= (through := len(turns) if through is None else through) <= len(turns):
        raise InvalidInput(f'session "{name}" has {len(turns)} finished turns, so it cannot be cut at turn {through}')
    target = await Session(runtime, _json.check_name(new, "a session")).load()
    batch = Batch(expect_logs={SESSION + new: target.version})
    for turn in turns[:through]:
        # What the turn spent and started stays the original's, or it would be counted, or deleted, twice.
        copy = msgspec.structs.replace(turn, usage=[], calls=[], children=[], position=0)
        batch.appends.append(
            (SESSION + new, _json.dumps(Edge(Head(target.head.cursor, turn.number, turn.scope), copy)))
        )
    with suppress(Conflict):
        if not await _exists(runtime.ledger, new):
            await runtime.commit(batch)
            return through
    raise InvalidInput(f'there is already a session "{new}": choose another name')


async def delete_session(runtime: Runtime, name: str) -> None:
    await _require(runtime.ledger, name)
    trims = await _empty(runtime, name)
    await _drop_keys(runtime, [key for key, dead in await _dead_letters(runtime.ledger) if dead.session == name])
    await _until_gone(runtime.ledger, trims)


async def _empty(runtime: Runtime, name: str) -> list[_Trim]:
    """Replace a session's records with one that holds nothing, so that its version goes on from where it was."""
    ledger = runtime.ledger
    while True:
        session = await Session(runtime, name).load()
        inbox = await ledger.read(INBOX + name, session.head.cursor)
        pending = [decode_delivery(record.value) for record in inbox]
        cursor = inbox[-1].position if inbox else session.head.cursor
        blank = Progress(Head(cursor), session.version, "", Status(), runtime.new_id())
        trims = [(log + name, 0, at) for log, at in ((SESSION, session.version), (INBOX, cursor)) if at]
        cancel: dict[str, bytes | None] = {CANCEL + delivery.id: b"1" for delivery in pending[:1]}
        with suppress(Conflict):
            await runtime.commit(
                Batch({}, {SESSION + name: session.version}, cancel, [(SESSION + name, _json.dumps(blank))], trims)
            )
            break
    if pending:
        await _stop_turns(runtime, session, pending)
    return trims


async def _stop_turns(runtime: Runtime, session: Session, pending: list[Delivery]) -> None:
    """The fence keeps a running turn from committing. This waits until it has stopped, and tells who waits for it."""
    runtime.bus.publish(CANCELLED, b"")
    with anyio.move_on_after(runtime.settings.lease * 2):
        while not (lease := await runtime.ledger.claim(session.name, runtime.settings.lease)):
            await anyio.sleep(0.02)
        now = await Session(runtime, session.name).load()
        newer = await now.next_delivery()
        await runtime.ledger.release(lease, Wake(newer.handler) if newer else None)
    await _drop_keys(runtime, [CANCEL + delivery.id for delivery in pending])
    watched = dict.fromkeys(session.latest.status.watched if session.latest else (), False)
    waiter = session.name, pending[0].handler
    await commit_state(runtime, runtime.commit, Reads(runtime.ledger), {}, waiter=waiter, watch=watched)
    for delivery in pending:
        ending = _json.dumps(Failed(delivery.id, session.name, "the session was deleted", True, []))
        if delivery.reply_key:
            writes: Writes = {delivery.reply_key: [("put", msgspec.Raw(ending))]}
            await commit_state(runtime, runtime.commit, Reads(runtime.ledger), writes)
        runtime.bus.publish(LIVE + session.name, ending)


async def erase(runtime: Runtime, scope: str, collections: Collection[str]) -> Erased:
    """Sessions go last, since they say what else was the scope's. So if this is interrupted, it can be run again."""
    ledger, erased = runtime.ledger, Erased()
    prefixes = tuple(map(check_collection, collections))
    own, handled, wrote = await _survey(runtime, _json.check_name(scope, "a scope"))
    emptied: set[str] = set()
    events: set[tuple[str, float]] = set()
    while True:  # a turn that was running may have emitted an event or started a child meanwhile
        dead = await _dead_letters(ledger)
        events |= {event for name in own for event in handled[name]}
        events |= {_identity(each.delivery.event) for _, each in dead if each.delivery.scope == scope}
        trims = await _drop_events(runtime, scope, events)
        letters = [
            key
            for key, each in dead
            if each.session in own or each.delivery.event.scope == scope or _identity(each.delivery.event) in events
        ]
        await _drop_keys(runtime, letters)
        erased.events, erased.dead_letters = erased.events + len(trims), erased.dead_letters + len(letters)
        emptied |= own
        dropped, left = await _drop_state(runtime, prefixes, emptied)
        erased.keys += dropped
        for name in own:
            trims += await _empty(runtime, name)
        await _until_gone(ledger, trims)
        if not own:
            break
        own, handled, more = await _survey(runtime, scope)
        wrote |= more
    await _finish_trims(runtime)
    if scrub := getattr(ledger, "scrub", None):  # a driver that can overwrite what has been deleted
        await scrub()
    erased.sessions = len(emptied)
    erased.kept_sessions = sorted(name for name, seen in handled.items() if seen & events)
    erased.kept_keys = sorted(wrote & left)
    return erased


async def _drop_state(runtime: Runtime, prefixes: tuple[str, ...], sessions: set[str]) -> tuple[int, set[str]]:
    """Delete the keys under the prefixes, and the sessions' endings. Returns how many, and the keys that are left."""
    cells = {key: cell.value for key, cell in (await read_cells(runtime.ledger, "")).items() if cell.value}
    keys = [key for key, value in cells.items() if key.startswith(prefixes) or _ended_in(value) in sessions]
    for at in range(0, len(keys), _PAGE):
        writes: Writes = {key: [("delete", NULL)] for key in keys[at : at + _PAGE]}
        await commit_state(runtime, runtime.commit, Reads(runtime.ledger), writes)
    return len(keys), cells.keys() - keys


async def _finish_trims(runtime: Runtime) -> None:
    """A driver that trims late loses the trims of a process that dies, and nothing else would ask for these again."""
    trims: list[_Trim] = []
    for log in await runtime.ledger.logs(SESSION):
        session = await Session(runtime, log.removeprefix(SESSION)).load()
        if session.latest and not session.latest.turn:
            trims += [(log, 0, session.latest.since), (INBOX + session.name, 0, session.head.cursor)]
    if trims := [trim for trim in trims if await _remains(runtime.ledger, trim)]:
        await runtime.commit(Batch(trims=trims))
        await _until_gone(runtime.ledger, trims)


def _identity(event: Event) -> tuple[str, float]:
    return event.id, event.time


def _ended_in(value: bytes) -> str | None:
    """The session of a child, if this is the ending that it left under its `reply_key`."""
    try:
        ending: Committed | Failed = _json.decode(value, Committed | Failed)
    except InvalidInput:
        return None
    return ending.session


async def _survey(runtime: Runtime, scope: str) -> tuple[set[str], dict[str, set[tuple[str, float]]], set[str]]:
    """The scope's sessions, the events that each session of any scope holds, and the keys that the scope wrote."""
    own, handled, wrote = set[str](), dict[str, set[tuple[str, float]]](), set[str]()
    for name in await list_sessions(runtime.ledger):
        head = (await Session(runtime, name).load()).head
        pending = [decode_delivery(record.value) for record in await runtime.ledger.read(INBOX + name, head.cursor)]
        turns = await read_turns(runtime.ledger, name)
        handled[name] = {_identity(event) for event in [*(t.event for t in turns), *(d.event for d in pending)]}
        if (head.scope if head.turns or not pending else pending[0].scope) == scope:
            own.add(name)
            wrote.update(key for turn in turns for key in turn.wrote)
    return own, handled, wrote


async def _drop_events(runtime: Runtime, scope: str, known: set[tuple[str, float]]) -> list[_Trim]:
    """Remove the events that the scope emitted or handled, and those that a trigger would send it."""
    triggers = [entry.trigger for entry in (await read_triggers(runtime.ledger))[0].values()]

    def belongs(event: Event) -> bool:
        for trigger in triggers:
            with suppress(InvalidInput):
                if trigger.scope and trigger.matches(event.subject) and event.render(trigger.scope) == scope:
                    return True
        return event.scope == scope or _identity(event) in known

    trims: list[_Trim] = []
    after = 0
    while page := await runtime.ledger.read(EVENTS, after, _PAGE):
        batch = Batch()
        for record in page:
            if belongs(event := _json.decode(record.value, Event)):
                known.add(_identity(event))
                batch.trims.append((EVENTS, after, record.position))
            after = record.position
        if batch.trims:
            await runtime.commit(batch)
        trims += batch.trims
    return trims


async def _dead_letters(ledger: Ledger) -> list[tuple[str, Dead]]:
    return [(key, _json.decode(stored.value or b"", Dead)) for key, stored in await ledger.scan(DEAD)]


async def _drop_keys(runtime: Runtime, keys: list[str]) -> None:
    for at in range(0, len(keys), _PAGE):
        await runtime.commit(Batch(puts=dict.fromkeys(keys[at : at + _PAGE])))


async def _until_gone(ledger: Ledger, trims: list[_Trim]) -> None:
    """A driver may trim late."""
    for trim in trims:
        with anyio.move_on_after(_PATIENCE) as waited:
            while await _remains(ledger, trim):
                await anyio.sleep(0.05)
        if waited.cancelled_caught:
            raise LedgerError(f'the ledger has not removed the records of "{trim[0]}" within {_PATIENCE:g} s')


async def _remains(ledger: Ledger, trim: _Trim) -> bool:
    log, after, through = trim
    return any(record.position <= through for record in await ledger.read(log, after, 1))
