"""Usage: ledger_size.py DATABASE. Prints, as JSON, how much of a SQLite ledger is history and how much is the rest."""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from workload import size_of

from quiesce import Config
from quiesce._values._decoding import decode_session
from quiesce._values._records import SESSION, Edge
from quiesce.drivers.sqlite import connect


async def main(database):
    edges = rest = 0
    async with connect(Config({"url": f"sqlite:///{database}"})) as driver:
        rest += sum(len(key) + len(stored.value) for key, stored in await driver.ledger.scan(""))
        for log in await driver.ledger.logs(""):
            for record in await driver.ledger.read(log):
                if log.startswith(SESSION) and isinstance(decode_session(record.value), Edge):
                    edges += 1
                else:
                    rest += len(log) + len(record.value)
    with closing(sqlite3.connect(database)) as db:
        tables = db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
        rows = sum(db.execute(f'SELECT count(*) FROM "{name}"').fetchone()[0] for (name,) in tables)
        free = db.execute("SELECT * FROM pragma_freelist_count, pragma_page_size").fetchone()
    return {
        "edges": edges,
        "file_kb": size_of(database) / 1000,
        "other_rows": rows - edges,
        "other_kb": rest / 1000,
        "free_kb": free[0] * free[1] / 1000,
    }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(Path(sys.argv[1])))))
