"""Removing all that belongs to a scope."""

from collections.abc import Collection
from contextlib import suppress

import msgspec

from .._kernel import Kernel, core_of
from .._mounts._hooks import Hooks
from .._storage._inbox import list_sessions
from .._storage._ledger import Batch, read_page
from .._storage._runtime import Runtime
from .._storage._session import Session, read_turns
from .._storage._state import check_collection, read_cells
from .._triggers._registry import read_triggers
from .._values import _json
from .._values._decoding import decode_delivery, decode_event
from .._values._errors import InvalidInput
from .._values._event import Event
from .._values._records import EVENTS, INBOX, SESSION
from .._values._updates import Committed, Failed
from ..contracts.keys import scope_prefix
from ._cleanup import Cleaner, cleanup_hooks
from ._dead_letters import read_dead
from ._sessions import Trim, drop_keys, empty, remains, until_gone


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
    """Sessions go last, since they say what else was the scope's. So if this is interrupted, it can be run again."""
    ledger, erased, cleaner = runtime.ledger, Erased(), Cleaner(runtime)
    own, handled, wrote = await _survey(runtime, scope)
    emptied: set[str] = set()
    events: set[tuple[str, float]] = set()
    while True:  # a turn that was running may have emitted an event or started a child meanwhile
        dead = await read_dead(ledger)
        events |= {event for name in own for event in handled[name]}
        events |= {_identity(each.delivery.event) for _, each in dead if each.delivery.scope == scope}
        trims = await _drop_events(runtime, scope, events)
        letters = [
            key
            for key, each in dead
            if each.session in own or each.delivery.event.scope == scope or _identity(each.delivery.event) in events
        ]
        await drop_keys(runtime, letters)
        erased.events, erased.dead_letters = erased.events + len(trims), erased.dead_letters + len(letters)
        emptied |= own
        await hooks.run_each("erase_scope", scope=scope, cleanup=cleaner)
        for name in sorted(own or emptied):  # the last round is for what their turns wrote meanwhile
            await hooks.run_each("delete_session", session=name, scope=scope, cleanup=cleaner)
        left = await _drop_state(runtime, cleaner, prefixes, emptied)
        for name in own:
            trims += await empty(runtime, name)
        await until_gone(ledger, trims)
        if not own:
            break
        own, handled, more = await _survey(runtime, scope)
        wrote |= more
    await _finish_trims(runtime)
    if scrub := getattr(ledger, "scrub", None):  # a driver that can overwrite what has been deleted
        await scrub()
    erased.sessions, erased.keys = len(emptied), cleaner.dropped
    erased.kept_sessions = sorted(name for name, seen in handled.items() if seen & events)
    erased.kept_keys = sorted((wrote & left) - cleaner.rewritten)
    return erased


async def _drop_state(runtime: Runtime, cleaner: Cleaner, prefixes: tuple[str, ...], sessions: set[str]) -> set[str]:
    """Delete the keys under the prefixes, and the sessions' endings. Returns the keys that are left."""
    cells = {key: cell.value for key, cell in (await read_cells(runtime.ledger, "")).items() if cell.value}
    keys = [key for key, value in cells.items() if key.startswith(prefixes) or _ended_in(value) in sessions]
    await cleaner.delete(*keys)
    return cells.keys() - keys


async def _finish_trims(runtime: Runtime) -> None:
    """A driver that trims late loses the trims of a process that dies, and nothing else would ask for these again."""
    trims: list[Trim] = []
    for log in await runtime.ledger.logs(SESSION):
        session = await Session(runtime, log.removeprefix(SESSION)).load()
        if session.latest and not session.latest.turn:
            trims += [(log, 0, session.latest.since), (INBOX + session.name, 0, session.head.cursor)]
    if trims := [trim for trim in trims if await remains(runtime.ledger, trim)]:
        await runtime.commit(Batch(trims=trims))
        await until_gone(runtime.ledger, trims)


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
        if head.scope_for(pending[0].scope if pending else None) == scope:
            own.add(name)
            wrote.update(key for turn in turns for key in turn.wrote)
    return own, handled, wrote


async def _drop_events(runtime: Runtime, scope: str, known: set[tuple[str, float]]) -> list[Trim]:
    """Remove the events that the scope emitted or handled, and those that a trigger would send it."""
    triggers = [entry.trigger for entry in (await read_triggers(runtime.ledger))[0].values()]

    def belongs(event: Event) -> bool:
        for trigger in triggers:
            with suppress(InvalidInput):
                if trigger.scope and trigger.matches(event.subject) and event.render(trigger.scope) == scope:
                    return True
        return event.scope == scope or _identity(event) in known

    trims: list[Trim] = []
    after = 0
    while page := await read_page(runtime.ledger, EVENTS, after):
        batch = Batch()
        for record in page:
            if belongs(event := decode_event(record.value)):
                known.add(_identity(event))
                batch.trims.append((EVENTS, after, record.position))
            after = record.position
        if batch.trims:
            await runtime.commit(batch)
        trims += batch.trims
    return trims
