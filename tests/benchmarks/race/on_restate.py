"""A virtual object for each key, served by Hypercorn. Steps are `ctx.run`, and the state is the object's."""

import asyncio
import socket
from contextlib import asynccontextmanager

import aiohttp
import hypercorn.asyncio
import job
import restate

keys = restate.VirtualObject("Key")


async def step(value: int) -> int:
    return job.step(value)


@keys.handler()
async def work(context: restate.ObjectContext, number: int) -> None:
    value = number
    for _ in range(job.STEPS):
        value = await context.run_typed("step", step, value=value)
    context.set("count", count := (await context.get("count", type_hint=int) or 0) + 1)
    job.finish(context.key(), number, count)


@asynccontextmanager
async def open_engine(addresses):
    ingress, admin = addresses.split(",")
    listener, config, stop = socket.create_server(("127.0.0.1", 0)), hypercorn.Config(), asyncio.Event()
    own = f"http://127.0.0.1:{listener.getsockname()[1]}"
    config.bind, config.errorlog = [f"fd://{listener.detach()}"], None
    config.h2_max_concurrent_streams, config.keep_alive_max_requests = 2**31 - 1, 2**31 - 1
    serving = asyncio.create_task(hypercorn.asyncio.serve(restate.app([keys]), config, shutdown_trigger=stop.wait))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as client:

        async def post(url, body):
            async with client.post(url, json=body) as response:
                await response.read()

        await post(f"http://{admin}/deployments", {"uri": own})
        yield lambda key, number: post(f"http://{ingress}/Key/{key}/work/send", number)
    stop.set()
    await serving


if __name__ == "__main__":
    job.run(open_engine)
