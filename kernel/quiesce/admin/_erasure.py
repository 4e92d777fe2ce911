"""Removing all that belongs to a scope."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import suppress
from typing import NamedTuple

import msgspec

from .._kernel import Kernel, core_of
from .._mounts._hooks import Hooks
from .._storage import _outbox, _receipts
from .._storage._at_rest import last_edges, pages_of
from .._storage._inbox import names_with_logs
from .._storage._ledger import Batch, read_page
from .._storage._runtime import Runtime
from .._storage._session import Session, stored_turns
from .._storage._state import check_collection, read_cells
from .._storage._strays import foreign
from .._triggers._registry import read_triggers
from .._values import _json
from .._values._decoding import decode_delivery, decode_event
from .._values._errors import Conflict, InvalidInput
from .._values._event import Event
from .._values._keys import scope_prefix
from .._values._records import CURSOR, EVENTS, INBOX, SESSION, Delivery, Head, TurnRecord
from .._values._updates import Committed, Failed
from ._census import removed_sessions
from ._cleanup import Cleaner, cleanup_hooks
from ._dead_letters import read_dead
from ._sessions import Trim, drop_keys, drop_turns, empty, remains, until_gone


class Erased(msgspec.Struct):
    """What an erasure removed, and what it left that the scope has touched."""

    sessions: int = 0
    events: int = 0
    dead_letters: int = 0
    keys: int = 0
    kept_sessions: list[str] = []  # they handled one of its events, and are not its own
    kept_keys: list[str] = []  # its turns wrote them, outside its collections


async def erase(kernel: Kernel, scope: str, *, collections: Collection[str] = ()) -> Erased:
    """Remove for good a scope's sessions, events, dead letters and keys, what plugins keep, and any `collections`."""
    prefix = scope_prefix(_json.check_name(scope, "a scope"))
    prefixes = tuple(map(check_collection, [prefix, *collections]))
    async with cleanup_hooks(core_of(kernel)) as hooks:
        return await _erase(core_of(kernel).runtime, hooks, scope, prefixes)


async def _erase(runtime: Runtime, hooks: Hooks, scope: str, prefixes: tuple[str, ...]) -> Erased:
    """Sessions go after all that only they say was the scope's. So if this is interrupted, run it again."""
    ledger = runtime.ledger
    erased = Erased()
    cleaner = Cleaner(runtime)
    await _outbox.relay(runtime)
    own, strayed, handled, wrote = await _survey(runtime, scope)
    emptied: set[str] = set()
    events: set[tuple[str, float]] = set()
    has_looked_again = False
    while True:  # a turn that was running may have emitted an event or started a child meanwhile
        dead = await read_dead(ledger)
        events |= {event for name in own for event in handled[name]}
        events |= {_identity(each.delivery.event) for _, each in dead if each.delivery.scope == scope}
        belongs = await _owner_test(runtime, scope, events, cleaner)
        cleaner.belongs = belongs
        await hooks.run_each("erase_scope", scope=scope, cleanup=cleaner)
        trims = await _drop_events(runtime, belongs, events)
        letters = [key for key, each in dead if each.session in own or belongs(each.delivery.event)]
        await drop_keys(runtime, letters)
        dropped_events = len(trims)
        erased.events += dropped_events
        erased.dead_letters += len(letters)
        emptied |= own
        trims += await _drop_from_other_sessions(runtime, hooks, cleaner, scope, belongs, strayed, handled.keys())
        for name in sorted(own or emptied):  # the last round is for what their turns wrote meanwhile
            await cleaner.forget_session(hooks, name, scope)
        # The scope's keys go once no turn of its own is left, or one would go on without them: past its budget, say.
        left = await _drop_state(runtime, cleaner, () if own else prefixes, emptied)
        for name in own:
            trims += await empty(runtime, name)
        await until_gone(ledger, trims)
        if dropped_events:
            await _fence_routers(runtime)
        if not own:
            if has_looked_again or not dropped_events:
                break
            has_looked_again = True  # an event may have been routed since the survey, and begun a session
        own, strayed, handled, more = await _survey(runtime, scope)
        wrote |= more
    await _finish_trims(runtime)
    await _receipts.sweep(ledger)
    if strayed or cleaner.shared_sessions & handled.keys():
        handled = (await _survey(runtime, scope)).handled
    for port in (ledger, runtime.bus):
        scrub = getattr(port, "scrub", None)
        if scrub:  # a driver that can overwrite what has been deleted
            await scrub()
    erased.sessions = len(emptied)
    erased.keys = cleaner.dropped
    erased.kept_sessions = sorted(name for name, seen in handled.items() if seen & events)
    erased.kept_keys = sorted((wrote & left) - cleaner.rewritten)
    return erased


async def _fence_routers(runtime: Runtime) -> None:
    """A router may have read an event before it was dropped. A new version of the cursor makes that commit fail."""
    cursor = await runtime.ledger.get(CURSOR)
    with suppress(Conflict):  # it has a new version anyway
        await runtime.commit(Batch(expect_keys={CURSOR: cursor.version}, puts={CURSOR: cursor.value or b"0"}))


async def _drop_from_other_sessions(
    runtime: Runtime,
    hooks: Hooks,
    cleaner: Cleaner,
    scope: str,
    belongs: Callable[[Event], bool],
    strayed: set[str],
    existing: Collection[str],
) -> list[Trim]:
    """The scope's messages that strayed into them, and its events in the sessions that plugins say are shared."""
    shared = cleaner.shared_sessions.intersection(existing)
    trims = []
    for name in strayed - shared:
        trims += await _drop_strays(runtime, name, scope, lambda event: False)
    for name in shared:
        dropped = await _drop_strays(runtime, name, scope, belongs)
        if dropped:  # a recording of the session, say, would hold the same events
            await hooks.run_each("delete_session", session=name, scope=None, cleanup=cleaner)
        trims += dropped
    return trims


