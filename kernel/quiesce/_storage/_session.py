"""A session as the worker that holds it sees it. Every write swaps the session's version: that is the fence."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import anyio
import msgspec

from .._values import _json
from .._values._decoding import decode_delivery, decode_head, decode_session
from .._values._errors import Cancelled, Conflict, Fenced, LedgerError
from .._values._records import CANCEL, INBOX, SESSION, Delivery, Edge, Entry, Head, Progress, Status, TurnRecord
from ._contention import PlaceInLine
from ._journal import Journal
from ._ledger import Batch, Ledger, Record, Stored, read_page
from ._paging import check_limit
from ._runtime import Runtime, logger
from ._strays import without_stray

T = TypeVar("T")
_PAGE_BYTES = 64 << 10


class Session:
    def __init__(self, runtime: Runtime, name: str) -> None:
        self.runtime = runtime
        self.name = name
        self.head = Head()
        self.version = 0
        self.latest: Progress | None = None  # as loaded, if a turn was under way
        self.lock = asyncio.Lock()  # parallel calls flush one at a time
        self.place = PlaceInLine(runtime.lines, f'session "{name}"')
        self.line = f"the log of session {name}"  # where those stand who write to it from outside
        self.since = 0  # the journal is the records after this position
        self._cancelled = False  # a cancel of the current turn has moved the version
        self._written: dict[str, Stored] = {}  # by the last edge, if the next delivery was already there
        self._uncancelled: str | None = None  # the turn that the last edge found not to be cancelled
        self._looks_ahead = True
        self.had_only_one = False  # the inbox, when it was last read
        self._inbox: deque[tuple[int, Delivery]] = deque()

    async def load(self) -> "Session":
        last = await self.runtime.ledger.last(SESSION + self.name)
        if last:
            record = decode_head(last.value)
            self.head = record.head
            self.version = last.position
            self.since = last.position
            if isinstance(record, Progress):
                self.latest = record
                self.since = record.since
        return self

    @property
    def unfinished(self) -> bool:
        return bool(self._inbox)

    async def next_delivery(self) -> Delivery | None:
        if not self._inbox:
            records = await read_page(self.runtime.ledger, INBOX + self.name, self.head.cursor, 64, _PAGE_BYTES)
            self.had_only_one = len(records) == 1 and len(records[0].value) < _PAGE_BYTES
            self._inbox.extend((record.position, decode_delivery(record.value)) for record in records)
        if self._inbox:
            return self._inbox[0][1]
        return None

    def take_written(self) -> dict[str, Stored]:
        written = self._written
        self._written = {}
        return written

    async def is_cancelled(self, turn: str) -> bool:
        """Once a turn is the current one, a cancel moves the fence. So the look can be part of the edge before it."""
        known = self._uncancelled == turn
        self._uncancelled = None
        return not known and (await self.runtime.ledger.get(CANCEL + turn)).value is not None

    async def journal(self, delivery: Delivery) -> Journal:
        if not self.latest:
            return Journal(delivery.id, delivery.journal)
        own = []
        for stored in await self.runtime.ledger.read(SESSION + self.name, self.since):
            record = decode_session(stored.value)
            if not isinstance(record, Progress):  # the turn has ended since this session was loaded
                raise Fenced
            if record.turn == delivery.id:  # others are of skipped or erased messages
                own.append(record)
        return Journal(delivery.id, delivery.journal, own)

    async def flush(self, journal: Journal, batch: Batch, binding: Sequence[Entry] = ()) -> None:
        """Store what is new in the journal, and make the given entries binding."""
        unsaved = dict(journal.unsaved)
        usage = journal.usage[journal.usage_saved :]
        entries = {id: entry for id, entry in unsaved.items() if entry}
        entries.update((entry.id, msgspec.structs.replace(entry, binding=True)) for entry in binding)
        forget = [id for id in unsaved if id not in entries]
        nonce = self.runtime.new_id()
        record = Progress(
            self.head, self.since, journal.turn, journal.status, nonce, [*entries.values()], forget, usage
        )
        await self._append(record, batch, unless_cancelled=bool(binding))
        journal.mark_saved(unsaved, len(usage), binding)

    async def end_turn(self, turn: TurnRecord, batch: Batch) -> None:
        """Append the turn, advance the inbox and drop the journal, all in the given batch."""
        head = Head(self._inbox[0][0], turn.number, self.head.scope_for(turn.scope))
        batch.trims.append((INBOX + self.name, 0, head.cursor))
        is_plain_append = not (batch.puts or batch.appends or batch.updates or batch.expect_keys)  # a guard costs more
        following = None
        if len(self._inbox) > 1 and self._looks_ahead and not is_plain_append:
            following = self._inbox[1][1].id
            batch.expect_keys[CANCEL + following] = 0
        self._looks_ahead = False  # if this try fails, that guard may be why
        await self._append(Edge(head, turn), batch, unless_cancelled=turn.status != "cancelled")
        self.since = self.version
        self._move_on(head)
        self._uncancelled = following
        self._looks_ahead = True
        if self._inbox:
            self._written = {key: Stored(batch.puts[key], version) for key, version in batch.versions.items()}

    async def skip(self, batch: Batch) -> None:
        """Advance the inbox past a delivery that is not the session's to handle, and keep nothing of it."""
        position, delivery = self._inbox[0]
        nonce = self.runtime.new_id()
        head = msgspec.structs.replace(self.head, cursor=position)
        batch.trims.append((INBOX + self.name, 0, position))
        await self._append(Progress(head, self.since, delivery.id, Status(), nonce), batch)
        self._move_on(head)

    def _move_on(self, head: Head) -> None:
        self._inbox.popleft()
        self.head = head
        self.latest = None
        self._cancelled = False
        self.place = PlaceInLine(self.runtime.lines, f'session "{self.name}"')

    async def _append(self, record: Progress | Edge, batch: Batch, unless_cancelled: bool = False) -> None:
        log = SESSION + self.name
        value = _json.dumps(record)
        trims = batch.trims
        batch.appends.append((log, value))
        pause = 0.05
        while not (unless_cancelled and self._cancelled):
            batch.expect_logs[log] = self.version
            if isinstance(record, Edge) and self.version != self.since:
                batch.trims = [*trims, (log, self.since, self.version)]
            try:
                with anyio.CancelScope(shield=True):  # a cancel must not leave the version in doubt
                    await self.runtime.lines.give_way(self.line)
                    if await self._commit(log, value, batch):
                        return
            except LedgerError as error:
                # This record may hold the only copy of an effect's result, so it waits for the ledger.
                logger.warning('session "%s" cannot be saved, and will be tried again: %s', self.name, error)
                pause = min(pause * 2, 5)
                await anyio.sleep(pause)
        raise Cancelled

    async def _commit(self, log: str, value: bytes, batch: Batch) -> bool:
        """False if only a cancel came between. It moves the version so that its turn cannot miss it."""
        try:
            self.version = (await self.runtime.commit(batch))[log]
            return True
        except Conflict:
            newer = await self.runtime.ledger.read(log, self.version, 1)
            if not newer:
                if self.latest and not self.latest.turn and not await self.runtime.ledger.last(log):
                    raise Fenced from None  # it was loaded from the mark of a removed session, which has gone since
                raise
        if newer[0].value == value:  # an earlier try landed after all
            self.version = newer[0].position
            return True
        record = decode_head(newer[0].value)
        if not (isinstance(record, Progress) and record.nonce.startswith(CANCEL) and record.head == self.head):
            raise Fenced
        self.version = newer[0].position
        self._cancelled = True
        return False


