"""A source's intake beside a bare consumer of the same broker, which reads and acknowledges and stores nothing."""

import argparse
import asyncio
import os
import tempfile
import time
from importlib import import_module

from quiesce import Kernel, on
from tests.benchmarks.workload import memory_mib
from tests.broker_servers import SERVERS
from tests.support import plugin


async def filled(server, count):
    topic = await server.new_topic()
    for start in range(0, count, 1000):
        numbers = range(start, min(start + 1000, count))
        await server.send(topic, [(f"k{n % 8}", {"number": str(n), "text": "x" * 100}) for n in numbers])
    return topic


async def bare(name, server, count):
    broker = import_module(f"quiesce_plugins.sources.brokers._{name}").BROKER
    async with broker.reader(server.endpoint(await filled(server, count)), {}) as reader:
        began = time.perf_counter()
        taken = 0
        while taken < count:
            messages = await reader.fetch(500)
            if messages:
                await reader.acknowledge(messages)
            taken += len(messages)
        return count / (time.perf_counter() - began)


async def intake(server, count):
    """Until the last event is durable. No trigger takes them."""
    topic = await filled(server, count)
    with tempfile.TemporaryDirectory() as folder:
        config = {"url": f"sqlite:///{folder}/state.db", "sources": [server.section(topic, subject="in")]}
        async with Kernel(config) as kernel:
            ledger = kernel._core.runtime.ledger
            taken = position = 0
            began = None
            while taken < count:
                await asyncio.sleep(0.005)
                records = await ledger.read("events", position)
                if records:
                    began = began or time.perf_counter()
                    taken += len(records)
                    position = records[-1].position
            return count / (time.perf_counter() - began)


async def memory_when_behind(server, count):
    """What a worker has gained, once its handler has stuck and the source has stopped at its bound."""

    @on("in")
    async def stick():
        await asyncio.Event().wait()

    topic = await filled(server, count)
    with tempfile.TemporaryDirectory() as folder:
        source = server.section(topic, subject="in", backlog=200)
        config = {"url": f"sqlite:///{folder}/state.db", "worker": {"drain": 0}, "sources": [source]}
        before = memory_mib("VmRSS")
        async with Kernel(config, plugins=[plugin(stick)]):
            await asyncio.sleep(3)
            return memory_mib("VmRSS") - before


async def measure(name, server, count):
    floor = await bare(name, server, count)
    ours = await intake(server, count)
    small = await memory_when_behind(server, count // 10)
    large = await memory_when_behind(server, count)
    print(f"| {name} | {floor:,.0f} | {ours:,.0f} | {ours / floor:.2f} | {small:.1f}; {large:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SERVERS, default=[*SERVERS])
    parser.add_argument("--messages", type=int, default=20_000)
    options = parser.parse_args()
    print(f"load {os.getloadavg()[0]:.1f}\n")
    print("| Broker | Bare, a second | Intake | Ratio | MiB gained behind a tenth of the backlog; behind all |")
    print("|---|---|---|---|---|")
    for name in options.only:
        with SERVERS[name]() as server:
            asyncio.run(measure(name, server, options.messages // (50 if name == "sqs" else 1)))


if __name__ == "__main__":
    main()
