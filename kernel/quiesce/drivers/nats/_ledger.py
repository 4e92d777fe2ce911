"""The ledger port on one JetStream stream. A version or a position is a sequence in that stream."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import anyio

from ..._storage._ledger import Lane, Update
from ..._values._errors import LedgerError
from ..._values._records import FORMAT_KEY, INBOX
from .. import Batch, Conflict, Lease, Record, Span, Stored, Wake
from ._directory import Directory
from ._gate import Gate
from ._group import Guards, Value, Write, guarded
from ._names import Names
from ._notices import Notices
from ._parts import split
from ._queue import Bid, Queue
from ._stream import ROLLUP, Message, Outgoing, Size, Stream
from ._sweeper import Sweeper
from ._table import lane_headers
from ._values import current_values, last_value, last_values, read_values, read_values_back
from ._writer import Writer

FEATURES = ("allow_atomic", "allow_msg_ttl", "allow_rollup_hdrs")

_BATCH_MESSAGES = 1000
_BATCH_BYTES = 32 << 20
_DELETED = "Quiesce-Deleted"
_TOMBSTONE = {**ROLLUP, _DELETED: "1", "Nats-TTL": "600"}  # its expiry costs a reader a second look, and no more
_LONGEST_QUIET = 5.0  # no bell rings for a session that a commit has claimed, and its worker may have died
_LARGEST_WITH_BIDS = 1 << 20
_NO_BIDS_AFTER_A_LOSS = 1.0  # a lost bid fails its whole group, and shows that other workers have the same sessions
_LAYOUT = 1  # of subjects and headers; the kernel's own format is a key inside


def stream_config(names: Names, size: Size) -> dict[str, Any]:
    own = {"subjects": [f"{names.ledger}.>"], "storage": "file", "metadata": {"quiesce_layout": str(_LAYOUT)}}
    schedules = {"allow_msg_schedules": not size.max_bytes}  # the server allows none in a stream that can be full
    return own | schedules | dict.fromkeys(FEATURES, True)


def check_stream(info: Any) -> None:
    config = info["config"]
    layout = config.get("metadata", {}).get("quiesce_layout", "1")
    if layout != str(_LAYOUT):
        raise LedgerError(
            f"the stream {config['name']} has layout {layout}, and this quiesce reads {_LAYOUT}: upgrade quiesce"
        )
    harmful = ["max_age", "max_msgs_per_subject", *([] if config["discard"] == "new" else ["max_msgs", "max_bytes"])]
    limits = [name for name in harmful if config.get(name, 0) > 0]
    missing = [feature for feature in FEATURES if not config.get(feature)]
    if missing:
        raise LedgerError(f"the stream {config['name']} lacks {', '.join(missing)}: is every server 2.14.4 or later?")
    if limits:
        raise LedgerError(
            f"the stream {config['name']} has {', '.join(limits)}, which would delete state: remove it. "
            'Only max_bytes and max_msgs are safe, and only with discard "new".'
        )


def stored_in(message: Message | None) -> Stored:
    if message is None:
        return Stored(None, 0)
    return Stored(None if _DELETED in message.headers else message.data, message.sequence)


class NatsLedger:
    def __init__(self, stream: Stream, names: Names, sweeper: Sweeper, notices: Notices) -> None:
        self._notices = notices
        self.gate = Gate(stream, names)
        self._stream = stream
        self._names = names
        self._sweeper = sweeper
        self.writer = Writer(stream, self.gate, sweeper, names.guard, self._read)
        self._queue = Queue(stream, names, sweeper, self.writer)
        self._bids_from = 0.0
        self._bidding: dict[str, asyncio.Event] = {}  # by session, the end of the commit that bids for it
        self._witness = names.keys.subject(FORMAT_KEY)
        self._keys = Directory(stream, names.keys)
        self._logs = Directory(stream, names.logs)

    async def get(self, key: str) -> Stored:
        return await self._read(self._names.keys.subject(key))

    async def _read(self, subject: str) -> Stored:
        return stored_in(await last_value(self._stream, subject))

    async def scan(self, prefix: str) -> list[tuple[str, Stored]]:
        keys = self._names.keys
        await self.gate.wait()
        values = await current_values(self._stream, keys.under(prefix))
        found = {keys.name(each.subject): stored_in(each) for each in values}
        return [(key, found[key]) for key in sorted(found) if key.startswith(prefix) and found[key].value is not None]

    async def scan_page(self, span: Span) -> list[tuple[str, Stored]]:
        async def fetch(keys: list[str]) -> list[Stored | None]:
            found = await self._read_each([self._names.keys.subject(key) for key in keys])
            return [None if stored.value is None else stored for stored in found]

        await self.gate.wait()
        return await self._keys.page(span, fetch)

    async def _read_each(self, subjects: Sequence[str]) -> list[Stored]:
        return [stored_in(message) for message in await last_values(self._stream, subjects, self._witness)]

    async def logs_page(self, span: Span) -> list[str]:
        return [log for log, _ in await self._logs.page(span, self.last_of_each)]

    async def last_of_each(self, logs: Sequence[str]) -> list[Record | None]:
        values = await last_values(self._stream, [self._names.logs.subject(log) for log in logs], self._witness)
        return [Record(value.sequence, value.data) if value else None for value in values]

    async def read_back(self, log: str, before: int | None, limit: int) -> list[Record]:
        values = await read_values_back(self._stream, self._names.logs.subject(log), before, limit)
        return [Record(value.sequence, value.data) for value in values]

    async def read(self, log: str, after: int = 0, limit: int | None = None) -> list[Record]:
        values = await read_values(self._stream, self._names.logs.subject(log), after, limit)
        return [Record(value.sequence, value.data) for value in values]

    async def read_page(self, log: str, after: int, limit: int, max_bytes: int) -> list[Record]:
        values = await read_values(self._stream, self._names.logs.subject(log), after, limit, max_bytes)
        return [Record(value.sequence, value.data) for value in values]

    async def last(self, log: str) -> Record | None:
        value = await last_value(self._stream, self._names.logs.subject(log))
        if value:
            return Record(value.sequence, value.data)
        return None

    async def logs(self, prefix: str) -> list[str]:
        subjects, _ = await self._stream.subjects(self._names.logs.under(prefix))
        names = map(self._names.logs.name, subjects)
        return sorted(name for name in names if name.startswith(prefix))

    async def commit(self, batch: Batch) -> dict[str, int]:
        for session, _ in batch.wakes:
            while session in self._bidding:  # a lost bid is tried again, and this message must not pass it
                await self._bidding[session].wait()
        bids = self._bids(batch)
        if not bids:
            return await self._commit(batch, [])
        ended = asyncio.Event()
        for bid in bids:
            self._bidding[bid.session] = ended
        try:
            return await self._commit(batch, bids)
        except Conflict:
            self._bids_from = anyio.current_time() + _NO_BIDS_AFTER_A_LOSS
            return await self._commit(batch, [])
        finally:
            for bid in bids:
                if self._bidding.get(bid.session) is ended:
                    del self._bidding[bid.session]
            ended.set()

    def _bids(self, batch: Batch) -> list[Bid]:
        """Only for sessions that get a message. One that a key wakes may have a timer, which a release must purge."""
        if batch.claim is None or batch.updates or anyio.current_time() < self._bids_from:
            return []
        values = [*batch.puts.values(), *(value for _, value in batch.appends)]
        count = len(values) + len(batch.expect_keys) + len(batch.expect_logs) + 2 * len(batch.wakes)
        if count > _BATCH_MESSAGES // 2 or sum(len(value or b"") for value in values) > _LARGEST_WITH_BIDS:
            return []
        logs = {log for log, _ in batch.appends}
        bids = []
        for session in batch.claim.sessions:
            handlers = [handler for woken, handler in batch.wakes if woken == session]
            bid = self._queue.bid(session, handlers, batch.lanes.get(session), batch.claim.ttl)
            if bid and INBOX + session in logs:
                bids.append(bid)
        return bids

    def _grant(self, grant: Callable[[Lease], None], bids: list[Bid], ends: dict[str, int]) -> None:
        for bid in bids:
            grant(self._queue.note_won(bid, ends[bid.message.subject]))

    async def _commit(self, batch: Batch, bids: list[Bid]) -> dict[str, int]:
        claimed = {bid.session for bid in bids}
        keys = self._names.keys
        logs = self._names.logs
        key_guards = {keys.subject(key): version for key, version in batch.expect_keys.items()}
        log_guards = {logs.subject(log): position for log, position in batch.expect_logs.items()}
        puts = {keys.subject(key): value for key, value in batch.puts.items()}
        values = [
            *(self._key(subject, value) for subject, value in puts.items()),
            *(self._value(logs.subject(log), value, {}) for log, value in batch.appends),
            *self._wakes([wake for wake in batch.wakes if wake[0] not in claimed], batch.lanes),
            *([bid.message] for bid in bids),
        ]
        updates = {keys.subject(key): partial(self._update, key, update) for key, update in batch.updates.items()}
        write = Write(values, key_guards | log_guards, puts, updates, await self._bases(updates) if updates else {})
        if bids and batch.claim:
            write.guards.update((bid.message.subject, bid.expected) for bid in bids)
            write.on_landing = partial(self._grant, batch.claim.grant, bids)
        is_one_append = len(batch.appends) == len(values) == 1 and len(values[0]) == 1 and not updates
        write.gated = not is_one_append or len(write.guards) > 1
        ends = await self._write(write, log_guards)
        for subject, previous in log_guards.items():
            if sum(len(value) for value in values if value[0].subject == subject) == 1:
                self._sweeper.link(ends[subject], previous)
        for log, after, through in batch.trims:
            self._sweeper.remove(logs.subject(log), after, through)
        for key in (*batch.puts, *batch.updates):
            self._notices.wrote(key)
        batch.versions = {key: ends[subject] for key in batch.puts if (subject := keys.subject(key)) in ends}
        positions = {log: ends.get(logs.subject(log), 0) for log, _ in batch.appends}
        for log in [log for log, position in positions.items() if not position]:
            last = await self._stream.last(logs.subject(log))
            positions[log] = last.sequence if last else 0
        return positions

    async def _write(self, write: Write, log_guards: Guards) -> dict[str, int]:
        values = write.values
        guards = write.guards
        for subject, update in write.updates.items():
            base = write.bases[subject]
            values = [*values, *update(base.value)[1]]
            guards = {**guards, subject: base.version}
        parts = [part for value in values for part in value]
        if not parts and not guards:
            return {}
        if max(len(parts), len(guards)) < _BATCH_MESSAGES and sum(len(part.data) for part in parts) <= _BATCH_BYTES:
            return await self.writer.write(write)
        key_guards = {subject: at for subject, at in guards.items() if subject not in log_guards}
        return await self._commit_in_steps(values, key_guards, log_guards)

    async def _bases(self, subjects: Collection[str]) -> dict[str, Stored]:
        known = {subject: stored for subject in subjects if (stored := self.writer.remembered.get(subject))}
        missing = [subject for subject in subjects if subject not in known]
        return known | dict(zip(missing, await self._read_each(missing), strict=True))

    def _update(self, key: str, update: Update, old: bytes | None) -> tuple[bytes | None, list[Value]]:
        new, wakes = update(old)
        return new, [self._key(self._names.keys.subject(key), new), *self._wakes(wakes, {})]

    def _key(self, subject: str, value: bytes | None) -> Value:
        return self._value(subject, value or b"", _TOMBSTONE if value is None else ROLLUP)

    def _wakes(self, wakes: list[tuple[str, str]], lanes: dict[str, Lane]) -> list[Value]:
        return [
            [Outgoing(self._names.wake(session), handler.encode(), lane_headers(lanes.get(session)))]
            for session, handler in wakes
        ]

    def _value(self, subject: str, data: bytes, headers: dict[str, str]) -> Value:
        (first, place), *rest = split(data, self._stream.connection.capacity)
        return [Outgoing(subject, first, headers | place), *(Outgoing(subject, *part) for part in rest)]

    async def _commit_in_steps(self, values: list[Value], key_guards: Guards, log_guards: Guards) -> dict[str, int]:
        # The gate does not stop lone appends, so the logs are checked by the batch that decides.
        carrier = self._names.guard
        decisive = guarded(
            [part for value in values for part in value if part.subject in log_guards], log_guards, carrier
        )
        if len(decisive) >= _BATCH_MESSAGES:
            raise LedgerError(f"on NATS one commit can add fewer than {_BATCH_MESSAGES:,} records to a session")
        rest = [value for value in values if value[0].subject not in log_guards]
        try:
            last = await self.gate.commit(guarded([], key_guards, carrier), decisive, rest)
        finally:
            self.writer.remembered.clear()
        self._sweeper.remove(carrier, 0, last)
        return {message.subject: at for at, message in enumerate(decisive, last - len(decisive) + 1)}

    async def take(self, handlers: Collection[str], limit: int, ttl: float) -> list[Lease]:
        self._notices.bell.want()
        return await self._queue.take(handlers, limit, ttl)

    def quiet_for(self) -> float:
        if self._notices.bell.works:
            return self._queue.quiet_for(_LONGEST_QUIET)
        return 0.0

    async def claim(self, session: str, ttl: float) -> Lease | None:
        return await self._queue.claim(session, ttl)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        return await self._queue.renew(leases, ttl)

    async def release(self, lease: Lease, wake: Wake | None = None) -> None:
        await self._queue.release(lease, wake)

    async def pending(self, handlers: Collection[str]) -> bool:
        return await self._queue.pending(handlers)