async def change_from_outside(runtime: Runtime, name: str, change: Callable[[Session], Awaitable[T]]) -> T:
    """Try a change until it meets no `Conflict`. The session's worker gives way, or a busy turn would always win."""
    place = PlaceInLine(runtime.lines, "a cancel or a removal")
    try:
        while True:
            session = await Session(runtime, name).load()
            with suppress(Conflict):
                return await change(session)
            await place.lose([session.line])
    finally:
        place.leave()


async def read_turns(
    ledger: Ledger,
    session: str,
    after: int = 0,
    before: int | None = None,
    limit: int | None = None,
    reverse: bool = False,
) -> list[TurnRecord]:
    """The finished turns strictly between two positions: the first `limit`, or in `reverse` the last."""
    return [without_stray(turn) for turn in await stored_turns(ledger, session, after, before, limit, reverse)]


async def stored_turns(
    ledger: Ledger,
    session: str,
    after: int = 0,
    before: int | None = None,
    limit: int | None = None,
    reverse: bool = False,
) -> list[TurnRecord]:
    """As `read_turns`, but with other scopes' messages whole, so that an erasure can find them."""
    log = SESSION + session
    end = math.inf if before is None else before
    limit = check_limit(limit)
    if limit is None:
        found = _turns_in(record for record in await ledger.read(log, after) if record.position < end)
        if reverse:
            return found[::-1]
        return found
    found = []
    wanted = limit
    while len(found) < limit:
        if reverse:
            page = await ledger.read_back(log, before, wanted)
        else:
            page = await ledger.read(log, after, wanted)
        within = [record for record in page if after < record.position < end]
        found += _turns_in(within)
        if len(within) < wanted:
            break
        if reverse:
            before = page[-1].position
        else:
            after = page[-1].position
        wanted = max(limit - len(found), min(2 * wanted, 64))  # a journal's records lay between
    return found[:limit]


def _turns_in(records: Iterable[Record]) -> list[TurnRecord]:
    decoded = ((record.position, decode_session(record.value)) for record in records)
    return [msgspec.structs.replace(edge.turn, position=at) for at, edge in decoded if isinstance(edge, Edge)]
