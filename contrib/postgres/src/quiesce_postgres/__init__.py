"""PostgreSQL tools over a connection pool. Queries are read-only; writing is a tool of its own, off by default."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypedDict

import anyio
import msgspec

from quiesce import InvalidInput, Plugin, lifespan, settings, tool
from quiesce.contracts.effects import failure
from quiesce.lowlevel import read_variable

_GRACE = 2.0  # seconds past the time-out, in which the server would have said so
# The information schema has no materialized views.
_TABLES = """SELECT nspname || '.' || relname,
string_agg(attname || ' ' || format_type(atttypid, NULL), ', ' ORDER BY attnum)
FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace JOIN pg_attribute ON attrelid = pg_class.oid
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND attnum > 0 AND NOT attisdropped
AND nspname !~ '^pg_' AND nspname != 'information_schema'
AND has_column_privilege(pg_class.oid, attnum, 'SELECT, INSERT, UPDATE, REFERENCES') GROUP BY 1 ORDER BY 1"""


@settings
class Settings(msgspec.Struct):
    url_env: str | None = None
    max_connections: Annotated[int, msgspec.Meta(ge=1)] = 4
    timeout: Annotated[float, msgspec.Meta(ge=0.01)] = 10.0
    max_rows: Annotated[int, msgspec.Meta(ge=1)] = 1000
    write: bool = False


class Rows(TypedDict):
    columns: list[str]
    rows: list[list[Any]]
    more: bool


@lifespan
async def start(plugin: Plugin, own: Settings) -> AsyncIterator[None]:
    if own.url_env is None:
        yield
        return
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
    from psycopg_pool import AsyncConnectionPool

    try:
        conninfo_to_dict(url := read_variable(own.url_env) or os.environ[own.url_env])
    except (KeyError, psycopg.ProgrammingError):  # its message would quote the password
        raise InvalidInput(f"set {own.url_env} to a PostgreSQL connection URL") from None

    async def reset(connection: psycopg.AsyncConnection[Any]) -> None:
        await connection.execute("DISCARD ALL")  # a query can take a lock or change a setting for its session

    options = {"autocommit": True, "prepare_threshold": None}  # PgBouncer refuses start-up options
    pool = AsyncConnectionPool(
        url, kwargs=options, min_size=0, max_size=own.max_connections, timeout=own.timeout, open=False,
        check=AsyncConnectionPool.check_connection, reset=reset,
    )  # fmt: skip

    @asynccontextmanager
    async def transaction(effect: str) -> AsyncIterator[psycopg.AsyncConnection[Any]]:
        """Behind a pooler, only a transaction is sure to stay on one server connection. So all is set within it."""
        used = None
        try:
            async with pool.connection() as connection:
                with anyio.fail_after(own.timeout + _GRACE):
                    async with connection.transaction(force_rollback=effect == "none"):
                        await connection.execute(f"SET LOCAL statement_timeout = {own.timeout * 1000:.0f}")
                        used = connection
                        yield connection
        except TimeoutError:
            message = f"PostgreSQL did not answer within {own.timeout:g} s"
            raise failure(message, effect, in_doubt=used is not None, code="timeout") from None
        except psycopg.Error as error:  # a server that is still there has said that it rolled back
            in_doubt = used is not None and used.closed
            passing = isinstance(error, psycopg.OperationalError)
            raise failure(str(error), effect, in_doubt=in_doubt, retry=passing) from None

    @tool(effect="none", meta={"external": True})
    async def sql_query(sql: str, parameters: list[Any] | None = None) -> Rows:
        """Run one SELECT on PostgreSQL. Write %s in it for each of the parameters."""
        # Three guards: a cursor takes only one query, the transaction is read-only, and it is undone.
        async with transaction("none") as connection:
            await connection.execute("SET TRANSACTION READ ONLY")
            try:
                async with connection.transaction(), connection.cursor(name="query") as cursor:
                    await cursor.execute(sql, parameters or None)
                    rows = await cursor.fetchmany(own.max_rows + 1)
                    columns = [column.name for column in cursor.description or ()]
            finally:
                if not connection.closed:  # such a lock outlasts a rollback, and a pooler would hand it on
                    await connection.execute("SELECT pg_advisory_unlock_all()")
        return Rows(
            columns=columns, rows=msgspec.to_builtins(rows[: own.max_rows], enc_hook=str), more=len(rows) > own.max_rows
        )

    @tool(effect="none", meta={"external": True})
    async def sql_tables() -> dict[str, str]:
        """List the tables and views, with their columns."""
        async with transaction("none") as connection:
            return dict(await (await connection.execute(_TABLES)).fetchall())

    @tool(meta={"external": True, "ask": True})
    async def sql_execute(sql: str, parameters: list[Any] | None = None) -> int:
        """Run a statement that changes data, and return the number of rows. Write %s for each of the parameters."""
        async with transaction("once") as connection:
            return (await connection.execute(sql, parameters or None)).rowcount

    async with pool:
        for function in (sql_query, sql_tables, *([sql_execute] if own.write else [])):
            plugin.mount(function)
        yield
