import asyncio
from itertools import pairwise

import anyio
import pytest

from quiesce import (
    CallError,
    Committed,
    Failed,
    InvalidInput,
    Permanent,
    admin,
    handler,
    hookimpl,
    on,
    tool,
)
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, resume, running


async def test_sessions_run_together_up_to_the_limit_and_each_in_order():
    inside, peaks = set(), []

    @handler
    async def work(turn):
        assert turn.session not in inside
        inside.add(turn.session)
        peaks.append(len(inside))
        await anyio.sleep(1)
        inside.remove(turn.session)

    async with running(work, concurrency=3, retries=0) as kernel:
        for number in range(3):
            for session in "abcde":
                await kernel.send("test.work", number, session=session)
        await kernel.idle()
        assert (max(peaks), await admin.dead_letters(kernel)) == (3, [])
        for session in "abcde":
            assert [record.event.data for record in await kernel.history(session)] == [0, 1, 2]


@pytest.mark.parametrize(("takes", "longest_wait"), [(0, 32), (1, 1)])
async def test_a_busy_session_starves_no_other(takes, longest_wait):
    order = []

    @handler
    async def work(turn):
        order.append(turn.session)
        await anyio.sleep(takes)

    store = new_store()
    async with running(store=store, role="client") as client:
        for session in ["busy"] * 100 + ["quiet"]:
            await client.send("test.work", session=session)
    async with running(work, store=store, concurrency=1) as kernel:
        await kernel.idle()
    assert (order.index("quiet"), len(order)) == (longest_wait, 101)


async def test_a_turn_that_outlasts_its_lease_keeps_it():
    runs = []

    @handler
    async def work():
        runs.append(1)
        await anyio.sleep(20)

    store = new_store()
    async with running(work, store=store, lease=1) as one, running(work, store=store, lease=1):
        await resume(one)
    assert runs == [1]


async def test_retries_back_off_across_a_restart_and_hold_no_slot():
    times = []

    @handler
    async def work():
        times.append(anyio.current_time())
        raise ValueError("no")

    @handler
    async def quick(): ...

    store = new_store()
    async with running(work, quick, store=store, backoff=8, concurrency=1) as kernel:
        await kernel.send("test.work", session="s", id="m")
        await kernel.run("test.quick")
        assert len(times) == 1
    async with running(work, store=store, backoff=8) as kernel:
        assert "ValueError: no" in (await resume(kernel)).error
    assert [b - a for a, b in pairwise(times)] == [pytest.approx(gap, rel=0.33) for gap in (8, 16, 32)]


async def test_a_deadline_cancels_the_attempt_and_counts_as_a_failure():
    runs = []

    @handler(deadline=2, retries=1)
    async def work(turn):
        runs.append(1)
        await anyio.sleep(3)

    async with running(work) as kernel:
        assert ((await resume(kernel)).error, runs) == ("the turn passed its deadline of 2 s", [1, 1])


@pytest.mark.parametrize(("fresh", "mails"), [(False, 1), (True, 2)])
async def test_a_dead_letter_is_listed_and_retried(fresh, mails):
    sent, broken = [], True

    @tool
    async def mail():
        sent.append(1)

    @on("job", session="s")
    async def work(turn):
        await turn.call("mail")
        assert not broken, "still broken"

    async with running(mail, work) as kernel:
        await kernel.emit("job", 7)
        await kernel.idle()
        (letter,) = await admin.dead_letters(kernel)
        assert (letter.session, letter.trigger, letter.event.data, letter.effects) == ("s", "test.work", 7, ["mail"])
        assert "test_scheduler.py" in letter.error and "still broken" in letter.error
        broken = False
        await admin.retry_dead_letter(kernel, letter.id, fresh=fresh)
        with pytest.raises(InvalidInput, match="no dead letter"):
            await admin.retry_dead_letter(kernel, letter.id)
        await kernel.idle()
        assert [record.status for record in await kernel.history("s")] == ["failed", "committed"]
        assert (len(sent), await admin.dead_letters(kernel)) == (mails, [])


async def test_a_discarded_dead_letter_is_gone():
    @handler
    async def work():
        raise Permanent("no")

    async with running(work) as kernel:
        await admin.discard_dead_letter(kernel, (await resume(kernel)).turn)
        await kernel.idle()
        assert (await admin.dead_letters(kernel), len(await kernel.history("s"))) == ([], 1)


