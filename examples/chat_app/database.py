"""The app's own database, which knows nothing of quiesce."""

import queue
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TABLES = """
    CREATE TABLE IF NOT EXISTS orders (tenant, customer, number, item, euros, status, PRIMARY KEY (tenant, number));
    CREATE TABLE IF NOT EXISTS refunds (tenant, number, reason);
    INSERT OR IGNORE INTO orders VALUES
        ('acme', 'ann', 7, 'anvil', 120, 'on its way'),
        ('acme', 'ann', 8, 'rocket skates', 45, 'delivered'),
        ('globex', 'bob', 7, 'hammock', 60, 'delivered');
"""


class Pool:
    def __init__(self, path: Path, size: int = 4) -> None:
        path.parent.mkdir(exist_ok=True)
        self._idle: queue.Queue[sqlite3.Connection] = queue.Queue()
        for _ in range(size):
            db = sqlite3.connect(path, timeout=30, check_same_thread=False)
            db.row_factory = sqlite3.Row
            self._idle.put(db)
        with self.connection() as db:
            db.executescript(_TABLES)

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """One transaction."""
        db = self._idle.get()
        try:
            with db:
                yield db
        finally:
            self._idle.put(db)
