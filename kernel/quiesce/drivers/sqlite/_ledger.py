"""The ledger port on SQLite."""

import asyncio
import zlib
from collections.abc import Callable, Collection, Sequence
from sqlite3 import Connection, Cursor

import msgspec

from ... import LedgerError
from ..._storage._ledger import PLAIN
from ..._values._records import SEALED
from .. import Batch, Conflict, Lease, Record, Span, Stored, Wake
from ._clock import LATEST, Clock
from ._database import Database
from ._lanes import TABLE, Lanes

SCHEMA = (
    "CREATE TABLE counter (value INTEGER NOT NULL)",  # the source of versions, positions and tokens
    "INSERT INTO counter VALUES (0)",
    "CREATE TABLE keys (key TEXT PRIMARY KEY, version INTEGER NOT NULL, value BLOB NOT NULL)",
    "CREATE TABLE records (position INTEGER PRIMARY KEY, log TEXT NOT NULL, value BLOB NOT NULL,"
    " deflated INTEGER NOT NULL)",
    "CREATE INDEX records_by_log ON records (log)",
    "CREATE TABLE wakes (session TEXT, handler TEXT, due REAL NOT NULL, token INTEGER NOT NULL, idle INTEGER NOT NULL,"
    " PRIMARY KEY (session, handler)) WITHOUT ROWID",
    "CREATE INDEX wakes_by_due ON wakes (due, token)",
    "CREATE TABLE leases (session TEXT PRIMARY KEY, token INTEGER NOT NULL, until REAL NOT NULL) WITHOUT ROWID",
    TABLE,
)

_VERSION = "SELECT version FROM keys WHERE key = ?"
_POSITION = "SELECT position FROM records WHERE log = ? ORDER BY position DESC LIMIT 1"
_READ = "SELECT position, value, deflated FROM records WHERE log = ? AND position > ? ORDER BY position LIMIT ?"
_READ_BACK = """SELECT position, value, deflated FROM records WHERE log = ? AND position < ?
    ORDER BY position DESC LIMIT ?"""
_LAST_OF_EACH = """SELECT asked.key, position, records.value, deflated FROM json_each(?) AS asked
    CROSS JOIN records ON position = (SELECT max(position) FROM records WHERE log = asked.value)"""
# A seek for each log, since DISTINCT would walk all their records.
_LOGS = """WITH RECURSIVE found (log) AS (
    SELECT min(log) FROM records WHERE log >= ?1 AND log < ?2
    UNION ALL SELECT (SELECT min(log) FROM records WHERE log > found.log AND log < ?2) FROM found WHERE log NOT NULL
    LIMIT ?3) SELECT log FROM found WHERE log NOT NULL"""
_LOGS_BACK = """WITH RECURSIVE found (log) AS (
    SELECT max(log) FROM records WHERE log >= ?1 AND log < ?2
    UNION ALL SELECT (SELECT max(log) FROM records WHERE log >= ?1 AND log < found.log) FROM found WHERE log NOT NULL
    LIMIT ?3) SELECT log FROM found WHERE log NOT NULL"""
_END = (1 << 63) - 1
_FOR_HANDLERS = "handler IN (SELECT value FROM json_each(?2))"
_DUE = f"""SELECT session FROM wakes INDEXED BY wakes_by_due WHERE due <= ?1 AND {_FOR_HANDLERS}
    AND NOT EXISTS (SELECT 1 FROM leases WHERE leases.session = wakes.session AND until > ?4)
    ORDER BY due, token LIMIT ?3"""
_WAKE = """INSERT INTO wakes VALUES (?1, ?2, ?3, ?4, 0)
    ON CONFLICT DO UPDATE SET due = min(due, ?3), token = ?4, idle = 0"""
_WAKE_AGAIN = """INSERT INTO wakes VALUES (?1, ?2, ?3 + ?6, ?4, ?5)
    ON CONFLICT DO UPDATE SET due = ?3, token = ?4, idle = 0"""
_LAST_CHARACTER = "\U0010ffff"
_DEFLATED = range(1024, 1 << 20)  # a shorter record gains little, and a longer one would hold up the event loop


def _order(span: Span) -> str:
    if span.reverse:
        return "DESC"
    return "ASC"


def _pack(value: bytes) -> tuple[bytes, bool]:
    if len(value) not in _DEFLATED or value.startswith(SEALED):
        return value, False
    packer = zlib.compressobj(1, wbits=min(len(value).bit_length(), 15), memLevel=5)  # small tables are quick to clear
    return packer.compress(value) + packer.flush(), True


def _unpack(position: int, value: bytes, deflated: bool) -> Record:
    try:
        return Record(position, zlib.decompress(value) if deflated else value)
    except zlib.error as error:
        raise LedgerError(f"record {position} of the ledger is damaged: {error}") from None


