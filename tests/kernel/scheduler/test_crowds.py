import asyncio
import gc

from quiesce import handler
from tests.support import kernel_with, until


async def test_the_collector_is_paced_only_while_a_crowd_runs():
    usual, running, done = gc.get_threshold(), [], asyncio.Event()

    @handler(name="job")
    async def job():
        running.append(gc.get_threshold())
        await done.wait()

    async with kernel_with(job, worker={"concurrency": 600}) as kernel:
        await kernel.send("job")
        await until(lambda: running)
        await asyncio.gather(*(kernel.send("job") for _ in range(599)))
        await until(lambda: len(running) == 600)
        done.set()
        await kernel.idle()
    assert running[0] == usual == gc.get_threshold()
    assert running[-1][0] > 100 * usual[0] and running[-1][1:] == usual[1:]
