"""A tool's SQL commits with its result."""

import threading
from contextlib import ExitStack, contextmanager

import anyio
import psycopg
import pytest
import sqlalchemy
import sqlalchemy.orm

from quiesce import CallError, Config, Failed, PluginError, Turn, admin, handler
from quiesce._kernel import core_of
from quiesce._storage._receipts import sweep
from quiesce.chat import Desk
from quiesce.drivers import postgres
from quiesce.postgres import transactional
from tests.postgres_servers import config_for, query
from tests.support import kernel_with, until


class Shop:
    def __init__(self, config):
        self.config = config
        self.url = config["url"]
        self.table = config["postgres"]["schema"] + "_refunds"
        self.insert = f"INSERT INTO {self.table} VALUES (1)"
        query(self.url, f"CREATE TABLE {self.table} (id integer)")

    def engine(self):
        return sqlalchemy.create_engine(self.url.replace(":", "+psycopg:", 1), poolclass=sqlalchemy.NullPool)

    def refunds(self):
        return len(query(self.url, f"SELECT FROM {self.table}"))

    def receipts(self):
        return len(query(self.url, f"SELECT FROM {self.config['postgres']['schema']}.keys WHERE key LIKE 'receipt/%'"))

    def kernel(self, refund, **worker):
        return kernel_with(refund, work, config=self.config, worker=worker)

    async def outcome(self, refund):
        async with self.kernel(refund) as kernel:
            return (await kernel.run("test.work")).result


@pytest.fixture
def shop(on_postgres):
    return Shop(on_postgres)


@handler
async def work(turn: Turn):
    try:
        return await turn.call("refund")
    except CallError as error:
        return error.code


def cut(connection):
    connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")


async def test_its_sql_commits_once_and_its_receipt_goes_after_the_turn(pooler, caplog):
    shop = Shop(config_for(pooler))

    @transactional
    def refund(connection: psycopg.Connection, turn: Turn, amount: int = 3) -> dict[str, str]:
        """Refund it."""
        connection.execute(shop.insert)
        return {turn.session: str(amount)}

    async with shop.kernel(refund, retention=0.1) as kernel:
        assert [*kernel.mounts.tools["refund"].input_schema["properties"]] == ["amount"]
        assert (await kernel.run("test.work", session="s")).result == {"s": "3"}
        await until(lambda: not shop.receipts())
    assert shop.refunds() == 1
    assert not [record.message for record in caplog.records if record.name.startswith("psycopg")]


async def test_it_may_roll_back_as_psycopg_does(shop):
    @transactional
    def refund(connection):
        connection.execute(shop.insert)
        raise psycopg.Rollback

    async with shop.kernel(refund) as kernel:
        assert (await kernel.run("call", {"tool": "refund"})).error == '"refund" rolled its transaction back'
    assert shop.refunds() == 0


async def test_it_runs_once_it_has_been_approved(shop):
    @transactional(meta={"ask": True})
    def refund(connection):
        connection.execute(shop.insert)

    async with shop.kernel(refund) as kernel:
        await kernel.run("test.work")
        (question,) = await Desk(kernel).pending()
        assert shop.refunds() == 0
        await Desk(kernel).answer(question.id, True, by="boss")
        await kernel.idle()
    assert shop.refunds() == 1


async def test_it_takes_a_transaction_of_sqlalchemy(shop):
    @transactional(begin=shop.engine().begin)
    def refund(connection: sqlalchemy.Connection) -> int:
        return connection.execute(sqlalchemy.text(shop.insert)).rowcount

    assert (await shop.outcome(refund), shop.refunds(), shop.receipts()) == (1, 1, 1)


@pytest.mark.parametrize("kind", ["Connection", "Session"])
async def test_a_begin_that_never_commits_is_no_success(shop, kind):
    @transactional(begin=shop.engine().connect if kind == "Connection" else sqlalchemy.orm.sessionmaker(shop.engine()))
    def refund(connection):
        connection.execute(sqlalchemy.text(shop.insert))

    async with shop.kernel(refund) as kernel:
        assert "does not commit" in (await kernel.run("call", {"tool": "refund"})).error
        assert (await kernel.run("test.work")).result == "error"
    assert shop.refunds() == 0


async def test_the_server_refuses_a_commit_of_the_tools_own(shop):
    @transactional(begin=sqlalchemy.orm.sessionmaker(shop.engine()).begin)
    def refund(connection):
        connection.execute(sqlalchemy.text(shop.insert))
        connection.commit()

    assert (await shop.outcome(refund), shop.refunds()) == ("error", 0)


async def test_it_may_use_savepoints_and_check_its_constraints_early(shop):
    @transactional
    def refund(connection):
        with connection.transaction(force_rollback=True):
            connection.execute(shop.insert)
        connection.execute(f"{shop.insert}; SET CONSTRAINTS ALL IMMEDIATE")
        return "done"

    assert (await shop.outcome(refund), shop.refunds()) == ("done", 1)


async def test_a_row_factory_does_not_pass_to_the_next_call(shop):
    @transactional
    def refund(connection):
        row = connection.execute("SELECT 1 AS one").fetchone()
        connection.row_factory = psycopg.rows.dict_row
        return row

    async with shop.kernel(refund) as kernel:
        assert [(await kernel.run("test.work")).result for _ in range(4)] == [[1]] * 4


