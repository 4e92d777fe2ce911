"""Sharing a worker's slots, once some wake has a scope or a priority.

The lanes are a table beside the wakes. A worker keeps the due wakes
in memory, and reads only those that have come due since. What that misses, such as a lease that has run out, it finds
by reading them all now and then.
"""

from collections.abc import Collection
from sqlite3 import Connection

from ..._storage._ledger import Lane
from .._fairness import Due, Woken

TABLE = """CREATE TABLE IF NOT EXISTS lanes (session TEXT PRIMARY KEY, priority INTEGER NOT NULL, scope TEXT NOT NULL)
    WITHOUT ROWID"""
_NOTE = "INSERT INTO lanes VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET priority = max(priority, ?2), scope = ?3"
_FORGET = "DELETE FROM lanes WHERE session = ?1 AND NOT EXISTS (SELECT 1 FROM wakes WHERE session = ?1)"
_WAKES = """SELECT session, handler, due, token, coalesce(priority, 0), coalesce(scope, '')
    FROM wakes LEFT JOIN lanes USING (session) WHERE due <= ?1"""
_WAITS = """SELECT 1 FROM wakes WHERE session = ?1 AND handler = ?2 AND due = ?3
    AND NOT EXISTS (SELECT 1 FROM leases WHERE session = ?1 AND until > ?4)"""
_ROWS_A_SECOND = 2000  # of reading them all, which is then about a hundredth of the worker's time
_FEW = 64


class Lanes:
    def __init__(self) -> None:
        self.woken = Woken()
        self._read_to: float | None = None
        self._read_all_at = 0.0

    def note(self, db: Connection, lanes: dict[str, Lane]) -> None:
        db.executemany(_NOTE, [(session, *lane) for session, lane in lanes.items()])

    def released(self, db: Connection, session: str) -> None:
        db.execute(_FORGET, (session,))
        if self._read_to is not None:  # a wake that came during the lease has been passed over
            self._add(db.execute(_WAKES + " AND session = ?2", (self._read_to, session)).fetchall())

    def pick(
        self, db: Connection, handlers: Collection[str], limit: int, now: float, expired: float
    ) -> list[str] | None:
        """None if there are no lanes. It must hold the write lock, under which all wakes are stamped."""

        def waits(session: str, handler: str, due: Due) -> bool:
            return bool(db.execute(_WAITS, (session, handler, due[0], expired)).fetchone())

        if not db.execute("SELECT 1 FROM lanes LIMIT 1").fetchone():
            self._read_to = None
            return None
        if self._read_to is None or not self._read_to <= now < self._read_all_at:
            self.woken.clear()
            rows = db.execute(_WAKES, (now,)).fetchall()
            self._read_all_at = now + (len(rows) / _ROWS_A_SECOND if len(rows) > _FEW else 0)
        else:
            rows = db.execute(_WAKES + " AND due >= ?2", (now, self._read_to)).fetchall()
        self._read_to = now
        self._add(rows)
        return self.woken.pick(handlers, limit, limit, waits)

    def _add(self, rows: list[tuple[str, str, float, int, int, str]]) -> None:
        for session, handler, due, token, priority, scope in rows:
            self.woken.add(session, handler, Lane(priority, scope), (due, token))
