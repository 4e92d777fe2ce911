"""Generated work sees the same on every attempt when an agent or a program runs it."""

import asyncio
from contextlib import nullcontext
from random import Random

import pytest

from quiesce import Turn, handler, tool
from quiesce.contracts.messages import ToolCall
from quiesce.testing._reruns import reruns
from tests.kernel.rig import new_store
from tests.plugins.rig import subtree
from tests.support import long, plugin, scripted

SIZES = [4, pytest.param(200, marks=long)]


def model(request):
    """It asks for two rounds of parallel calls, with new ids each time that it is asked."""
    seed = int(request.messages[0].text)
    step = sum(message.role == "assistant" for message in request.messages)
    seeds = range(10 * seed + 3 * step, 10 * seed + 3 * step + 2)
    return [ToolCall(f"c{Random().random()}", "subtree", {"seed": each}) for each in seeds] if step < 2 else "done"


@pytest.mark.parametrize("turns", SIZES)
async def test_under_the_agent_loop(turns):
    async with reruns(nullcontext(new_store()), tick=0.02, config=scripted(model), plugins=[plugin(subtree)]) as worker:
        for first in range(0, turns, 4):
            await asyncio.gather(*(worker.check(f"s{n}", str(n), "agent:default") for n in range(first, first + 4)))
        assert len(worker.witness.bound) > 4 * turns


def program(random):
    """Parallel branches of equal calls, which note their results in one list. Each effect is given that list."""
    steps = ["seen.append(await quote())", "seen.append(await label(seen=seen))", "seen.append(await nap())"]
    steps.append("await asyncio.gather(note(), note())")
    lines = ["seen: list[int] = []", "async def note() -> None:", "    seen.append(await quote())"]
    for branch in range(3):
        lines += [f"async def branch_{branch}() -> None:", *(f"    {s}" for s in random.choices(steps, k=3))]
    lines += ["await asyncio.gather(branch_0(), branch_1(), branch_2())", "await label(seen=seen)", "await nap()"]
    return "\n".join([*lines, "seen"])


@pytest.mark.parametrize("programs", SIZES)
async def test_in_a_composed_program(programs):
    random, reported = Random(0), {}

    @tool(effect="none")
    async def quote() -> int:
        await asyncio.sleep(random.random() / 100)
        return random.randrange(10**6)

    @tool(effect="idempotent")
    async def label(turn: Turn, seen: list[int]) -> int:
        reported.setdefault(turn.session, []).append(seen)
        return await quote()

    @tool(effect="none")
    async def nap(turn: Turn) -> int:
        await turn.sleep(0.01)
        return 0

    @handler(name="composing")
    async def composing(turn: Turn):
        return await turn.call("compose", {"code": turn.event.data})

    members = plugin(quote, label, nap, composing)
    async with reruns(nullcontext(new_store()), tick=0.05, config={}, plugins=[members]) as worker:
        for seed in range(programs):
            await worker.check(f"s{seed}", program(Random(seed)), "composing")
        for session, lists in reported.items():
            [record] = await worker.kernel.history(session)
            assert all(record.result[: len(seen)] == seen for seen in lists)
    assert len(reported) > 4 * programs
