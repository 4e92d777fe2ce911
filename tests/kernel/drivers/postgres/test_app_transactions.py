"""Events and messages that commit with an app's own rows."""

import json
import time
from contextlib import asynccontextmanager, closing

import anyio
import psycopg
import pytest
import sqlalchemy
import sqlalchemy.ext.asyncio
import sqlalchemy.orm

from quiesce import Committed, Event, InvalidInput, admin, on
from quiesce._kernel import core_of
from quiesce._storage import _outbox
from tests.postgres_servers import config_for, query
from tests.support import kernel_with, until


@pytest.fixture
def seen():
    return []


@pytest.fixture
def note(seen):
    @on("orders.*", session="orders")
    async def note(event: Event):
        seen.append(event.data)
        return event.data

    return note


@pytest.fixture
def sql(on_postgres):
    return lambda text, *parameters: query(
        on_postgres["url"], text.replace("@", on_postgres["postgres"]["schema"]), *parameters
    )


@asynccontextmanager
async def opened(kind, url):
    alchemy_url = url.replace("postgresql:", "postgresql+psycopg:")
    if kind == "psycopg":
        with psycopg.connect(url, cursor_factory=psycopg.RawCursor) as connection:
            yield connection
    elif kind == "psycopg, async":
        async with await psycopg.AsyncConnection.connect(url) as connection:
            yield connection
    elif kind == "SQLAlchemy, async":
        engine = sqlalchemy.ext.asyncio.create_async_engine(alchemy_url, poolclass=sqlalchemy.NullPool)
        async with sqlalchemy.ext.asyncio.AsyncSession(engine) as session:
            yield session
    else:
        engine = sqlalchemy.create_engine(alchemy_url, poolclass=sqlalchemy.NullPool)
        opens = {"SQLAlchemy's Session": sqlalchemy.orm.Session, "SQLAlchemy, raw": sqlalchemy.Engine.raw_connection}
        with closing(opens.get(kind, sqlalchemy.Engine.connect)(engine)) as connection:
            yield connection


@pytest.mark.parametrize(
    "kind", ["psycopg", "psycopg, async", "SQLAlchemy", "SQLAlchemy's Session", "SQLAlchemy, raw", "SQLAlchemy, async"]
)
async def test_a_turn_runs_if_and_only_if_the_transaction_commits(on_postgres, note, seen, kind):
    odd = "100% :a '; \0 é"
    async with kernel_with(note, config=on_postgres) as kernel, opened(kind, on_postgres["url"]) as connection:
        for end in (connection.rollback, connection.commit):
            await kernel.emit("orders.placed", [end.__name__, odd], connection=connection)
            await kernel.send("test.note", end.__name__, session="direct", connection=connection)
            await kernel.idle()
            assert seen == []
            if ended := end():
                await ended
        await until(lambda: len(seen) == 2)
        await kernel.idle()
    assert sorted(seen, key=str) == [["commit", odd], "commit"]


async def test_an_open_transaction_holds_up_nothing_and_is_not_passed_over(pooler, note, seen):
    async with kernel_with(note, config=config_for(pooler)) as kernel:
        with psycopg.connect(pooler.url) as slow, psycopg.connect(pooler.url) as quick:
            slow.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
            await kernel.emit("orders.placed", "slow", connection=slow, id="slow")
            for number in range(150):
                await kernel.emit("orders.placed", number, connection=quick)
            quick.commit()
            await until(lambda: len(seen) == 150)
            await kernel.emit("orders.placed", "plain")
        await kernel.idle()
    assert seen == [*range(150), "plain", "slow"]


async def test_what_a_kernel_stores_next_does_not_overtake_what_it_has_committed(on_postgres, note, seen):
    async with kernel_with(config=on_postgres, role="client") as client:
        with psycopg.connect(on_postgres["url"], autocommit=True) as connection:
            await client.send("test.note", 0, session="orders", connection=connection)
            await client.send("test.note", 1, session="orders")
            await client.send("test.note", 2, session="orders", connection=connection)
            async with client.stream("test.note", 3, session="orders"):
                await client.emit("orders.placed", 4, connection=connection)
            await client.emit("orders.cancelled", 5)
    async with kernel_with(note, config=on_postgres) as kernel:
        await kernel.idle()
    assert seen == [*range(6)]


