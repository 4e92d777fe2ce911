import random
import sqlite3
import sys
import threading
import time
from contextlib import closing

import anyio
import pytest

from quiesce import Config, InvalidInput, Kernel, LedgerError
from quiesce.drivers import Batch, Conflict
from quiesce.drivers.sqlite import _database, connect
from quiesce.testing import DriverContract
from tests.support import until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


@pytest.fixture
def open_driver(path):
    return lambda: connect(Config({"url": f"sqlite:///{path}"}))


@pytest.fixture(autouse=True, params=["fast disk", "slow disk"])
def disk(request, monkeypatch):
    if request.param == "slow disk":
        monkeypatch.setattr(_database, "SLOW_SYNC", 0)


def outside(path):
    return closing(sqlite3.connect(path, isolation_level=None))


def writer_of(driver):
    """Pragmas and traces belong to a connection, so nothing outside the driver can show them."""
    return driver.ledger._database._writer


def script(path, body):
    head = f"""
import anyio, os, resource, signal
from quiesce import Config, LedgerError
from quiesce.drivers import Batch, Conflict
from quiesce.drivers.sqlite import connect
async def main():
  async with connect(Config({{"url": "sqlite:///{path}"}})) as driver:
    ledger, bus = driver.ledger, driver.bus
"""
    return [sys.executable, "-c", head + body + "\nanyio.run(main)"]


class TestSqlite(DriverContract):
    pass


async def test_a_durable_commit_is_fully_synced_in_wal_mode(open_driver):
    async with open_driver() as driver:
        for durable, level in ((True, 2), (False, 1), (True, 2)):
            await driver.ledger.commit(Batch(puts={"k": b"1"}, durable=durable))
            assert writer_of(driver).execute("PRAGMA synchronous").fetchone() == (level,)
        assert writer_of(driver).execute("PRAGMA journal_mode").fetchone() == ("wal",)


async def test_commits_at_one_time_share_a_sync_and_fail_alone(open_driver):
    statements, conflicts = [], []

    async def commit(number):
        try:
            await driver.ledger.commit(Batch({f"k/{number // 2}": 0}, puts={f"k/{number // 2}": b"1"}))
        except Conflict:
            conflicts.append(number)

    async with open_driver() as driver:
        writer_of(driver).set_trace_callback(statements.append)
        async with anyio.create_task_group() as tasks:
            for number in range(100):
                tasks.start_soon(commit, number)
        assert len(await driver.ledger.scan("k/")) == len(conflicts) == 50
    assert statements.count("COMMIT") == 1


async def test_processes_create_and_share_one_file_and_lose_no_update(path, open_driver):
    body = """
    done = 0
    while done < 30:
      stored = await ledger.get("n")
      try:
        await ledger.commit(Batch({"n": stored.version}, puts={"n": b"%d" % (int(stored.value or 0) + 1)}))
        done += 1
      except Conflict:
        pass"""
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(anyio.run_process, script(path, body))
    async with open_driver() as driver:
        assert (await driver.ledger.get("n")).value == b"90"


async def test_the_bus_reaches_another_process(path, open_driver):
    body = """
    asked = anyio.Event()
    async with bus.subscribe("ping", lambda _: asked.set()):
      await asked.wait()
      bus.publish("pong", b"just before leaving")"""
    heard = []
    async with open_driver() as driver, driver.bus.subscribe("pong", heard.append), anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.run_process, script(path, body))
        await until(lambda: driver.bus.publish("ping", b"") or heard, 60)
    assert heard == [b"just before leaving"]


async def test_a_ruined_bus_file_is_replaced(path, open_driver):
    path.with_name("state.db-bus").write_bytes(b"not a database" * 100)
    heard = []
    async with open_driver() as one, open_driver() as two, two.bus.subscribe("t", heard.append):
        await until(lambda: one.bus.publish("t", b"1") or heard)


async def test_a_commit_waits_for_a_lock_without_blocking_reads(path, open_driver):
    async with open_driver() as driver:
        with outside(path) as other:
            other.execute("BEGIN IMMEDIATE")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(driver.ledger.commit, Batch(puts={"k": b"1"}))
                await anyio.wait_all_tasks_blocked()
                assert (await driver.ledger.get("k")).value is None
                other.execute("ROLLBACK")
        assert (await driver.ledger.get("k")).value == b"1"


async def test_a_file_that_stays_locked_is_named(path, open_driver, monkeypatch):
    monkeypatch.setattr(_database, "LOCK_PATIENCE", 0.05)
    async with open_driver() as driver:
        await driver.ledger.commit(Batch(puts={"k": b"1"}))
        with outside(path) as other, pytest.raises(LedgerError, match=r"state\.db is locked"):
            other.execute("BEGIN IMMEDIATE")
            await driver.ledger.commit(Batch(puts={"k": b"2"}))
        await driver.ledger.commit(Batch({"k": (await driver.ledger.get("k")).version}, puts={"j": b"1"}))
        assert (await driver.ledger.get("k")).value == b"1"


