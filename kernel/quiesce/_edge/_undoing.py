"""How a turn that fails or is cancelled is undone before it ends.

Its ending is first stored in its journal. Each undo call then runs as a turn of its own, in one session, so they keep
their order and have a journal, retries and a dead letter each. The turn ends when they have.
"""

from typing import Any

import msgspec

from .._mounts._hooks import Hooks
from .._mounts._tool import Handler
from .._storage._family import cancel_family
from .._storage._inbox import place_of
from .._storage._ledger import Batch
from .._storage._runtime import Runtime, derive_id, logger
from .._storage._session import Session
from .._values import _json
from .._values._errors import Cancelled, explain, locate
from .._values._event import Event
from .._values._records import ENDING, INBOX, UNDO, Delivery, Entry, Problem, Wait
from .._values._traceparent import passed_on
from ._attempt import Attempt
from ._turn import Turn

_AT_ONCE = 100


async def _run_undo(turn: Turn, event: Event) -> Any:
    return await turn.call(event.data["tool"], event.data["args"])


UNDOER = Handler("undo", _run_undo)


async def begin(attempt: Attempt, hooks: Hooks, error: BaseException) -> None:
    """From here on the handler does not run again. The entry holds what `fail` needs."""
    journal = attempt.journal
    whole = await hooks.run_redact_error(explain(error))
    problem = Problem(whole, "cancelled" if isinstance(error, Cancelled) else "failed", False)
    shown = msgspec.Raw(_json.dumps(await hooks.run_show_error(error, locate(error))))
    log = tuple(attempt.root.log)
    now = attempt.runtime.clock()
    journal.put(Entry(ENDING, ENDING, binding=True, result=shown, error=problem, log=log, time=now))
    journal.status.clear_waits()
    await attempt.save()
    logger.info('session "%s" undoes %d steps of its turn', attempt.session.name, len(journal.undos()))


async def advance(attempt: Attempt) -> bool:
    """Stop the descendants, then start the undo calls. True once all have ended."""
    runtime = attempt.runtime
    journal = attempt.journal
    unsent = [entry for entry in journal.undos() if not entry.child]
    if unsent:
        children = [entry.child for entry in journal.entries.values() if entry.child and entry.name != UNDO]
        family = await cancel_family(runtime, children)
        running = [each for each in family.unfinished if each.is_current]  # one that is queued will never begin
        if running:
            await _note_wait(attempt, "child", running[0].session)
            return False
        for at in range(0, len(unsent), _AT_ONCE):
            await _send(attempt, unsent[at : at + _AT_ONCE], unsent[-1])
    last = journal.undos()[-1].child
    assert last
    if await _is_unfinished(runtime, *last):
        await _note_wait(attempt, "undo", last[0])
        return False
    return True


async def _is_unfinished(runtime: Runtime, session: str, turn: str) -> bool:
    loaded = await Session(runtime, session).load()
    return bool(await place_of(runtime.ledger, session, turn, loaded.head.cursor))


async def _note_wait(attempt: Attempt, kind: str, session: str) -> None:
    """Store what the turn waits for, so that an operator can see it."""
    status = attempt.journal.status
    if [(wait.kind, wait.about) for wait in status.waits] != [(kind, session)]:
        status.waits = [Wait("", kind, session, attempt.runtime.clock(), None)]
        await attempt.save()


async def _send(attempt: Attempt, undos: list[Entry], last: Entry) -> None:
    failed = attempt.delivery
    number = attempt.session.head.turns
    batch = Batch()
    session = f"undo-{derive_id(failed.id, number)}"
    # With no origin, the calls are not refused by a budget that the turn or its session has spent.
    context = {name: value for name, value in failed.context.items() if name != "origin"}
    headers = passed_on(failed.event.headers, failed.id)
    for entry in undos:
        id = derive_id(session, entry.id)
        event = Event("undo", entry.result, id, attempt.runtime.clock(), failed.event.id, 0, attempt.scope, headers)
        # Under the turn's own handler, so that it goes to a worker that has the tools.
        undo = Delivery(id, event, failed.handler, attempt.scope, context=context, undoes=attempt.session.name)
        undo.more_undos = entry is not last
        batch.appends.append((INBOX + session, _json.dumps(undo)))
        attempt.journal.put(msgspec.structs.replace(entry, child=(session, id), binding=True))
    batch.wakes.append((session, failed.handler))
    async with attempt.session.lock:
        await attempt.session.flush(attempt.journal, batch)
