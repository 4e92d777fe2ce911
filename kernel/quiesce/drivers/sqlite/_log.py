"""Checkpoints, which copy the write-ahead log into the database.

SQLite before 3.51.3 loses commits if one connection starts the log over while another is inside a checkpoint
(sqlite.org/wal.html, "the WAL-reset bug"), and Debian and Ubuntu ship such versions. Only a writer starts the log
over. So no connection checkpoints by itself, and every checkpoint runs while this process holds the write lock.
That rules out `wal_checkpoint(TRUNCATE)` too: if it cannot get the lock, it goes on without it.
"""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path

LONG = 4 << 20  # bytes, about SQLite's own 1,000 pages
_HEADER = 32
_FRAME_HEADER = 24


def connect(path: Path, timeout: float) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)
    db.execute("PRAGMA wal_autocheckpoint = 0")
    db.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
    return db


class WriteAheadLog:
    def __init__(self, path: Path, writer: sqlite3.Connection, copier: sqlite3.Connection) -> None:
        self.must_empty = False
        self.times_emptied = 0
        self._file = f"{path.resolve()}-wal"
        self._writer = writer
        self._copier = copier  # a connection cannot checkpoint inside its own transaction
        copier.execute("PRAGMA synchronous = FULL")
        self._cut_to(LONG)

    def ask_to_empty(self) -> int:
        """Have the next commit try to empty the file. Returns `times_emptied`, which rises if it does."""
        self.must_empty = True
        return self.times_emptied

    def tend(self) -> None:
        """Call it after each commit. What fails here, as when another process has the lock, waits for the next."""
        with suppress(sqlite3.Error, OSError):
            if self.must_empty:
                self.must_empty = False
                if self._empty():
                    self.times_emptied += 1
            elif os.stat(self._file).st_size > LONG:
                self._checkpoint()

    def _checkpoint(self) -> bool:
        """Returns whether all was copied. A reader of an older snapshot prevents that."""
        self._writer.execute("BEGIN IMMEDIATE")
        try:
            busy, frames, copied = self._copier.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        finally:
            self._writer.rollback()
        return not busy and frames == copied

    def _empty(self) -> bool:
        """Leave in the file only one page, which holds no data, by making the write that starts the log over."""
        version, page_size = self._writer.execute("SELECT * FROM pragma_user_version, pragma_page_size").fetchone()
        self._cut_to(0)
        try:
            if not self._checkpoint():
                return False
            self._writer.execute(f"PRAGMA user_version = {version}")
            return bool(os.stat(self._file).st_size <= _HEADER + _FRAME_HEADER + page_size)
        finally:
            self._cut_to(LONG)

    def _cut_to(self, size: int) -> None:
        """Set the size to which the file is cut when the log starts over."""
        self._writer.execute(f"PRAGMA journal_size_limit = {size}").fetchone()