@pytest.mark.parametrize(
    "fault",
    ["raises", "exits", "commits", "is always cut off", "fails at the commit", "stages", "has no JSON", "is slow"],
)
async def test_a_failure_is_certain_and_leaves_nothing(shop, fault):
    query(shop.url, f"ALTER TABLE {shop.table} ADD UNIQUE (id) DEFERRABLE INITIALLY DEFERRED")

    @transactional(timeout=0.2 if fault == "is slow" else 30)
    def refund(connection, turn: Turn):
        connection.execute(shop.insert)
        match fault:
            case "raises":
                raise ValueError
            case "exits":
                raise SystemExit
            case "commits":
                connection.execute("COMMIT")
            case "is always cut off":
                cut(connection)
            case "fails at the commit":
                connection.execute(shop.insert)
            case "stages":
                turn.emit("refunded")
            case "has no JSON":
                return object()
            case "is slow":
                connection.execute("SELECT pg_sleep(60)")

    assert (await shop.outcome(refund), shop.refunds(), shop.receipts()) == ("error", 0, 0)


@pytest.mark.parametrize("when", ["before it connects", "before the commit", "after the commit"])
async def test_a_lost_connection_changes_nothing(shop, when):
    faults = [when]
    runs = []

    def strike(moment):
        if moment in faults:
            faults.clear()
            raise psycopg.OperationalError("the connection is lost")

    @contextmanager
    def begin():
        strike("before it connects")
        with psycopg.connect(shop.url) as connection:
            yield connection
            strike("before the commit")
        strike("after the commit")

    @transactional(begin=begin)
    def refund(connection):
        connection.execute(shop.insert)
        runs.append(1)
        return len(runs)

    assert (await shop.outcome(refund), shop.refunds()) == (1 + (when == "before the commit"), 1)


@pytest.mark.parametrize(
    ("stall", "second_fails", "outcome", "refunds"),
    [
        ("before it begins", False, "second", 1),
        ("before it begins", True, "error", 0),
        ("in its transaction", False, "second", 1),
        ("after the commit", True, "first", 1),
    ],
)
async def test_a_worker_that_stalled_and_lost_the_session_adds_nothing(shop, stall, second_fails, outcome, refunds):
    stalled, resumed, ended = threading.Event(), threading.Event(), threading.Event()

    def pause(moment):
        if moment == stall:
            stalled.set()
            resumed.wait(30)

    @contextmanager
    def begin():
        pause("before it begins")
        try:
            with psycopg.connect(shop.url) as connection:
                yield connection
            pause("after the commit")
        finally:
            ended.set()

    @transactional(begin=begin, name="refund", timeout=0.5)
    def first(connection):
        connection.execute(shop.insert)
        pause("in its transaction")
        return "first"

    @transactional(name="refund", begin=lambda: psycopg.connect(shop.url, options="-c lock_timeout=20"))
    def second(connection):
        connection.execute(shop.insert)
        assert not second_fails
        return "second"

    async def never_hears(leases, ttl):
        return []

    async with shop.kernel(first, lease=0.3, concurrency=1) as old:
        core_of(old).runtime.ledger.renew = never_hears
        sent = await old.send("test.work")
        await until(stalled.is_set)
        async with shop.kernel(second) as new, new.follow(*sent) as stream:
            assert (await stream.ending()).result == outcome
            await sweep(core_of(new).runtime.ledger)
            assert not shop.receipts()
        resumed.set()
        await anyio.to_thread.run_sync(ended.wait)
    assert shop.refunds() == refunds


async def test_a_dead_letter_keeps_its_receipt_until_its_scope_is_erased(shop):
    @transactional
    def refund(connection):
        connection.execute(shop.insert)

    @handler(retries=0)
    async def failing(turn: Turn):
        await turn.call("refund")
        raise ValueError

    async with kernel_with(refund, failing, config=shop.config) as kernel:
        assert isinstance(await kernel.run("test.failing", scope="eve"), Failed)
        await sweep(core_of(kernel).runtime.ledger)
        assert shop.receipts() == 1
        await admin.erase(kernel, "eve")
        assert shop.receipts() == 0


async def test_a_wrong_use_is_named(shop):
    @transactional(begin=lambda: psycopg.connect(shop.url, autocommit=True), name="refund")
    def with_no_transaction(connection):
        connection.execute(shop.insert)

    @transactional(name="refund")
    def committing(connection):
        connection.execute(f"ROLLBACK; {shop.insert}; COMMIT")

    assert (await shop.outcome(with_no_transaction), shop.refunds()) == ("error", 0)
    assert (await shop.outcome(committing), shop.refunds()) == ("outcome_unknown", 1)
    async with kernel_with(committing) as kernel:
        assert "postgresql://" in (await kernel.run("call", {"tool": "refund"})).error
    with pytest.raises(PluginError, match="plain def"):
        transactional(work)


async def test_one_lost_connection_clears_the_pool_of_the_others(on_postgres, postgres_server):
    async with postgres.connect(Config(on_postgres)) as driver:
        database = driver.app_database
        with ExitStack() as stack:
            pids = [stack.enter_context(database.begin()).info.backend_pid for _ in range(3)]
        for pid in pids:
            postgres_server.admin("SELECT pg_terminate_backend(%s, 5000)", pid)
        with pytest.raises(psycopg.OperationalError), database.begin():
            pass
        with database.begin() as connection:
            assert connection.info.backend_pid not in pids
