"""The tables: one on disk, which the processes of a machine share, and one in memory for each scope.

What belongs to a scope never reaches the disk, so erasing it from the ledger leaves no copy on any worker's machine.
"""

import hashlib
import logging
import os
import secrets
import shutil
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

os.environ.setdefault("LANCEDB_LOG", "error")  # it is read on import

import filelock
import lancedb
import numpy

from quiesce import InvalidInput
from quiesce.contracts.search import Candidate, Embedder, Entry, Progress, Shelf

from ._table import Table

_FORMAT = 1
_SCOPES = 64

Found = list[tuple[Shelf, Entry, Candidate]]


class Index:
    """For one thread at a time."""

    def __init__(self, folder: Path | None, embedder: Embedder) -> None:
        self._embedder = embedder
        model = hashlib.sha256(embedder.name.encode()).hexdigest()[:12]
        self._folder = folder and folder / f"v{_FORMAT}-{model}"
        self._in_memory: OrderedDict[str | None, Table] = OrderedDict()
        self._on_disk: Table | None = None
        self._stamp = ""  # it changes before each write, so that the other processes know to open the table again

    def find(self, shelves: Sequence[Shelf], query: str, count: int, progress: Progress) -> Found:
        """Bring the tables up to date with the shelves, and search them if there is a query."""
        vector = numpy.asarray(self._embedder.embed([query])[0], numpy.float32) if query else None

        def use(table: Table, own: list[Shelf]) -> Found:
            if table.is_behind(own):
                if table is self._on_disk:
                    self._restamp()
                table.sync(own, progress)
            return table.find(own, query, vector, count) if query else []

        found: Found = []
        for scope in dict.fromkeys(shelf.scope for shelf in shelves):
            own = [shelf for shelf in shelves if shelf.scope == scope]
            if scope is not None or self._folder is None:
                found += use(self._of_scope(scope), own)
                continue
            with self._locked(self._folder):
                try:
                    found += use(self._open(self._folder), own)
                except (RuntimeError, OSError, ValueError) as error:
                    if isinstance(error, InvalidInput):
                        raise
                    logging.getLogger("quiesce").warning("the search index is built again, after: %.200s", error)
                    shutil.rmtree(self._folder, ignore_errors=True)
                    found += use(self._open(self._folder), own)
        return found

    def _of_scope(self, scope: str | None) -> Table:
        table = self._in_memory.pop(scope, None) or Table(lancedb.connect("memory://"), self._embedder)
        self._in_memory[scope] = table
        if len(self._in_memory) > _SCOPES:
            self._in_memory.popitem(last=False)
        return table

    @contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_suffix(".lock")):
                yield
        except OSError as error:
            raise InvalidInput(
                f"cannot keep the search index in {folder.parent} ({error}): set folder in [plugin.search]"
            ) from None

    def _open(self, folder: Path) -> Table:
        stamp = ""
        with suppress(FileNotFoundError):
            stamp = (folder / "stamp").read_text()
        if self._on_disk is None or not stamp or stamp != self._stamp:
            self._on_disk, self._stamp = None, stamp
            folder.mkdir(exist_ok=True)
            self._on_disk = Table(lancedb.connect(folder), self._embedder)
        return self._on_disk

    def _restamp(self) -> None:
        assert self._folder
        self._stamp = secrets.token_hex(8)
        (self._folder / "stamp").write_text(self._stamp)
