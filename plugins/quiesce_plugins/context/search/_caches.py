"""Where rows outlast a process, so that a text is embedded once. Either cache can be deleted at any time."""

import shutil
import sqlite3
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

import filelock
import msgspec
import numpy
from anyio import from_thread

from quiesce import InvalidInput, Kernel

from ._sheet import Row, row_of

_SET_UP = """
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY, shelf TEXT NOT NULL, vector BLOB, terms BLOB, crc INTEGER);
CREATE INDEX IF NOT EXISTS entries_by_shelf ON entries (shelf);
"""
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
    """A SQLite file, which the processes of a machine share."""

    _database: sqlite3.Connection

    def __init__(self, file: Path, shelf: str) -> None:
        self._file = file
        self._shelf = shelf

    @contextmanager
    def held(self) -> Iterator[None]:
        folder = self._file.parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with filelock.FileLock(self._file.with_suffix(".lock")):
                for outdated in folder.glob("v[12]-" + "[0-9a-f]" * 12):  # or they would keep what is removed later
                    shutil.rmtree(outdated, ignore_errors=True)
                self._database = sqlite3.connect(self._file)
                try:
                    yield
                finally:
                    self._database.close()
        except (OSError, sqlite3.Error) as error:
            raise InvalidInput(
                f"cannot keep the search index in {folder} ({error}): set folder in [plugin.search]"
            ) from None

    def ids(self) -> set[int]:
        self._database.executescript(_SET_UP)
        return {id for (id,) in self._database.execute("SELECT id FROM entries WHERE shelf = ?", (self._shelf,))}

    def load(self, texts: Mapping[int, str]) -> dict[int, Row]:
        sql = "SELECT id, vector, terms, crc FROM entries WHERE id IN (SELECT value FROM json_each(?))"
        rows = {}
        for id, vector, terms, crc in self._database.execute(sql, (msgspec.json.encode([*texts]).decode(),)):
            if not (isinstance(vector, bytes) and isinstance(terms, bytes) and crc == zlib.crc32(vector + terms)):
                raise ValueError("a row is damaged")  # SQLite checks only its own structure
            rows[id] = Row(numpy.frombuffer(vector, numpy.float32), numpy.frombuffer(terms, numpy.uint32))
        return rows

    def add(self, rows: Mapping[int, Row]) -> None:
        values = []
        for id, row in rows.items():
            vector = row.vector.tobytes()
            terms = row.terms.tobytes()
            values.append((id, self._shelf, vector, terms, zlib.crc32(vector + terms)))
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", values)

    def finish(self, gone: Collection[int]) -> None:
        with self._database:
            self._database.executemany("DELETE FROM entries WHERE id = ?", [(id,) for id in gone])

    def clear(self) -> None:
        self._database.close()
        self._file.unlink(missing_ok=True)
        self._database = sqlite3.connect(self._file)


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
