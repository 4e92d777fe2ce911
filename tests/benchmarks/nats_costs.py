"""What distance, sharing, idleness and size cost on NATS. Each row is a ratio or a count, from one run."""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from quiesce import Kernel, Turn, handler, on
from quiesce.contracts.stores import Collection, Filter, Stores
from tests.benchmarks import nats_turns
from tests.benchmarks.processes import cpu_seconds
from tests.nats_servers import Server, bare_client, config_for
from tests.support import plugin

ROUND_TRIP = 0.02


@handler(name="separate")
async def separate(turn: Turn) -> None:
    turn.state.add(turn.session)


@handler(name="shared")
async def shared(turn: Turn) -> None:
    turn.state.add("total")


@on("orders.*")
async def take_order() -> None: ...


@asynccontextmanager
async def far_from(server):
    """The URL of a link to the server that delays each byte alike."""
    loop, links = asyncio.get_running_loop(), []

    async def carry(reader, writer):
        links.append(writer)
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                loop.call_later(ROUND_TRIP / 2, lambda data=data: writer.is_closing() or writer.write(data))

    async def serve(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(carry(from_client, to_server), carry(from_server, to_client))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        yield f"nats://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        for link in links:
            link.close()
        await asyncio.sleep(ROUND_TRIP)


async def from_afar(server, member, name, sessions, each):
    """Turns a second of one worker that empties some inboxes through a slow link."""
    config = config_for(server)
    async with Kernel(config, role="client") as client, far_from(server) as url:
        await asyncio.gather(*(client.send(name, session=f"s{n % sessions}") for n in range(sessions * each)))
        async with Kernel(config | {"url": url}, plugins=[plugin(member)]) as kernel:
            await kernel.idle()
        times = [turn.time for number in range(sessions) for turn in await client.history(f"s{number}")]
        assert len(times) == sum((await client.scan()).values()) == sessions * each
    return (len(times) - sessions) / (max(times) - min(times))


async def distance(server, size):
    one = await from_afar(server, nats_turns.keyed, "keyed", 1, 2 * size)
    apart = await from_afar(server, separate, "separate", 32, size)
    together = await from_afar(server, shared, "shared", 32, size)
    print(f"20 ms away, one session with a key and an event: {one:.0f} turns a second")
    print(f"20 ms away, 32 sessions add: {together:.0f} a second to one key, {apart:.0f} apart: {together / apart:.2f}")


async def idle(server, size):
    config, seconds = config_for(server), 0.6 * size
    async with Kernel(config, plugins=[plugin(take_order)]), bare_client(config) as client:
        await asyncio.sleep(min(5, seconds))
        heard = [
            await client.subscribe(each) for each in ("$JS.API.>", f"_quiesce.{config['nats']['namespace']}.ledger.>")
        ]
        await asyncio.sleep(seconds)
        print(f"an idle worker with a trigger: {sum(each.delivered for each in heard) / seconds:.1f} requests a second")


async def w1(server, size):
    def rate(*flags):
        script = Path(__file__).with_name("w1.py")
        command = [sys.executable, script, "--concurrency", "64", "--turns", str(20 * size), *flags]
        return json.loads(subprocess.check_output(command))["turns_per_s"]

    served = cpu_seconds(server.process.pid)
    rounds = [(rate("--nats", server.url), rate("--durable")) for _ in range(3)]
    served = (cpu_seconds(server.process.pid) - served) / (3 * 20 * size)
    here, local = (statistics.median(each) for each in zip(*rounds, strict=True))
    print(f"W1, 64 sessions: {here:.0f} turns a second, {local:.0f} on SQLite: {here / local:.2f}")
    print(f"W1 costs the server {served * 1e3:.2f} ms of CPU a turn")


async def backlog(server, size):
    async def cost(sessions, each):
        config = config_for(server)
        async with Kernel(config, role="client") as client:
            for start in range(0, sessions * each, 500):
                numbers = range(start, min(start + 500, sessions * each))
                await asyncio.gather(*(client.send("keyed", session=f"s{n % sessions}") for n in numbers))
        served = cpu_seconds(server.process.pid)
        async with Kernel(config, plugins=[plugin(nats_turns.keyed)]) as kernel:
            await kernel.idle()
        return max(cpu_seconds(server.process.pid) - served, 0.01)

    deep = await cost(64, 5 * size) / await cost(64, size // 2)
    wide = await cost(200 * size, 1) / await cost(20 * size, 1)
    print(f"the server's CPU for ten times the backlog: {deep:.1f} in 64 sessions, {wide:.1f} in a session for each")


class Order(msgspec.Struct):
    customer: int
    total: float


ORDERS = Collection("orders", Order, indexes=["customer", "total"])
QUERIES = {
    "equality": lambda rows: rows.query(Filter("customer", "==", 7)),
    "range": lambda rows: rows.query(Filter("total", ">=", 100), Filter("total", "<", 110)),
    "top ten": lambda rows: rows.query(order_by="total", descending=True, limit=10),
    "first ten": lambda rows: rows.query(limit=10),
}


@handler(name="fill")
async def fill(turn: Turn, stores: Stores) -> None:
    for number in range(*turn.event.data):
        stores.open(turn, ORDERS).put(f"order-{number}", Order(number // 10, number))


@handler(name="query")
async def query(turn: Turn, stores: Stores) -> int:
    return len(await QUERIES[turn.event.data](stores.open(turn, ORDERS)))


async def indexes(server, size):
    async def times(config, rows):
        async with Kernel(config, plugins=[plugin(fill, query)]) as kernel:
            for start in range(0, rows, 100):
                await kernel.run("fill", [start, start + 100], session="fill")
            found = {}
            for name in QUERIES:
                taken = []
                for _ in range(16):
                    began = time.perf_counter()
                    assert (await kernel.run("query", name)).result == 10
                    taken.append(time.perf_counter() - began)
                found[name] = taken[0], statistics.median(taken[1:])
            return found

    with tempfile.TemporaryDirectory() as folder:
        for driver, config in (
            ("SQLite", lambda n: {"url": f"sqlite:///{folder}/{n}"}),
            ("NATS", lambda _: config_for(server)),
        ):
            small, large = [await times(config(rows), rows) for rows in (50 * size, 500 * size)]
            for name, (first, usual) in large.items():
                print(
                    f"{driver}, {name} of {500 * size:,} rows: {usual * 1e3:.1f} ms,",
                    f"{usual / small[name][1]:.2f} times",
                    f"that of a tenth; the first in a process takes {first * 1e3:.0f} ms",
                )


PARTS = {part.__name__: part for part in (distance, idle, w1, backlog, indexes)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--size", type=int, default=100, help="every workload grows with it")
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder, Server(Path(folder), jetstream="sync_interval: always") as server:
            asyncio.run(PARTS[name](server, options.size))


if __name__ == "__main__":
    main()
