"""Typed stores, with two indexes."""

from tests.benchmarks.ledgers import add_rows

from .case import call, case, result


@case("stores", "library", usual=200, each={"row": 3}, once={"turn": 1})
async def put(project, size):
    """a turn that puts {} rows, and scans them"""
    async with project.kernel() as kernel:
        with project.timed():
            assert await result(kernel, *call("put_orders", count=size)) == size


@case("stores", "library", usual=1000, each={"row": 2}, once={"turn": 1})
async def first_query(project, size):
    """the first query of {} rows, which builds the indexes"""
    async with project.kernel() as kernel:
        await add_rows(kernel, size)
        with project.timed():
            assert await result(kernel, *call("largest_order", below=size)) == size - 1


@case("stores", "library", usual=300, once={"turn": 30, "read": 60})
async def query(project, size):
    """30 indexed queries of {} rows"""
    async with project.kernel() as kernel:
        await add_rows(kernel, size)
        await result(kernel, *call("largest_order", below=size))
        with project.timed():
            for number in range(30):
                assert await result(kernel, *call("largest_order", below=number % size + 1)) == number % size


@case("stores", "CLI", usual=1000, each={"row": 1}, once={"start": 1})
async def listing(project, size):
    """`state list` of {} rows"""
    async with project.kernel("client") as kernel:
        await add_rows(kernel, size)
    with project.timed():
        assert len(await project.json("state", "list", "stores/orders")) == size
