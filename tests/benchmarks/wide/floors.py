"""The units that floors are stated in. Each is measured in the same run, on the same driver, one after another."""

import sys

import anyio
from starlette.responses import JSONResponse

from quiesce._kernel import core_of
from quiesce._storage._ledger import Batch
from tests.benchmarks.ledgers import write

from .case import result, served

VALUE = b"x" * 200


async def commit(project, count):
    """the driver's durable commit of one key"""
    async with project.kernel("client") as kernel:
        ledger = core_of(kernel).runtime.ledger
        with project.timed():
            for number in range(count):
                await ledger.commit(Batch(puts={f"floor/{number}": VALUE}))


async def read(project, count):
    """the driver's read of one key"""
    async with project.kernel("client") as kernel:
        ledger = core_of(kernel).runtime.ledger
        await ledger.commit(Batch(puts={"floor": VALUE}))
        with project.timed():
            for _ in range(count):
                await ledger.get("floor")


async def row(project, count):
    """a key that the driver writes among 400, and reads in a scan"""
    async with project.kernel("client") as kernel:
        with project.timed():
            await write(kernel, count, lambda batch, number: batch.puts.update({f"floor/{number}": VALUE}))
            await core_of(kernel).runtime.ledger.scan("floor/")


async def turn(project, count):
    """`kernel.run` of a handler that does nothing"""
    async with project.kernel() as kernel:
        await result(kernel, "echo")
        with project.timed():
            for _ in range(count):
                await result(kernel, "echo")


async def request(project, count):
    """a request to a bare Starlette response on loopback"""
    async with served(JSONResponse({})) as client:
        await client.post("/", json={})
        with project.timed():
            for _ in range(count):
                await client.post("/", json={})


async def start(project, count):
    """a Python process that imports asyncio, anyio, msgspec and typer"""
    with project.timed():
        for _ in range(count):
            await anyio.run_process([sys.executable, "-c", "import asyncio, anyio, msgspec, typer"])


UNITS = {commit: 300, read: 2000, row: 4000, turn: 200, request: 200, start: 4}  # and how many of each are timed
