"""The figures that a monitor watches, and the search for sessions by their state."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from fnmatch import fnmatchcase

import anyio.lowlevel
import msgspec

from .._kernel import Kernel, core_of
from .._storage._inbox import names_with_logs
from .._storage._ledger import Ledger
from .._storage._paging import Span, check_limit
from .._storage._runtime import Runtime
from .._storage._session import Session
from .._values._decoding import decode_head
from .._values._records import CURSOR, EVENTS, INBOX, SESSION, Progress
from ._dead_letters import is_within, pages_of_dead
from ._overview import SessionStatus, SessionWait, count_after, glance, session_status
from ._workers import handlers, workers

_PAGE = 200


class Census(msgspec.Struct):
    """Of the whole deployment. `waits` counts sessions, by each kind of thing that they wait for."""

    time: float
    workers: int = 0
    unrouted: int = 0
    backlog: int = 0  # turns that have not ended
    busy: int = 0  # sessions whose turn runs, or needs a worker
    waits: dict[str, int] = {}
    oldest_turn: float | None = None  # the time of the event of the oldest unfinished turn
    oldest_busy: float | None = None  # the same, of those that wait for nothing
    dead_letters: int = 0


async def census(kernel: Kernel, *, observe: Callable[[SessionStatus], None] = lambda status: None) -> Census:
    """It reads what is unfinished or dead, a page at a time. `observe` is shown each unfinished session."""
    runtime = core_of(kernel).runtime
    waits = Counter[str]()
    ledger = runtime.ledger
    found = Census(runtime.clock(), len(await workers(kernel)))
    found.unrouted = await count_after(ledger, EVENTS, int((await ledger.get(CURSOR)).value or 0))
    async for name in logs_under(ledger, INBOX):
        status = await session_status(kernel, name)
        if status.turn is None or status.time is None:
            continue
        observe(status)
        found.backlog += await _in_inbox(runtime, name)
        found.oldest_turn = _earlier(status.time, found.oldest_turn)
        waits.update({wait.kind for wait in status.waits})
        if not status.waits:
            found.busy += 1
            found.oldest_busy = _earlier(status.time, found.oldest_busy)
    async for page in pages_of_dead(ledger):
        found.dead_letters += len(page)
    found.waits = dict(waits)
    return found


async def backlog(kernel: Kernel) -> int:
    """How many turns are in inboxes and have not ended. It reads every inbox, so ask seldom."""
    runtime = core_of(kernel).runtime
    return sum([await _in_inbox(runtime, name) async for name in logs_under(runtime.ledger, INBOX)])


async def ready_turns(kernel: Kernel, *, most: int) -> int:
    """How many events and turns lack only a worker, up to `most`. A session that waits for a key counts for none."""
    runtime = core_of(kernel).runtime
    ledger = runtime.ledger
    total = await count_after(ledger, EVENTS, int((await ledger.get(CURSOR)).value or 0))
    async for name in logs_under(ledger, INBOX):
        if total >= most:
            break
        session = await Session(runtime, name).load()
        if not (session.latest and session.latest.status.waiting):
            total += await count_after(ledger, INBOX + name, session.head.cursor)
    return min(total, most)


async def _in_inbox(runtime: Runtime, session: str) -> int:
    loaded = await Session(runtime, session).load()
    return await count_after(runtime.ledger, INBOX + session, loaded.head.cursor)


def _earlier(time: float, other: float | None) -> float:
    return time if other is None else min(time, other)


async def find_sessions(
    kernel: Kernel,
    *,
    states: Collection[str] = (),
    handler: str | None = None,
    scope: str | None = None,
    before: float | None = None,
    since: float | None = None,
    after: str = "",
    limit: int | None = None,
) -> list[SessionStatus]:
    """Sessions in the order of their names, past the name `after`. A search for unfinished ones reads no others.

    `states` are those of `SessionStatus`, or kinds of wait, such as "limit". `handler` may be a pattern. `before` and
    `since` bound the status's `time`.
    """

    def fits(status: SessionStatus) -> bool:
        its_states = {status.state, *(wait.kind for wait in status.waits)}
        if states and its_states.isdisjoint(states):
            return False
        if not is_within(status.time or 0.0, since, before):
            return False
        return scope in (None, status.scope) and fnmatchcase(status.handler or "", handler or "*")

    ledger = core_of(kernel).runtime.ledger
    served = await handlers(kernel, running=True) if "handler" in states else None
    page_size = min(check_limit(limit) or _PAGE, _PAGE)
    only_unfinished = states and {"committed", "failed", "cancelled"}.isdisjoint(states)
    found: list[SessionStatus] = []
    while len(found) != limit:
        if only_unfinished:
            names = await _page_under(ledger, INBOX, after, page_size)
        else:
            names = await names_with_logs(ledger, after, page_size)
        for status, _ in await glance(kernel, names):
            if served is not None and status.turn and status.handler not in served:
                status.waits.append(SessionWait("handler", status.handler or "", None, status.time))
            if (status.turns or status.turn) and fits(status) and len(found) != limit:
                found.append(status)
        if len(names) < page_size:
            break
        after = names[-1]
        page_size = min(2 * page_size, _PAGE)  # a search passes over many
        await anyio.lowlevel.checkpoint()
    return found


async def _page_under(ledger: Ledger, prefix: str, after: str, size: int) -> list[str]:
    return [log.removeprefix(prefix) for log in await ledger.logs_page(Span(prefix, prefix + after, limit=size))]


async def pages_under(ledger: Ledger, prefix: str) -> AsyncIterator[list[str]]:
    """The names of the logs, without the prefix."""
    after = ""
    while page := await _page_under(ledger, prefix, after, _PAGE):
        yield page
        after = page[-1]
        await anyio.lowlevel.checkpoint()


async def logs_under(ledger: Ledger, prefix: str) -> AsyncIterator[str]:
    async for page in pages_under(ledger, prefix):
        for name in page:
            yield name


async def removed_sessions(runtime: Runtime) -> AsyncIterator[str]:
    """Those whose last record is the mark that a removal leaves."""
    async for page in pages_under(runtime.ledger, SESSION):
        for name, last in zip(page, await runtime.last_of_each([SESSION + name for name in page]), strict=True):
            record = decode_head(last.value) if last else None
            if isinstance(record, Progress) and not record.turn:
                yield name
