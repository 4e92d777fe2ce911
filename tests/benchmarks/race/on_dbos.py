"""A workflow for each job, on a queue with a partition for each key. The state is a row, changed in a transaction."""

import asyncio
from contextlib import asynccontextmanager

import job
from dbos import DBOS, SetEnqueueOptions, SQLAlchemyDatasource
from sqlalchemy import create_engine, text

_COUNT = "INSERT INTO counts VALUES (:key, 1) ON CONFLICT (key) DO UPDATE SET count = counts.count + 1 RETURNING count"


@asynccontextmanager
async def open_engine(url):
    url = url.replace("postgresql://", "postgresql+psycopg://")
    with create_engine(url).begin() as connection:
        connection.execute(text("CREATE TABLE counts (key text PRIMARY KEY, count integer)"))
    DBOS(config={"name": "race", "system_database_url": url, "log_level": "ERROR"})
    source = SQLAlchemyDatasource.create(url)
    step = DBOS.step()(job.step)

    @source.transaction(isolation_level="READ COMMITTED")
    def count(key):
        return source.sql_session().execute(text(_COUNT), {"key": key}).scalar()

    @DBOS.workflow()
    def work(key, number):
        value = number
        for _ in range(job.STEPS):
            value = step(value)
        job.finish(key, number, count(key))

    def enqueue(key, number):
        with SetEnqueueOptions(queue_partition_key=key):
            queue.enqueue(work, key, number)

    await asyncio.to_thread(DBOS.launch)
    # It polls once a second by default, which would be all of its latency.
    queue = await DBOS.register_queue_async("jobs", partition_concurrency=1, polling_interval_sec=0.01)
    try:
        yield lambda key, number: asyncio.to_thread(enqueue, key, number)
    finally:
        await asyncio.to_thread(DBOS.destroy)


if __name__ == "__main__":
    job.run(open_engine)
