import asyncio
import json

import pytest

from quiesce import State, handler
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import distant, new_store, running


async def test_transactions_of_two_kernels_lose_no_update_and_a_failed_one_writes_nothing():
    async def move(keys):
        keys.put("a", await keys.get("a", 0) - 1)
        keys.put("b", await keys.get("b", 0) + 1)
        return await keys.get("b")

    async def broken(keys):
        keys.delete("a")
        raise ValueError

    store = distant(new_store(), 0.01)
    async with running(store=store, role="client") as one, running(store=store, role="client") as other:
        assert sorted(await asyncio.gather(*(each.transact(move) for each in [one, other] * 10))) == [*range(1, 21)]
        with pytest.raises(ValueError):
            await one.transact(broken)
        assert await one.scan() == {"a": -20, "b": 20}


@pytest.mark.parametrize("part", [{}, {"limit": 2}, {"limit": 2, "reverse": True}, {"after": "c/b", "before": "c/e"}])
async def test_a_transaction_and_a_turn_read_and_write_alike(part):
    async def fill(state):
        for name in "abcd":
            state.put(f"c/{name}", 1)

    async def change(state):
        assert isinstance(state, State)
        state.delete("c/a")
        state.add("c/c", 2)
        state.append("c/e", "x")
        return [list((await state.scan("c", **part)).items()), await state.get("c/c"), await state.get("c/a", "gone")]

    @handler
    async def work(turn):
        return await change(turn.state)

    async with running(work) as in_turn, running() as outside:
        await in_turn.transact(fill)
        await outside.transact(fill)
        seen = (await in_turn.run("test.work")).result
        assert json.loads(json.dumps(await outside.transact(change))) == seen
        assert seen[1:] == [3, "gone"]
        assert await outside.transact(lambda state: state.scan("c")) == {"c/b": 1, "c/c": 3, "c/d": 1, "c/e": ["x"]}


async def test_a_transaction_runs_again_if_a_key_joins_what_it_scanned():
    async def intrude(state):
        state.put("c/late", 1)

    async def count(state):
        found = await state.scan("c")
        if not found:
            await kernel.transact(intrude)
        state.put("count", len(found))
        return len(found)

    async with running() as kernel:
        assert await kernel.transact(count) == 1
