"""Running each unfinished turn against this kernel's code, as far as its journal goes, with no effect."""

import copy
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any, Literal, cast

import anyio
import msgspec

from .._core import Core
from .._edge._attempt import Attempt
from .._edge._call import Calls
from .._edge._frame import Frame
from .._edge._run import DeadlinePassed, Run
from .._kernel import Kernel, core_of
from .._mounts._tool import Handler, Tool
from .._storage._bus import Bus
from .._storage._inbox import is_cancelled
from .._storage._journal import Journal
from .._storage._ledger import Batch, Ledger, read_page
from .._storage._outbox import waiting_messages
from .._storage._runtime import Runtime
from .._storage._session import Session
from .._triggers._registry import read_triggers
from .._values import _json
from .._values._decoding import decode_delivery
from .._values._errors import Diverged, Fenced, InvalidInput, Parked, QuiesceError, explain
from .._values._records import ENDING, INBOX, Delivery, Entry, Wait
from ._census import logs_under

Verdict = Literal["follows", "diverges", "fails", "no handler", "unknown"]
_AT_ONCE = 64
_PATIENCE = 30.0


class Rehearsal(msgspec.Struct, frozen=True):
    """What would become of an unfinished turn. It is "unknown" if only a new answer or a new wait could tell."""

    session: str
    turn: str
    handler: str
    verdict: Verdict
    detail: str = ""


class _Unknown(QuiesceError):
    pass


class _DryRun(Attempt):
    """It goes past its journal only to reach an effect that the journal holds, and never starts one."""

    def __init__(self, session: Session, delivery: Delivery, journal: Journal) -> None:
        super().__init__(session, delivery, journal)
        self.is_live = False
        self.recorded = set(journal.entries)

    async def go_live(self, frame: Frame, given: object, tool: Tool | None = None) -> None:
        entry = self.journal.entries.get(frame.id)
        if entry and entry.effect != "none":  # it is running now, or was interrupted
            self.replay.match(entry.id, with_children=True)
            await self.stop_when_quiet(frame, Parked())
        if not (entry or self.replay.missing_effects or any(self.replay.unmatched_below(frame))):
            await self.stop_when_quiet(frame, Parked())
        if tool and tool.unpredictable:
            await self.flight.until(frame, lambda: not self.replay.missing_effects)
            reason: Exception = Parked()
            if self.replay.missing_effects:
                reason = _Unknown(f'it asks "{frame.name}" something new before it has repeated its effects')
            await self.stop_when_quiet(frame, reason)

    async def start_effect(self, frame: Frame, entry: Entry, batch: Batch | None = None) -> None:
        await self.flight.until(frame, lambda: not self.replay.missing_effects)
        try:
            self.replay.check_effects(entry, frame.given)
        except Diverged as diverged:
            await self.flight.abandon(frame, diverged)
        await self.stop_when_quiet(frame, Parked())


async def rehearse(kernel: Kernel, *, handlers: Collection[str] = ()) -> list[Rehearsal]:
    """The first unfinished turn of each session, and any behind it that could not run.

    Given `handlers`, only the turns whose handler fits one of those patterns.
    The kernel must be an "inspector". Handlers, hooks and tools with no effect run, and nothing is stored or sent.
    """
    core = core_of(kernel)
    found: list[Rehearsal] = []
    if core.role != "inspector":
        raise InvalidInput('a rehearsal needs a kernel with role="inspector", which loads plugins and runs no turn')
    mounted = await _handlers(core)
    slots = anyio.Semaphore(_AT_ONCE)

    def is_wanted(delivery: Delivery) -> bool:
        return any(fnmatchcase(delivery.handler, pattern) for pattern in handlers or ["*"])

    async def rehearse_one(runtime: Runtime, name: str) -> None:
        session = await Session(runtime, name).load()
        is_first = True
        async for delivery in _inbox_of(session):
            if is_wanted(delivery):
                with suppress(Fenced):  # it has ended meanwhile
                    journal = await session.journal(delivery) if is_first else Journal(delivery.id, delivery.journal)
                    verdict, detail = await _judge(core, session, delivery, journal, mounted.get(delivery.handler))
                    if is_first or verdict != "follows":
                        found.append(Rehearsal(name, delivery.id, delivery.handler, verdict, detail))
            is_first = False
        slots.release()

    async def rehearse_posted(runtime: Runtime) -> None:
        """These have no journal yet, so only a missing handler can stop one."""
        async for name, delivery in waiting_messages(runtime.ledger):
            if is_wanted(delivery) and delivery.handler not in mounted:
                found.append(Rehearsal(name, delivery.id, delivery.handler, *_no_handler(delivery)))

    with _read_only(core.runtime) as unseen:
        await rehearse_posted(unseen)  # first, so that one which a worker moves meanwhile is not missed
        async with anyio.create_task_group() as tasks:
            async for name in logs_under(unseen.ledger, INBOX):
                await slots.acquire()
                tasks.start_soon(rehearse_one, unseen, name)
    return sorted(dict.fromkeys(found), key=lambda each: each.session)


