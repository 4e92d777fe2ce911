"""Committed turns a second on NATS, beside the rate of bare JetStream publishes from the same client.

Each inbox is filled first, or for "routed" the event log. Then the workers start together,
and the clock stops at the last commit.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from quiesce import Kernel, Turn, admin, handler, hookimpl, lifespan, on
from tests.benchmarks.processes import cpu_seconds
from tests.nats_servers import Server, bare_client, cluster, config_for
from tests.support import plugin

SESSIONS = 64


@handler(name="free")
async def free(turn: Turn) -> None:
    turn.log("note", "x" * 100)


@handler(name="keyed")
async def keyed(turn: Turn) -> None:
    turn.state.put(turn.session, await turn.state.get(turn.session, 0) + 1)
    turn.emit("counted", turn.session)


@on("work.*", session="{tokens.1}")
async def routed(turn: Turn) -> None:
    await keyed(turn)


@handler(name="bound")
async def bound(turn: Turn) -> None:
    until = time.process_time() + 0.005
    while time.process_time() < until:
        pass


def work(config, barrier, results):
    start = []
    commits = []

    @lifespan
    async def start_together() -> None:
        """A worker neither routes nor takes a session until its plugins have started."""
        await asyncio.to_thread(barrier.wait)
        start.extend((time.time(), time.process_time()))

    @hookimpl
    def after_edge() -> None:
        commits.append((time.time(), time.process_time()))

    async def serve():
        async with Kernel(config, plugins=[plugin(free, keyed, routed, bound, start_together, after_edge)]) as kernel:
            await kernel.idle()
            began, cpu = start
            ended, cpu_then = commits[-1] if commits else start
            results.put((began, ended, len(commits), cpu_then - cpu))

    asyncio.run(serve())


async def fill(config, kind, turns):
    """Through an import, which is quick."""
    async with Kernel({"url": "memory://"}, role="client") as source, Kernel(config, role="client") as target:
        for number in range(turns // SESSIONS * SESSIONS):
            if kind == "routed":
                await source.emit(f"work.s{number % SESSIONS}")
            else:
                await source.send(kind, session=f"s{number % SESSIONS}")
        with tempfile.TemporaryDirectory() as folder:
            await admin.export(source, f"{folder}/inboxes")
            await admin.restore(target, f"{folder}/inboxes")


def turns_a_second(servers, kind, workers, turns):
    config, context = config_for(*servers, replicas=len(servers)), multiprocessing.get_context("spawn")
    asyncio.run(fill(config, kind, turns))
    barrier, results = context.Barrier(workers), context.Queue()
    processes = [context.Process(target=work, args=(config, barrier, results), daemon=True) for _ in range(workers)]
    served = cpu_seconds(*(server.process.pid for server in servers))
    for process in processes:
        process.start()
    began, ended, counts, cpu = zip(*(results.get(timeout=600) for _ in processes), strict=True)
    for process in processes:
        process.join()
    assert sum(counts) == turns // SESSIONS * SESSIONS
    served = cpu_seconds(*(server.process.pid for server in servers)) - served
    return sum(counts) / (max(ended) - min(began)), sum(cpu) / sum(counts), served / sum(counts), counts


async def publishes_a_second(servers, count):
    async with bare_client(config := config_for(*servers)) as client:
        jetstream, name = client.jetstream(timeout=60), config["nats"]["namespace"]
        await jetstream.add_stream(name=name, subjects=[f"{name}.*"], num_replicas=len(servers))

        async def publish(subject):
            for _ in range(count // SESSIONS):
                await jetstream.publish(subject, b"x" * 400)

        began = time.time()
        await asyncio.gather(*(publish(f"{name}.s{session}") for session in range(SESSIONS)))
        return count // SESSIONS * SESSIONS / (time.time() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4096)
    parser.add_argument("--sync", choices=["always", "2m"], default="always", help="the server's sync_interval")
    parser.add_argument("--replicas", type=int, choices=[1, 3], default=1)
    parser.add_argument("--kinds", nargs="+", default=["free", "keyed", "routed", "bound"])
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2, 4])
    options = parser.parse_args()
    sync = "sync_interval: always" if options.sync == "always" else ""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.replicas == 1:
            servers = [stack.enter_context(Server(folder, jetstream=sync))]
        else:
            servers = list(stack.enter_context(cluster(folder, sync)).values())
            asyncio.run(fill(config_for(*servers), "free", 0))  # waits for the servers to choose a leader
        print(f"sync_interval: {options.sync}; {os.cpu_count()} cores; load {os.getloadavg()[0]:.1f}")
        print("turn   workers  turns/s  bare/s  ratio  worker CPU ms/turn  server's  turns by worker")
        for kind in options.kinds:
            for workers in options.workers:
                turns = max(options.turns // (4 if kind == "bound" else 1), SESSIONS)
                before = asyncio.run(publishes_a_second(servers, options.turns))
                rate, cpu, served, counts = turns_a_second(servers, kind, workers, turns)
                bare = statistics.mean([before, asyncio.run(publishes_a_second(servers, options.turns))])
                print(
                    f"{kind:7}{workers:7}{rate:9.0f}{bare:8.0f}{rate / bare:7.2f}{cpu * 1e3:20.2f}{served * 1e3:10.2f}",
                    f" {counts}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
