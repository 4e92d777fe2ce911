"""Keys as the ledger holds them, and the commit that checks a turn's reads and applies its writes."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress

import msgspec

from .._values import _json
from .._values._errors import Conflict, InvalidInput
from .._values._records import COLLECTION, STATE, Write
from ._ledger import Batch, Ledger, Stored
from ._runtime import Runtime, bucket

Writes = dict[str, list[Write]]
Waiter = tuple[str, str]  # a session, and the handler that it needs
_UNSET = msgspec.Raw()


class _Cell(msgspec.Struct, omit_defaults=True):
    value: msgspec.Raw = _UNSET
    waiters: list[Waiter] = []


_decode_cell = msgspec.json.Decoder(_Cell).decode


class Cell:
    """A key. It carries its own waiters, so that setting it and waking them is one compare-and-swap."""

    __slots__ = ("checked", "value", "version", "waiters")

    def __init__(self, stored: Stored, checked: bool = True) -> None:
        cell = _decode_cell(stored.value or b"{}")
        self.value = bytes(cell.value) or None
        self.waiters = cell.waiters
        self.version = stored.version
        self.checked = checked  # False once only a write to this key depends on it


class Listing(msgspec.Struct):
    """A collection as it was scanned."""

    values: dict[str, bytes]
    version: int
    checked: bool = True


def check_key(key: str) -> str:
    if _json.check_name(key, "a key").endswith("/"):
        raise InvalidInput(f'"{key}" ends with a slash, so it names a collection and not a key')
    return key


def check_collection(prefix: str) -> str:
    return _json.check_name(prefix, "a collection").removesuffix("/") + "/"


def _version_key(prefix: str) -> str:
    # Collections share a fixed set of version keys. Sharing costs a second look, never a rerun.
    return f"{COLLECTION}{bucket(prefix, 1024)}"


def replaces(writes: Iterable[Write]) -> bool:
    return any(kind in ("put", "delete") for kind, _ in writes)


def fold(key: str, value: bytes | None, writes: Iterable[Write]) -> bytes | None:
    for kind, operand in writes:
        if kind in ("put", "delete"):
            value = bytes(operand) if kind == "put" else None
        elif kind == "add":
            total = _json.decode(value or b"0", int | float, f'"{key}", which add() needs to be a number,')
            value = _json.dumps(total + _json.decode(operand))
        else:
            items = _json.decode(value or b"[]", list[msgspec.Raw], f'"{key}", which append() needs to be a list,')
            value = _json.encode([*items, operand], f'"{key}"')
    return value


async def read_cell(ledger: Ledger, key: str) -> Cell:
    return Cell(await ledger.get(STATE + key))


async def read_cells(ledger: Ledger, prefix: str) -> dict[str, Cell]:
    return {key.removeprefix(STATE): Cell(stored, checked=False) for key, stored in await ledger.scan(STATE + prefix)}


class Reads:
    """What one attempt has read from the ledger. Reads repeat, and are compared by value when it commits."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.cells: dict[str, Cell] = {}
        self.listings: dict[str, Listing] = {}

    async def load(self, name: str, checked: bool) -> None:
        """Read a key, or a collection if the name ends with a slash."""
        read: Cell | Listing | None = self.listings.get(name) or self.cells.get(name)
        if read is None and name.endswith("/"):
            listing, cells = await self._list(name, checked)
            read = self.listings.setdefault(name, listing)
            self.cells = cells | self.cells
        elif read is None:
            read = self.cells.setdefault(name, Cell(await self._ledger.get(STATE + name), checked))
        read.checked |= checked
        if checked and isinstance(read, Listing):
            for key, cell in self.cells.items():  # read at another moment, so the listing does not vouch for it
                cell.checked |= key.startswith(name) and cell.value != read.values.get(key)

    async def _list(self, prefix: str, checked: bool) -> tuple[Listing, dict[str, Cell]]:
        version = (await self._ledger.get(_version_key(prefix))).version  # first, so that it is never newer
        cells = await read_cells(self._ledger, prefix)
        return Listing({key: cell.value for key, cell in cells.items() if cell.value}, version, checked), cells

    def bind(self) -> None:
        """An effect now rests on everything read so far, so a later change to it is no reason to run again."""
        for cell in self.cells.values():
            cell.checked = False
        for listing in self.listings.values():
            listing.checked = False

    def guard(self, batch: Batch, replaced: Collection[str]) -> None:
        for key in replaced if self.listings else ():
            if key not in self.cells and key.startswith(tuple(self.listings)):  # a scan found it absent
                self.cells[key] = Cell(Stored(None, 0), checked=False)
        for key, cell in self.cells.items():
            if cell.checked or key in replaced:
                batch.expect_keys[STATE + key] = cell.version
        for prefix, listing in self.listings.items():
            if listing.checked:
                name = _version_key(prefix)
                batch.expect_keys[name] = min(listing.version, batch.expect_keys.get(name, listing.version))

    async def refresh(self, replaced: Collection[str]) -> None:
        """Take up new versions of what is guarded, and raise `Conflict` if a value has changed."""
        for key, cell in list(self.cells.items()):
            if cell.checked or key in replaced:
                now = await read_cell(self._ledger, key)
                if now.value != cell.value:
                    raise Conflict(f'"{key}" changed')
                cell.version, cell.waiters = now.version, now.waiters
        for prefix, listing in list(self.listings.items()):
            if listing.checked:
                again, _ = await self._list(prefix, True)
                if again.values != listing.values:
                    raise Conflict(f'"{prefix}" changed')
                listing.version = again.version


