"""Taking a scope's events out of wherever the filters hold them."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from quiesce import Event, InvalidInput, Kernel, Transaction, convert
from quiesce.contracts.agent import FILTERED_OPTION
from quiesce.contracts.control import JUDGE
from quiesce.contracts.keys import Cleanup
from quiesce.contracts.names import child_session

from ._entry import FILTERS, JUDGED, Entry
from ._gate import GATE, MOVE_UP
from ._judging import DECIDED, Decision, Docket, docket_key

if TYPE_CHECKING:
    from quiesce.admin import SessionStatus

_PAGE = 200
_IN_A_BATCH = re.compile(r"(?:scopes/[^/]+/)?triggers/batch/[^/]+/[^/]+/\d+")
_HELD_ALONE = re.compile(r"(?:scopes/[^/]+/)?triggers/(?:debounce|lines)/[^/]+/[^/]+")


class _Holder(msgspec.Struct):
    """A debounced event, a place in a line, a case or a decision."""

    event: Event | None = None


async def erase_filtered(kernel: Kernel, scope: str, cleanup: Cleanup) -> None:
    """The gate's sessions hold events of every scope, and those that it refused are held nowhere else."""
    from quiesce.admin import triggers

    gated = [each.options[FILTERED_OPTION] for each in await triggers(kernel) if each.handler == GATE]
    targets = [convert(entry, Entry).trigger() for entry in gated]

    def is_for_scope(event: Event) -> bool:
        for target in targets:
            with suppress(InvalidInput):
                if target.scope and target.matches(event.subject) and event.render(target.scope) == scope:
                    return True
        return event.subject in (JUDGE, DECIDED) and _holds_owned(event.data, cleanup)

    await cleanup.drop_events(is_for_scope, [FILTERS, JUDGED])
    await _delete_judges(kernel, scope, cleanup)
    for key in await kernel.scan(type=msgspec.Raw):
        if _IN_A_BATCH.fullmatch(key) or _HELD_ALONE.fullmatch(key):
            await _drop_if_owned(kernel, key, cleanup)


def _holds_owned(value: object, cleanup: Cleanup) -> bool:
    with suppress(InvalidInput):
        event = convert(value, _Holder).event
        return event is not None and cleanup.owns(event)
    return False


async def _drop_if_owned(kernel: Kernel, key: str, cleanup: Cleanup) -> None:
    """A transaction, since the gate may put another's event under the same key meanwhile."""

    async def drop(keys: Transaction) -> None:
        if _IN_A_BATCH.fullmatch(key):
            is_owned = any(map(cleanup.owns, await keys.get(key, [], type=list[Event])))
        else:
            is_owned = _holds_owned(await keys.get(key), cleanup)
        if is_owned:
            keys.delete(key)

    await kernel.transact(drop)


async def _delete_judges(kernel: Kernel, scope: str, cleanup: Cleanup) -> None:
    """Those that judge its events for a trigger of no scope, or of another. Its own go with its other sessions."""
    from quiesce import admin

    async for judge in _judges(kernel):
        if judge.scope == scope:
            continue
        cases = [judge.event] if judge.event else [turn.event for turn in await kernel.history(judge.name, limit=1)]
        if any(_holds_owned(case.data, cleanup) for case in cases):
            with suppress(InvalidInput):  # retention was quicker
                await admin.delete_session(kernel, judge.name, undo=False)
            await drop_docket(kernel, judge.name, judge.scope, cleanup)  # its decision, if it made one, goes too


async def _judges(kernel: Kernel) -> AsyncIterator["SessionStatus"]:
    """They are named as children are, so the search passes over the other sessions."""
    from quiesce import admin

    first = child_session("")
    after = first
    while after.startswith(first) and (page := await admin.find_sessions(kernel, after=after, limit=_PAGE)):
        for status in page:
            if status.handler == JUDGE:
                yield status
        after = page[-1].name


async def has_a_queued_decision(kernel: Kernel, judge: str) -> bool:
    """If so, its docket must outlast its session. Retention may remove that before a worker has taken the decision."""
    from quiesce.admin import unfinished_turns

    if await kernel.get(docket_key(judge), type=msgspec.Raw) is None:
        return False
    queued = [turn.event for turn in await unfinished_turns(kernel, JUDGED) if turn.handler == DECIDED]
    return any(event.data_as(Decision).judge == judge for event in queued)


async def drop_docket(kernel: Kernel, judge: str, scope: str | None, cleanup: Cleanup) -> None:
    docket = await kernel.get(docket_key(judge), type=Docket)
    if docket is None:
        return
    await cleanup.delete(docket_key(judge))
    if scope is None and not docket.failed:  # a scope may be being erased, so its sessions are not named anew
        for waiting in dict.fromkeys(waiter.session for waiter in docket.waiters):
            await kernel.send(MOVE_UP, waiting, session=JUDGED)
