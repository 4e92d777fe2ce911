"""The ledger port on one JetStream stream. A version or a position is a sequence in that stream."""

from collections.abc import Collection, Sequence
from typing import Any

from ..._values._errors import LedgerError
from .. import Batch, Conflict, Lease, Record, Span, Stored, Wake
from ._directory import Directory
from ._gate import Gate, Value
from ._names import Names
from ._parts import split
from ._queue import Queue
from ._stream import EXPECT, EXPECT_ON, ROLLUP, Message, Mismatch, Outgoing, Size, Stream
from ._sweeper import Sweeper
from ._values import last_value, read_values, read_values_back

FEATURES = ("allow_atomic", "allow_msg_ttl", "allow_rollup_hdrs")

_BATCH_MESSAGES, _BATCH_BYTES = 1000, 32 << 20
_DELETED = "Quiesce-Deleted"
_TOMBSTONE = {**ROLLUP, _DELETED: "1", "Nats-TTL": "600"}  # its expiry costs a reader a second look, and no more
_LAYOUT = 1  # of subjects and headers; the kernel's own format is a key inside


def stream_config(names: Names, size: Size) -> dict[str, Any]:
    own = {"subjects": [f"{names.ledger}.>"], "storage": "file", "metadata": {"quiesce_layout": str(_LAYOUT)}}
    schedules = {"allow_msg_schedules": not size.max_bytes}  # the server allows none in a stream that can be full
    return own | schedules | dict.fromkeys(FEATURES, True)


def check_stream(info: Any) -> None:
    config = info["config"]
    if (layout := config.get("metadata", {}).get("quiesce_layout", "1")) != str(_LAYOUT):
        raise LedgerError(
            f"the stream {config['name']} has layout {layout}, and this quiesce reads {_LAYOUT}: upgrade quiesce"
        )
    harmful = ["max_age", "max_msgs_per_subject", *([] if config["discard"] == "new" else ["max_msgs", "max_bytes"])]
    limits = [name for name in harmful if config.get(name, 0) > 0]
    if missing := [feature for feature in FEATURES if not config.get(feature)]:
        raise LedgerError(f"the stream {config['name']} lacks {', '.join(missing)}: is every server 2.14.4 or later?")
    if limits:
        raise LedgerError(
            f"the stream {config['name']} has {', '.join(limits)}, which would delete state: remove it. "
            'Only max_bytes and max_msgs are safe, and only with discard "new".'
        )


def _stored(message: Message | None) -> Stored:
    if message is None:
        return Stored(None, 0)
    return Stored(None if _DELETED in message.headers else message.data, message.sequence)


