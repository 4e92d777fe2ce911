"""One LanceDB table of texts and their vectors. It is only a cache: the shelves say what may be found."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import pyarrow
from lancedb.index import FTS, IvfFlat
from lancedb.query import MatchQuery

from quiesce.contracts.search import Candidate, Embedder, Entry, Progress, Shelf

_NAME = "entries"
_BATCH = 256
_MANY = 1000
_OVERFETCH = 200  # past this many rows that the viewer may not see, a filter is cheaper than fetching them

_ids: WeakKeyDictionary[Shelf, dict[int, Entry]] = WeakKeyDictionary()


def by_id(shelf: Shelf) -> Mapping[int, Entry]:
    """A row's id is a digest of what it holds, so an entry that changes is another row."""
    if shelf not in _ids:
        _ids[shelf] = {_id(shelf.name, entry): entry for entry in shelf.entries}
    return _ids[shelf]


def _id(shelf: str, entry: Entry) -> int:
    content = f"{shelf}\0{entry.name}\0{entry.text}".encode(errors="replace")
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1


def _among(ids: Collection[int]) -> str:
    return f"id IN ({','.join(map(str, ids))})"


class Table:
    def __init__(self, database: Any, embedder: Embedder) -> None:
        self._database = database
        self._embedder = embedder
        self._table: Any = None
        self._rows: dict[str, set[int]] = {}
        self._synced: dict[str, Shelf] = {}
        self._indexed = False
        if _NAME in database.list_tables().tables:
            self._table = database.open_table(_NAME)
            stored = self._table.search().select(["shelf", "id"]).limit(None).to_arrow().to_pydict()
            for shelf, id in zip(stored["shelf"], stored["id"], strict=True):
                self._rows.setdefault(shelf, set()).add(id)
            self._indexed = bool(self._table.list_indices())

    def changes(self, shelves: Sequence[Shelf]) -> tuple[list[tuple[str, int, str]], set[int]]:
        """The rows to add, and the ids of those to remove."""
        new, gone = [], set[int]()
        for shelf in (shelf for shelf in shelves if self._synced.get(shelf.name) is not shelf):
            entries, stored = by_id(shelf), self._rows.get(shelf.name, set())
            new += [(shelf.name, id, entry.text) for id, entry in entries.items() if id not in stored]
            gone |= set() if shelf.partial else stored - entries.keys()
        return new, gone

    def is_behind(self, shelves: Sequence[Shelf]) -> bool:
        behind = any(self.changes(shelves)) or (self._table is not None and not self._indexed)
        if not behind:
            self._synced.update((shelf.name, shelf) for shelf in shelves)
        return behind

    def sync(self, shelves: Sequence[Shelf], progress: Progress) -> None:
        new, gone = self.changes(shelves)
        self._synced.clear()
        if gone:
            self._table.delete(_among(gone))
            self._rows = {shelf: ids - gone for shelf, ids in self._rows.items()}
        for at in range(0, len(new), _BATCH):  # stored as it goes, so that an interrupted build keeps its work
            progress(at, len(new))
            self._add(new[at : at + _BATCH])
        progress(len(new), len(new))
        # Built anew, since BM25's statistics would go on counting the rows that have been removed.
        self._table.create_index("text", config=FTS(), replace=True)
        if sum(map(len, self._rows.values())) >= _MANY:
            # With one partition it is still exact. What it adds is that LanceDB keeps the vectors in memory.
            self._table.create_index("vector", config=IvfFlat(distance_type="dot", num_partitions=1), replace=True)
        # Old versions go at once, as they hold what was removed. The index's lock keeps out anyone who could read one.
        self._table.optimize(cleanup_older_than=timedelta(milliseconds=1), delete_unverified=True)
        self._indexed = True

    def _add(self, rows: list[tuple[str, int, str]]) -> None:
        shelves, ids, texts = map(list, zip(*rows, strict=True))
        vectors = numpy.asarray(self._embedder.embed(texts), numpy.float32)
        column = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        data = pyarrow.table({"shelf": shelves, "id": ids, "text": texts, "vector": column})
        if self._table is None:
            self._table = self._database.create_table(_NAME, data)
        else:
            self._table.add(data)
        for shelf, id, _ in rows:
            self._rows.setdefault(shelf, set()).add(id)

    def find(
        self, shelves: Sequence[Shelf], query: str, vector: Any, count: int
    ) -> list[tuple[Shelf, Entry, Candidate]]:
        """The `count` nearest entries and the `count` with the best keywords, each with both scores."""
        visible = [(shelf, by_id(shelf)) for shelf in shelves if shelf.entries]
        if not visible:
            return []
        hidden = sum(map(len, self._rows.values())) - sum(len(entries) for _, entries in visible)
        where = self._filter(shelves) if hidden > _OVERFETCH else None

        def best(search: Any, columns: list[str]) -> Any:
            search = search.where(where, prefilter=True) if where else search
            return search.select(["id", *columns]).limit(count + (0 if where else hidden)).to_arrow()

        near = best(self._table.search(vector).distance_type("dot"), ["_distance"]).to_pydict()
        similarity = {id: 1 - distance for id, distance in zip(near["id"], near["_distance"], strict=True)}
        words = MatchQuery(query, "text")  # type: ignore[call-arg]  # as plain text, quotes would be syntax
        worded = best(self._table.search(words), ["vector", "_score"])
        keywords = dict(zip(worded["id"].to_pylist(), worded["_score"].to_pylist(), strict=True))
        if keywords:
            vectors = worded["vector"].combine_chunks().flatten().to_numpy().reshape(len(worded), -1)
            similarity.update(zip(worded["id"].to_pylist(), (vectors @ vector).tolist(), strict=True))
        return [
            (shelf, entries[id], Candidate(entries[id].text, cosine, keywords.get(id, 0.0)))
            for id, cosine in similarity.items()
            for shelf, entries in visible
            if id in entries
        ]

    def _filter(self, shelves: Sequence[Shelf]) -> str:
        def rows_of(shelf: Shelf) -> str:
            if len(by_id(shelf)) < len(self._rows[shelf.name]):
                return _among(by_id(shelf))
            return "shelf = '{}'".format(shelf.name.replace("'", "''"))

        return " OR ".join(rows_of(shelf) for shelf in shelves if shelf.entries)
