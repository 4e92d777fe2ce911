"""Where rows outlast a process, so that a text is embedded once. Either cache can be deleted at any time."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import filelock
import msgspec
import numpy
from anyio import from_thread

from quiesce import InvalidInput, Kernel

from ._sheet import Row, row_of

_TABLE = "entries"
_FRAGMENTS = 32  # each addition is a file of its own, until they are merged
_BUCKETS = 64


class Cache(Protocol):
    """Of one shelf. It is used on a thread, and only inside `held`."""

    def held(self) -> AbstractContextManager[object]: ...
    def ids(self) -> set[int]: ...
    def load(self, texts: Mapping[int, str]) -> dict[int, Row]: ...
    def add(self, rows: Mapping[int, Row]) -> None: ...
    def finish(self, gone: Collection[int]) -> None: ...
    def clear(self) -> None: ...


class DiskCache:
    """A LanceDB table, which the processes of a machine share."""

    def __init__(self, folder: Path, shelf: str) -> None:
        self._folder = folder
        self._shelf = shelf
        self._own = "shelf = '{}'".format(shelf.replace("'", "''"))
        self._database: Any = None
        self._table: Any = None

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with filelock.FileLock(self._folder.with_suffix(".lock")):
                for outdated in self._folder.parent.glob("v1-" + "[0-9a-f]" * 12):  # it holds the texts themselves
                    shutil.rmtree(outdated, ignore_errors=True)
                yield
        except OSError as error:
            raise InvalidInput(
                f"cannot keep the search index in {self._folder.parent} ({error}): set folder in [plugin.search]"
            ) from None

    def ids(self) -> set[int]:
        os.environ.setdefault("LANCEDB_LOG", "error")  # it is read on import
        import lancedb

        self._database = lancedb.connect(self._folder)
        self._table = self._database.open_table(_TABLE) if _TABLE in self._database.list_tables().tables else None
        return set() if self._table is None else set(self._read("id")["id"].to_pylist())

    def load(self, texts: Mapping[int, str]) -> dict[int, Row]:
        few = f" AND id IN ({','.join(map(str, texts))})" if len(texts) < 1000 else ""
        found = self._read("id", "vector", "terms", also=few)
        vectors = found["vector"].combine_chunks().flatten().to_numpy().reshape(len(found), -1)
        terms = found["terms"].combine_chunks()
        each = numpy.split(terms.flatten().to_numpy(), numpy.cumsum(terms.value_lengths().to_numpy())[:-1])
        return {id: Row(vectors[at], each[at]) for at, id in enumerate(found["id"].to_pylist()) if id in texts}

    def _read(self, *columns: str, also: str = "") -> Any:
        return self._table.search().where(self._own + also).select([*columns]).limit(None).to_arrow()

    def add(self, rows: Mapping[int, Row]) -> None:
        import pyarrow

        vectors = numpy.array([row.vector for row in rows.values()])
        data = pyarrow.table(
            {
                "shelf": [self._shelf] * len(rows),
                "id": list(rows),
                "vector": pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
                "terms": pyarrow.array([row.terms for row in rows.values()], pyarrow.list_(pyarrow.uint32())),
            }
        )
        if self._table is None:
            self._table = self._database.create_table(_TABLE, data)
        else:
            self._table.add(data)

    def finish(self, gone: Collection[int]) -> None:
        if gone:
            self._table.delete(f"id IN ({','.join(map(str, gone))})")
        if gone or (self._table is not None and self._table.stats()["fragment_stats"]["num_fragments"] > _FRAGMENTS):
            # Old versions go at once, as they hold what was removed. The lock keeps out anyone who could read one.
            self._table.optimize(cleanup_older_than=timedelta(milliseconds=1), delete_unverified=True)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class LedgerCache:
    """Keys of the shelf's scope, which go when that is erased. Each holds a share of the vectors, as 16-bit floats."""

    def __init__(self, kernel: Kernel, collection: str) -> None:
        self._kernel = kernel
        self._collection = collection
        self._vectors: dict[int, bytes] = {}
        self._changed: set[int] = set()

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._vectors = {}

    def ids(self) -> set[int]:
        buckets = msgspec.convert(
            from_thread.run(self._kernel.scan, self._collection), dict[str, list[tuple[int, bytes]]]
        )
        self._vectors = {id: vector for bucket in buckets.values() for id, vector in bucket}
        return set(self._vectors)

    def load(self, texts: Mapping[int, str]) -> dict[int, Row]:
        return {id: row_of(numpy.frombuffer(self._vectors[id], "<f2"), text) for id, text in texts.items()}

    def add(self, rows: Mapping[int, Row]) -> None:
        self._vectors |= {id: row.vector.astype("<f2").tobytes() for id, row in rows.items()}
        self._changed |= {id % _BUCKETS for id in rows}

    def finish(self, gone: Collection[int]) -> None:
        for number in self._changed | {id % _BUCKETS for id in gone}:
            key = f"{self._collection}/{number}"
            bucket = [(id, each) for id, each in self._vectors.items() if id % _BUCKETS == number and id not in gone]
            if bucket:
                from_thread.run(self._kernel.put, key, bucket)
            else:
                from_thread.run(self._kernel.delete, key)

    def clear(self) -> None:
        for key in from_thread.run(self._kernel.scan, self._collection):
            from_thread.run(self._kernel.delete, key)


class NoCache:
    def held(self) -> AbstractContextManager[object]:
        return nullcontext()

    def ids(self) -> set[int]:
        return set()

    def load(self, texts: Mapping[int, str]) -> dict[int, Row]:
        return {}

    def add(self, rows: Mapping[int, Row]) -> None: ...
    def finish(self, gone: Collection[int]) -> None: ...
    def clear(self) -> None: ...
