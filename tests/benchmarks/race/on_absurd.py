"""A task for each job. Absurd has no ordered keys, so its jobs may end in any order, and only the totals are checked.

A client has one connection, so there are eight workers and eight senders. The state is a row, with no checkpoint.
"""

import asyncio
import itertools
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import job
from absurd_sdk import AsyncAbsurd
from absurdctl import BUNDLED_SCHEMA_SQL
from psycopg import AsyncConnection

_CLIENTS = 8
_COUNT = "INSERT INTO counts VALUES (%s, 1) ON CONFLICT (key) DO UPDATE SET count = counts.count + 1"


async def step(value):
    return job.step(value)


async def work(connection, ended, params, context):
    key, number = params
    value = number
    for _ in range(job.STEPS):
        value = await context.step("step", partial(step, value))
    await connection.execute(_COUNT, [key])
    ended[key] += 1
    job.finish(key, number, number + 1)


@asynccontextmanager
async def open_engine(url):
    connections = [await AsyncConnection.connect(url, autocommit=True) for _ in range(2 * _CLIENTS)]
    await connections[0].execute(BUNDLED_SCHEMA_SQL)
    await connections[0].execute("CREATE TABLE counts (key text PRIMARY KEY, count integer)")
    ended = Counter()
    clients = [AsyncAbsurd(connection) for connection in connections]
    await clients[0].create_queue()
    for client, connection in zip(clients, connections, strict=True):
        client.register_task("job")(partial(work, connection, ended))
    workers = clients[:_CLIENTS]
    senders = itertools.cycle(clients[_CLIENTS:])
    # It polls every 250 ms by default, which would be all of its latency.
    running = asyncio.gather(
        *(each.start_worker(concurrency=job.KEYS // _CLIENTS, poll_interval=0.01) for each in workers)
    )
    yield lambda key, number: next(senders).spawn("job", [key, number])
    for worker in workers:
        worker.stop_worker()
    await running
    assert dict(await (await connections[0].execute("SELECT * FROM counts")).fetchall()) == ended


if __name__ == "__main__":
    job.run(open_engine)
