"""Keys and records are read in groups. Scans go on a connection of their own, so that they hold up no turn."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

import msgspec
from psycopg.pq.abc import PGresult

from .. import Record, Span, Stored
from ._groups import Groups
from ._link import Link, Parameter, bytes_at, number_at
from ._settings import Server

_Read = tuple[Literal["keys", "forward", "backward"], tuple[Any, ...]]
_Query = tuple[str, tuple[Parameter, ...]]
_END = (1 << 63) - 1
_MOST_READS = 1000
_ABSENT = Stored(None, 0)

_KEYS = """SELECT key, version, value FROM {schema}.keys WHERE key >= $1 AND key > $2 AND key < $3
    ORDER BY key {order} LIMIT $4"""
# A seek for each name, since DISTINCT would walk all their records.
_LOGS = """WITH RECURSIVE found (name) AS (
        (SELECT log FROM {schema}.records WHERE log >= $1 AND log > $2 AND log < $3 ORDER BY log {order} LIMIT 1)
        UNION ALL
        SELECT (
            SELECT log FROM {schema}.records WHERE log {beyond} name AND log >= $1 AND log > $2 AND log < $3
            ORDER BY log {order} LIMIT 1
        ) FROM found WHERE name IS NOT NULL
    ) SELECT name FROM found WHERE name IS NOT NULL LIMIT $4"""
_PENDING = """SELECT EXISTS (
    SELECT FROM {schema}.wakes WHERE (NOT idle OR due <= (SELECT {schema}._now())) AND $1::jsonb ? handler)"""


class Reads:
    """The half of the ledger port that changes nothing."""

    def __init__(self, server: Server, schema: str, link: Link) -> None:
        self._schema = schema
        self._read_link = link
        self._scan_link = Link(server)
        self._reads = Groups(self._send_reads, lambda waiting: _MOST_READS)
        self._queries = Groups(self._send_query, lambda waiting: 1)

    async def aclose(self) -> None:
        await self._reads.aclose()
        await self._queries.aclose()
        self._scan_link.close()

    async def get(self, key: str) -> Stored:
        for found in await self._reads.ask(("keys", (key,))):
            return Stored(found.value, found.position)
        return _ABSENT

    async def read(self, log: str, after: int = 0, limit: int | None = None) -> list[Record]:
        return await self.read_page(log, after, _END if limit is None else limit, _END)

    async def read_page(self, log: str, after: int, limit: int, max_bytes: int) -> list[Record]:
        page: list[Record] = await self._reads.ask(("forward", (log, after, limit, max(max_bytes, 1))))
        return page

    async def read_back(self, log: str, before: int | None, limit: int) -> list[Record]:
        page: list[Record] = await self._reads.ask(("backward", (log, _END if before is None else before, limit)))
        return page

    async def last(self, log: str) -> Record | None:
        return next(iter(await self.read_back(log, None, 1)), None)

    async def scan(self, prefix: str) -> list[tuple[str, Stored]]:
        return await self.scan_page(Span(prefix))

    async def scan_page(self, span: Span) -> list[tuple[str, Stored]]:
        rows = await self._query_span(_KEYS, span)
        return [
            (bytes_at(rows, row, 0).decode(), Stored(bytes_at(rows, row, 2), number_at(rows, row, 1)))
            for row in range(rows.ntuples)
        ]

    async def logs(self, prefix: str) -> list[str]:
        return await self.logs_page(Span(prefix))

    async def logs_page(self, span: Span) -> list[str]:
        rows = await self._query_span(_LOGS, span)
        return [bytes_at(rows, row, 0).decode() for row in range(rows.ntuples)]

    async def pending(self, handlers: Collection[str]) -> bool:
        rows = await self._query(_PENDING.format(schema=self._schema), msgspec.json.encode([*handlers]).decode())
        return bool(number_at(rows, 0, 0))

    async def _query_span(self, template: str, span: Span) -> PGresult:
        if span.reverse:
            sql = template.format(schema=self._schema, order="DESC", beyond="<")
        else:
            sql = template.format(schema=self._schema, order="ASC", beyond=">")
        _, high = span.bounds  # the low one ends in a NUL, which PostgreSQL's text cannot hold
        return await self._query(sql, span.prefix, span.after, high, span.limit)

    async def _query(self, sql: str, *parameters: Parameter) -> PGresult:
        rows: PGresult = await self._queries.ask((sql, parameters))
        return rows

    async def _send_query(self, queries: Sequence[_Query]) -> list[PGresult]:
        return [await self._scan_link.run(sql, *parameters) for sql, parameters in queries]

    async def _send_reads(self, reads: Sequence[_Read]) -> list[list[Record]]:
        asked: dict[str, list[Any]] = {}
        for number, (kind, arguments) in enumerate(reads):
            asked.setdefault(kind, []).append((number, *arguments))
        sql = f"SELECT * FROM {self._schema}._read($1)"
        rows = await self._read_link.run(sql, msgspec.json.encode(asked).decode())
        found: list[list[Record]] = [[] for _ in reads]
        for row in range(rows.ntuples):
            found[number_at(rows, row, 0)].append(Record(number_at(rows, row, 1), bytes_at(rows, row, 2)))
        return found
