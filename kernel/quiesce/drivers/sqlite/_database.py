"""One SQLite file: its format, its errors, and group commit."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import Context
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import anyio
import anyio.to_thread

from ..._storage._runtime import logger
from ..._values._errors import Conflict, LedgerError
from ._files import create_private, refuse_network_file_system
from ._log import WriteAheadLog, connect

T = TypeVar("T")

FORMAT = 1
APPLICATION_ID = 0x71756965  # "quie"
LOCK_PATIENCE = 10.0
SLOW_SYNC = 0.002
SYNC_WITHIN = 0.02
QUICK_REWRITE = 128 << 20  # bytes in use, which a rewrite copies in about a second
_WORTH_SHRINKING = 1 << 20
_PAGES_A_STEP = 512
_INCREMENTAL = 2
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)


class _Job(NamedTuple):
    run: Callable[[sqlite3.Connection], Any]
    durable: bool
    give_up_at: float
    done: asyncio.Future[Any]
    then: Callable[[], None] | None


def _is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _BUSY


def _free_some_pages(db: sqlite3.Connection) -> None:
    for _ in range(_PAGES_A_STEP):  # Python steps a statement that has no columns only once, which frees one page
        db.execute("PRAGMA incremental_vacuum(1)").fetchall()


class Database:
    """Statements run on the event loop, and only the wait for a slow disk on a thread.

    A thread that ran statements would wait for the GIL after each one, while it held the file's write lock. And on a
    fast disk, handing the sync to a thread takes the loop about as long as the sync does.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._loop = asyncio.get_running_loop()
        self._connections: list[sqlite3.Connection] = []
        self._queue: list[_Job] = []
        self._counter: int | None = None  # as the open transaction has advanced it
        self._writing = False
        self._is_writer_in_use = False  # from the start of a transaction until its jobs are told
        self._synced = True
        self._sync_due: float | None = None  # by when, if a commit that was not synced should be
        self._sync_timer: asyncio.TimerHandle | None = None
        self._told_to_rewrite = False
        self._sync_time = 0.0  # a running average
        self._idle = asyncio.Event()
        self._disk = ThreadPoolExecutor(1, "quiesce-sqlite")

    async def open(self, schema: Sequence[str]) -> None:
        refuse_network_file_system(self.path)
        give_up_at = time.monotonic() + LOCK_PATIENCE
        while True:
            try:
                self._open(schema)
                return
            except (sqlite3.Error, OSError) as error:
                self._disconnect()
                if not _is_busy(error) or time.monotonic() > give_up_at:
                    raise self._explain(error) from None
            await anyio.sleep(0.01)

    def _open(self, schema: Sequence[str]) -> None:
        create_private(self.path)
        self._writer = writer = self._connect(timeout=0)
        if self._is_new():
            writer.execute("PRAGMA auto_vacuum = INCREMENTAL")
            writer.execute("PRAGMA journal_mode = WAL")
            writer.execute("BEGIN IMMEDIATE")
            if self._is_new():  # still, now that no other process can make it
                for statement in (
                    *schema,
                    f"PRAGMA application_id = {APPLICATION_ID}",
                    f"PRAGMA user_version = {FORMAT}",
                ):
                    writer.execute(statement)
            writer.execute("COMMIT")
        writer.execute("PRAGMA journal_mode = WAL")
        writer.execute("PRAGMA synchronous = FULL")
        self._log = WriteAheadLog(self.path, writer, self._connect(timeout=0))
        self._reader = self._connect(timeout=1)  # in WAL mode it waits only while a crashed writer is cleaned up

    def _connect(self, timeout: float) -> sqlite3.Connection:
        self._connections.append(connect(self.path, timeout))
        return self._connections[-1]

    def _is_new(self) -> bool:
        query = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
        application, version, tables = self._writer.execute(query).fetchone()
        if tables and application != APPLICATION_ID:
            raise LedgerError(f"{self.path} is another program's database: set url to a different file")
        if version > FORMAT:
            raise LedgerError(
                f"{self.path} has format {version}, and this quiesce reads up to {FORMAT}: upgrade quiesce"
            )
        return not tables

    def _explain(self, error: BaseException) -> LedgerError:
        if _is_busy(error):
            return LedgerError(f"{self.path} is locked: another process has held it for {LOCK_PATIENCE:g} s")
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            return LedgerError(f"cannot write {self.path}: {error}. Check that the disk is not full.")
        return LedgerError(f"cannot use {self.path}: {error}")

    def query(
        self, sql: str, parameters: Sequence[Any] = (), fetch: Callable[[sqlite3.Cursor], list[Any]] = list
    ) -> list[Any]:
        """Rows are read only as `fetch` asks for them."""
        try:
            cursor = self._start_query(sql, parameters)
            try:
                return fetch(cursor)
            finally:
                cursor.close()
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def _start_query(self, sql: str, parameters: Sequence[Any]) -> sqlite3.Cursor:
        """On the writer if it is free. It has the newest pages at hand, and a reader drops its own at each commit."""
        if not self._is_writer_in_use:
            try:
                return self._writer.execute(sql, parameters)
            except sqlite3.OperationalError as error:
                if not _is_busy(error):  # only the reader may wait
                    raise
        return self._reader.execute(sql, parameters)

    async def write(
        self, run: Callable[[sqlite3.Connection], T], *, durable: bool, then: Callable[[], None] | None = None
    ) -> T:
        """Run a job in the next transaction. It may raise `Conflict`, but only before it changes anything.

        `then` is called once the job is committed, even if whoever awaits this has been cancelled.
        """
        return await self._enqueue(run, durable, then)

    def _enqueue(
        self, run: Callable[[sqlite3.Connection], T], durable: bool, then: Callable[[], None] | None
    ) -> asyncio.Future[T]:
        done: asyncio.Future[T] = self._loop.create_future()
        self._queue.append(_Job(run, durable, time.monotonic() + LOCK_PATIENCE, done, then))
        if not self._writing:
            self._writing = True
            self._loop.call_soon(self._begin)  # so that whatever else is ready shares the transaction
        return done

    def sync_soon(self) -> None:
        """For a job that is not durable. Often a durable one follows in time, and the two share a sync."""
        if self._sync_due is None:
            self._sync_due = self._loop.time() + SYNC_WITHIN
        if self._sync_timer is None:
            self._sync_timer = self._loop.call_at(self._sync_due, self._sync_if_due, self._sync_due, context=Context())

    def _sync_if_due(self, due: float) -> None:
        self._sync_timer = None
        if self._sync_due == due:
            self._sync_now()
        elif self._sync_due is not None:
            self.sync_soon()

    def _sync_now(self) -> None:
        """SQLite syncs only a transaction that writes. If this one fails, the next that is durable syncs."""
        self._sync_due = None
        self._enqueue(lambda _: self.reserve(1), True, None).add_done_callback(lambda done: done.exception())

    def reserve(self, count: int) -> int:
        """For a job, the first of `count` numbers that have never been used."""
        last: int = self._counter or self._writer.execute("SELECT value FROM counter").fetchone()[0]
        self._counter = last + count
        return last + 1

    def _begin(self) -> None:
        loop = self._loop
        jobs = [job for job in self._queue if not job.done.cancelled()]
        self._queue = []
        if not jobs:
            return self._finish([], [])
        durable = any(job.durable for job in jobs)
        self._is_writer_in_use = True
        try:
            if durable != self._synced:
                self._writer.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                self._synced = durable
            self._writer.execute("BEGIN IMMEDIATE")
            self._counter = None
            results = [self._run(job) for job in jobs]
            if self._counter is not None:
                self._writer.execute("UPDATE counter SET value = ?", (self._counter,))
                if durable:
                    self._sync_due = None
            is_quick = not durable or self._sync_time < SLOW_SYNC
            if is_quick and not self._log.must_empty:
                self._commit(loop.time)
                return self._finish(jobs, results)
        except Exception as error:
            now = time.monotonic()
            self._queue = [job for job in jobs if _is_busy(error) and now < job.give_up_at]
            return self._fail([job for job in jobs if not _is_busy(error) or now >= job.give_up_at], error, 0.002)
        synced = loop.run_in_executor(self._disk, self._commit, loop.time)

        def when_synced(_: object) -> None:
            error = synced.exception()
            if error:
                self._fail(jobs, error)
            else:
                self._finish(jobs, results)

        synced.add_done_callback(when_synced)
        return None

    def _commit(self, clock: Callable[[], float]) -> None:
        began = clock()
        self._writer.execute("COMMIT")
        self._log.tend()
        if self._synced:
            self._sync_time += (clock() - began - self._sync_time) / 16

    def _run(self, job: _Job) -> Any:
        try:
            return job.run(self._writer)
        except Conflict as conflict:
            return conflict

    def _fail(self, jobs: list[_Job], error: BaseException, pause: float = 0.0) -> None:
        with suppress(sqlite3.Error):
            self._writer.rollback()
        self._finish(jobs, [self._explain(error) for _ in jobs], pause)

    def _finish(self, jobs: list[_Job], results: list[Any], pause: float = 0.0) -> None:
        self._is_writer_in_use = False
        for job, result in zip(jobs, results, strict=True):
            if job.then and not isinstance(result, Exception):
                job.then()
            if job.done.cancelled():
                continue
            if isinstance(result, Exception):
                job.done.set_exception(result)
            else:
                job.done.set_result(result)
        if self._queue:
            self._loop.call_later(pause, self._begin)
        else:
            self._writing = False
            self._idle.set()

    async def scrub(self) -> None:
        await self._aside("VACUUM")
        if not await self._empty_log(LOCK_PATIENCE):
            raise LedgerError(f"another process is reading {self.path}, so its log keeps old data: erase again")

    async def shrink(self, thorough: bool) -> int:
        """Give free pages back to the disk once they are a quarter of the file, and return their bytes."""
        pages, free, size, mode = self._pages()
        if not thorough and (free * size < _WORTH_SHRINKING or free < pages / 4):
            return 0
        if mode == _INCREMENTAL and not thorough:
            for _ in range(0, free, _PAGES_A_STEP):  # other writers go between the steps
                await self.write(_free_some_pages, durable=False)
        elif thorough or (pages - free) * size <= QUICK_REWRITE:  # an older file needs it once, to shrink in steps
            await self._aside("PRAGMA auto_vacuum = INCREMENTAL", "VACUUM")
        else:
            if not self._told_to_rewrite:
                message = "%s has %d MiB free. To give them back, run `quiesce prune --vacuum` once, at a quiet time."
                logger.warning(message, self.path, free * size >> 20)
            self._told_to_rewrite = True
            return 0
        await self._empty_log(0.2)  # or else a later checkpoint cuts the file
        return max(pages - self._pages()[0], 0) * size

    def _pages(self) -> tuple[int, int, int, int]:
        sql = "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size, pragma_auto_vacuum"
        found: tuple[int, int, int, int] = self.query(sql)[0]
        return found

    async def _empty_log(self, patience: float) -> bool:
        give_up_at = time.monotonic() + patience
        while True:
            before = await self.write(lambda _: self._log.ask_to_empty(), durable=False)
            if self._log.times_emptied > before:
                return True
            if time.monotonic() > give_up_at:
                return False
            await anyio.sleep(0.01)

    async def _aside(self, *statements: str) -> None:
        """Run statements on a thread, outside any transaction."""

        def run() -> None:
            with closing(connect(self.path, LOCK_PATIENCE)) as db:
                for statement in statements:
                    db.execute(statement).fetchone()

        try:
            await anyio.to_thread.run_sync(run)
        except sqlite3.Error as error:
            raise self._explain(error) from None

    async def aclose(self) -> None:
        if self._sync_timer:
            self._sync_timer.cancel()
        if self._sync_due is not None:
            self._sync_now()
        with anyio.CancelScope(shield=True):
            while self._writing:
                self._idle.clear()
                await self._idle.wait()
        self._disk.shutdown()
        self._disconnect()

    def _disconnect(self) -> None:
        while self._connections:
            self._connections.pop().close()
