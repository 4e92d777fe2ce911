"""PostgreSQL tools over a connection pool. Queries are read-only; writing is a tool of its own, off by default."""

import os
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypedDict

import msgspec

from quiesce import CallError, InvalidInput, Plugin, lifespan, settings, tool

QUIESCE_API = 1
_TABLES = """SELECT table_schema || '.' || table_name,
string_agg(column_name || ' ' || data_type, ', ' ORDER BY ordinal_position)
FROM information_schema.columns WHERE table_schema NOT IN ('pg_catalog', 'information_schema') GROUP BY 1 ORDER BY 1"""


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
        conninfo_to_dict(url := os.environ[own.url_env])
    except (KeyError, psycopg.ProgrammingError):  # its message would quote the password
        raise InvalidInput(f"set {own.url_env} to a PostgreSQL connection URL") from None

    async def reset(connection: psycopg.AsyncConnection[Any]) -> None:
        await connection.execute("DISCARD ALL")  # a query can take a lock or change a setting for its session

    options = {
        "autocommit": True,
        "prepare_threshold": None,
        "options": f"-c statement_timeout={own.timeout * 1000:.0f}",
    }
    pool = AsyncConnectionPool(
        url, kwargs=options, min_size=0, max_size=own.max_connections, timeout=own.timeout, open=False,
        check=AsyncConnectionPool.check_connection, reset=reset,
    )  # fmt: skip

    @tool(effect="none", meta={"external": True})
    async def sql_query(sql: str, parameters: list[Any] | None = None) -> Rows:
        """Run one SELECT on PostgreSQL. Write %s in it for each of the parameters."""
        try:
            # Three guards: a cursor takes only one query, the transaction is read-only, and it is undone.
            async with pool.connection() as connection, connection.transaction(force_rollback=True):
                await connection.execute("SET TRANSACTION READ ONLY")
                async with connection.cursor(name="query") as cursor:
                    await cursor.execute(sql, parameters or None)
                    rows = await cursor.fetchmany(own.max_rows + 1)
                    columns = [column.name for column in cursor.description or ()]
        except psycopg.Error as error:
            raise CallError(str(error), retry=isinstance(error, psycopg.OperationalError)) from None
        return Rows(
            columns=columns, rows=msgspec.to_builtins(rows[: own.max_rows], enc_hook=str), more=len(rows) > own.max_rows
        )

    @tool(effect="none", meta={"external": True})
    async def sql_tables() -> dict[str, str]:
        """List the tables, with their columns."""
        return dict((await sql_query(_TABLES))["rows"])

    @tool(meta={"external": True, "ask": True})
    async def sql_execute(sql: str, parameters: list[Any] | None = None) -> int:
        """Run a statement that changes data, and return the number of rows. Write %s for each of the parameters."""
        try:
            async with pool.connection() as connection, connection.transaction():
                return (await connection.execute(sql, parameters or None)).rowcount
        except psycopg.Error as error:
            raise CallError(str(error)) from None

    async with pool:
        for function in (sql_query, sql_tables, *([sql_execute] if own.write else [])):
            plugin.mount(function)
        yield
