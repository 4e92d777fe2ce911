"""Keys as the ledger holds them, and the commit that checks a turn's reads and applies its writes."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby, islice

import msgspec

from .._values import _json
from .._values._decoding import decoder
from .._values._errors import Conflict, InvalidInput, Stale
from .._values._keys import index_key
from .._values._records import NULL, STATE, Write, version_key, version_keys_above
from ._contention import PlaceInLine
from ._ledger import Batch, Ledger, Stored
from ._many import read_many
from ._paging import Span, span_named
from ._runtime import Runtime

Writes = dict[str, list[Write]]
Waiter = tuple[str, str]  # a session, and the handler that it needs
Clock = Callable[[], float]
_UNSET = msgspec.Raw()
_FRESH_FOR = 0.1


class _Cell(msgspec.Struct, omit_defaults=True):
    value: msgspec.Raw = _UNSET
    waiters: list[Waiter] = []
    set_at: float | None = None


class _DamagedCell(_Cell):
    """Reading it fails, and replacing it does not."""


_decode_cell = decoder(_Cell, lambda stored: _DamagedCell(msgspec.Raw(stored)))


class Cell:
    """A key. It carries its own waiters, so that setting it and waking them is one compare-and-swap."""

    __slots__ = ("is_damaged", "set_at", "value", "version", "waiters")

    def __init__(self, stored: Stored) -> None:
        cell = _decode_cell(stored.value or b"{}")
        self.value = bytes(cell.value) or None
        self.waiters = cell.waiters
        self.set_at: float | None = cell.set_at  # when it got a value, if turns were waiting for that
        self.version = stored.version
        self.is_damaged = isinstance(cell, _DamagedCell)


class Listing(msgspec.Struct):
    """A collection, or a span of one, as it was scanned."""

    span: Span
    value: dict[str, bytes]  # in the span's order
    version: int

    @property
    def last(self) -> str | None:
        """The key at which its limit ended it, if it did."""
        if len(self.value) == self.span.limit:
            return next(reversed(self.value), None)
        return None

    def covers(self, key: str) -> bool:
        last = self.last
        return self.span.holds(key) and (last is None or not self.span.past(last, None).holds(key))


def check_key(key: str) -> str:
    if _json.check_name(key, "a key").endswith("/"):
        raise InvalidInput(f'"{key}" ends with a slash, so it names a collection and not a key')
    return key


def check_collection(prefix: str) -> str:
    return _json.check_name(prefix, "a collection").removesuffix("/") + "/"


def replaces(writes: Iterable[Write]) -> bool:
    return any(kind in ("put", "delete") for kind, _ in writes)


def fold(key: str, value: bytes | None, writes: Iterable[Write]) -> bytes | None:
    for kind, run in groupby(writes, lambda write: write[0]):
        operands = [operand for _, operand in run]
        if kind == "put":
            value = bytes(operands[-1])
        elif kind == "delete":
            value = None
        elif kind == "add":
            value = _add(key, value, operands)
        else:
            items = _json.decode(value or b"[]", list[msgspec.Raw], f'"{key}", which append() needs to be a list,')
            value = _json.encode(items + operands, f'"{key}"')
    return value


def _add(key: str, value: bytes | None, amounts: list[msgspec.Raw]) -> bytes:
    total = _json.decode(value or b"0", int | float, f'"{key}", which add() needs to be a number,')
    with suppress(OverflowError):
        for amount in amounts:
            total += _json.decode(amount)
        if isinstance(total, int) or math.isfinite(total):
            return _json.encode(total, f'"{key}"')
    raise InvalidInput(f'add() would take "{key}" past the largest number that a float can hold')


async def read_cell(ledger: Ledger, key: str) -> Cell:
    return Cell(await ledger.get(STATE + key))


async def _read_each(ledger: Ledger, keys: list[str]) -> dict[str, Cell]:
    if len(keys) <= 2:  # a task would cost more than a local read
        return {key: await read_cell(ledger, key) for key in keys}
    return dict(zip(keys, await read_many(partial(read_cell, ledger), keys), strict=True))


async def read_cells(ledger: Ledger, prefix: str) -> dict[str, Cell]:
    return await read_span(ledger, Span(prefix))


async def read_span(ledger: Ledger, span: Span) -> dict[str, Cell]:
    """A cell that holds only waiters is among them, and does not count towards the limit."""
    cells: dict[str, Cell] = {}
    before = None if span.before is None else STATE + span.before
    rest = Span(STATE + span.prefix, span.after and STATE + span.after, before, span.limit, span.reverse)
    while rest.limit != 0:
        if rest == Span(rest.prefix):
            page = await ledger.scan(rest.prefix)
        else:
            page = await ledger.scan_page(rest)
        found = {key.removeprefix(STATE): Cell(stored) for key, stored in page}
        cells |= found
        if len(page) != rest.limit:
            break
        rest = rest.past(page[-1][0], sum(cell.value is None for cell in found.values()))
    return cells


class Reads:
    """What one attempt has read from the ledger. Reads repeat, and are compared by value when it commits."""

    def __init__(self, ledger: Ledger, written: Mapping[str, Stored] = {}) -> None:
        """`written` has just been committed, after the turn's event was stored. So it is as good as a read, briefly."""
        self._ledger = ledger
        self._written = written
        self._written_until = asyncio.get_running_loop().time() + _FRESH_FOR if written else 0.0
        self.cells: dict[str, Cell] = {}
        self.listings: dict[str, Listing] = {}
        self.damaged: set[str] = set()
        self._checked: dict[str, None] = {}  # the names of which any change is a reason to run again
        self._forgotten_values: dict[str, bytes | None] = {}  # for a trace
        self._forgotten_scans: dict[str, None] = {}

    async def load(self, name: str, *, checked: bool) -> tuple[dict[str, bytes], str | None]:
        """Read a key, or a span if the name ends with a slash. Returns the values, and where a limit ended the span."""
        if name.endswith("/"):
            return await self._load_span(name, checked)
        if name not in self.cells:
            self._keep(name, Cell(await self._get(STATE + name)))
        if checked:
            self._checked[name] = None
        value = self.cells[name].value
        if value is None:
            return {}, None
        return {name: value}, None

    async def _load_span(self, name: str, checked: bool) -> tuple[dict[str, bytes], str | None]:
        if name not in self.listings:
            listing, cells = await self._list(name)
            self.listings.setdefault(name, listing)
            for key, cell in cells.items():
                self._keep(key, cell)
        listing = self.listings[name]
        values = dict(listing.value)
        for key, cell in self.cells.items():
            if cell.value != values.get(key) and listing.covers(key):  # it was read at another moment, and repeats
                if checked:
                    self._checked[key] = None
                if cell.value is None:
                    del values[key]
                elif key in values:
                    values[key] = cell.value
        if checked:
            self._checked[name] = None
        return values, listing.last

    def _keep(self, key: str, cell: Cell) -> None:
        self.cells.setdefault(key, cell)
        if cell.is_damaged:
            self.damaged.add(key)

    async def values_of(self, keys: Collection[str]) -> dict[str, bytes | None]:
        """Read keys that a commit is to guard."""
        cells = {key: self.cells[key] for key in keys if key in self.cells}
        for key in keys if self.listings else ():
            if key not in cells and any(each.covers(key) and key not in each.value for each in self.listings.values()):
                cells[key] = Cell(Stored(None, 0))  # a scan found it absent
        cells |= await _read_each(self._ledger, [key for key in keys if key not in cells])
        return {key: self.cells.setdefault(key, cell).value for key, cell in cells.items()}

    async def _get(self, key: str) -> Stored:
        if key in self._written and asyncio.get_running_loop().time() < self._written_until:
            return self._written[key]
        return await self._ledger.get(key)

    async def _list(self, name: str) -> tuple[Listing, dict[str, Cell]]:
        span = span_named(name)
        version = (await self._ledger.get(version_key(span.prefix))).version  # first, so that it is never newer
        cells = await read_span(self._ledger, span)
        return Listing(span, {key: cell.value for key, cell in cells.items() if cell.value}, version), cells

    def misses(self, key: str) -> bool:
        """Whether nothing that was read says anything of a key."""
        return key not in self.cells and not any(listing.covers(key) for listing in self.listings.values())

    def values(self) -> dict[str, bytes | None]:
        return self._forgotten_values | {key: cell.value for key, cell in self.cells.items()}

    def scans(self) -> list[str]:
        return [*(self._forgotten_scans | dict.fromkeys(self.listings))]

    def bind(self, names: Iterable[str] | None = None) -> None:
        """An effect now rests on these reads, by default all. So a later change to them is no reason to run again."""
        if names is None:
            self._checked = {}
        for name in names or ():
            self._checked.pop(name, None)

    def forget_bound(self) -> None:
        """The turn has waited, so what it reads from now on is new."""
        self._written = {}
        for key in self.cells.keys() - self._checked.keys():
            self._forgotten_values[key] = self.cells.pop(key).value
        for name in self.listings.keys() - self._checked.keys():
            self._forgotten_scans[name] = None
            del self.listings[name]

    def guard(self, batch: Batch, replaced: Collection[str]) -> None:
        self._written = {}  # what an effect reads is not checked before it acts
        for name, read in self._guarded(replaced).items():
            if isinstance(read, Cell):
                batch.expect_keys[STATE + name] = read.version
            else:
                key = version_key(read.span.prefix)
                batch.expect_keys[key] = min(read.version, batch.expect_keys.get(key, read.version))

    def guarded(self) -> list[str]:
        return [*self._checked]

    def digests(self, most: int) -> dict[str, str]:
        """Of the first few reads that are checked."""
        reads = {name: self.cells.get(name) or self.listings[name] for name in islice(self._checked, most)}
        return {name: _json.digest(_json.dumps(read.value)) for name, read in reads.items()}

    def _guarded(self, replaced: Collection[str]) -> dict[str, Cell | Listing]:
        names = (*self._checked, *(key for key in replaced if key in self.cells))
        return {name: self.cells.get(name) or self.listings[name] for name in names}

    async def refresh(self, replaced: Collection[str]) -> list[str]:
        """Take up new versions of what is guarded, and return their names. Raises `Stale` if a value has changed."""
        guarded = self._guarded(replaced)
        cells = await _read_each(self._ledger, [name for name, read in guarded.items() if isinstance(read, Cell)])
        moved = []
        changed = []
        for name, read in guarded.items():
            now = cells.get(name) or (await self._list(name))[0]
            if now.value != read.value:
                changed.append(name)
            elif now.version != read.version:
                moved.append(name)
                read.version = now.version
                if isinstance(read, Cell):
                    read.waiters = cells[name].waiters
                    read.set_at = cells[name].set_at
        if changed:
            raise Stale(changed)
        return moved


