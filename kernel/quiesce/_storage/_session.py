"""A session as the worker that holds it sees it. Every write swaps the session's version: that is the fence."""

import asyncio
from collections import deque
from collections.abc import Sequence

import anyio
import msgspec

from .._values import _json
from .._values._decoding import decode_delivery, decode_head, decode_session
from .._values._errors import Conflict, Fenced, LedgerError
from .._values._records import INBOX, SESSION, Delivery, Edge, Entry, Head, Progress, TurnRecord
from ._journal import Journal
from ._ledger import Batch, Ledger
from ._runtime import Runtime, logger


class Session:
    def __init__(self, runtime: Runtime, name: str) -> None:
        self.runtime = runtime
        self.name = name
        self.head = Head()
        self.version = 0
        self.latest: Progress | None = None  # as loaded, if a turn was under way
        self.lock = asyncio.Lock()  # parallel calls flush one at a time
        self._since = 0
        self._inbox: deque[tuple[int, Delivery]] = deque()

    async def load(self) -> "Session":
        if last := await self.runtime.ledger.last(SESSION + self.name):
            record = decode_head(last.value)
            self.head, self.version, self._since = record.head, last.position, last.position
            if isinstance(record, Progress):
                self.latest, self._since = record, record.since
        return self

    @property
    def unfinished(self) -> bool:
        return bool(self._inbox)

    async def next_delivery(self) -> Delivery | None:
        if not self._inbox:
            records = await self.runtime.ledger.read(INBOX + self.name, self.head.cursor, 16)
            self._inbox.extend((record.position, decode_delivery(record.value)) for record in records)
        return self._inbox[0][1] if self._inbox else None

    async def journal(self, delivery: Delivery) -> Journal:
        stored = await self.runtime.ledger.read(SESSION + self.name, self._since) if self.latest else []
        records = [record for each in stored if isinstance(record := decode_session(each.value), Progress)]
        if len(records) != len(stored):  # the turn has ended since this session was loaded
            raise Fenced
        return Journal(delivery.id, delivery.journal, records)

    async def flush(self, journal: Journal, batch: Batch, binding: Sequence[Entry] = ()) -> None:
        """Store what is new in the journal, and make the given entries binding."""
        unsaved, usage = dict(journal.unsaved), journal.usage[journal.usage_saved :]
        entries = {id: entry for id, entry in unsaved.items() if entry}
        entries.update((entry.id, msgspec.structs.replace(entry, binding=True)) for entry in binding)
        forget = [id for id in unsaved if id not in entries]
        nonce = self.runtime.new_id()
        record = Progress(
            self.head, self._since, journal.turn, journal.status, nonce, [*entries.values()], forget, usage
        )
        await self._append(record, batch)
        journal.mark_saved(unsaved, len(usage), binding)

    async def end_turn(self, turn: TurnRecord, batch: Batch) -> None:
        """Append the turn, advance the inbox and drop the journal, all in the given batch."""
        head = Head(self._inbox[0][0], turn.number, self.head.scope_for(turn.scope))
        batch.trims.append((INBOX + self.name, 0, head.cursor))
        if self.version != self._since:
            batch.trims.append((SESSION + self.name, self._since, self.version))
        await self._append(Edge(head, turn), batch)
        self.head, self._since, self.latest = head, self.version, None
        self._inbox.popleft()

    async def _append(self, record: Progress | Edge, batch: Batch) -> None:
        log, value = SESSION + self.name, _json.dumps(record)
        batch.expect_logs[log] = self.version
        batch.appends.append((log, value))
        pause = 0.05
        while True:
            try:
                with anyio.CancelScope(shield=True):  # a cancel must not leave the version in doubt
                    self.version = await self._commit(log, value, batch)
                return
            except LedgerError as error:
                # This record may hold the only copy of an effect's result, so it waits for the ledger.
                logger.warning('session "%s" cannot be saved, and will be tried again: %s', self.name, error)
                await anyio.sleep(pause := min(pause * 2, 5))

    async def _commit(self, log: str, value: bytes, batch: Batch) -> int:
        try:
            return (await self.runtime.commit(batch))[log]
        except Conflict:
            last = await self.runtime.ledger.last(log)
            if last and last.value == value:  # an earlier try landed after all
                return last.position
            if (last.position if last else 0) != self.version:
                raise Fenced from None
            raise


async def read_turns(ledger: Ledger, session: str, after: int = 0) -> list[TurnRecord]:
    records = (
        (record.position, decode_session(record.value)) for record in await ledger.read(SESSION + session, after)
    )
    return [msgspec.structs.replace(edge.turn, position=at) for at, edge in records if isinstance(edge, Edge)]
