"""Children, limits and approvals."""

from quiesce import Waiting
from quiesce.chat import Desk

from .case import api, call, case, result, together

LIMIT = 'limits = [{ tool = "double", concurrency = 4 }]'


@case("children", "library", usual=30, each={"turn": 1})
async def map_all(project, size):
    """a map over {} children"""
    async with project.kernel() as kernel:
        with project.timed():
            assert await result(kernel, *call("map_children", count=size)) == sum(range(size))


@case("children", "library", usual=30, each={"turn": 1})
async def map_limited(project, size):
    """a map over {} children, 8 at a time"""
    async with project.kernel() as kernel:
        with project.timed():
            assert await result(kernel, *call("map_children", count=size, limit=8)) == sum(range(size))


@case("children", "CLI", usual=20, each={"turn": 1}, once={"start": 1})
async def call_map(project, size):
    """`call` of a tool that maps over {} children"""
    with project.timed():
        assert await project.json("call", "map_children", f'{{"count": {size}}}') == sum(range(size))


@case("limits", "library", usual=30, each={"turn": 1, "commit": 2})
async def limited_turns(project, size):
    """{} turns, 50 at once, that each make a call limited to 4"""
    project.configure(LIMIT)
    async with project.kernel() as kernel:
        with project.timed():
            results = await together(lambda number: result(kernel, *call("double", number=number)), size)
    assert results == [2 * number for number in range(size)]


@case("limits", "library", usual=20, each={"commit": 2}, once={"turn": 1})
async def limited_calls(project, size):
    """a turn that makes {} calls at once, limited to 4"""
    project.configure(LIMIT)
    async with project.kernel() as kernel:
        with project.timed():
            assert await result(kernel, *call("double_each", count=size)) == 2 * sum(range(size))


async def ask(kernel, size):
    """Start turns that each wait for an approval."""

    def start(number):
        return kernel.run(*call("double", number=number), session=f"s{number}")

    assert all(isinstance(ending, Waiting) for ending in await together(start, size))


async def results(kernel, size):
    await kernel.idle()
    histories = await together(lambda number: kernel.history(f"s{number}"), size)
    return [turn.result for history in histories for turn in history]


@case("approvals", "library", usual=20, each={"turn": 2, "commit": 1})
async def approve(project, size):
    """{} calls that ask, are listed and approved, and run"""
    project.configure('permissions.ask = ["double"]')
    async with project.kernel() as kernel:
        desk = Desk(kernel)
        with project.timed():
            await ask(kernel, size)
            for question in await desk.pending():
                await desk.answer(question.id, True, by="ann")
            await kernel.idle()
        assert await results(kernel, size) == [2 * number for number in range(size)]


@case("approvals", "CLI", usual=20, each={"read": 1}, once={"start": 1})
async def list_open(project, size):
    """`approvals list` of {}"""
    project.configure('permissions.ask = ["double"]')
    async with project.kernel() as kernel:
        await ask(kernel, size)
    with project.timed():
        assert len(await project.json("approvals", "list")) == size


@case("approvals", "HTTP", usual=20, each={"request": 1, "turn": 1, "commit": 3})
async def answer(project, size):
    """{} approvals by `/api/answer`, until their calls have run"""
    project.configure('permissions.ask = ["double"]')
    async with project.kernel() as kernel, api(kernel) as client:
        await ask(kernel, size)
        questions = await Desk(kernel).pending()
        with project.timed():
            for question in questions:
                await client.post("answer", json={"id": question.id, "approved": True})
            await kernel.idle()
        assert await results(kernel, size) == [2 * number for number in range(size)]