async def commit_state(
    runtime: Runtime,
    commit: Callable[[Batch], Awaitable[object]],
    reads: Reads,
    writes: Writes,
    *,
    replaced: Collection[str] = (),
    waiter: Waiter | None = None,
    watch: Mapping[str, bool] = {},
    place: PlaceInLine | None = None,
) -> None:
    """Pass `commit` a batch that guards the reads and applies the writes, until it lands or a read value changes.

    `replaced` are keys whose new value may rest on the old one. `watch` adds or removes the waiter on keys. A caller
    that gives its own `place` keeps it after a conflict.
    """
    line = place or PlaceInLine(runtime.lines, "a writer")
    keys = [*{**writes, **watch}]
    unread: dict[str, Cell] = {}  # the cells that are written, and that no guarded read has brought
    # A write that rests on no read is left to the ledger, which can fold it with others, until it has lost twice.
    blind = []
    if runtime.applies_updates:
        blind = [key for key in writes if writes[key] and key not in watch and reads.misses(key)]
    if blind:
        keys = sorted(set(keys) - set(blind))
    try:
        if blind and not line.losses:  # one that has lost stands in a line, and others wait for it
            await runtime.lines.give_way(*blind)
        if keys and await line.take(keys):
            await reads.refresh(replaced)  # what it read has likely changed, and a look costs less than a swap
        while True:
            if blind and line.losses > 1:
                keys += blind
                blind = []
                await line.lose(keys)
            batch = Batch()
            reads.guard(batch, replaced)
            read = {key: reads.cells[key] for key in keys if STATE + key in batch.expect_keys}
            missing = [key for key in keys if key not in read and key not in unread]
            unread |= await _read_each(runtime.ledger, missing)
            for key in keys:
                cell = read.get(key) or unread[key]
                _write(batch, key, cell, writes.get(key, []), runtime.clock, waiter, watch.get(key))
            for key in blind:
                batch.updates[STATE + key] = partial(_updated, key, writes[key], runtime.clock)
                batch.puts.update(dict.fromkeys(version_keys_above(key), b"1"))
            with suppress(Conflict):
                await commit(batch)
                line.step_out()
                return
            # The ledger does not say which swap was lost. A counter's or a wait's is likelier than a plain put's.
            moved = await reads.refresh(replaced)
            moved += await _read_again(runtime, unread, [key for key in unread if not replaces(writes.get(key, ()))])
            if not moved:
                moved = await _read_again(runtime, unread, [*unread])
            await line.lose(moved)
    finally:
        if not place:
            line.leave()