class NatsLedger:
    def __init__(self, stream: Stream, names: Names, sweeper: Sweeper) -> None:
        self.gate = Gate(stream, names)
        self._stream = stream
        self._names = names
        self._sweeper = sweeper
        self._queue = Queue(stream, names, sweeper)
        self._keys, self._logs = Directory(stream, names.keys), Directory(stream, names.logs)

    async def get(self, key: str) -> Stored:
        return _stored(await last_value(self._stream, self._names.keys.subject(key)))

    async def scan(self, prefix: str) -> list[tuple[str, Stored]]:
        keys = self._names.keys
        await self.gate.wait()
        found = {keys.name(each.subject): _stored(each) for each in await read_values(self._stream, keys.under(prefix))}
        return [(key, found[key]) for key in sorted(found) if key.startswith(prefix) and found[key].value is not None]

    async def scan_page(self, span: Span) -> list[tuple[str, Stored]]:
        async def fetch(key: str) -> Stored | None:
            stored = await self.get(key)
            return None if stored.value is None else stored

        await self.gate.wait()
        return await self._keys.page(span, fetch)

    async def logs_page(self, span: Span) -> list[str]:
        found = await self._logs.page(span, lambda log: self._stream.last(self._names.logs.subject(log)))
        return [log for log, _ in found]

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
        return Record(value.sequence, value.data) if value else None

    async def logs(self, prefix: str) -> list[str]:
        subjects, _ = await self._stream.subjects(self._names.logs.under(prefix))
        names = map(self._names.logs.name, subjects)
        return sorted(name for name in names if name.startswith(prefix))

    async def commit(self, batch: Batch) -> dict[str, int]:
        keys, logs = self._names.keys, self._names.logs
        key_guards = {keys.subject(key): version for key, version in batch.expect_keys.items()}
        log_guards = {logs.subject(log): position for log, position in batch.expect_logs.items()}
        values = [
            *(
                self._value(keys.subject(k), v or b"", _TOMBSTONE if v is None else ROLLUP)
                for k, v in batch.puts.items()
            ),
            *(self._value(logs.subject(log), value, {}) for log, value in batch.appends),
            *([Outgoing(self._names.wake(session), handler.encode(), {})] for session, handler in batch.wakes),
        ]
        messages = self._guarded([part for value in values for part in value], key_guards | log_guards)
        if len(messages) >= _BATCH_MESSAGES or sum(len(message.data) for message in messages) > _BATCH_BYTES:
            ends = await self._commit_in_steps(values, key_guards, log_guards)
        else:
            ends = (
                await self._commit_at_once(messages, lone=len(messages) == len(batch.appends) == 1) if messages else {}
            )
        if self._names.guard in ends:
            self._sweeper.remove(self._names.guard, 0, ends[self._names.guard])
        for log, after, through in batch.trims:
            self._sweeper.remove(logs.subject(log), after, through)
        positions = {log: ends.get(logs.subject(log), 0) for log, _ in batch.appends}
        for log in [log for log, position in positions.items() if not position]:
            last = await self._stream.last(logs.subject(log))
            positions[log] = last.sequence if last else 0
        return positions

    def _value(self, subject: str, data: bytes, headers: dict[str, str]) -> Value:
        (first, place), *rest = split(data, self._stream.connection.capacity)
        return [Outgoing(subject, first, headers | place), *(Outgoing(subject, *part) for part in rest)]

    def _guarded(self, messages: list[Outgoing], guards: dict[str, int]) -> list[Outgoing]:
        """A message can check one subject, but none that the batch has already written."""
        guarded, left = [], dict(guards)
        for subject, data, headers in messages:
            own = {EXPECT: str(left.pop(subject))} if subject in left else {}
            guarded.append(Outgoing(subject, data, headers | own))
        return self._carrying(guarded, [{EXPECT: str(at), EXPECT_ON: subject} for subject, at in left.items()])

    def _carrying(self, messages: list[Outgoing], guards: list[dict[str, str]]) -> list[Outgoing]:
        """Put guards on the messages that have none, and the rest on empty ones."""
        carrying = [
            message._replace(headers=message.headers | guards.pop())
            if guards and EXPECT not in message.headers
            else message
            for message in messages
        ]
        return [*(Outgoing(self._names.guard, b"", guard) for guard in guards), *carrying]

    async def _commit_at_once(self, messages: list[Outgoing], *, lone: bool) -> dict[str, int]:
        guarded, doubts = any(EXPECT in message.headers for message in messages), 0
        while True:
            sent = messages if lone else self._carrying(messages, [self.gate.guard()])
            try:
                last = await self._stream.write(sent)
                return {message.subject: at for at, message in enumerate(sent, last - len(sent) + 1)}
            except Mismatch as mismatch:
                if lone or not mismatch.found:
                    break
                found = await self._stream.at(mismatch.found)
            if found and not self.gate.owns(found):
                break
            # What stood in the way has gone: the gate, or a version of a busy key.
            if not await self.gate.wait() and guarded and (doubts := doubts + 1) > 1:
                break
        raise Conflict("something that the commit read has changed")

    async def _commit_in_steps(
        self, values: list[Value], key_guards: dict[str, int], log_guards: dict[str, int]
    ) -> dict[str, int]:
        # The gate does not stop lone appends, so the logs are checked by the batch that decides.
        decisive = self._guarded([part for value in values for part in value if part.subject in log_guards], log_guards)
        if len(decisive) >= _BATCH_MESSAGES:
            raise LedgerError(f"on NATS one commit can add fewer than {_BATCH_MESSAGES:,} records to a session")
        rest = [value for value in values if value[0].subject not in log_guards]
        last = await self.gate.commit(self._guarded([], key_guards), decisive, rest)
        ends = {message.subject: at for at, message in enumerate(decisive, last - len(decisive) + 1)}
        return ends | {self._names.guard: last}

    async def take(self, handlers: Collection[str], limit: int, ttl: float) -> list[Lease]:
        return await self._queue.take(handlers, limit, ttl)

    async def claim(self, session: str, ttl: float) -> Lease | None:
        return await self._queue.claim(session, ttl)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        return await self._queue.renew(leases, ttl)

    async def release(self, lease: Lease, wake: Wake | None = None) -> None:
        await self._queue.release(lease, wake)

    async def pending(self, handlers: Collection[str]) -> bool:
        return await self._queue.pending(handlers)
