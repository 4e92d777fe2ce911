"""What retention is built from. Unlike a deletion, none of these touches a turn that has not ended."""

from contextlib import suppress

import anyio

from .._core import Core
from .._kernel import Kernel, core_of
from .._storage._family import find_family, is_needed
from .._storage._inbox import session_exists
from .._storage._ledger import Batch, read_page
from .._storage._runtime import Runtime
from .._storage._session import Session
from .._values import _json
from .._values._decoding import decode_session
from .._values._errors import Conflict
from .._values._records import INBOX, SESSION, Edge, TurnRecord
from ._census import removed_sessions
from ._cleanup import Cleaner, cleanup_hooks
from ._overview import SessionStatus, session_status
from ._sessions import blank_record, give_back

_LEASE = 30.0


async def expire_session(kernel: Kernel, seen: SessionStatus) -> bool:
    """Remove a finished session, and what plugins keep of it, unless it has changed since it was `seen`.

    It stays while it leads to a turn that has not ended, and a child's stays until its own children's have gone. Its
    dead letters stay. A message that arrives meanwhile begins the session afresh.
    """
    core = core_of(kernel)
    runtime = core.runtime
    if await is_needed(runtime, seen.name):
        return False
    lease = await runtime.ledger.claim(seen.name, _LEASE)  # or a new turn could run while plugins remove its keys
    if lease is None:
        return False
    try:
        return await _remove_unless_changed(core, seen)
    finally:
        with anyio.CancelScope(shield=True):
            await give_back(runtime, lease)


async def _remove_unless_changed(core: Core, seen: SessionStatus) -> bool:
    log = SESSION + seen.name
    session = await Session(core.runtime, seen.name).load()
    if session.version != seen.version or await session.next_delivery():
        return False
    async with cleanup_hooks(core) as hooks:
        await Cleaner(core.runtime).forget_session(hooks, seen.name, seen.scope)
    blank = _json.dumps(blank_record(session, session.head.cursor))
    batch = Batch(expect_logs={log: session.version}, appends=[(log, blank)], trims=[(log, 0, session.version)])
    with suppress(Conflict):
        await core.runtime.commit(batch)
        return True
    return False


async def expire_turns(kernel: Kernel, session: str, *, before: float) -> int:
    """Remove the turns that ended before a time from a session's history, but for its last. Returns how many.

    The sessions that were made for a turn go with it, since nothing else leads to them. It stops at a turn whose
    descendants have not all ended.
    """
    runtime = core_of(kernel).runtime
    log = SESSION + session
    removed = 0
    through = 0
    last = (await Session(runtime, session).load()).since  # what follows it is the journal
    size = 1  # in most sessions, the first record shows that nothing is old enough
    while page := await read_page(runtime.ledger, log, through, size):
        start = through
        for record in page:
            found = decode_session(record.value)
            if record.position >= last or (isinstance(found, Edge) and found.turn.time >= before):
                break
            if isinstance(found, Edge):
                if not await _expire_children(kernel, found.turn):
                    break
                removed += 1
            through = record.position
        if through != start:
            await runtime.commit(Batch(trims=[(log, 0, through)], durable=False))
        if through != page[-1].position:
            break
        size = 200
    return removed


async def _expire_children(kernel: Kernel, turn: TurnRecord) -> bool:
    runtime = core_of(kernel).runtime
    family = await find_family(runtime, turn.children)
    if family.unfinished:
        return False
    for name in reversed(family.sessions):
        if await session_exists(runtime.ledger, name):
            status = await session_status(kernel, name)
            if not await expire_session(kernel, status):
                return False
    return True


async def reclaim(kernel: Kernel, *, thorough: bool = False) -> int:
    """Drop what marks the sessions that were removed over `worker.retention` ago, and give free space back to the disk.

    Returns the bytes by which the ledger's file shrank. Only if `thorough` may it hold other writers back for long.
    """
    runtime = core_of(kernel).runtime
    async for name in removed_sessions(runtime):
        await _drop_mark(runtime, name)
    shrink = getattr(runtime.ledger, "shrink", None)
    return int(await shrink(thorough)) if shrink else 0


async def _drop_mark(runtime: Runtime, name: str) -> None:
    """The mark fences a worker that stalled in the session's first turn, and so stays for as long as an event's id."""
    session = await Session(runtime, name).load()
    log = SESSION + name
    inbox = INBOX + name
    mark = session.latest
    if mark is None or mark.turn or mark.status.noted_at > runtime.clock() - runtime.settings.retention:
        return
    last = await runtime.ledger.last(inbox)
    if last:
        if last.position <= session.head.cursor:  # a trim was lost, and without the mark these would run again
            await runtime.commit(Batch(trims=[(inbox, 0, last.position)]))
        return
    with suppress(Conflict):
        await runtime.commit(Batch(expect_logs={log: session.version, inbox: 0}, trims=[(log, 0, session.version)]))