async def _drop_state(runtime: Runtime, cleaner: Cleaner, prefixes: tuple[str, ...], sessions: set[str]) -> set[str]:
    """Delete the keys under the prefixes, and the sessions' endings. Returns the keys that are left."""
    cells = {key: cell.value for key, cell in (await read_cells(runtime.ledger, "")).items() if cell.value}
    keys = [key for key, value in cells.items() if key.startswith(prefixes) or _ended_in(value) in sessions]
    await cleaner.delete(*keys)
    return cells.keys() - keys


async def _finish_trims(runtime: Runtime) -> None:
    """A driver that trims late loses the trims of a process that dies, and nothing else would ask for these again."""
    trims: list[Trim] = []
    async for name in removed_sessions(runtime):
        session = await Session(runtime, name).load()
        if session.latest and not session.latest.turn:
            trims += [(SESSION + name, 0, session.latest.since), (INBOX + name, 0, session.head.cursor)]
    trims = [trim for trim in trims if await remains(runtime.ledger, trim)]
    if trims:
        await runtime.commit(Batch(trims=trims))
        await until_gone(runtime.ledger, trims)


def _identity(event: Event) -> tuple[str, float]:
    return event.id, event.time


def _identities(event: Event) -> list[tuple[str, float]]:
    """Its own and, if its data is a list of events, theirs."""
    if isinstance(event.data, list):
        with suppress(InvalidInput):
            return [_identity(each) for each in (event, *_json.convert(event.data, list[Event]))]
    return [_identity(event)]


def _ended_in(value: bytes) -> str | None:
    """The session of a child, if this is the ending that it left under its `reply_key`."""
    try:
        ending: Committed | Failed = _json.decode(value, Committed | Failed)
    except InvalidInput:
        return None
    return ending.session


class _Survey(NamedTuple):
    own: set[str]  # the scope's sessions
    strayed: set[str]  # other sessions, that it sent messages to
    handled: dict[str, set[tuple[str, float]]]  # the events that each session of any scope holds
    wrote: set[str]  # the keys that the scope's turns wrote


async def _whole_sessions(runtime: Runtime) -> AsyncIterator[tuple[str, Head, list[TurnRecord], list[Delivery]]]:
    """Each one's name and head, its finished turns, and its inbox."""
    ledger = runtime.ledger
    for page in pages_of(await names_with_logs(ledger)):
        edges = await last_edges(runtime, page)
        for name in page:
            edge = edges.get(name)
            if edge and edge.head.turns == 1:
                yield name, edge.head, [edge.turn], []
            elif edge:
                yield name, edge.head, await stored_turns(ledger, name), []
            else:
                head = (await Session(runtime, name).load()).head
                pending = [decode_delivery(record.value) for record in await ledger.read(INBOX + name, head.cursor)]
                if head.turns or pending:
                    yield name, head, await stored_turns(ledger, name), pending


async def _survey(runtime: Runtime, scope: str) -> _Survey:
    found = _Survey(set(), set(), {}, set())
    async for name, head, turns, pending in _whole_sessions(runtime):
        held = [*(turn.event for turn in turns), *(delivery.event for delivery in pending)]
        found.handled[name] = {identity for event in held for identity in _identities(event)}
        if head.scope_for(pending[0].scope if pending else None) == scope:
            found.own.add(name)
            found.wrote.update(key for turn in turns for key in turn.wrote)
        elif any(each.scope == scope for each in pending) or any(turn.error == foreign(name, scope) for turn in turns):
            found.strayed.add(name)
    return found


async def _drop_strays(runtime: Runtime, name: str, scope: str, belongs: Callable[[Event], bool]) -> list[Trim]:
    """A ledger may hold a message to another scope's session as a failed turn of that session."""
    return await drop_turns(
        runtime,
        name,
        ended=lambda turn: turn.error == foreign(name, scope) or belongs(turn.event),
        queued=lambda delivery: delivery.scope == scope or belongs(delivery.event),
    )


async def _owner_test(
    runtime: Runtime, scope: str, known: set[tuple[str, float]], cleaner: Cleaner
) -> Callable[[Event], bool]:
    """An event is the scope's if the scope emitted or handled it, a trigger sends it there, or a plugin says so."""
    triggers = [entry.trigger for entry in (await read_triggers(runtime.ledger))[0].values()]

    def belongs(event: Event) -> bool:
        for trigger in triggers:
            with suppress(InvalidInput):
                if trigger.scope and trigger.matches(event.subject) and event.render(trigger.scope) == scope:
                    return True
        return event.scope == scope or _identity(event) in known or any(claim(event) for claim in cleaner.claims)

    return belongs


async def _drop_events(runtime: Runtime, belongs: Callable[[Event], bool], known: set[tuple[str, float]]) -> list[Trim]:
    trims: list[Trim] = []
    after = 0
    while page := await read_page(runtime.ledger, EVENTS, after):
        batch = Batch()
        for record in page:
            event = decode_event(record.value)
            if belongs(event):
                known.add(_identity(event))
                batch.trims.append((EVENTS, after, record.position))
            after = record.position
        if batch.trims:
            await runtime.commit(batch)
        trims += batch.trims
    return trims
