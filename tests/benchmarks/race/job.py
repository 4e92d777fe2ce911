"""The job and how it is measured, for every engine alike. It needs only the standard library.

A job is an event for one of 128 ordered keys, three journalled steps, and one update of that key's state. The client
and the worker share a process. A job's number must equal its key's count, so a lost, repeated or reordered one fails.
"""

import asyncio
import json
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from processes import cpu_seconds

KEYS, STEPS = 128, 3
_PATIENCE = 600


class Finish:
    """An engine calls it, from any thread, as each job ends."""

    def __init__(self):
        self.steps = 0
        self._loop, self._waiting = None, {}

    def expect(self, key, number):
        self._loop = asyncio.get_running_loop()
        return self._waiting.setdefault((key, number), self._loop.create_future())

    def __call__(self, key, number, count):
        self._loop.call_soon_threadsafe(self._end, key, number, count)

    def _end(self, key, number, count):
        if future := self._waiting.pop((key, number), None):
            future.set_result(count == number + 1)


finish = Finish()


def step(value):
    finish.steps += 1
    return value + 1


async def _measure(open_engine, address, server, each, samples):
    sent = dict.fromkeys((f"key-{number}" for number in range(KEYS)), 0)

    async def send(key, jobs):
        ends = []
        for _ in range(jobs):
            ends.append(finish.expect(key, sent[key]))
            await submit(key, sent[key])
            sent[key] += 1
        assert all(await asyncio.wait_for(asyncio.gather(*ends), _PATIENCE)), f"{key} has the wrong count"

    def used():
        return time.perf_counter(), time.process_time(), cpu_seconds(server)

    async with open_engine(address) as submit:
        await asyncio.gather(*(send(key, 1) for key in sent))  # warms up
        latencies = []
        for number in range(samples):
            await asyncio.sleep(0.02)
            began = time.perf_counter()
            await send(f"key-{number % KEYS}", 1)
            latencies.append(1000 * (time.perf_counter() - began))
        await asyncio.sleep(2)
        before = used()
        await asyncio.gather(*(send(key, each) for key in sent))
        took = time.perf_counter() - before[0]
        await asyncio.sleep(2)  # so that cleaning up is paid for
        _, worker, served = (now - then for now, then in zip(used(), before, strict=True))
    assert finish.steps >= STEPS * sum(sent.values())
    return {
        "jobs_per_s": KEYS * each / took,
        "p50_ms": statistics.median(latencies),
        "p99_ms": sorted(latencies)[-(samples // 100) - 1],
        "worker_ms": 1000 * worker / (KEYS * each),
        "server_ms": 1000 * served / (KEYS * each),
    }


def run(open_engine):
    """Print one line of JSON. `open_engine(address)` yields `submit(key, number)`, which stores a job."""
    address, *numbers = sys.argv[1:]
    print(json.dumps(asyncio.run(_measure(open_engine, address, *map(int, numbers)))), flush=True)
