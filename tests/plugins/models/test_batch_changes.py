"""A batch is out while its config changes, its turn is stopped, or its only worker leaves."""

import time

import pytest

from quiesce import Turn, admin, handler
from quiesce_plugins.models.batches import _Batcher
from tests.plugins.models.batch_server import BatchServer
from tests.plugins.models.test_batches import (  # noqa: F401
    LIVE_COST,
    each_provider,
    reply_to,
    result,
    running,
    server,
    spent,
    until_it_waits_for,
    until_nothing_is_left,
)
from tests.support import until


async def until_it_is_accepted(kernel):
    async def is_accepted():
        return any(batch.get("id") for batch in (await kernel.scan("batches/sent")).values())

    await until(is_accepted)


def hurry(kernel):
    """So that the default `poll` has passed."""
    kernel.clock = lambda: time.time() + 60


def changed(server, **changes):  # noqa: F811
    return {"default": server.section() | changes}


@pytest.mark.parametrize("server", ["chat"], indirect=True)
@pytest.mark.parametrize(
    "changes",
    [{"batch": False}, {"model": "dearer", "price": {"input": 9000, "output": 9000}}, {"api": "responses"}],
    ids=["off", "model", "api"],
)
async def test_a_reply_is_used_and_priced_as_it_was_asked_for(server, tmp_path, changes):  # noqa: F811
    config = {"url": f"sqlite:///{tmp_path}/state.db", "budgets": {"session": {"calls": 1, "money": 5}}}
    server.is_held = True
    async with running(server, **config) as kernel:
        await kernel.send("ask", "a", session="s")
        await until_it_is_accepted(kernel)
    server.is_held = False
    async with running(server, models=changed(server, **changes), **config) as kernel:
        hurry(kernel)
        [turn] = await until(lambda: kernel.history("s"))
        assert turn.result == "re: a"
        assert await spent(kernel, "s") == pytest.approx(LIVE_COST / 2)
    assert server.paid == ["a"] and not server.live and server.is_clean


async def test_without_batch_a_request_that_was_not_submitted_goes_live(server, tmp_path):  # noqa: F811
    url = f"sqlite:///{tmp_path}/state.db"
    async with running(server, batch={"gather": 600}, url=url) as kernel:
        await kernel.send("ask", "a", session="s")
        await until(lambda: kernel.scan("batches/calls"))
    async with running(server, models=changed(server, batch=False), url=url) as kernel:
        await until(lambda: kernel.history("s"))
        assert await result(kernel, "b") == "re: b"
    assert server.live == ["a", "b"] and not server.batches


async def test_without_batch_or_leftovers_nothing_of_batches_is_built(server, monkeypatch):  # noqa: F811
    used = []
    has_leftovers = _Batcher.has_leftovers

    async def look(batcher):
        used.append(await has_leftovers(batcher))
        return used[-1]

    monkeypatch.setattr(_Batcher, "has_leftovers", look)
    monkeypatch.setattr(_Batcher, "batched", lambda *_: used.append("batched"))
    monkeypatch.setattr(_Batcher, "gather", lambda *_: used.append("gather"))
    section = server.section() | {"batch": False}
    async with running(server, models={"default": section, "other": section}) as kernel:
        await until(lambda: used)
        assert await result(kernel, "a") == "re: a"
    assert used == [False]


async def test_another_providers_batch_is_asked_for_again(server, tmp_path):  # noqa: F811
    config = {"url": f"sqlite:///{tmp_path}/state.db", "worker": {"lease": 0.5}}
    server.is_held = True
    async with running(server, **config) as kernel:
        await kernel.send("ask", "a", session="s")
        await until_it_is_accepted(kernel)
    with BatchServer("chat") as other:
        async with running(other, **config) as kernel:
            [turn] = await until(lambda: kernel.history("s"))
    assert turn.result == "re: a" and other.paid == ["a"]


@each_provider
async def test_the_last_worker_cancels_the_batch_of_a_cancelled_turn_as_it_leaves(server):  # noqa: F811
    server.is_held = True
    async with running(server, batch={"poll": 600}) as kernel:
        await kernel.send("ask", "a", session="s")
        await until_it_is_accepted(kernel)
        await kernel.cancel("s")
        await until(lambda: kernel.history("s"))
    assert server.batches[0].is_cancelled


@pytest.mark.parametrize("how", ["cancel", "delete"])
@pytest.mark.parametrize("is_submitted", [True, False])
async def test_a_budget_counts_a_stopped_request_if_it_may_be_billed(server, how, is_submitted):  # noqa: F811
    server.is_held = True
    budgets = {"agents": {"default": {"money": 100}}}
    async with running(server, batch={"gather": 0.05 if is_submitted else 600}, budgets=budgets) as kernel:
        await kernel.send("agent:default", "a", session="s", scope="ann")
        [item] = (await until(lambda: kernel.scan("batches/calls"))).values()
        if is_submitted:
            await until_it_is_accepted(kernel)
        if how == "cancel":
            await kernel.cancel("s")
        else:
            await admin.delete_session(kernel, "s")
        await until_nothing_is_left(kernel, server)
        estimate = item["expected"]["cost"]
        assert estimate > 1  # a thousand tokens of output, at half of the price
        assert (await kernel.get("budgets/agents/default/ever/money") or 0) == (estimate if is_submitted else 0)


async def test_a_budget_counts_only_the_call_that_was_left(server):  # noqa: F811
    @handler(name="twice")
    async def twice(turn: Turn) -> None:
        await reply_to(turn, "a", key="a")
        server.is_held = bool(server.paid)
        await reply_to(turn, "b", key="b")

    async with running(server, twice, budgets={"session": {"money": 100}}) as kernel:
        await kernel.send("twice", None, session="s")
        await until(lambda: len(server.batches) == 2)
        items = (await kernel.scan("batches/calls")).values()
        [left] = [item for item in items if not item.get("is_settled")]
        await kernel.cancel("s")
        await until(lambda: kernel.history("s"))
        total = LIVE_COST / 2 + left["expected"]["cost"]
        assert await kernel.get("budgets/sessions/s/ever/money") == pytest.approx(total)


async def test_a_request_that_is_submitted_after_a_change_has_the_new_price(server, tmp_path):  # noqa: F811
    url = f"sqlite:///{tmp_path}/state.db"
    async with running(server, batch={"gather": 600}, url=url) as kernel:
        await kernel.send("ask", "a", session="s")
        await until(lambda: kernel.scan("batches/calls"))
    async with running(server, models=changed(server, price={"input": 3000, "output": 6000}), url=url) as kernel:
        await until(lambda: kernel.history("s"))
        assert await spent(kernel, "s") == pytest.approx(3 * LIVE_COST / 2)
