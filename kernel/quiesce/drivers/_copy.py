"""A scratch SQLite ledger, which a driver fills with its keys and logs as they were at one moment."""

import sqlite3
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from . import Driver
from .memory import MemoryBus
from .sqlite._database import Database
from .sqlite._ledger import SCHEMA, SqliteLedger


class Copy:
    def __init__(self, database: Database) -> None:
        self._database = database
        ledger = SqliteLedger(database, time.time)
        self.driver = Driver(ledger, MemoryBus(), last_of_each=ledger.last_of_each)

    async def put(self, keys: Iterable[tuple[str, int, bytes | None]]) -> None:
        """Each with its version, in order. None deletes."""

        def put(db: sqlite3.Connection) -> None:
            for key, version, value in keys:
                if value is None:
                    db.execute("DELETE FROM keys WHERE key = ?", (key,))
                else:
                    db.execute("REPLACE INTO keys VALUES (?, ?, ?)", (key, version, value))

        await self._database.write(put, durable=False)

    async def append(self, records: Iterable[tuple[str, int, bytes]]) -> None:
        """Each with its log and position. No two logs share a position."""
        sql = "INSERT INTO records VALUES (?2, ?1, ?3, 0)"
        await self._database.write(lambda db: db.executemany(sql, records).close(), durable=False)


@asynccontextmanager
async def copy_at(path: Path) -> AsyncIterator[Copy]:
    async with aclosing(Database(path)) as database:
        await database.open(SCHEMA)
        yield Copy(database)
