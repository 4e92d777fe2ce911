"""Removing a session."""

from collections.abc import Callable

import anyio
import msgspec

from .._kernel import Kernel, core_of
from .._storage._family import Family, cancel_family
from .._storage._inbox import list_sessions, session_exists
from .._storage._ledger import Batch, Lease, Ledger, Wake
from .._storage._runtime import Runtime
from .._storage._session import Session, change_from_outside, stored_turns
from .._storage._state import Reads, Writes, commit_state
from .._values import _json
from .._values._decoding import decode_delivery
from .._values._errors import InvalidInput, LedgerError, QuiesceError, suggest
from .._values._records import (
    CANCEL,
    CANCELLED,
    INBOX,
    LIVE,
    SESSION,
    Delivery,
    Head,
    Progress,
    Status,
    TurnRecord,
)
from .._values._updates import Failed
from ._cleanup import PAGE, Cleaner, cleanup_hooks
from ._dead_letters import each_dead
from ._overview import session_status
from ._workers import workers

_PATIENCE = 120.0
_TIME_TO_STOP = 3.0
_TIME_TO_UNDO = 60.0
_NEAR = 200
Trim = tuple[str, int, int]


async def require_session(runtime: Runtime, name: str) -> None:
    if not await session_exists(runtime.ledger, _json.check_name(name, "a session")):
        starts = {"", name[: len(name) // 2], name[:-1]}  # a large ledger is not listed whole for a hint
        near = {each for start in starts for each in await list_sessions(runtime, after=start, limit=_NEAR)}
        raise InvalidInput(f'there is no session "{name}".{suggest(name, near)}')


async def delete_session(kernel: Kernel, session: str, *, undo: bool = True) -> None:
    """Stop all that a session has started, and remove it with its children: logs, dead letters and what plugins keep.

    Its unfinished turns first make their undo calls, which takes a worker. With `undo=False` it does not wait for that.
    """
    runtime = core_of(kernel).runtime
    await core_of(kernel).relay()  # or a message that an app has committed would bring the session back
    await require_session(runtime, session)
    family = await _stop_family(kernel, session, undo)
    cleaner = Cleaner(runtime)
    scopes = {}
    trims = []
    async with cleanup_hooks(core_of(kernel)) as hooks:
        for name in reversed(family.sessions):  # so that after a failure, the root still leads to all that is left
            if await session_exists(runtime.ledger, name):
                scopes[name] = (await session_status(kernel, name)).scope
                await cleaner.forget_session(hooks, name, scopes[name])
                trims += await empty(runtime, name)
        await drop_keys(runtime, [key async for key, dead in each_dead(runtime.ledger) if dead.session in scopes])
        for name, scope in scopes.items():  # for what their last turns wrote meanwhile
            await cleaner.forget_session(hooks, name, scope)
    await until_gone(runtime.ledger, trims)


async def _stop_family(kernel: Kernel, session: str, undo: bool) -> Family:
    """Cancel its turns, and give them time to end. One that has nothing to undo can be removed even if it does not."""
    core = core_of(kernel)
    began = anyio.current_time()
    while True:
        family = await cancel_family(core.runtime, [(session, None)], through_unfinished=True)
        running = [each for each in family.unfinished if each.is_current]
        if not (running and undo):
            return family
        for each in running:
            core.follow(each.session)
        undoing = [each.session for each in running if each.has_undos or each.is_undo]
        waited = anyio.current_time() - began
        can_end = core.scheduler is not None or bool(await workers(kernel))
        if not undoing and not (can_end and waited < _TIME_TO_STOP):
            return family
        if not can_end or waited > _TIME_TO_UNDO:
            why = f"they have not ended in {_TIME_TO_UNDO:g} s" if can_end else "no worker is running"
            raise QuiesceError(
                f'session "{session}" has been stopped and not deleted: "{undoing[-1]}" has undo calls to make, and '
                f"{why}. Delete it again once they are made, or go without them: --no-undo, or undo=False."
            )
        await anyio.sleep(0.01 + waited / 4)


def blank_record(session: Session, cursor: int) -> Progress:
    """What marks a session that has been removed, and when."""
    runtime = session.runtime
    status = Status(noted_at=runtime.clock())
    return Progress(head=Head(cursor), since=session.version, turn="", status=status, nonce=runtime.new_id())


async def empty(runtime: Runtime, name: str) -> list[Trim]:
    """Replace a session's records with one that holds nothing, so that its version goes on from where it was."""

    async def replace(session: Session) -> tuple[Session, list[Delivery], list[Trim]]:
        inbox = await runtime.ledger.read(INBOX + name, session.head.cursor)
        pending = [decode_delivery(record.value) for record in inbox]
        cursor = inbox[-1].position if inbox else session.head.cursor
        blank = blank_record(session, cursor)
        ends = {SESSION + name: session.version, INBOX + name: cursor}
        trims = [(log, 0, end) for log, end in ends.items() if end]
        batch = Batch(expect_logs={SESSION + name: session.version}, trims=trims)
        batch.appends.append((SESSION + name, _json.dumps(blank)))
        if pending:
            batch.puts[CANCEL + pending[0].id] = b"1"
        await runtime.commit(batch)
        return session, pending, trims

    session, pending, trims = await change_from_outside(runtime, name, replace)
    if pending:
        await _stop_turns(runtime, session, pending)
    return trims


async def drop_turns(
    runtime: Runtime, name: str, ended: Callable[[TurnRecord], bool], queued: Callable[[Delivery], bool]
) -> list[Trim]:
    """Remove some turns from a session that lives on."""

    async def drop(session: Session) -> list[Trim]:
        log = SESSION + name
        batch = Batch(expect_logs={SESSION + name: session.version})
        turns = [turn for turn in await stored_turns(runtime.ledger, name) if ended(turn)]
        batch.trims += [(log, turn.position - 1, turn.position) for turn in turns]
        if turns and turns[-1].position == session.version:  # the last record says where the session stands
            stand = Progress(session.head, session.version, turns[-1].id, Status(), runtime.new_id())
            batch.appends.append((log, _json.dumps(stand)))
        begun = session.latest.turn if session.latest else None  # it owns the journal, and must end
        for record in await runtime.ledger.read(INBOX + name, session.head.cursor):
            delivery = decode_delivery(record.value)
            if delivery.id != begun and queued(delivery):
                batch.trims.append((INBOX + name, record.position - 1, record.position))
        if batch.trims:
            await runtime.commit(batch)
        return batch.trims

    return await change_from_outside(runtime, name, drop)


async def _stop_turns(runtime: Runtime, session: Session, pending: list[Delivery]) -> None:
    """The fence keeps a running turn from committing. This waits until it has stopped, and tells who waits for it."""
    runtime.bus.publish(CANCELLED, b"")
    with anyio.move_on_after(runtime.settings.lease * 2):
        while True:
            lease = await runtime.ledger.claim(session.name, runtime.settings.lease)
            if lease:
                break
            await anyio.sleep(0.02)
        await give_back(runtime, lease)
    await drop_keys(runtime, [CANCEL + delivery.id for delivery in pending])
    watched = dict.fromkeys(session.latest.status.watched if session.latest else (), False)
    waiter = session.name, pending[0].handler
    await commit_state(runtime, runtime.commit, Reads(runtime.ledger), {}, waiter=waiter, watch=watched)
    for delivery in pending:
        ending = _json.dumps(Failed(delivery.id, session.name, "the session was deleted", cancelled=True, usage=[]))
        if delivery.reply_key:
            writes: Writes = {delivery.reply_key: [("put", msgspec.Raw(ending))]}
            await commit_state(runtime, runtime.commit, Reads(runtime.ledger), writes)
        runtime.bus.publish(LIVE + session.name, ending)


async def give_back(runtime: Runtime, lease: Lease) -> None:
    """End a lease that ran no turn. That clears the session's wakes, so a message that has come needs a new one."""
    session = await Session(runtime, lease.session).load()
    delivery = await session.next_delivery()
    await runtime.ledger.release(lease, Wake(delivery.handler) if delivery else None)


async def drop_keys(runtime: Runtime, keys: list[str]) -> None:
    for at in range(0, len(keys), PAGE):
        await runtime.commit(Batch(puts=dict.fromkeys(keys[at : at + PAGE])))


async def until_gone(ledger: Ledger, trims: list[Trim]) -> None:
    """A driver may trim late."""
    for trim in trims:
        with anyio.move_on_after(_PATIENCE) as waited:
            while await remains(ledger, trim):
                await anyio.sleep(0.05)
        if waited.cancelled_caught:
            raise LedgerError(f'the ledger has not removed the records of "{trim[0]}" within {_PATIENCE:g} s')


async def remains(ledger: Ledger, trim: Trim) -> bool:
    log, after, through = trim
    return any(record.position <= through for record in await ledger.read(log, after, 1))