def _updated(key: str, writes: list[Write], clock: Clock, old: bytes | None) -> tuple[bytes | None, list[Waiter]]:
    batch = Batch()
    _write(batch, key, Cell(Stored(old, 0)), writes, clock, None, None)
    return batch.puts[STATE + key], batch.wakes


async def _read_again(runtime: Runtime, cells: dict[str, Cell], keys: list[str]) -> list[str]:
    now = await _read_each(runtime.ledger, keys)
    moved = [key for key in keys if now[key].version != cells[key].version]
    cells.update(now)
    return moved


def past_indexes(writes: Writes) -> Writes:
    """Writes from outside any turn, with the deletions that tell each index that it has not heard of them."""
    deletions: Writes = {key: [("delete", NULL)] for key in map(index_key, writes) if key}
    return deletions | writes


async def write_key(runtime: Runtime, key: str, write: Write, *, replace: bool = True) -> bool:
    """Write a key from outside any turn. Without `replace`, False if it was set already."""
    check_key(key)
    while True:
        reads = Reads(runtime.ledger)
        if not replace:
            await reads.load(key, checked=True)
            if reads.cells[key].value is not None:
                return False
        with suppress(Conflict):
            await commit_state(runtime, runtime.commit, reads, past_indexes({key: [write]}))
            return True


def _write(
    batch: Batch, key: str, cell: Cell, writes: list[Write], clock: Clock, waiter: Waiter | None, watch: bool | None
) -> None:
    """Add a key's new cell to a batch. `watch` is True to add the waiter, False to remove it, and None for neither."""
    value = fold(key, cell.value, writes)
    waiters = [other for other in cell.waiters if watch is None or other != waiter]
    if watch and waiter:
        waiters.append(waiter)
    if value == cell.value and waiters == cell.waiters and not writes and not watch:
        return
    batch.expect_keys[STATE + key] = cell.version
    # Waiters stay until their turns end: the key may be deleted again before they have looked.
    stored = _Cell(msgspec.Raw(value) if value else _UNSET, waiters)
    if value and waiters:  # so that a wait can tell whether this came before its deadline, however late it looks
        stored.set_at = cell.set_at
        if cell.value is None and cell.waiters:
            stored.set_at = clock()
    batch.puts[STATE + key] = _json.dumps(stored) if value or waiters else None
    if value and writes:
        batch.wakes += waiters
    elif value and watch:  # it is set already, so only the new waiter needs waking
        batch.wakes += waiters[-1:]
    if value != cell.value:
        batch.puts.update(dict.fromkeys(version_keys_above(key), b"1"))
