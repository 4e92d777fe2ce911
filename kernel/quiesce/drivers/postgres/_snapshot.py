"""The tables as one read-only transaction sees them, which is how `pg_dump` reads. No writer waits for it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import psycopg

from ..._values._errors import LedgerError
from .. import Driver
from .._copy import Copy, copy_at
from ._settings import Server

_PAGE_ROWS = 2000
_PAGE_BYTES = 8 << 20


@asynccontextmanager
async def snapshot(server: Server, schema: str, scratch: Path) -> AsyncIterator[Driver]:
    async with copy_at(scratch) as copy:
        try:
            await _fill(copy, server, schema)
        except psycopg.Error as error:
            raise LedgerError(f"cannot copy the ledger from {server.name}: {server.explain(error)}") from None
        yield copy.driver


async def _fill(copy: Copy, server: Server, schema: str) -> None:
    tables = {"keys (key, version, value)": copy.put, "records (log, position, value)": copy.append}
    async with await psycopg.AsyncConnection.connect(prepare_threshold=None, **server.options) as connection:
        await connection.set_isolation_level(psycopg.IsolationLevel.REPEATABLE_READ)
        await connection.set_read_only(True)
        await connection.execute("SET LOCAL statement_timeout = 0")
        for table, store in tables.items():
            async with connection.cursor().copy(f"COPY {schema}.{table} TO STDOUT (FORMAT BINARY)") as rows:
                rows.set_types(["text", "int8", "bytea"])
                page = []
                size = 0
                async for name, number, value in rows.rows():
                    page.append((name, number, value))
                    size += len(value)
                    if len(page) >= _PAGE_ROWS or size >= _PAGE_BYTES:
                        await store(page)
                        page = []
                        size = 0
                await store(page)