async def test_large_events_are_read_once_and_a_few_at_a_time(on_postgres, sql, monkeypatch):
    monkeypatch.setattr(_outbox, "_BATCH_BYTES", 1000)
    async with kernel_with(config=on_postgres, role="client") as client:
        sql("SELECT @.emit('orders.placed', to_jsonb(repeat('x', 2000))) FROM generate_series(1, 30)")
        ledger = core_of(client).runtime.ledger
        scan_page = ledger.scan_page
        pages = []

        async def counting(span):
            page = await scan_page(span)
            if not span.reverse:
                pages.append(len(page))
            return page

        monkeypatch.setattr(ledger, "scan_page", counting)
        await core_of(client).relay()
        assert len(await ledger.read("events")) == sum(pages) == 30
        assert max(pages) <= 8


async def test_an_id_counts_once_by_any_route_and_with_several_workers(on_postgres, note, seen, sql):
    async with kernel_with(note, config=on_postgres) as kernel, kernel_with(note, config=on_postgres) as other:
        await kernel.emit("orders.placed", "plain", id="a")
        await kernel.send("test.note", "message", session="orders", id="m")
        with psycopg.connect(on_postgres["url"]) as connection:
            for id in "abb":
                await kernel.emit("orders.placed", id, id=id, connection=connection)
            await kernel.send("test.note", "again", session="orders", id="m", connection=connection)
        assert sql("SELECT @.emit('orders.placed', '1', id => 'b')") == [("b",)]
        sql("SELECT @.send('test.note', '2', 'orders', id => 'm')")
        await other.idle()
    assert sorted(seen) == ["b", "message", "plain"]


async def test_a_message_can_be_followed_or_cancelled_as_soon_as_it_has_committed(on_postgres, note, seen):
    async with kernel_with(config=on_postgres, role="client") as client:
        with psycopg.connect(on_postgres["url"], autocommit=True) as connection:
            assert await client.cancel(*await client.send("test.note", 1, connection=connection))
            sent = await client.send("test.note", 2, connection=connection)
        async with client.follow(*sent) as stream, kernel_with(note, config=on_postgres):
            ending = await stream.ending()
    assert isinstance(ending, Committed) and seen == [2]


async def test_a_trigger_emits_for_a_role_that_can_touch_no_table(postgres_server, on_postgres, note, seen, sql):
    role = on_postgres["postgres"]["schema"]
    postgres_server.admin(f"CREATE ROLE {role} LOGIN")
    async with kernel_with(note, config=on_postgres) as kernel:
        sql("""CREATE TABLE @_orders (id integer); GRANT INSERT ON @_orders TO @; GRANT USAGE ON SCHEMA @ TO @;
            CREATE FUNCTION @_placed() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                PERFORM @.emit('orders.placed', to_jsonb(NEW), headers => '{"From": "SQL"}'); RETURN NULL; END $$;
            CREATE TRIGGER placed AFTER INSERT ON @_orders FOR EACH ROW EXECUTE FUNCTION @_placed()""")
        url = postgres_server.url.replace("app:", f"{role}:")
        query(url, f"INSERT INTO {role}_orders VALUES (1), (2)")
        [(turn,)] = query(url, f"SELECT {role}.send('test.note', NULL, 's', scope => 'ann')")
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            query(url, f"SELECT * FROM {role}.keys")
        await kernel.idle()
        records = await kernel.history("orders")
        assert [(each.result, each.event.headers) for each in records] == [({"id": n}, {"From": "SQL"}) for n in (1, 2)]
        assert abs(records[0].event.time - records[0].time) < 60
        assert [(each.id, each.scope) for each in await kernel.history("s")] == [(turn, "ann")]


