"""A source's intake beside a bare consumer of the same broker, which reads and acknowledges and stores nothing."""

import argparse
import asyncio
import logging
import os
import tempfile
import time
from contextlib import aclosing
from multiprocessing import get_context

from quiesce import Kernel, admin, on
from tests.benchmarks import bare_consumers
from tests.benchmarks.workload import memory_mib
from tests.broker_servers import SERVERS
from tests.support import plugin, until


async def filled(server, count):
    topic = await server.new_topic()
    for start in range(0, count, 1000):
        numbers = range(start, min(start + 1000, count))
        await server.send(topic, [(f"k{n % 8}", {"number": str(n), "text": "x" * 100}) for n in numbers])
    return topic


async def rate(batches, count):
    """Messages a second. The clock starts once the first batch is in, and so leaves it out."""
    began = None
    taken = 0
    timed = 0
    async with aclosing(batches):
        async for size in batches:
            taken += size
            if began:
                timed += size
            elif size:
                began = time.perf_counter()
            if taken >= count:
                return timed / (time.perf_counter() - began)


async def intake(server, topic):
    """Yields how many more events are durable. No trigger takes them."""
    with tempfile.TemporaryDirectory() as folder:
        config = {"url": f"sqlite:///{folder}/state.db", "sources": [server.section(topic, subject="in")]}
        async with Kernel(config) as kernel:
            ledger = kernel._core.runtime.ledger
            position = 0
            while True:
                await asyncio.sleep(0.005)
                records = await ledger.read("events", position)
                if records:
                    position = records[-1].position
                    yield len(records)


async def _memory_when_behind(source):
    @on("in")
    async def stick():
        await asyncio.Event().wait()

    with tempfile.TemporaryDirectory() as folder:
        config = {"url": f"sqlite:///{folder}/state.db", "worker": {"drain": 0}, "sources": [source]}
        async with Kernel(config, plugins=[plugin(stick)]) as kernel:

            async def is_at_its_bound():
                return await admin.backlog(kernel) >= source["backlog"]

            await until(is_at_its_bound, 60)
            await asyncio.sleep(3)
            return memory_mib("VmHWM")


def memory_when_behind(source):
    """A new worker's peak, once its handler has stuck and the source has stopped at its bound."""
    return asyncio.run(_memory_when_behind(source))


async def measure(name, server, count):
    floor = await rate(getattr(bare_consumers, name)(server, await filled(server, count)), count)
    ours = await rate(intake(server, await filled(server, count)), count)
    peaks = []
    for size in (count // 10, count):
        source = server.section(await filled(server, size), subject="in", backlog=max(count // 100, 1))
        with get_context("spawn").Pool(1) as pool:
            peaks.append(pool.apply(memory_when_behind, [source]))
    print(f"| {name} | {floor:,.0f} | {ours:,.0f} | {ours / floor:.2f} | {peaks[0]:.0f}; {peaks[1]:.0f} |", flush=True)
    if name == "kafka":
        storing = await rate(bare_consumers.kafka_into_sqlite(server, await filled(server, count)), count)
        print(f"| kafka, the bare client and an insert | {floor:,.0f} | {storing:,.0f} | {storing / floor:.2f} | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SERVERS, default=[*SERVERS])
    parser.add_argument("--messages", type=int, default=20_000)
    options = parser.parse_args()
    if options.messages < 2000:
        parser.error("--messages must be 2000 or more, for there to be several batches")
    logging.disable(logging.ERROR)  # that no trigger hears the source, and that the MQTT sender has disconnected
    print(f"load {os.getloadavg()[0]:.1f}\n")
    print("| Broker | Bare, a second | Intake | Ratio | Peak MiB behind a tenth of the backlog; behind all |")
    print("|---|---|---|---|---|")
    for name in options.only:
        with SERVERS[name]() as server:
            asyncio.run(measure(name, server, options.messages // (100 if name == "sqs" else 1)))


if __name__ == "__main__":
    main()
