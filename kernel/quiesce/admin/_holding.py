"""Holding a restored ledger's unfinished turns for review. To a worker, a held turn is one that waits for a key."""

from collections.abc import Iterable

import msgspec

from .._kernel import Kernel, core_of
from .._storage._inbox import is_cancelled
from .._storage._journal import Journal
from .._storage._ledger import Batch, enqueue
from .._storage._runtime import Runtime
from .._storage._session import Session
from .._values import _json
from .._values._decoding import decode_delivery
from .._values._errors import Fenced, InvalidInput
from .._values._records import ENDING, INBOX, REVIEW, REVIEW_BEFORE_UNDO, Delivery, Wait

_KEY = "restored/"  # then the id of the session's last turn that the backup had. Nothing sets it.


class RestoredSession(msgspec.Struct, frozen=True):
    """A session with turns that had not ended when the backup was taken, and may have gone on afterwards.

    The first turn's journal has the effects that are `done`, which do not run again, and those that had only `begun`.
    Any other effect of these turns may have happened, and would then happen again.
    """

    name: str
    handler: str
    turns: list[str]
    done: list[str]
    begun: list[str]
    held: bool


async def review(runtime: Runtime, *, hold: bool) -> list[RestoredSession]:
    """No worker may be running."""
    found = []
    for name in await _names(runtime):
        session, journal, inbox = await _load(runtime, name)
        if not journal:
            continue
        if hold:
            await _hold(runtime, session, journal, inbox[-1].id)
        found.append(_describe(name, journal, inbox))
    return found


async def _hold(runtime: Runtime, session: Session, journal: Journal, last: str) -> None:
    status = journal.status
    is_ending = ENDING in journal.entries or await is_cancelled(runtime.ledger, journal.turn)
    own = Wait(_KEY + last, REVIEW, REVIEW_BEFORE_UNDO if is_ending else "a restore", runtime.clock(), None)
    status.waits = [own, *(wait for wait in _other_waits(journal) if not wait.held)]  # which keep their starting times
    status.waiting = [own.key]
    status.resume_at = None
    await session.flush(journal, Batch())


async def held_sessions(kernel: Kernel) -> list[RestoredSession]:
    """The sessions that a restore has held, and that are neither released nor cancelled."""
    runtime = core_of(kernel).runtime
    found = []
    for name in await _names(runtime):
        try:
            _, journal, inbox = await _load(runtime, name)
        except Fenced:  # a turn has just ended, so it is not held
            continue
        if not journal or not _hold_of(journal):
            continue
        if journal.status.awaits_review_before_undo() or not await is_cancelled(runtime.ledger, journal.turn):
            found.append(_describe(name, journal, _through_hold(journal, inbox)))
    return found


async def release_held(kernel: Kernel, session: str) -> None:
    """Let a held session's turns run. The first resumes from its journal."""
    runtime = core_of(kernel).runtime
    loaded, journal, inbox = await _load_held(runtime, session)
    journal.status.waits = _other_waits(journal)
    journal.status.waiting = []
    woken = enqueue(Batch(), session, inbox[0])
    try:
        await loaded.flush(journal, Batch(wakes=woken.wakes, lanes=woken.lanes))
    except Fenced:
        raise InvalidInput(f'session "{session}" has just been released or cancelled') from None


async def cancel_held(kernel: Kernel, session: str) -> None:
    """Cancel the turns that a held session had in the backup. Those that were sent since then run."""
    _, journal, inbox = await _load_held(core_of(kernel).runtime, session)
    for delivery in reversed(_through_hold(journal, inbox)):  # the first holds the others back, so it goes last
        await kernel.cancel(session, delivery.id)
    if journal.status.awaits_review_before_undo():
        await release_held(kernel, session)


async def _names(runtime: Runtime) -> Iterable[str]:
    return [log.removeprefix(INBOX) for log in await runtime.ledger.logs(INBOX)]


async def _load(runtime: Runtime, name: str) -> tuple[Session, Journal | None, list[Delivery]]:
    session = await Session(runtime, name).load()
    inbox = [decode_delivery(each.value) for each in await runtime.ledger.read(INBOX + name, session.head.cursor)]
    return session, await session.journal(inbox[0]) if inbox else None, inbox


async def _load_held(runtime: Runtime, name: str) -> tuple[Session, Journal, list[Delivery]]:
    try:
        session, journal, inbox = await _load(runtime, _json.check_name(name, "a session"))
    except Fenced:
        journal = None
    if not journal or not _hold_of(journal):
        raise InvalidInput(f'session "{name}" is not held: see `quiesce held list`')
    return session, journal, inbox


def _hold_of(journal: Journal) -> Wait | None:
    return next((wait for wait in journal.status.waits if wait.kind == REVIEW and wait.key.startswith(_KEY)), None)


def _other_waits(journal: Journal) -> list[Wait]:
    hold = _hold_of(journal)
    return [wait for wait in journal.status.waits if wait is not hold]


def _through_hold(journal: Journal, inbox: list[Delivery]) -> list[Delivery]:
    hold = _hold_of(journal)
    assert hold
    keys = [_KEY + delivery.id for delivery in inbox]
    return inbox[: keys.index(hold.key) + 1] if hold.key in keys else inbox


def _describe(name: str, journal: Journal, inbox: list[Delivery]) -> RestoredSession:
    effects = [entry for entry in journal.entries.values() if entry.effect != "none" and not entry.child]
    return RestoredSession(
        name=name,
        handler=inbox[0].handler,
        turns=[delivery.id for delivery in inbox],
        done=[entry.name for entry in effects if entry.done],
        begun=[entry.name for entry in effects if not entry.done],
        held=_hold_of(journal) is not None,
    )
