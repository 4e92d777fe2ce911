"""The bus between processes that share a SQLite file: a scratch database beside it, which each of them polls."""

import secrets
import sqlite3
import time
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import TaskStatus

from ..._values._errors import LedgerError
from ..memory import MemoryBus
from ._files import create_beside

_TICK = 0.02
_QUIET_TICK = 0.1  # while no other process is there
_KEEP = 5.0
_BACKLOG = 10_000
_SCRUB_PATIENCE = 10.0
_SETUP = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS peers (id INTEGER PRIMARY KEY, until REAL);
    CREATE TABLE IF NOT EXISTS notices (id INTEGER PRIMARY KEY AUTOINCREMENT, peer, until, topic, payload);
"""


class SqliteBus(MemoryBus):
    """Subscribers in this process hear at once. Nothing is written unless another process is listening."""

    def __init__(self, ledger: Path) -> None:
        super().__init__()
        self._ledger = ledger
        self._path = ledger.with_name(ledger.name + "-bus")
        self._id = secrets.randbits(62)
        self._db: sqlite3.Connection | None = None
        self._outgoing: list[tuple[str, bytes]] = []
        self._heard = 0
        self._present_until = 0.0

    def publish(self, topic: str, payload: bytes) -> None:
        MemoryBus.publish(self, topic, payload)  # quicker than `super()`, and each update comes here
        if len(self._outgoing) < _BACKLOG:
            self._outgoing.append((topic, payload))

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        try:
            self._tick()
            task_status.started()
            while True:
                await anyio.sleep(_TICK if self._tick() else _QUIET_TICK)
        finally:
            self._tick(leaving=True)
            if self._db:
                self._db.close()

    async def scrub(self) -> None:
        """Overwrite the notices that have been published so far. They hold what turns have shown."""
        await anyio.sleep(2 * _QUIET_TICK)  # so that every process has written what it held
        published_by = time.time()
        await anyio.sleep(2 * _TICK)  # and has read what the others wrote
        with anyio.move_on_after(_SCRUB_PATIENCE):
            while not self._try_to_scrub(published_by):
                await anyio.sleep(_TICK / 3)
            return
        raise LedgerError(f"another process is holding {self._path}, so it keeps old data: erase again")

    def _try_to_scrub(self, published_by: float) -> bool:
        try:
            db = self._db or self._connect()
            with db:
                kept = published_by + _KEEP, time.time() + _KEEP
                db.execute("DELETE FROM notices WHERE until NOT BETWEEN ? AND ?", kept)
            is_busy, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        except sqlite3.Error:
            return False
        return not is_busy

    def _tick(self, *, leaving: bool = False) -> bool:
        """Returns whether other processes may be there. An error loses nothing that the ledger does not hold."""
        try:
            db = self._db or self._connect()
            with db:
                return self._exchange(db, time.time(), leaving)
        except sqlite3.Error as error:
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                with suppress(OSError):
                    self._path.unlink()  # it is never synced, so a power cut can do this
                self._db = None
            return True

    def _connect(self) -> sqlite3.Connection:
        with suppress(OSError):  # SQLite then says what is wrong
            create_beside(self._path, self._ledger)
        db = sqlite3.connect(self._path, timeout=0.01)
        try:
            db.executescript(_SETUP)
            self._heard = db.execute("SELECT coalesce(max(id), 0) FROM notices").fetchone()[0]
        except sqlite3.Error:
            db.close()
            raise
        self._db = db
        return db

    def _exchange(self, db: sqlite3.Connection, now: float, leaving: bool) -> bool:
        incoming = "SELECT id, topic, payload FROM notices WHERE id > ? AND peer != ?"
        for self._heard, topic, payload in db.execute(incoming, (self._heard, self._id)).fetchall():  # noqa: B020
            super().publish(topic, payload)
        others = db.execute("SELECT 1 FROM peers WHERE id != ? AND until > ?", (self._id, now)).fetchone() is not None
        if others and self._outgoing:
            rows = [(self._id, now + _KEEP, *notice) for notice in self._outgoing]
            db.executemany("INSERT INTO notices (peer, until, topic, payload) VALUES (?, ?, ?, ?)", rows)
        latest = now + 2 * _KEEP  # anything later was written before the clock was set back
        if leaving or not now + _KEEP / 2 <= self._present_until <= latest:
            db.execute("REPLACE INTO peers VALUES (?, ?)", (self._id, 0 if leaving else now + _KEEP))
            db.execute("DELETE FROM peers WHERE until NOT BETWEEN ? AND ?", (now, latest))
            stale = "until NOT BETWEEN ? AND ? OR NOT EXISTS (SELECT 1 FROM peers)"
            db.execute(f"DELETE FROM notices WHERE {stale}", (now, latest))
            self._present_until = now + _KEEP
        self._outgoing.clear()
        return others
