"""A budget is a ceiling over all workers, and does not run its turns one at a time."""

import asyncio
from contextlib import nullcontext

import anyio
import msgspec
import pytest

from quiesce import Committed, Turn, handler, provide, tool
from quiesce.contracts.control import Children
from quiesce.contracts.messages import Message, Text, ToolCall, ToolResult
from quiesce.contracts.model import Backend, Reply
from tests.kernel.rig import anyio_backend, distant, new_store  # noqa: F401
from tests.plugins.rig import running

LIMITED = {"agents": {"default": {"money": 5}}}
PRICED = {"default": {"backend": "scripted", "price": {"input": 0, "output": 0}}}


class Shop:
    """Each call takes a second, and costs a dollar."""

    def __init__(self):
        self.spent = 0

        @tool(meta={"price": 1.0})
        async def buy() -> None:
            self.spent += 1
            await anyio.sleep(1)

        self.buy = buy


def buying(times):
    def reply(request):
        results = [block for each in request.messages for block in each.content if isinstance(block, ToolResult)]
        return [ToolCall("", "buy")] if len(results) < times else "done"

    return {"default": PRICED["default"] | {"function": reply}}


async def many(count, *kernels):
    return await asyncio.gather(*(kernels[each % len(kernels)].run("agent:default", "Go") for each in range(count)))


async def test_a_hundred_turns_on_two_workers_spend_no_more_than_the_budget():
    shop = Shop()
    options = {"models": buying(4), "budgets": LIMITED, "store": distant(new_store(), 0.002)}
    async with running(shop.buy, **options) as one, running(shop.buy, **options) as two:
        await many(100, one, two)
        assert shop.spent == await one.get("budgets/agents/default/ever/money") == 5


class Settings(msgspec.Struct):
    pass


def paid_model(asked, cost):
    class Model:
        async def reply(self, request, listener):
            asked.append(anyio.current_time())
            await anyio.sleep(1)
            listener.record_usage(input_tokens=10_000, cost=cost)
            return Reply(Message("assistant", [Text("ok")]), "end")

    @provide
    def paid() -> Backend:
        return Backend("paid", Settings, lambda settings: nullcontext(Model()))

    return paid


MODELS = {"default": {"backend": "paid", "price": {"input": 1, "output": 1}}}


@pytest.mark.parametrize(
    ("limits", "cost", "fit"), [({"money": 5}, 1, 5), ({"money": 5}, 0.125, 40), ({"tokens": 50_000}, 1, 5)]
)
async def test_models_whose_cost_is_not_known_beforehand_stop_at_the_budget(limits, cost, fit):
    asked = []
    options = {"models": MODELS, "budgets": {"agents": {"default": limits}}, "store": distant(new_store(), 0.002)}
    async with running(paid_model(asked, cost), **options) as one, running(paid_model(asked, cost), **options) as two:
        endings = await many(100, one, two)
        assert fit <= len(asked) <= fit + 1
        assert sum(isinstance(ending, Committed) for ending in endings) == len(asked)
        assert not [key for key in await one.scan("budgets") if key.endswith("running")]


async def test_turns_with_room_in_their_budget_run_side_by_side_and_share_commits():
    asked = []
    store = distant(new_store(), 0.01)
    budgets = {"agents": {"default": {"money": 1000, "calls": 1000}}}
    async with running(paid_model(asked, 1), models=MODELS, budgets=budgets, store=store) as kernel:
        await many(100, kernel)
        assert await kernel.scan("budgets") == {
            f"budgets/agents/default/ever/{name}": 100 for name in ("calls", "money")
        }
    assert max(asked) - min(asked) < 0.5  # a commit for each would take a second


async def test_children_cannot_each_spend_their_parents_budget():
    shop = Shop()

    @handler(name="child")
    async def child(turn: Turn):
        await turn.call("buy")

    @handler(name="parent")
    async def parent(turn: Turn, children: Children):
        await turn.call("buy")
        await children.map(turn, "child", range(50), partial=True)

    async with running(shop.buy, child, parent, models=PRICED, budgets={"turn": {"money": 5}}) as kernel:
        await kernel.run("parent", through_waits=True)
    assert shop.spent == 5


async def test_a_turn_with_no_children_leaves_no_account_behind():
    async with running(Shop().buy, models=buying(2), budgets={"turn": {"money": 5, "calls": 9}}) as kernel:
        assert isinstance(await kernel.run("agent:default", "Go"), Committed)
        await kernel.idle()
        assert await kernel.scan("budgets") == {}


async def test_what_a_dead_worker_set_aside_comes_back():
    asked = []
    async with running(paid_model(asked, 1), models=MODELS, budgets=LIMITED) as kernel:
        await kernel.put("budgets/agents/default/ever/running", {"lost": [{"money": 5}, anyio.current_time() + 120]})
        assert isinstance(await kernel.run("agent:default", "Go"), Committed)
    assert 120 <= asked[0] < 125
