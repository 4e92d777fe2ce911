import os
from contextlib import nullcontext, suppress

import anyio
import psycopg
import pytest

from quiesce import Committed, Config, Kernel, Waiting
from tests.postgres_servers import Pooler, Server


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        with psycopg.connect(server.url) as connection:
            connection.execute("CREATE TABLE orders AS SELECT n AS id, 1.5 * n AS total FROM generate_series(1, 5) n")
            connection.execute("CREATE FUNCTION wipe() RETURNS void AS 'DELETE FROM orders' LANGUAGE sql")
            connection.execute("CREATE MATERIALIZED VIEW totals AS SELECT sum(total) FROM orders")
            for number in range(3):  # more than `max_rows` in all
                connection.execute(f"CREATE VIEW view_{number} AS SELECT id FROM orders")
        yield server


@pytest.fixture(scope="module", params=["direct", "pgbouncer"])
def url(server, request):
    with nullcontext(server) if request.param == "direct" else Pooler(server) as reached:
        yield reached.url


@pytest.fixture
def quiesce_config(url, monkeypatch):
    monkeypatch.setenv("TEST_DATABASE", url)
    return {
        "plugin": {
            "postgres": {"url_env": "TEST_DATABASE", "max_connections": 2, "max_rows": 3, "write": True, "timeout": 3}
        }
    }


async def query(kernel, sql, *parameters):
    ending = await kernel.run("call", {"tool": "sql_query", "args": {"sql": sql, "parameters": parameters}})
    return ending.result if isinstance(ending, Committed) else ending.error


async def test_it_reads_with_parameters_and_limits(kernel):
    assert await query(kernel, "SELECT * FROM orders WHERE id = %s", 2) == {
        "columns": ["id", "total"],
        "rows": [[2, "3.0"]],
        "more": False,
    }
    assert (await query(kernel, "SELECT %s::text", "'; DROP TABLE orders; --"))["rows"] == [
        ["'; DROP TABLE orders; --"]
    ]
    assert (await query(kernel, "SELECT id FROM orders"))["more"]
    assert "statement timeout" in await query(kernel, "SELECT pg_sleep(60)")
    assert (await kernel.run("call", {"tool": "sql_tables"})).result == {
        "public.orders": "id integer, total numeric",
        "public.totals": "sum numeric",
        **{f"public.view_{number}": "id integer" for number in range(3)},
    }


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM orders",
        "SELECT 1; COMMIT; DELETE FROM orders",
        "WITH gone AS (DELETE FROM orders RETURNING id) SELECT * FROM gone",
        "SELECT wipe()",
        "SELECT set_config('transaction_read_only', 'off', true), wipe()",
    ],
)
async def test_a_query_cannot_write(kernel, sql):
    assert isinstance(await query(kernel, sql), str)
    assert (await query(kernel, "SELECT count(*) FROM orders"))["rows"] == [[5]]


async def test_many_queries_share_the_pool_and_a_write_asks(kernel):
    servers = set()

    async def one():
        servers.add((await query(kernel, "SELECT pg_backend_pid()"))["rows"][0][0])

    async with anyio.create_task_group() as tasks:
        for _ in range(10):
            tasks.start_soon(one)
    assert 1 <= len(servers) <= 2
    assert isinstance(await kernel.run("call", {"tool": "sql_execute", "args": {"sql": "DELETE FROM orders"}}), Waiting)


async def test_a_query_leaves_no_lock_behind_even_if_it_fails(kernel):
    await query(kernel, "SELECT pg_advisory_lock(1)")
    assert "division by zero" in await query(kernel, "SELECT pg_advisory_lock(2), 1 / (id - 2) FROM orders")
    assert (await query(kernel, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"))["rows"] == [[0]]


@pytest.mark.parametrize("fault", ["hangs up", *(["falls silent"] if os.environ.get("QUIESCE_LONG") else [])])
async def test_a_write_whose_commit_is_not_answered_has_an_unknown_outcome(
    server, tmp_path_factory, monkeypatch, fault
):
    async def relay(client):
        sent = bytearray()

        async def answer():
            async for chunk in upstream:
                if b"COMMIT" not in sent:
                    await client.send(chunk)
                elif fault == "hangs up":
                    tasks.cancel_scope.cancel()

        upstream = await anyio.connect_tcp("127.0.0.1", server.port)
        async with client, upstream, anyio.create_task_group() as tasks:
            tasks.start_soon(answer)
            with suppress(anyio.BrokenResourceError):
                async for chunk in client:
                    assert b"options\0" not in chunk  # as a pooler would refuse
                    sent += chunk
                    await upstream.send(chunk)

    async def execute(sql):
        return (await kernel.run("call", {"tool": "sql_execute", "args": {"sql": sql}})).error

    folder = tmp_path_factory.mktemp("relay")
    monkeypatch.setenv("RELAYED", f"host={folder} user=admin dbname=app")
    own = {"url_env": "RELAYED", "write": True, "timeout": 1}
    config = {"url": "memory://", "plugin": {"postgres": own}, "permissions": {"allow": ["*"]}}
    listener = await anyio.create_unix_listener(folder / ".s.PGSQL.5432")
    async with listener, anyio.create_task_group() as relays:
        relays.start_soon(listener.serve, relay)
        async with Kernel(config) as kernel:
            assert "unknown" not in await execute("UPDATE absent SET id = 1")
            assert "outcome unknown" in await execute("CREATE TABLE paid ()")
        relays.cancel_scope.cancel()
    with psycopg.connect(server.url.replace("app:", "admin:")) as connection:
        connection.execute("DROP TABLE paid")  # it did happen


async def test_it_works_isolated(server, monkeypatch):
    monkeypatch.setenv("TEST_DATABASE", server.url)
    config = {
        "url": "memory://",
        "isolated": {"postgres": {"plugin": "postgres", "env": ["TEST_DATABASE"]}},
        "plugin": {"postgres": {"url_env": "TEST_DATABASE"}},
    }
    async with Kernel(config=Config(config)) as kernel:
        ending = await kernel.run("call", {"tool": "sql_query", "args": {"sql": "SELECT 6 * 7"}})
    assert ending.result["rows"] == [[42]]