async def commit_state(
    runtime: Runtime,
    commit: Callable[[Batch], Awaitable[object]],
    reads: Reads,
    writes: Writes,
    *,
    replaced: Collection[str] = (),
    waiter: Waiter | None = None,
    watch: Mapping[str, bool] = {},
) -> None:
    """Pass `commit` a batch that guards the reads and applies the writes, until it lands or a read value changes.

    `replaced` are keys whose new value may rest on the old one. `watch` adds or removes the waiter on keys.
    """
    held = []
    try:
        # Edges in one process queue for a shared counter; racing for it would cost a retry for every pair.
        for stripe in sorted({bucket(key, 1024) for key in writes}):
            await runtime.key_locks[stripe].acquire()
            held.append(runtime.key_locks[stripe])
        while True:
            batch = Batch()
            reads.guard(batch, replaced)
            for key in {**writes, **watch}:
                cell = reads.cells[key] if STATE + key in batch.expect_keys else await read_cell(runtime.ledger, key)
                _write(batch, key, cell, writes.get(key, []), waiter, watch.get(key))
            try:
                await commit(batch)
                return
            except Conflict:
                await reads.refresh(replaced)
    finally:
        for lock in held:
            lock.release()


async def write_key(runtime: Runtime, key: str, write: Write, *, replace: bool = True) -> bool:
    """Write a key from outside any turn. Without `replace`, False if it was set already."""
    while True:
        reads = Reads(runtime.ledger)
        await reads.load(check_key(key), checked=True)
        if not replace and reads.cells[key].value is not None:
            return False
        with suppress(Conflict):
            await commit_state(runtime, runtime.commit, reads, {key: [write]})
            return True


def _write(batch: Batch, key: str, cell: Cell, writes: list[Write], waiter: Waiter | None, watch: bool | None) -> None:
    value = fold(key, cell.value, writes)
    waiters = [other for other in cell.waiters if watch is None or other != waiter]
    if watch and waiter:
        waiters.append(waiter)
    if value == cell.value and waiters == cell.waiters and not writes and not watch:
        return
    batch.expect_keys[STATE + key] = cell.version
    # Waiters stay until their turns end: the key may be deleted again before they have looked.
    stored = _Cell(msgspec.Raw(value) if value else _UNSET, waiters)
    batch.puts[STATE + key] = _json.dumps(stored) if value or waiters else None
    if value and (writes or watch):
        batch.wakes += waiters if writes else waiters[-1:]
    if value != cell.value:
        batch.puts.update((_version_key(key[: at + 1]), b"1") for at, char in enumerate(key) if char == "/")
