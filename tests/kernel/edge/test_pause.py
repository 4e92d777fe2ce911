import anyio
import pytest

from quiesce import Committed, Turn, handler, tool
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, resume, run_until_crash, running


def booking(done, effect="once", slow=None):
    @tool(effect=effect)
    async def book(turn: Turn) -> str:
        async def perform(step):
            done.append(step)
            await anyio.sleep(5 if step == slow else 0)

        if not turn.paused:
            await perform("hold")
        async with turn.pause({"seat": "4A"}):
            answer = await turn.wait("answer", timeout=100)
        await perform("pay")
        return answer

    @handler
    async def work(turn: Turn):
        return await turn.call("book")

    return book, work


@pytest.mark.parametrize("effect", ["once", "idempotent", "none"])
async def test_a_tool_waits_between_its_rounds_through_a_crash_and_repeats_neither(effect):
    members = booking(done := [], effect)
    await run_until_crash(*members, store=(store := new_store()))
    async with running(*members, store=store) as kernel:
        await kernel.put("answer", "yes")
        assert (await resume(kernel)).result == "yes" and done == ["hold", "pay"]


@pytest.mark.parametrize("slow", ["hold", "pay"])
async def test_a_crash_in_either_round_leaves_the_outcome_unknown(slow):
    members, store = booking(done := [], slow=slow), new_store()
    async with running(store=store) as kernel:
        await kernel.put("answer", "yes")
    await run_until_crash(*members, store=store)
    async with running(*members, store=store) as kernel:
        assert "outcome unknown" in (await resume(kernel)).error and done[-1] == slow and done.count(slow) == 1


async def test_an_error_or_a_cancel_in_a_pause_ends_the_call_and_frees_the_session():
    async with running(*booking(done := [])) as kernel:
        assert "not set in time" in (await kernel.run("test.work", session="s", through_waits=True)).error
        await kernel.run("test.work", session="s")
        assert await kernel.cancel("s")
        await kernel.put("answer", "yes")
        assert isinstance(await kernel.run("test.work", session="s"), Committed)
    assert done == ["hold", "hold", "hold", "pay"]


async def test_a_tool_below_a_once_tool_cannot_pause():
    @tool
    async def outer(turn: Turn) -> str:
        return await turn.call("book")

    @handler
    async def work(turn: Turn):
        return await turn.call("outer")

    async with running(booking([])[0], outer, work) as kernel:
        assert "cannot pause below" in (await resume(kernel)).error