@pytest.mark.parametrize(("takes", "runs"), [(5, 1), (50, 2)])
async def test_a_drain_lets_turns_end_takes_no_more_and_hands_the_rest_on(takes, runs):
    started, sent = [], []

    @tool(effect="idempotent")
    async def mail():
        sent.append(1)

    @handler(retries=0)
    async def work(turn, event):
        started.append(event.data)
        await turn.call("mail")
        await anyio.sleep(takes)

    store = new_store()
    async with running(mail, work, store=store, drain=10, lease=1000) as kernel:
        await kernel.send("test.work", 1, session="s")
        await kernel.send("test.work", 2, session="s")
        await anyio.sleep(1)
    assert started == [1] and anyio.current_time() < 12
    async with running(mail, work, store=store) as kernel:
        await kernel.idle()
        assert [record.status for record in await kernel.history("s")] == ["committed"] * 2
    assert (started, len(sent)) == ([1] * runs + [2], 2) and anyio.current_time() < 200


async def test_a_session_waits_for_a_worker_that_has_its_handler():
    @handler
    async def work(): ...

    @handler
    async def other(): ...

    store = new_store()
    async with running(other, store=store) as one:
        await one.send("test.work", session="s")
        await one.send("test.other", session="s")
        await one.idle()
        assert await one.history("s") == []
        async with running(work, store=store):
            await one.run("test.other", session="s")
        assert [record.handler for record in await one.history("s")] == ["test.work", "test.other", "test.other"]


@pytest.mark.parametrize(("role", "handled"), [("worker", 3), ("caller", 1), ("inspector", 0), ("client", 0)])
async def test_a_role_says_which_turns_a_kernel_runs(role, handled):
    runs = []

    @on("job")
    async def work():
        runs.append(1)

    store = new_store()
    async with running(work, store=store, role=role) as kernel, running(store=store, role="client") as client:
        await client.send("test.work")
        await kernel.send("test.work")
        await kernel.emit("job")
        await anyio.sleep(5)
        assert (len(runs), "test.work" in kernel.mounts.handlers) == (handled, role != "client")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class Panic(BaseException):
    pass


@pytest.mark.parametrize("where", ["handler", "tool", "before_turn", "before_call", "after_call", "after_edge"])
@pytest.mark.parametrize(
    "bug",
    [SystemExit(3), asyncio.CancelledError(), Panic(), BaseExceptionGroup("", [SystemExit()]), ValueError("\udc80"),
     Unprintable(), CallError("no", code=404), StopAsyncIteration()],
    ids=lambda bug: type(bug).__name__,
)  # fmt: skip
async def test_a_plugins_bug_fails_its_turn_and_nothing_else(where, bug):
    def visit(place, session):
        if (place, session) == (where, "bad"):
            raise bug

    @tool
    async def act(turn):
        visit("tool", turn.session)

    @handler
    async def work(turn):
        visit("handler", turn.session)
        await in_parallel(turn.call, "act")

    async def in_parallel(*call):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(*call)

    @hookimpl
    def before_turn(turn):
        visit("before_turn", turn.session)

    @hookimpl
    def before_call(turn):
        visit("before_call", turn.session)

    @hookimpl
    def after_call(turn):
        visit("after_call", turn.session)

    @hookimpl
    def after_edge(session):
        visit("after_edge", session)

    async with running(act, work, before_turn, before_call, after_call, after_edge) as kernel:
        with anyio.fail_after(20):
            assert type(await kernel.run("test.work", session="bad")) is (
                Committed if where == "after_edge" else Failed
            )
            assert len(await admin.dead_letters(kernel)) == (where != "after_edge")
            assert isinstance(await kernel.run("test.work", session="good"), Committed)


async def test_a_handler_that_cancels_its_own_task_fails_its_turn_and_nothing_else():
    @handler
    async def work(event):
        if event.data:
            asyncio.current_task().cancel()
            await anyio.sleep(1)

    async with running(work) as kernel:
        assert "cancelled its own task" in (await kernel.run("test.work", True, session="s")).error
        assert isinstance(await kernel.run("test.work", session="s"), Committed)


async def test_a_retried_dead_letter_runs_again_the_calls_that_no_effect_rests_on():
    answers = iter(["ann", "garbage", "fine"])

    @tool(effect="none")
    async def ask():
        return next(answers)

    @tool
    async def mail(to: str): ...

    @handler
    async def work(turn):
        await turn.call("mail", {"to": await turn.call("ask")})
        assert await turn.call("ask") == "fine"

    async with running(ask, mail, work) as kernel:
        await admin.retry_dead_letter(kernel, (await resume(kernel)).turn)
        await kernel.idle()
        assert [record.status for record in await kernel.history("s")] == ["failed", "committed"]


async def test_a_drain_gives_back_a_lease_that_was_on_its_way():
    @handler
    async def work(): ...

    store = new_store()
    take = store.ledger.take

    async def slow_take(*args):
        leases = await take(*args)
        await anyio.sleep(2 * len(leases))
        return leases

    store.ledger.take = slow_take
    async with running(work, store=store, lease=1000) as kernel:
        await kernel.send("test.work", session="s")
        await anyio.sleep(1)
    assert await store.ledger.claim("s", 1)
