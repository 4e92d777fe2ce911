"""With other features, a batched agent sends what a live one does, each request once, at half of the cost."""

import asyncio
import itertools

import pytest

from quiesce import Turn, handler, tool
from quiesce.contracts.messages import Text, ToolCall
from quiesce_plugins.context.prefetch import _prefetcher
from tests.plugins.context.test_prefetch import customer, order
from tests.plugins.models.batch_server import BatchServer, said_back
from tests.plugins.models.test_batches import LIVE_COST, ask, reply_to, result, running, spent


@tool(effect="none")
async def page(number: int) -> str:
    return f"page {number}: " + "word " * 500


async def both_ways(answer, play, *members, **config):
    """What the provider was asked live, once the batches have been seen to ask the same."""
    asked = []
    for model in ({"batch": False}, {}):
        with BatchServer("chat", answer()) as server:
            async with running(server, *members, models={"default": server.section() | model}, **config) as kernel:
                sessions = await play(kernel)
                requests = server.live if model else server.paid
                cost = sum([await spent(kernel, session) for session in sessions])
        asked.append(requests)
    assert not server.live and sorted(asked[0]) == sorted(asked[1])
    assert cost == pytest.approx(len(requests) * LIVE_COST / 2)
    return asked[0]


async def test_prefetch(monkeypatch):
    monkeypatch.setattr(_prefetcher, "_HELD_OUT", 2**200)

    def answer(heard):
        name = next(said[1] for said in heard if said[0] == "user")
        if heard[-1][0] == "user":
            return [ToolCall("c", "customer", {"name": name})]
        missing = [n for n in (1, 2) if f"{name}-{n} is on its way" not in str(heard)]
        return [ToolCall(f"o{missing[0]}", "order", {"id": f"{name}-{missing[0]}"})] if missing else [Text("Done.")]

    async def play(kernel):
        names = [f"name{n}" for n in range(6)]
        for name in names:
            await result(kernel, name, "agent:default", session=name)
        return names

    agents = {"default": {"prefetch": True, "instructions": "Help. " * 3000}}
    asked = await both_ways(lambda: answer, play, customer, order, agents=agents)
    assert sum("name0" in each for each in asked) == 4
    assert sum("name5" in each for each in asked) == 2


async def test_compaction_in_the_middle_of_a_turn():
    def reader():
        numbers = itertools.count()

        def answer(heard):
            if "Read on." not in heard[0][1]:
                return [Text("A summary.")]
            number = next(numbers)
            return [ToolCall(f"p{number}", "page", {"number": number})] if number < 8 else [Text("Done.")]

        return answer

    async def play(kernel):
        assert (await result(kernel, "go", "agent:default", session="s"))["text"] == "Done."
        return ["s"]

    agents = {"default": {"instructions": "Read on.", "tools": ["page"]}}
    asked = await both_ways(reader, play, page, agents=agents, plugin={"compaction": {"budget": 3000, "keep": 2}})
    assert len(asked) > 9


async def test_children_side_by_side():
    @handler(name="family")
    async def family(turn: Turn) -> list[str]:
        children = [turn.run(ask, f"child {n}", session=f"c{n}") for n in range(3)]
        return await asyncio.gather(reply_to(turn, "parent"), *children)

    async def play(kernel):
        replies = await result(kernel, None, "family", session="s")
        assert replies == ["re: parent", "re: child 0", "re: child 1", "re: child 2"]
        return ["s", "c0", "c1", "c2"]

    asked = await both_ways(lambda: said_back, play, family, budgets={"turn": {"money": 50, "calls": 5}})
    assert len(asked) == 4
