"""What sharing a key costs, against the same turns on keys of their own, and what a backlog of large events holds."""

import argparse
import asyncio
import resource
import tempfile
import time
from collections import Counter
from types import SimpleNamespace

from quiesce import Config, Event, Kernel, Turn, handler, on

runs = Counter()


@handler
async def increment(turn: Turn, event: Event):
    runs["handler"] += 1
    seen = await turn.state.get(event.data, 0)
    await asyncio.sleep(0)
    turn.state.put(event.data, seen + 1)


@handler
async def wait(turn: Turn, event: Event):
    runs["handler"] += 1
    await turn.wait(event.data)


@handler
async def append(turn: Turn, event: Event):
    for number in range(event.data):
        turn.state.append("list", {"number": number})


@on("large", session="{id}")
async def take(event: Event):
    await asyncio.sleep(0.05)
    return len(event.data)


def kernel_in(folder, url, **options):
    plugin = SimpleNamespace(__name__="bench", increment=increment, wait=wait, append=append, take=take)
    config = {"url": url or f"sqlite:///{folder}/state.db", "nats": {"namespace": f"bench{time.time_ns()}"}}
    return Kernel(Config(config), plugins=[plugin], **options)


async def cost(url, name, sessions, turns, shared):
    async def client(number):
        for _ in range(turns):
            await kernel.run(f"bench.{name}", "key" if shared else f"key{number}", session=f"s{number}")

    with tempfile.TemporaryDirectory() as folder:
        async with kernel_in(folder, url) as kernel:
            runs.clear()
            began = time.process_time()
            await asyncio.gather(*map(client, range(sessions)))
            if name == "wait":
                await asyncio.gather(
                    *(kernel.put(key, 1) for key in (["key"] if shared else map("key{}".format, range(sessions))))
                )
                await kernel.idle()
            return time.process_time() - began, runs["handler"] / (sessions * turns)


async def backlog(events):
    with tempfile.TemporaryDirectory() as folder:
        async with kernel_in(folder, None, role="client") as client:
            for _ in range(events):
                await client.emit("large", "x" * 1_000_000)
        async with kernel_in(folder, None) as kernel:
            await kernel.idle()
            assert len(await kernel.sessions()) == events
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


async def main(url, scale):
    print(f"a backlog of {200 // scale} events of 1 MB, on SQLite: a peak of {await backlog(200 // scale)} MiB")
    for name, sessions, turns in (
        ("increment", 128 // scale, 5),
        ("wait", 200 // scale, 1),
        ("wait", 1000 // scale, 1),
    ):
        (own, _), (shared, each) = [await cost(url, name, sessions, turns, shared) for shared in (False, True)]
        print(f"{sessions} sessions {name} on one key: {shared / own:.1f} times the CPU, {each:.1f} runs a turn")
    with tempfile.TemporaryDirectory() as folder:
        async with kernel_in(folder, url) as kernel:
            began = time.process_time()
            await kernel.run("bench.append", 2000)
            print(f"2,000 appends in one turn: {1000 * (time.process_time() - began):.0f} ms of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a NATS server, in place of SQLite")
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    flags = parser.parse_args()
    asyncio.run(main(flags.url, 10 if flags.quick else 1))
