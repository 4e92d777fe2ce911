import glob
import os
import shutil
import subprocess
import tempfile

import anyio
import psycopg
import pytest

from quiesce import Committed, Waiting


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def url():
    initdb = shutil.which("initdb") or next(iter(glob.glob("/usr/lib/postgresql/*/bin/initdb")), None)
    if not initdb:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL's initdb is not installed")
    user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, user or os.geteuid())

        def run(program, *arguments):
            command = [os.path.join(os.path.dirname(initdb), program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--no-sync", "-U", "test", "-A", "trust")
        run("pg_ctl", "-o", f"-k {folder} -h '' -F", "-l", f"{folder}/log", "start")
        try:
            with psycopg.connect(url := f"host={folder} user=test dbname=postgres") as connection:
                connection.execute(
                    "CREATE TABLE orders AS SELECT n AS id, 1.5 * n AS total FROM generate_series(1, 5) n"
                )
                connection.execute("CREATE FUNCTION wipe() RETURNS void AS 'DELETE FROM orders' LANGUAGE sql")
            yield url
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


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
    assert (await kernel.run("call", {"tool": "sql_tables"})).result == {"public.orders": "id integer, total numeric"}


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
