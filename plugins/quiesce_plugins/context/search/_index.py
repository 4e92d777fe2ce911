"""A sheet for each shelf, made when the shelf is first seen. It is only a cache: the shelves say what may be found.

What belongs to a scope never reaches the disk, so erasing it from the ledger leaves no copy on any worker's machine.
"""

import hashlib
import logging
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy
from anyio.from_thread import check_cancelled

from quiesce import Kernel, QuiesceError
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.contracts.search import Candidate, Embedder, Entry, Progress, Shelf

from ._caches import Cache, DiskCache, LedgerCache, NoCache
from ._sheet import Row, Sheet, row_of, score

_FORMAT = 2
_SCOPES = 64
_BATCH = 256
_DESCRIPTION = 2  # a tool's own text weighs as much as this many examples
_HANDICAP = 0.05  # examples read like queries, which lifts a tool for every query, over those that have none yet

Found = list[tuple[Shelf, Entry, Candidate]]


class _Taught(NamedTuple):
    """The entries of a shelf that have examples, each merged with them."""

    examples: list[Shelf]
    places: list[int]
    sheet: Sheet
    handicaps: Any


class _Held:
    """What is in memory of the shelves that have one scope and one name."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.rows: dict[int, Row] = {}
        self.sheets: WeakKeyDictionary[Shelf, Sheet] = WeakKeyDictionary()
        self.last: tuple[list[int], Sheet] | None = None


class _Scope:
    def __init__(self) -> None:
        self.held: dict[str, _Held] = {}
        self.taught: WeakKeyDictionary[Shelf, _Taught] = WeakKeyDictionary()


class Index:
    """Any number of threads may search. One waits for another only if a shelf that it needs has changed."""

    def __init__(self, kernel: Kernel, folder: Path | None, embedder: Embedder) -> None:
        self._kernel = kernel
        self._embedder = embedder
        self._version = f"v{_FORMAT}-{hashlib.sha256(embedder.name.encode()).hexdigest()[:12]}"
        self._file = folder and folder / f"{self._version}.db"
        self._shared = _Scope()
        self._recent = lru_cache(_SCOPES)(lambda scope: _Scope())

    def find(self, shelves: dict[Shelf, list[Shelf]], query: str, count: int, progress: Progress) -> Found:
        """Bring the sheets up to date, and search them if there is a query. Each shelf comes with its examples."""
        vector = numpy.asarray(self._embedder.embed([query])[0], numpy.float32) if query else None
        size = 0 if vector is None else len(vector)
        parts: list[tuple[Shelf, Sequence[int], Sheet, Any, Any]] = []
        for shelf, examples in shelves.items():
            sheet = self._sheet(shelf, size, progress)
            taught = self._taught(shelf, sheet, {each: self._sheet(each, size, progress) for each in examples})
            replaced = numpy.zeros(len(sheet.rows), bool)
            replaced[taught.places] = True
            parts.append((shelf, range(len(replaced)), sheet, replaced, numpy.zeros(len(replaced))))
            parts.append((shelf, taught.places, taught.sheet, ~replaced[taught.places], taught.handicaps))
        if not query or not (parts := [part for part in parts if part[1]]):
            return []
        owners, places, sheets, hidden, handicaps = zip(*parts, strict=True)
        scores = score(sheets, numpy.concatenate(hidden), query, vector)
        similarity = scores.similarity - numpy.concatenate(handicaps)
        starts = numpy.cumsum([0, *map(len, places)])
        found: Found = []
        for at in scores.best(count):
            part = int(starts.searchsorted(at, "right")) - 1
            entry = owners[part].entries[places[part][at - starts[part]]]
            figures = float(similarity[at]), float(scores.keywords[at]), float(scores.exact[at])
            found.append((owners[part], entry, Candidate(entry.text, *figures)))
        return found

    def _of(self, scope: str | None) -> _Scope:
        return self._shared if scope is None else self._recent(scope)

    def _taught(self, shelf: Shelf, sheet: Sheet, examples: dict[Shelf, Sheet]) -> _Taught:
        """A mean of the vectors finds more than the nearest example does, or than one text that holds them all."""
        stocked = [each for each in examples if each.entries]
        kept = self._of(next((each.scope for each in (*stocked, shelf) if each.scope is not None), None)).taught
        taught = kept.get(shelf)
        if taught and taught.examples == stocked:
            return taught
        by_name = defaultdict[str, list[Row]](list)
        for each in stocked:
            for entry, row in zip(each.entries, examples[each].rows, strict=True):
                by_name[entry.name].append(row)
        places = [at for at, entry in enumerate(shelf.entries) if entry.name in by_name]
        merged = []
        handicaps = []
        for own, rows in ((sheet.rows[at], by_name[shelf.entries[at].name]) for at in places):
            vector = sum((row.vector for row in rows), _DESCRIPTION * own.vector)
            merged.append(Row(vector / numpy.linalg.norm(vector), numpy.concatenate([r.terms for r in (own, *rows)])))
            handicaps.append(_HANDICAP * len(rows) / (len(rows) + _DESCRIPTION))
        taught = kept[shelf] = _Taught(stocked, places, Sheet(merged), numpy.array(handicaps))
        return taught

    def _sheet(self, shelf: Shelf, size: int, progress: Progress) -> Sheet:
        held = self._of(shelf.scope).held.setdefault(shelf.name, _Held())
        sheet = held.sheets.get(shelf)
        if sheet:
            return sheet
        ids = [_id(shelf.name, entry) for entry in shelf.entries]
        while not held.lock.acquire(timeout=0.1):
            check_cancelled()
        try:
            if held.last is None or held.last[0] != ids:  # a source may give the same entries as a new shelf
                self._fetch(
                    shelf, {id: entry.text for id, entry in zip(ids, shelf.entries, strict=True)}, held, size, progress
                )
                held.last = ids, Sheet([held.rows[id] for id in ids])
                held.rows = (held.rows if shelf.partial else {}) | dict(zip(ids, held.last[1].rows, strict=True))
            sheet = held.sheets[shelf] = held.last[1]
            return sheet
        finally:
            held.lock.release()

    def _fetch(self, shelf: Shelf, texts: dict[int, str], held: _Held, size: int, progress: Progress) -> None:
        cache = self._cache(shelf)

        def synchronise() -> None:
            stored = cache.ids()
            wanted = {id: text for id, text in texts.items() if id in stored and id not in held.rows}
            loaded = cache.load(wanted) if wanted else {}
            if size and any(len(row.vector) != size for row in loaded.values()):
                raise ValueError("its vectors are another model's")
            held.rows |= loaded
            unsaved = {id: held.rows[id] for id in texts if id in held.rows and id not in stored}
            if unsaved:
                cache.add(unsaved)
            new = [id for id in texts if id not in held.rows]
            for at in range(0, len(new), _BATCH):  # stored as it goes, so that an interrupted build keeps its work
                progress(at, len(new))
                batch = new[at : at + _BATCH]
                vectors = self._embed([texts[id] for id in batch])
                rows = {id: row_of(vector, texts[id]) for id, vector in zip(batch, vectors, strict=True)}
                held.rows |= rows
                cache.add(rows)
            progress(len(new), len(new))
            cache.finish(set() if shelf.partial else stored - texts.keys())

        with cache.held():
            try:
                synchronise()
            except (sqlite3.Error, OSError, ValueError) as error:
                if isinstance(error, QuiesceError) or isinstance(cache, NoCache):
                    raise
                logging.getLogger("quiesce").warning("the search index is built again, after: %.200s", error)
                cache.clear()
                synchronise()

    def _embed(self, texts: list[str]) -> Sequence[Sequence[float]]:
        """An embedder's failure must not pass for a damaged cache, which would be thrown away."""
        try:
            return self._embedder.embed(texts)
        except (RuntimeError, OSError, ValueError) as error:
            if isinstance(error, QuiesceError):
                raise
            raise QuiesceError(f'the embedder "{self._embedder.name}" failed: {error!r}') from error

    def _cache(self, shelf: Shelf) -> Cache:
        if shelf.scope is None:
            return DiskCache(self._file, shelf.name) if self._file else NoCache()
        collection = f"{scope_prefix(shelf.scope)}search/vectors/{segment(shelf.name)}/{self._version}"
        return LedgerCache(self._kernel, collection) if shelf.large else NoCache()


def _id(shelf: str, entry: Entry) -> int:
    """A digest of what a row holds, so an entry that changes is another row."""
    content = f"{shelf}\0{entry.name}\0{entry.text}".encode(errors="replace")
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1
