"""The floor under W1: a bare loop of anyio and msgspec, with one synced SQLite commit before a turn and one after."""

import sqlite3
from collections import defaultdict
from contextlib import asynccontextmanager, closing

import anyio.lowlevel
import msgspec
import workload


class Message(msgspec.Struct, omit_defaults=True):
    role: str
    text: str = ""
    arguments: dict[str, int] | None = None


@asynccontextmanager
async def open_agent(flags, database):
    histories = defaultdict(list)

    async def run_turn(session):
        messages, result = histories[session], None
        stored = len(messages)

        def commit():
            nonlocal stored
            db.execute("INSERT INTO log VALUES (?, ?)", (session, msgspec.json.encode(messages[stored:])))
            stored = len(messages)

        messages.append(Message("user", workload.PROMPT))
        commit()
        while arguments := await workload.next_arguments(messages, result, flags.latency_ms):
            messages.append(Message("assistant", arguments=arguments))
            if flags.sync_each_tool:
                commit()
            await anyio.lowlevel.checkpoint()
            result = str(await workload.add(**arguments))
            messages.append(Message("tool", result))
        messages.append(Message("assistant", result))
        commit()
        return result

    with closing(sqlite3.connect(database, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        db.execute("CREATE TABLE log (session TEXT, messages BLOB)")
        yield run_turn


if __name__ == "__main__":
    parser = workload.parser(__doc__)
    parser.add_argument("--sync-each-tool", action="store_true", help="commit before each tool call too")
    workload.run(open_agent, parser.parse_args())