async def test_the_sql_functions_refuse_what_python_refuses(on_postgres, note, seen, sql):
    deepest = json.loads("[" * 64 + "1" + "]" * 64)
    refused = {
        "not a subject": ["emit('a..b')", "emit('a.*')", "emit('a b')"],
        "1 to 512": ["emit(NULL)", "emit('a', id => '')", "send('h', '1', NULL)", "send('h', '1', 's', E'\\n')"],
        "object of strings": ["emit('a', headers => '[]')", """emit('a', headers => '{"n": 1}')"""],
        "64 levels": [f"emit('a', '{[deepest]}')"],
        "8 MiB": ["emit('a', to_jsonb(repeat('x', 8 << 20)))"],
    }
    async with kernel_with(note, config=on_postgres) as kernel:
        for message, calls in refused.items():
            for call in calls:
                with pytest.raises(psycopg.errors.InvalidParameterValue, match=message):
                    sql(f"SELECT @.{call}")
        sql("SELECT @.emit('orders.odd', '1e5000'), @.send('test.note', '1e5000', 's'), @._post(NULL, 'rubbish')")
        sql(f"SELECT @.emit('orders.deep', '{deepest}')")
        await kernel.idle()
        assert (len(await admin.dead_letters(kernel)), seen) == (3, [deepest])


async def test_a_connection_that_cannot_share_the_commit_is_refused(postgres_server, on_postgres):
    name = on_postgres["postgres"]["schema"]
    postgres_server.admin(f"CREATE DATABASE {name} OWNER app")
    elsewhere = on_postgres | {"url": f"{postgres_server.url.rpartition('/')[0]}/{name}"}
    async with kernel_with(config=on_postgres) as kernel, kernel_with(config=elsewhere), kernel_with() as in_memory:
        with psycopg.connect(elsewhere["url"]) as connection:
            with pytest.raises(InvalidInput, match="set url to"):
                await in_memory.emit("a", connection=connection)
            with pytest.raises(psycopg.Error, match="another database"):
                await kernel.emit("a", connection=connection)
        with psycopg.connect(postgres_server.admin_url) as bare, pytest.raises(psycopg.Error, match="another database"):
            await kernel.emit("a", connection=bare)
        for wrong in ("postgresql://", sqlalchemy.create_engine("sqlite://")):
            with pytest.raises(InvalidInput, match="connection must be"):
                await kernel.emit("a", connection=wrong)


async def test_an_erasure_and_an_export_reach_what_no_worker_has_taken_in(on_postgres, note, seen, sql, tmp_path):
    async with kernel_with(config=on_postgres, role="client") as client:
        sql("""SELECT @.send('test.note', '"private"', 'a', scope => 'eve')""")
        await admin.erase(client, "eve")
        sql("""SELECT @.send('test.note', '"kept"', 'b')""")
        await admin.export(client, tmp_path / "export")
    assert "private" not in (tmp_path / "export").read_text()
    on_sqlite = {"url": f"sqlite:///{tmp_path}/state.db"}
    async with kernel_with(config=on_sqlite, role="client") as client:
        await admin.restore(client, tmp_path / "export")
    async with kernel_with(note, config=on_sqlite) as kernel:
        with anyio.fail_after(20):
            await kernel.idle()
    assert seen == ["kept"]


async def test_a_deploy_check_and_a_deletion_reach_what_no_worker_has_taken_in(on_postgres, note, sql):
    async with kernel_with(note, config=on_postgres, role="inspector") as kernel:
        sql("SELECT @.emit('orders.placed'), @.send('test.note', '1', 'a' || n) FROM generate_series(1, 9) n")
        [(turn,)] = sql("SELECT @.send('renamed', '1', 'b')")
        assert await admin.rehearse(kernel, handlers=["test.*"]) == []
        [found] = await admin.rehearse(kernel)
        assert (found.session, found.turn, found.verdict) == ("b", turn, "no handler")
        assert await kernel.sessions() == []
        await admin.delete_session(kernel, "b")
        assert await kernel.sessions() == [f"a{number}" for number in range(1, 10)]


async def test_the_sql_functions_do_not_depend_on_a_sessions_settings(on_postgres, note):
    async with kernel_with(note, config=on_postgres) as kernel:
        options = "-c standard_conforming_strings=off -c extra_float_digits=-10"
        before = time.time()
        with psycopg.connect(on_postgres["url"], options=options) as connection:
            connection.execute(f"SELECT {on_postgres['postgres']['schema']}.emit('orders.shipped')")
        await kernel.idle()
        [turn] = await kernel.history("orders")
    assert before <= turn.event.time <= time.time()