async def test_a_full_disk_is_named_and_nothing_is_half_written(open_driver):
    async with open_driver() as driver:
        await driver.ledger.commit(Batch(puts={"k": b"1"}))
        big = Batch(puts={"k": b"2"}, appends=[("log", random.Random(0).randbytes(500_000))])
        writer_of(driver).execute("PRAGMA max_page_count = 30")
        with pytest.raises(LedgerError, match="disk is not full"):
            await driver.ledger.commit(big)
        assert ((await driver.ledger.get("k")).value, await driver.ledger.read("log")) == (b"1", [])
        writer_of(driver).execute("PRAGMA max_page_count = 100000")
        await driver.ledger.commit(big)
        assert (await driver.ledger.get("k")).value == b"2"


async def test_records_of_any_size_read_back_and_repetitive_ones_take_little_room(path, open_driver):
    values = [b"x" * size for size in (0, 1023, 1024, 40_000, (1 << 20) - 1)] + [random.Random(0).randbytes(5000)]
    async with open_driver() as driver:
        await driver.ledger.commit(Batch(appends=[("log", value) for value in values]))
        assert [record.value for record in await driver.ledger.read("log")] == values
        assert (await driver.ledger.last("log")).value == values[-1]
    assert path.stat().st_size < 100_000


async def test_a_damaged_record_is_named(path, open_driver):
    async with open_driver() as driver:
        await driver.ledger.commit(Batch(appends=[("log", b"x" * 2000)]))
        with outside(path) as other:
            other.execute("UPDATE records SET value = substr(value, 1, 9)")
        with pytest.raises(LedgerError, match="record 1 of the ledger is damaged"):
            await driver.ledger.read("log")


async def test_the_loop_runs_on_while_a_slow_disk_syncs(open_driver):
    async with open_driver() as driver:
        threads = []

        def slowly(statement):
            if statement == "COMMIT":
                threads.append(threading.current_thread())
                time.sleep(0.05)

        writer_of(driver).set_trace_callback(slowly)
        for _ in range(3):
            await driver.ledger.commit(Batch(puts={"k": b"1"}))
        assert len(threads) == 3 and threading.main_thread() not in threads[1:]


async def test_a_write_that_the_system_refuses_loses_no_earlier_commit(path, open_driver):
    body = """
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
    for count in range(100):
      try:
        await ledger.commit(Batch(appends=[("log", os.urandom(30_000))]))
      except LedgerError as error:
        print(count, error, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)"""
    count, message = (await anyio.run_process(script(path, body), check=False)).stdout.decode().split(" ", 1)
    assert "disk is not full" in message
    async with open_driver() as driver:
        assert len(await driver.ledger.read("log")) == int(count) > 0


def newer(path):
    with outside(path) as db:
        db.executescript(f"CREATE TABLE t (a); PRAGMA application_id={_database.APPLICATION_ID}; PRAGMA user_version=9")


def foreign(path):
    with outside(path) as db:
        db.execute("CREATE TABLE invoices (total)")


def text(path):
    path.write_text("Dear diary, " * 100)


def truncated(path):
    newer(path)
    path.write_bytes(path.read_bytes()[:200])


@pytest.mark.parametrize(
    ("make", "cause"),
    [(newer, "format 9.*upgrade"), (foreign, "another program's"), (text, "not a database"), (truncated, "malformed")],
)
async def test_a_file_that_cannot_be_used_is_named_and_left_alone(path, open_driver, make, cause):
    make(path)
    before = path.read_bytes()
    with pytest.raises(LedgerError, match=rf"state\.db.*{cause}"):
        async with open_driver():
            pass
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


async def test_records_of_a_newer_kernel_are_refused(open_driver):
    async with open_driver() as driver:
        await driver.ledger.commit(Batch(puts={"format": b"9"}))
        with pytest.raises(LedgerError, match=r"format 9.*upgrade"):
            async with Kernel(driver=driver, role="client"):
                pass


async def test_a_folder_in_place_of_the_file_is_named(path, open_driver):
    path.mkdir()
    with pytest.raises(LedgerError, match=r"state\.db"):
        async with open_driver():
            pass


@pytest.mark.parametrize("url", ["sqlite://state.db", "sqlite:///", "sqlite:///:memory:"])
async def test_a_url_without_a_file_shows_the_right_forms(url):
    with pytest.raises(InvalidInput, match="sqlite:///relative/file"):
        async with connect(Config({"url": url})):
            pass


async def test_a_scrub_leaves_no_deleted_bytes_and_moves_no_position(path, open_driver):
    async with open_driver() as driver:
        ledger = driver.ledger
        gone = await ledger.commit(Batch(puts={"k": b"private"}, appends=[("log", b"private" * 2000)]))
        await ledger.commit(Batch(puts={"k": None}, appends=[("log", b"kept")], trims=[("log", 0, gone["log"])]))
        before = await ledger.read("log")
        await ledger.scrub()
        assert await ledger.read("log") == before
        found = await anyio.run_process(["grep", "-rl", "private", path.parent], check=False)
        assert (found.returncode, found.stdout) == (1, b"")


async def test_a_page_of_a_log_ends_once_it_has_its_bytes(open_driver):
    async with open_driver() as driver:
        await driver.ledger.commit(Batch(appends=[("log", b"x" * 5000)] * 7))
        assert [len(await driver.ledger.read_page("log", 0, limit, 10_001)) for limit in (2, 200)] == [2, 3]
        assert len(await driver.ledger.read_page("log", 0, 200, 1 << 20)) == 7
