"""A ledger's contents as JSON lines, free of positions, which differ from one ledger to the next."""

import codecs
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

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
    KEYRING,
    PUBLISHED,
    SESSION,
    TRIGGERS,
    WORKER,
    Delivery,
    Progress,
)
from ._workers import workers

if TYPE_CHECKING:
    from .._storage._encryption import MasterKeys

_PAGE = 200
_BATCH_BYTES = 8 << 20
_PIECE = 16 << 20
_FIRST_BYTES = b'{"type":"quiesce"'


class _Start(msgspec.Struct, tag="quiesce", omit_defaults=True):
    format: int
    taken: float | None = None  # of a backup
    keyring: str = ""  # if the lines that follow are sealed


class _Sealed(msgspec.Struct, tag="sealed"):
    """Another line. The last is empty, so that nobody without the key can cut the file short."""

    data: bytes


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


_Line = _Start | _Key | _Record | _Cursor | _Sealed | _End
_decode_line = msgspec.json.Decoder(_Line).decode


async def export(kernel: Kernel, path: str | os.PathLike[str], *, plain: bool = False) -> int:
    """Write all that the ledger holds to a file, and return the number of keys and records. Stop workers first.

    The export of an encrypted ledger is encrypted too, unless it is `plain`.
    """
    await refuse_workers(kernel)
    runtime = core_of(kernel).runtime
    return await write_export(runtime, Path(path), None if plain else masters_of(runtime))


def masters_of(runtime: Runtime) -> "MasterKeys | None":
    return runtime.encryption.masters if runtime.encryption else None


async def write_export(runtime: Runtime, path: Path, masters: "MasterKeys | None", taken: float | None = None) -> int:
    """Unless it is a snapshot, `taken` at some time, the ledger is read twice and must not have changed."""
    partial = None
    read = hashlib.sha256()
    count = 0
    try:
        is_replacing = _is_an_earlier_export(path)
        descriptor, name = tempfile.mkstemp(prefix=f"{path.name}.partial-", dir=path.parent)  # two may run at once
        partial = Path(name)
        with open(descriptor, "wb") as file:
            output = _Output(file.write, masters, taken)
            async for line in _lines(runtime):
                read.update(output.add(line))
                count += isinstance(line, (_Key, _Record))
            output.end()
            file.flush()
            os.fsync(file.fileno())
        if taken is None and await _digest(runtime) != read.digest():
            raise QuiesceError("the ledger changed during the export, so nothing was written: stop what writes to it")
        if is_replacing and not count and not _has_no_contents(path, masters):
            raise InvalidInput(f"the ledger is empty, so {path} is kept: check url, and the working folder")
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
    finally:
        if partial:
            partial.unlink(missing_ok=True)
    return count


def _is_an_earlier_export(path: Path) -> bool:
    """False if nothing is there. Any other file is refused, since it may be the ledger itself or its key."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return False
    if path.is_file():
        with path.open("rb") as file:
            if _FIRST_BYTES in file.read(2 * len(_FIRST_BYTES)):
                return True
    raise InvalidInput(f"cannot write {path}: it exists, and is no export or backup. Give another name.")


def _has_no_contents(path: Path, masters: "MasterKeys | None") -> bool:
    try:
        return not any(isinstance(line, (_Key, _Record)) for line in _read(path, masters))
    except InvalidInput:
        return False


async def _digest(runtime: Runtime) -> bytes:
    digest = hashlib.sha256()
    async for line in _lines(runtime):
        digest.update(_json.dumps(line))
    return digest.digest()


def _sync_folder(folder: Path) -> None:
    """So that the file's name outlasts a power cut. Some file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _Output:
    def __init__(self, write: Callable[[bytes], object], masters: "MasterKeys | None", taken: float | None) -> None:
        self._write = write
        self._taken = taken
        self._digest = hashlib.sha256()
        self._sealer = None
        self._keyring = b""
        if masters:
            from ._sealed_lines import Sealer

            self._sealer, self._keyring = Sealer.new(masters)

    def add(self, line: _Line) -> bytes:
        """Returns its JSON."""
        data = _json.dumps(line)
        if isinstance(line, _Start) and self._sealer:
            self._put(_json.dumps(_Start(FORMAT, self._taken, self._keyring.decode())))
        elif isinstance(line, _Start):
            self._put(_json.dumps(_Start(line.format, self._taken)))
        elif self._sealer:
            self._put(_json.dumps(_Sealed(self._sealer.seal(data))))
        else:
            self._put(data)
        return data

    def end(self) -> None:
        if self._sealer:
            self._put(_json.dumps(_Sealed(self._sealer.seal(b""))))
        self._put(_json.dumps(_End(self._digest.hexdigest())))

    def _put(self, data: bytes) -> None:
        self._write(data + b"\n")
        self._digest.update(data + b"\n")


