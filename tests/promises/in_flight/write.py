"""How `state.db` was written: by the release 5b1f8b0, in a copy of this folder. It is never written again."""

import asyncio
import sqlite3
from contextlib import closing

from quiesce import Config, Kernel, Waiting
from quiesce.chat import Conversations
from quiesce.drivers import sqlite

WRITTEN_AT = 1_700_000_000.0


async def main():
    config = Config.load()
    async with (
        sqlite.connect(config, clock=lambda: WRITTEN_AT) as driver,
        Kernel(config, driver=driver, clock=lambda: WRITTEN_AT) as kernel,
    ):
        await kernel.run("shop.stock")
        for name in ("parallel", "race", "undone", "indexed", "parent"):
            assert isinstance(await kernel.run(f"shop.{name}", session=name, id="m"), Waiting)
        await kernel.send("shop.limited", session="limited", id="m")
        await Conversations(kernel, scope="ann").send("c1", "Refund my order")
        await asyncio.sleep(2)
    with closing(sqlite3.connect("state.db")) as database:
        database.execute("VACUUM INTO 'written.db'")


if __name__ == "__main__":
    asyncio.run(main())
