"""A ledger's contents as JSON lines, free of positions, which differ from one ledger to the next."""

import codecs
import hashlib
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from .._kernel import Kernel, core_of
from .._storage import _outbox
from .._storage._at_rest import pages_of
from .._storage._ledger import Batch, Lane, Ledger, Record, enqueue, read_page
from .._storage._runtime import Runtime
from .._values import _json
from .._values._decoding import decode_delivery, decode_head, with_positions
from .._values._errors import Conflict, InvalidInput, QuiesceError
from .._values._records import (
    CURSOR,
    EVENTS,
    FEEDS,
    FORMAT,
    FORMAT_KEY,
    IMPORTING,
    INBOX,
    PUBLISHED,
    SESSION,
    TRIGGERS,
    WORKER,
    Delivery,
    Progress,
)
from ._workers import workers

_PAGE = 200
_BATCH_BYTES = 8 << 20
_PIECE = 16 << 20


class _Start(msgspec.Struct, tag="quiesce"):
    format: int


class _Key(msgspec.Struct, tag="key"):
    name: str
    value: str


class _Record(msgspec.Struct, tag="record"):
    log: str
    value: str


class _Cursor(msgspec.Struct, tag="cursor"):
    """The key holds the position of the last event before this line."""

    name: str


class _End(msgspec.Struct, tag="end"):
    digest: str


_Line = _Start | _Key | _Record | _Cursor | _End
_decode_line = msgspec.json.Decoder(_Line).decode