async def refuse_workers(kernel: Kernel) -> None:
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
        if key not in (FORMAT_KEY, KEYRING) and not key.startswith(WORKER):
            yield _Key(key, _text(value))
    async for log, newest in _logs(runtime):
        handled = 0
        if log.startswith(INBOX):
            last = await ledger.last(SESSION + log.removeprefix(INBOX))
            if last:
                handled = decode_head(last.value).head.cursor
        turns: list[_Record] = []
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
                if known.turn:
                    journal.append(line)
                elif not known.head.turns:  # it marks a deletion, whose records a driver may remove late
                    turns.clear()
                    journal.clear()
            else:
                journal.clear()
                turns.append(line)
        for line in [*turns, *journal]:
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
    count, _ = await import_file(kernel, Path(path))
    return count


async def import_file(
    kernel: Kernel, path: Path, before_opening: Callable[[], Awaitable[None]] | None = None
) -> tuple[int, float | None]:
    """Returns what `check_export` does. No worker can start until `before_opening` has ended."""
    await refuse_workers(kernel)
    runtime = core_of(kernel).runtime
    ledger = runtime.ledger
    found = check_export(path, masters_of(runtime))  # a damaged file changes nothing
    used = {key for key, _ in await ledger.scan("") if not key.startswith(WORKER)}
    if await ledger.logs("") or used - {FORMAT_KEY, KEYRING, TRIGGERS, FEEDS}:
        raise InvalidInput(
            "the ledger is not empty: import into a new SQLite file, PostgreSQL schema or NATS namespace"
        )
    try:
        await ledger.commit(
            Batch(expect_keys={IMPORTING: (await ledger.get(IMPORTING)).version}, puts={IMPORTING: b"1"})
        )
    except Conflict:
        raise InvalidInput("another import into this ledger has begun") from None
    await fill(ledger, path, masters_of(runtime), can_publish=runtime.outside is not None)
    await _outbox.relay(runtime)  # only a worker on PostgreSQL would look there
    if before_opening:
        await before_opening()
    await ledger.commit(Batch(puts={IMPORTING: None}))
    return found


def check_export(path: Path, masters: "MasterKeys | None") -> tuple[int, float | None]:
    """Read a file through. Returns the number of its keys and records, and its time if it is a backup."""
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{path} is not a regular file, and an import reads it twice: save the export to one first")
    count = 0
    taken = None
    for line in _read(path, masters):
        count += isinstance(line, (_Key, _Record))
        if isinstance(line, _Start):
            taken = line.taken
    return count, taken


async def fill(ledger: Ledger, path: Path, masters: "MasterKeys | None", *, can_publish: bool) -> None:
    writer = _Writer(ledger)
    writer.batch.puts[FORMAT_KEY] = b"%d" % FORMAT  # an earlier release may have made the empty ledger
    for line in _read(path, masters):
        await writer.add(line)
    await writer.wake_sessions()
    # With nothing to publish to, it would stand still, and a later move would publish all that came after it.
    if not can_publish:
        writer.batch.puts[PUBLISHED] = None
    await writer.flush()


def _read(path: Path, masters: "MasterKeys | None") -> Iterator[_Line]:
    lines = _read_as_written(path)
    start = next(lines)
    yield start
    if not (isinstance(start, _Start) and start.keyring):
        yield from lines
        return
    from ._sealed_lines import Sealer

    sealer = Sealer.of_file(path.name, start.keyring.encode(), masters)
    opened = None
    for line in lines:
        opened = sealer.open(line.data) if isinstance(line, _Sealed) else None
        if opened is None:
            break
        if opened:
            yield _decode_line(opened)
    if opened != b"":
        raise InvalidInput(f"{path.name} is cut short or has been changed, so nothing was imported")


def _read_as_written(path: Path) -> Iterator[_Line]:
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