def _no_handler(delivery: Delivery) -> tuple[Verdict, str]:
    return "no handler", f'nothing here mounts "{delivery.handler}"'


async def _handlers(core: Core) -> dict[str, Handler]:
    """By name, and by the names that they have had under a trigger, whose turns follow them."""
    mounts = core.host.table.generation
    found = dict(mounts.handlers)
    for name, recorded in (await read_triggers(core.runtime.ledger))[0].items():
        trigger = mounts.triggers.get(name)
        if trigger and trigger.handler in mounts.handlers:
            names = *recorded.former, recorded.trigger.handler
            former = [old for old in names if old.startswith(f"{recorded.plugin}.")]
            found = dict.fromkeys(former, mounts.handlers[trigger.handler]) | found
    return found


class _Unwritten:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ledger, name)

    async def commit(self, batch: Batch) -> dict[str, int]:
        return {log: 0 for log, _ in batch.appends}


@contextmanager
def _read_only(runtime: Runtime) -> Iterator[Runtime]:
    """A plugin may write through its `Kernel`, so the kernel's own ledger is the one that drops commits."""
    real = runtime.ledger
    runtime.ledger = cast(Ledger, _Unwritten(runtime.ledger))
    unseen = copy.copy(runtime)
    unseen.bus = cast(Bus, SimpleNamespace(publish=lambda topic, payload: None))
    try:
        yield unseen
    finally:
        runtime.ledger = real


async def _inbox_of(session: Session) -> AsyncIterator[Delivery]:
    after = session.head.cursor
    while page := await read_page(session.runtime.ledger, INBOX + session.name, after):
        for record in page:
            yield decode_delivery(record.value)
        after = page[-1].position


def _broken_undo(core: Core, delivery: Delivery, journal: Journal) -> str | None:
    """Why an undo call that the turn has registered, or is to make, could not be made."""
    calls = [_json.decode(entry.result) for entry in journal.undos() if not entry.child]
    if delivery.undoes:
        calls.append(delivery.event.data)
    for call in calls:
        name = call["tool"]
        tool = core.host.table.generation.tools.get(name)
        if tool is None:
            return f'it has an undo call to "{name}", which nothing here mounts'
        try:
            tool.validate(call["args"])
        except ValueError:  # its text may quote the arguments
            return f'it has an undo call to "{name}", which no longer takes those arguments'
    return None


async def _judge(
    core: Core, session: Session, delivery: Delivery, journal: Journal, handler: Handler | None
) -> tuple[Verdict, str]:
    has_work = bool(journal.entries or delivery.undoes)
    if handler and not has_work:
        return "follows", ""
    cancelled = await is_cancelled(session.runtime.ledger, delivery.id)
    if handler is None:
        if cancelled and not journal.undos():
            return "follows", ""
        return _no_handler(delivery)
    broken = _broken_undo(core, delivery, journal)
    if broken:
        return "fails", broken
    is_ending = cancelled or delivery.undoes or ENDING in journal.entries
    if is_ending or not any(entry.binding for entry in journal.entries.values()):
        return "follows", ""
    table = core.host.table
    hooks = table.hooks.without_call_hooks(())
    while True:
        attempt = _DryRun(session, delivery, journal)
        outcome = await _run(Calls(attempt, table.generation, hooks, traced=False), handler)
        verdict, error = _verdict(attempt, outcome)
        if error is None:
            return verdict, ""
        if not isinstance(error, Diverged) or journal.divergence:
            return verdict, await hooks.run_redact_error(explain(error))
        journal = await session.journal(delivery)
        journal.divergence = error  # the handler gets one run in which to acknowledge it


async def _run(calls: Calls, handler: Handler) -> BaseException | None:
    outcome = await Run(calls, handler, _PATIENCE).until_stopped()
    if isinstance(outcome, DeadlinePassed):
        return _Unknown(f"it had not reached the end of its journal after {_PATIENCE:g} s")
    if isinstance(outcome, BaseException):
        return outcome
    return None


def _verdict(attempt: _DryRun, outcome: BaseException | None) -> tuple[Verdict, BaseException | None]:
    missing = attempt.replay.missing_effects
    if isinstance(outcome, Diverged):
        return "diverges", outcome
    if isinstance(outcome, _Unknown):
        return "unknown", outcome
    if outcome and not isinstance(outcome, Parked):
        was_failing = attempt.journal.status.failures and not missing
        if was_failing:
            return "follows", None
        return "fails", outcome
    new = _new_waits(attempt)
    if missing and new:
        return "unknown", _Unknown(f'it has a new wait, for "{new[0].key}", before it has repeated its effects')
    try:
        attempt.replay.check_effects()
    except Diverged as diverged:
        return "diverges", diverged
    return "follows", None


def _new_waits(attempt: _DryRun) -> list[Wait]:
    return [waiter.wait for frame, waiter in attempt.flight.waiters.items() if frame.id not in attempt.recorded]