async def export(kernel: Kernel, path: str | os.PathLike[str]) -> int:
    """Write all that the ledger holds to a file, and return the number of keys and records. Stop workers first."""
    await _refuse_workers(kernel)
    # The ports have no snapshot, so this reads everything twice, and keeps the file only if nothing changed.
    runtime = core_of(kernel).runtime
    path = Path(path)
    partial = path.with_name(path.name + ".partial")
    written = hashlib.sha256()
    again = hashlib.sha256()
    count = 0
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            async for line in _lines(runtime):
                data = _json.dumps(line) + b"\n"
                file.write(data)
                written.update(data)
                count += isinstance(line, (_Key, _Record))
            file.write(_json.dumps(_End(written.hexdigest())) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        async for line in _lines(runtime):
            again.update(_json.dumps(line) + b"\n")
        if again.digest() != written.digest():
            raise QuiesceError("the ledger changed during the export, so nothing was written: stop what writes to it")
        partial.replace(path)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
    finally:
        if partial.is_file():
            partial.unlink()
    return count


async def _refuse_workers(kernel: Kernel) -> None:
    running = await workers(kernel)
    if running:
        names = ", ".join(f"{worker.host} pid {worker.pid}" for worker in running)
        raise InvalidInput(f"stop the workers first: {names}")


async def _lines(runtime: Runtime) -> AsyncIterator[_Line]:
    ledger = runtime.ledger
    keys = {key: stored.value or b"" for key, stored in await ledger.scan("")}
    yield _Start(int(keys[FORMAT_KEY]))  # so that the backup from before an upgrade serves to go back
    routed = int(keys.pop(CURSOR, 0))
    cursors = {CURSOR: routed, PUBLISHED: int(keys.pop(PUBLISHED, routed))}  # the past is not published after a move
    for key, value in keys.items():
        if key != FORMAT_KEY and not key.startswith(WORKER):
            yield _Key(key, _text(value))
    async for log, newest in _logs(runtime):
        handled = 0
        if log.startswith(INBOX):
            last = await ledger.last(SESSION + log.removeprefix(INBOX))
            if last:
                handled = decode_head(last.value).head.cursor
        journal: list[_Record] = []
        async for record in _records(ledger, log, handled, newest):
            for name in [name for name, at in cursors.items() if log == EVENTS and at < record.position]:
                del cursors[name]
                yield _Cursor(name)
            if not log.startswith(SESSION):
                yield _Record(log, _text(record.value))
                continue
            # Only the unhandled part of an inbox moves, so a session starts from the top of its new one.
            known = decode_head(record.value)
            line = _Record(log, _text(with_positions(record.value, msgspec.structs.replace(known.head, cursor=0), 0)))
            if isinstance(known, Progress):
                if known.turn:  # or it only marks a deleted session
                    journal.append(line)
            else:
                journal.clear()
                yield line
        for line in journal:
            yield line
    for name in cursors:
        yield _Cursor(name)


def _text(value: bytes) -> str:
    """A record that is not UTF-8 could not be read here, and with these escapes it cannot be read there either."""
    return value.decode(errors="backslashreplace")


async def _logs(runtime: Runtime) -> AsyncIterator[tuple[str, Record]]:
    """Each with its last record."""
    for page in pages_of(await runtime.ledger.logs("")):
        for log, last in zip(page, await runtime.last_of_each(page), strict=True):
            if last:
                yield log, last


async def _records(ledger: Ledger, log: str, after: int, last: Record) -> AsyncIterator[Record]:
    if log.startswith(SESSION):
        known = decode_head(last.value)
        if known.head.turns == 1 and not isinstance(known, Progress):  # only that turn's journal can come before it
            yield last
            return
    while after < last.position:
        page = await read_page(ledger, log, after)
        if not page:
            return
        for record in page:
            yield record
        after = page[-1].position


async def restore(kernel: Kernel, path: str | os.PathLike[str]) -> int:
    """Fill an empty ledger, of any driver, from a file that `export` wrote. Returns the number of keys and records."""
    await _refuse_workers(kernel)
    ledger = core_of(kernel).runtime.ledger
    path = Path(path)
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{path} is not a regular file, and an import reads it twice: save the export to one first")
    count = sum(isinstance(line, (_Key, _Record)) for line in _read(path))  # a damaged file changes nothing
    used = [key for key, _ in await ledger.scan("") if key not in (FORMAT_KEY, TRIGGERS) and not key.startswith(WORKER)]
    if await ledger.logs("") or set(used) - {FEEDS}:
        raise InvalidInput(
            "the ledger is not empty: import into a new SQLite file, PostgreSQL schema or NATS namespace"
        )
    try:
        await ledger.commit(
            Batch(expect_keys={IMPORTING: (await ledger.get(IMPORTING)).version}, puts={IMPORTING: b"1"})
        )
    except Conflict:
        raise InvalidInput("another import into this ledger has begun") from None
    writer = _Writer(ledger)
    writer.batch.puts[FORMAT_KEY] = b"%d" % FORMAT  # an earlier release may have made the empty ledger
    for line in _read(path):
        await writer.add(line)
    await writer.wake_sessions()
    writer.batch.puts[IMPORTING] = None
    # With nothing to publish to, it would stand still, and a later move would publish all that came after it.
    if core_of(kernel).runtime.outside is None:
        writer.batch.puts[PUBLISHED] = None
    await writer.flush()
    await _outbox.relay(core_of(kernel).runtime)  # only a worker on PostgreSQL would look there
    return count


def _read(path: Path) -> Iterator[_Line]:
    digest = hashlib.sha256()
    number = 0
    trusted = False
    try:
        with path.open("rb") as file:
            for number, data in enumerate(iter(lambda: file.readline(_PIECE), b""), 1):
                # A turn's record has no limit of size, so a long line is held only once the file is known to be sound.
                if len(data) == _PIECE and not data.endswith(b"\n"):
                    if not data.startswith(b'{"type":"'):
                        raise msgspec.DecodeError
                    trusted = trusted or _matches_digest(path)
                    if not trusted:
                        break
                    data += file.readline()
                data = data.removeprefix(codecs.BOM_UTF8).rstrip()
                if not data:
                    continue
                line = _decode_line(data)
                if isinstance(line, _Start) and line.format > FORMAT:
                    raise InvalidInput(f"{path.name} holds format {line.format}, which is too new: upgrade quiesce")
                if isinstance(line, _End) and number > 1 and line.digest == digest.hexdigest():
                    if any(map(bytes.strip, iter(lambda: file.read(_PIECE), b""))):
                        break
                    return
                digest.update(data + b"\n")  # as it was written, since git or an editor may change line ends
                yield line
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise InvalidInput(f"{path.name}:{number}: this is not a line that `quiesce export` writes") from None
    raise InvalidInput(f"{path.name} is cut short or has been changed, so nothing was imported")


def _matches_digest(path: Path) -> bool:
    """Whether a file is as `export` wrote it. This holds only a piece of it at a time."""
    digest = hashlib.sha256()
    at_line_start = True
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while piece := file.readline(_PIECE):
            if at_line_start and piece.startswith('{"type":"end"'):
                return digest.hexdigest() in piece
            if not (at_line_start and piece.isspace()):
                digest.update(piece.encode())
            at_line_start = piece.endswith("\n")
    return False


class _Queued(NamedTuple):
    """A session with a turn to run."""

    since: float
    handler: str
    lane: Lane | None = None


class _Writer:
    def __init__(self, ledger: Ledger) -> None:
        self.batch = Batch()
        self._ledger = ledger
        self._size = 0
        self._positions: dict[str, int] = {}
        self._log = ""
        self._queued: dict[str, _Queued] = {}
        self._since: int | None = None  # where this log's journal begins

    async def add(self, line: _Line) -> None:
        if isinstance(line, _Key):
            self.batch.puts[line.name] = line.value.encode()
        elif isinstance(line, _Cursor):
            await self.flush()
            self.batch.puts[line.name] = b"%d" % self._positions.get(EVENTS, 0)
        elif isinstance(line, _Record):
            await self._append(line.log, line.value.encode())
        self._size += len(getattr(line, "value", ""))
        if self._size > _BATCH_BYTES or len(self.batch.puts) + len(self.batch.appends) >= _PAGE:
            await self.flush()

    async def _append(self, log: str, value: bytes) -> None:
        if log != self._log:
            self._log = log
            self._since = None
        if log.startswith(INBOX):
            self._note_queued(log.removeprefix(INBOX), decode_delivery(value))
        known = decode_head(value) if log.startswith(SESSION) else None
        if isinstance(known, Progress):
            if self._since is None:
                await self.flush()
                self._since = self._positions.get(log, 0)
            value = with_positions(value, known.head, self._since)
        self.batch.appends.append((log, value))

    def _note_queued(self, session: str, delivery: Delivery) -> None:
        queued = self._queued.get(session) or _Queued(delivery.event.time, delivery.handler)
        lane = enqueue(Batch(), session, delivery).lanes.get(session)
        if lane:
            queued = queued._replace(lane=max(lane, queued.lane or lane))
        self._queued[session] = queued

    async def wake_sessions(self) -> None:
        """In the order in which their turns came. One that was waiting looks at its keys, and parks again."""
        for session, queued in sorted(self._queued.items(), key=lambda each: each[1].since):
            self.batch.wakes.append((session, queued.handler))
            if queued.lane:
                self.batch.lanes[session] = queued.lane
            if len(self.batch.wakes) >= _PAGE:
                await self.flush()

    async def flush(self) -> None:
        self._positions.update(await self._ledger.commit(self.batch))
        self.batch = Batch()
        self._size = 0
