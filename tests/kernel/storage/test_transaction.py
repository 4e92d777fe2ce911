import asyncio

import pytest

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
