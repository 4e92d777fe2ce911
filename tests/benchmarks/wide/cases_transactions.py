"""The client for threads, and what shares a transaction with an app's rows."""

import anyio

from quiesce import Config, Kernel
from quiesce.postgres import transactional
from quiesce.sync import Client
from tests.support import plugin

from .case import call, case, result


def client_of(project):
    return Client(Config.load(project.folder / "quiesce.toml"))


def connect(project):
    import psycopg  # the other drivers' cases run without it

    return psycopg.connect(project.url, autocommit=True)


async def until_counted(project, size, emit):
    async with project.kernel() as kernel:
        with project.timed():
            await anyio.to_thread.run_sync(emit)
            await kernel.idle()
        assert await kernel.get("counted") == size


@case("sync client", "library", usual=50, each={"commit": 1, "read": 1})
async def put_and_get(project, size):
    """{} keys, each put and read back from a thread"""
    with client_of(project) as client, project.timed():
        for number in range(size):
            client.put(f"keys/{number}", number)
            assert client.get(f"keys/{number}") == number


@case("app's transaction", "library", usual=50, each={"commit": 3}, driver="postgres")
async def emit_with_a_connection(project, size):
    """{} events, each in a transaction of its own, until all are handled"""

    def emit():
        for number in range(size):
            with connection.transaction():
                client.emit("counts.one", number, connection=connection)

    with client_of(project) as client, connect(project) as connection:
        await until_counted(project, size, emit)


@case("app's transaction", "SQL", usual=100, each={"commit": 2}, driver="postgres")
async def emit_in_sql(project, size):
    """{} events from one statement, until all are handled"""

    def emit():
        connection.execute("SELECT quiesce.emit('counts.one', to_jsonb(n)) FROM generate_series(1, %s) n", [size])

    with connect(project) as connection:
        await until_counted(project, size, emit)


@case("transactional tool", "library", usual=30, each={"turn": 1, "commit": 2}, driver="postgres")
async def refunds(project, size):
    """{} turns whose tool inserts a row"""

    @transactional
    def refund(order: int, connection) -> None:
        connection.execute("INSERT INTO refunds VALUES (%s)", [order])

    with connect(project) as own:
        own.execute("CREATE TABLE refunds (of_order integer)")
        async with Kernel(Config.load(project.folder / "quiesce.toml"), plugins=[plugin(refund)]) as kernel:
            with project.timed():
                for order in range(size):
                    await result(kernel, *call("refund", order=order))
        assert sorted(order for (order,) in own.execute("SELECT of_order FROM refunds")) == list(range(size))