class SqliteLedger:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database = database
        self._query = database.query
        self._clock = Clock(clock)
        self._lanes = Lanes()

    async def prepare(self) -> None:
        """Add what a file of an earlier release lacks."""
        if not self._query("SELECT 1 FROM sqlite_schema WHERE name = 'lanes'"):
            await self._database.write(lambda db: db.execute(TABLE).close(), durable=False)

    async def get(self, key: str) -> Stored:
        rows = self._query("SELECT value, version FROM keys WHERE key = ?", (key,))
        if rows:
            return Stored(*rows[0])
        return Stored(None, 0)

    async def scan(self, prefix: str) -> list[tuple[str, Stored]]:
        sql = "SELECT key, value, version FROM keys WHERE key BETWEEN ? AND ? ORDER BY key"
        return [(key, Stored(value, at)) for key, value, at in self._query(sql, (prefix, prefix + _LAST_CHARACTER * 2))]

    async def scan_page(self, span: Span) -> list[tuple[str, Stored]]:
        sql = f"SELECT key, value, version FROM keys WHERE key >= ? AND key < ? ORDER BY key {_order(span)} LIMIT ?"
        rows = self._query(sql, (*span.bounds, -1 if span.limit is None else span.limit))
        return [(key, Stored(value, at)) for key, value, at in rows]

    async def logs_page(self, span: Span) -> list[str]:
        sql = _LOGS_BACK if span.reverse else _LOGS
        return [log for (log,) in self._query(sql, (*span.bounds, -1 if span.limit is None else span.limit))]

    async def last_of_each(self, logs: Sequence[str]) -> list[Record | None]:
        found: list[Record | None] = [None] * len(logs)
        for index, *row in self._query(_LAST_OF_EACH, (msgspec.json.encode(logs).decode(),)):
            found[index] = _unpack(*row)
        await asyncio.sleep(0)  # whoever asks for this goes through the whole ledger
        return found

    async def read_back(self, log: str, before: int | None, limit: int) -> list[Record]:
        return [_unpack(*row) for row in self._query(_READ_BACK, (log, _END if before is None else before, limit))]

    async def read(self, log: str, after: int = 0, limit: int | None = None) -> list[Record]:
        return [_unpack(*row) for row in self._query(_READ, (log, after, -1 if limit is None else limit))]

    async def read_page(self, log: str, after: int, limit: int, max_bytes: int) -> list[Record]:
        def fetch(rows: Cursor) -> list[Record]:
            page = []
            size = 0
            for row in rows:
                record = _unpack(*row)
                page.append(record)
                size += len(record.value)
                if size >= max_bytes:
                    break
            return page

        return self._query(_READ, (log, after, limit), fetch)

    async def last(self, log: str) -> Record | None:
        sql = "SELECT position, value, deflated FROM records WHERE log = ? ORDER BY position DESC LIMIT 1"
        rows = self._query(sql, (log,))
        if rows:
            return _unpack(*rows[0])
        return None

    async def logs(self, prefix: str) -> list[str]:
        sql = "SELECT DISTINCT log FROM records WHERE log BETWEEN ? AND ? ORDER BY log"
        return [log for (log,) in self._query(sql, (prefix, prefix + _LAST_CHARACTER * 2))]

    async def commit(self, batch: Batch) -> dict[str, int]:
        leases: list[Lease] = []

        def apply(db: Connection) -> dict[str, int]:
            for sql, expected in ((_VERSION, batch.expect_keys), (_POSITION, batch.expect_logs)):
                for name, version in expected.items():
                    if (db.execute(sql, (name,)).fetchone() or (0,))[0] != version:
                        raise Conflict(f'"{name}" changed')
            first = self._database.reserve(max(len(batch.appends), len(batch.wakes)) + 1)
            positions = {}
            for key, value in batch.puts.items():
                if value is None:
                    db.execute("DELETE FROM keys WHERE key = ?", (key,))
                else:
                    db.execute(
                        "INSERT INTO keys VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET version = ?2, value = ?3",
                        (key, first, value),
                    )
            for trim in batch.trims:  # first, so that the appends can use the space
                db.execute("DELETE FROM records WHERE log = ? AND position > ? AND position <= ?", trim)
            rows = []
            for position, (log, value) in enumerate(batch.appends, first):
                rows.append((position, log, *_pack(value)))
                positions[log] = position
            db.executemany("INSERT INTO records VALUES (?, ?, ?, ?)", rows)
            if batch.wakes:
                now = self._clock.stamp(db)
                db.executemany(_WAKE, [(*wake, now, token) for token, wake in enumerate(batch.wakes, first)])
                if batch.claim:
                    leases[:] = self._lease_if_unheld(db, batch.claim.sessions, now + batch.claim.ttl)
            if batch.appends and not batch.durable:
                self._database.sync_soon()
            if batch.lanes:
                self._lanes.note(db, batch.lanes)
            return positions

        def grant() -> None:
            for lease in leases:
                assert batch.claim
                self._lanes.woken.hold(lease.session, batch.lanes.get(lease.session, PLAIN))
                batch.claim.grant(lease)

        return await self._database.write(apply, durable=batch.durable, then=grant if batch.claim else None)

    def _lease_if_unheld(self, db: Connection, sessions: Collection[str], until: float) -> list[Lease]:
        leases = []
        for session in sessions:
            token = self._database.reserve(1)
            if db.execute("INSERT OR IGNORE INTO leases VALUES (?, ?, ?)", (session, token, until)).rowcount:
                leases.append(Lease(session, token))
        return leases

    async def take(self, handlers: Collection[str], limit: int, ttl: float) -> list[Lease]:
        names = msgspec.json.encode(list(handlers)).decode()
        wanted = set(handlers)
        chosen: list[str] = []

        def take(db: Connection) -> list[Lease]:
            now = self._clock.stamp(db)
            expired = self._clock.for_leases(ttl)
            leases: list[Lease] = []
            picked = self._lanes.pick(db, wanted, limit, now, expired)
            if picked is not None:
                chosen.extend(picked)
                return [self._lease(db, session, now + ttl) for session in picked]
            # One session can be due for two handlers, and then takes two of the rows.
            while len(leases) < limit:
                rows = db.execute(_DUE, (now, names, limit - len(leases), expired)).fetchall()
                leases += [self._lease(db, session, now + ttl) for (session,) in dict.fromkeys(rows)]
                if len(set(rows)) == len(rows):
                    break
            for lease in leases:
                chosen.append(lease.session)
                self._lanes.woken.hold(lease.session)
            return leases

        # Looking first keeps an idle worker off the write lock.
        due = self._query(_DUE, (self._clock.wall(), names, 1, self._clock.for_leases(ttl)))
        try:
            if due or self._may_be_late():
                return await self._database.write(take, durable=False)
            return []
        except LedgerError:
            for session in chosen:
                self._lanes.woken.let_go(session)
            raise

    def _may_be_late(self) -> bool:
        """Whether wakes may have been stamped before the clock was set back."""
        noted = self._query(LATEST)
        if noted:
            return self._clock.is_behind(noted[0][0])
        return bool(self._query("SELECT 1 FROM wakes LIMIT 1"))

    async def claim(self, session: str, ttl: float) -> Lease | None:
        def claim(db: Connection) -> Lease | None:
            now = self._clock.stamp(db)
            expired = self._clock.for_leases(ttl)
            held = db.execute("SELECT 1 FROM leases WHERE session = ? AND until > ?", (session, expired)).fetchone()
            if held:
                return None
            return self._lease(db, session, now + ttl)

        return await self._database.write(claim, durable=False)

    def _lease(self, db: Connection, session: str, until: float) -> Lease:
        taken_over = db.execute("DELETE FROM leases WHERE session = ?", (session,)).rowcount > 0
        lease = Lease(session, self._database.reserve(1), taken_over)
        db.execute("INSERT INTO leases VALUES (?, ?, ?)", (session, lease.token, until))
        return lease

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        def renew(db: Connection) -> list[Lease]:
            sql = "UPDATE leases SET until = ? WHERE session = ? AND token = ?"
            until = self._clock.stamp(db) + ttl
            return [lease for lease in leases if not db.execute(sql, (until, lease.session, lease.token)).rowcount]

        return await self._database.write(renew, durable=False)

    async def release(self, lease: Lease, wake: Wake | None = None) -> None:
        def release(db: Connection) -> None:
            held = lease.session, lease.token
            if db.execute("DELETE FROM leases WHERE session = ? AND token = ?", held).rowcount:
                db.execute("DELETE FROM wakes WHERE session = ? AND token < ?", held)
                if wake:
                    now = self._clock.stamp(db)
                    token = self._database.reserve(1)
                    db.execute(_WAKE_AGAIN, (lease.session, wake.handler, now, token, wake.idle, wake.delay))
                self._lanes.released(db, lease.session)

        self._lanes.woken.let_go(lease.session)
        await self._database.write(release, durable=False)

    async def scrub(self) -> None:
        """Overwrite what has been deleted: it lingers in free pages and in the write-ahead log."""
        await self._database.scrub()

    async def shrink(self, thorough: bool = False) -> int:
        """Give free space back to the disk, and return its bytes. Only if `thorough` may writers wait for long."""
        return await self._database.shrink(thorough)

    async def pending(self, handlers: Collection[str]) -> bool:
        sql = f"SELECT 1 FROM wakes WHERE (NOT idle OR due <= ?1) AND {_FOR_HANDLERS} LIMIT 1"
        return bool(self._query(sql, (self._clock.wall(), msgspec.json.encode(list(handlers)).decode())))
