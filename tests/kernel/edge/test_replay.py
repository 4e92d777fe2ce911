"""What a turn's code saw before an effect or a wait, it sees again on every later attempt."""

import asyncio
import contextvars
import dataclasses
import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from itertools import count

import anyio
import pytest

from quiesce import Committed, Failed, Turn, Waiting, admin, handler, tool
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, resume, run_until_crash, running

DAY = 86400


async def finish(kernel):
    return await kernel.run("test.work", session="s", id="m", through_waits=True)


@pytest.fixture(params=["run again", "kept in memory"])
def begin(request):
    """A turn with a long journal is kept while it is parked, and must behave the same."""

    def begin(turn):
        for _ in range(40 if request.param == "kept in memory" else 0):
            turn.now()

    return begin


@tool(effect="none")
async def look_up(seconds: float):
    await anyio.sleep(seconds)
    return seconds


def in_a_thread_of_its_own(seconds):
    """Work that the journal knows nothing of, as a socket's is."""
    future = asyncio.get_running_loop().create_future()
    future.get_loop().call_later(seconds, future.set_result, None, context=contextvars.Context())
    return future


SLOW_STEPS = {
    "a call": lambda turn, seconds: turn.call("look_up", {"seconds": seconds}),
    "a sleep": lambda turn, seconds: asyncio.sleep(seconds),
    "other work": lambda turn, seconds: in_a_thread_of_its_own(seconds),
}


@pytest.mark.parametrize("slow", SLOW_STEPS)
async def test_each_branch_keeps_its_results_and_its_ids(slow):
    labels, charged, runs = count(1), [], count()

    @tool
    async def new_label():
        return next(labels)

    @tool
    async def charge(order: str, ref: str):
        charged.append(order)

    @handler
    async def work(turn: Turn):
        async def ship(order, seconds):
            await SLOW_STEPS[slow](turn, seconds)
            ref = turn.new_id()
            turn.state.put(order, await turn.call("new_label"))
            await turn.call("charge", {"order": order, "ref": ref})

        lengths = [0.1, 0.01]
        if next(runs) and slow == "other work":
            lengths.reverse()
        await asyncio.gather(*map(ship, "AB", lengths))
        await turn.sleep(1)

    async with running(work, look_up, new_label, charge) as kernel:
        assert isinstance(await finish(kernel), Committed)
        assert (await kernel.scan(), charged) == ({"A": 2, "B": 1}, ["B", "A"])


async def by_wait(quotes):
    done, _ = await asyncio.wait([*map(asyncio.ensure_future, quotes)], return_when=asyncio.FIRST_COMPLETED)
    return done.pop().result()


async def by_as_completed(quotes):
    return await next(iter(asyncio.as_completed(quotes)))


@pytest.mark.parametrize("first_of", [by_wait, by_as_completed])
@pytest.mark.parametrize("loser_takes", [0.5, 5])
async def test_a_race_keeps_its_winner(first_of, loser_takes, begin):
    @handler
    async def work(turn: Turn):
        begin(turn)
        winner = await first_of([turn.call("look_up", {"seconds": each}) for each in (loser_takes, 0.1)])
        await turn.sleep(1)
        await turn.sleep(1)
        return winner

    async with running(work, look_up) as kernel:
        assert (await finish(kernel)).result == 0.1


async def test_sets_of_tasks_keep_their_order_below_as_completed():
    seen = []

    @handler
    async def work(turn: Turn):
        async def number(value):
            return value

        async def shuffle(name):
            done, _ = await asyncio.wait([asyncio.create_task(number(each)) for each in range(8)])
            return name, [task.result() for task in done]

        orders = dict([await one for one in asyncio.as_completed([shuffle(name) for name in "abcdef"])])
        seen.append(orders)
        for _ in range(5):
            await turn.sleep(1)

    async with running(work) as kernel:
        assert isinstance(await finish(kernel), Committed)
    assert seen == 6 * seen[:1]


async def test_a_sleep_can_win_a_race_with_a_call():
    @handler
    async def work(turn: Turn):
        return await by_wait([turn.call("look_up", {"seconds": 30}), turn.sleep(1)])

    async with running(work, look_up) as kernel:
        assert (await finish(kernel)).result is None


async def with_timeout(seconds, work):
    async with asyncio.timeout(seconds):
        return await work


async def with_wait_for(seconds, work):
    return await asyncio.wait_for(work, seconds)


async def with_fail_after(seconds, work):
    with anyio.fail_after(seconds):
        return await work


LIMITS = [with_timeout, with_wait_for, with_fail_after]


@pytest.mark.parametrize("within", LIMITS)
@pytest.mark.parametrize("effect", ["none", "idempotent", "once"])
async def test_a_call_that_timed_out_stays_timed_out(within, effect):
    ran = []

    @tool(effect=effect)
    async def quote():
        ran.append("quote")
        await anyio.sleep(1 if len(ran) == 1 else 0)

    @tool
    async def mail(text: str):
        ran.append(text)

    @handler
    async def work(turn: Turn):
        text = "late"
        with suppress(TimeoutError):
            await within(0.3, turn.call("quote"))
            text = "quoted"
        await turn.call("mail", {"text": text})
        await turn.sleep(1)
        return text

    async with running(work, quote, mail) as kernel:
        assert ((await finish(kernel)).result, ran) == ("late", ["quote", "late"])


@pytest.mark.parametrize("stalled_run", [1, 2])
@pytest.mark.parametrize("within", [with_timeout, with_fail_after])
async def test_a_deadline_that_passes_before_its_block_begins_is_met_the_same(within, stalled_run):
    """The garbage collector, or the system, may stall a run between working out a deadline and entering its block."""
    seen = []

    @handler
    async def work(turn: Turn):
        stall = 2 if len(seen) + 1 == stalled_run else 0
        try:
            await within(1 - stall, turn.call("look_up", {"seconds": 0.1}))
            seen.append("in time")
        except TimeoutError:
            seen.append("late")
        await turn.sleep(60)

    async with running(work, look_up) as kernel:
        assert isinstance(await finish(kernel), Committed)
    assert seen == ["late" if stalled_run == 1 else "in time"] * 2


@pytest.mark.parametrize("within", LIMITS)
@pytest.mark.parametrize("in_a_tool", [False, True])
async def test_a_timeout_around_a_wait_fires(within, in_a_tool, begin):
    @tool(effect="none")
    async def ask(turn: Turn):
        return await turn.wait("never")

    @handler
    async def work(turn: Turn):
        begin(turn)
        with suppress(TimeoutError):
            await within(2, turn.call("ask") if in_a_tool else turn.wait("never"))
        return turn.now()

    store = new_store()
    async with running(work, ask, store=store) as kernel:
        assert isinstance(await resume(kernel), Waiting)
        assert (await finish(kernel)).result == pytest.approx(2, abs=0.6)
    assert not await store.ledger.scan("state/")


DEADLINES = {
    "its own": lambda turn: turn.wait("answer", timeout=60),
    "asyncio's": lambda turn: with_timeout(60, turn.wait("answer")),
    "a sleep": lambda turn: by_wait([turn.wait("answer"), turn.sleep(60)]),
}


@pytest.mark.parametrize("deadline", DEADLINES)
@pytest.mark.parametrize(("answered_after", "result"), [(30, "yes"), (90, None)])
async def test_a_deadline_holds_though_no_worker_ran_when_it_passed(deadline, answered_after, result):
    @handler
    async def work(turn: Turn):
        with suppress(TimeoutError):
            return await DEADLINES[deadline](turn)

    store = new_store()
    async with running(work, store=store) as kernel:
        await resume(kernel)
    async with running(store=store, role="client") as client:
        await anyio.sleep(answered_after)
        await client.put("answer", "yes")
        await anyio.sleep(100)
    async with running(work, store=store) as kernel:
        await anyio.sleep(1)
        if deadline == "a sleep":  # the loser was left waiting
            await kernel.put("answer", "later")
        assert (await finish(kernel)).result == result


async def test_a_timeout_around_an_effect_outlasts_a_crash_and_starts_again_with_a_retry():
    tries = []

    @tool(effect="idempotent")
    async def upload():
        tries.append(anyio.current_time())
        await anyio.sleep(3)

    @handler
    async def work(turn: Turn):
        await with_timeout(4, turn.call("upload"))

    await run_until_crash(work, upload, store=(store := new_store()))
    async with running(work, upload, store=store) as kernel:
        await anyio.sleep(20)
        assert [turn.status for turn in await kernel.history("s")] == ["committed"]
    assert len(tries) == 2


async def test_a_limit_on_time_awake_ignores_the_time_parked(begin):
    @tool(effect="none", timeout=1)
    async def ask(turn: Turn):
        return await turn.wait("answer")

    @handler
    async def work(turn: Turn):
        begin(turn)
        with turn.awake_time():
            return await with_timeout(1, turn.call("ask"))

    async with running(work, ask) as kernel:
        await resume(kernel)
        await anyio.sleep(3)
        await kernel.put("answer", "yes")
        assert (await finish(kernel)).result == "yes"


POLLS = {
    "get": lambda turn, kernel: turn.state.get("ready/k"),
    "scan": lambda turn, kernel: turn.state.scan("ready"),
    "a tool": lambda turn, kernel: turn.call("is_ready"),
    "outside the journal": lambda turn, kernel: kernel.get("ready/k"),
}


@pytest.mark.parametrize("poll", POLLS)
@pytest.mark.parametrize("consumes", [False, True])
async def test_a_poll_ends_and_skips_no_later_sleep(poll, consumes, begin):
    acted = []

    @tool(effect="none")
    async def is_ready(turn: Turn):
        return await turn.state.get("ready/k")

    @tool
    async def act(what: str):
        acted.append((what, anyio.current_time()))

    @handler
    async def work(turn: Turn):
        begin(turn)
        while not await POLLS[poll](turn, kernel):
            if poll != "outside the journal":
                await turn.call("act", {"what": "remind"})
            await turn.sleep(0.2)
        if consumes:
            turn.state.delete("ready/k")
        await turn.sleep(1000)
        await turn.call("act", {"what": "ship"})

    async with running(work, is_ready, act) as kernel:
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(1)
        await kernel.put("ready/k", True)
        assert isinstance(await finish(kernel), Committed)
        assert await kernel.get("ready/k", False) != consumes
    assert acted[-1] == ("ship", pytest.approx(1001, abs=1.5))


async def test_a_turn_born_on_this_code_takes_its_latest_version_after_a_wait_that_a_read_chose(begin):
    @tool
    async def ask(): ...

    @handler
    async def work(turn: Turn):
        begin(turn)
        if not await turn.state.get("paid"):
            await turn.call("ask")
            await turn.wait("paid")
        turn.state.delete("paid")
        return turn.version("screening")

    async with running(work, ask) as kernel:
        await resume(kernel)
        await kernel.put("paid", True)
        assert ((await finish(kernel)).result, await kernel.scan()) == (1, {})


@pytest.mark.parametrize("writes", [False, True])
async def test_a_read_before_a_wait_stands_unless_the_turn_would_lose_an_update(writes, begin):
    @handler
    async def work(turn: Turn):
        begin(turn)
        before = await turn.state.get("n")
        await turn.wait("go")
        if writes:
            turn.state.put("n", before + 1)
        return before, await turn.state.get("n")

    async with running(work) as kernel:
        await kernel.put("n", 1)
        await resume(kernel)
        await kernel.put("n", 10)
        await kernel.put("go", True)
        assert (await finish(kernel)).result == ([10, 11] if writes else [1, 10])


@pytest.mark.parametrize("ends_by", ["its own timeout", "asyncio's"])
async def test_a_tool_that_goes_on_after_an_error_in_its_pause_acts_once(ends_by):
    acted = []

    @tool
    async def book(turn: Turn):
        with suppress(TimeoutError):
            async with asyncio.timeout(None if ends_by == "its own timeout" else 0.2), turn.pause({}):
                await turn.wait("answer", timeout=0.2 if ends_by == "its own timeout" else None)
        acted.append(1)
        await anyio.sleep(5)

    @handler
    async def work(turn: Turn):
        await turn.call("book")

    await run_until_crash(work, book, store=(store := new_store()))
    async with running(work, book, store=store) as kernel:
        assert "outcome unknown" in (await finish(kernel)).error
    assert acted == [1]


SETS = """
import asyncio, dataclasses, sys
import msgspec, pydantic
from quiesce import Kernel, Turn, handler, tool

class Model(pydantic.BaseModel):
    tags: set[str] = pydantic.Field(serialization_alias="Tags")

class Struct(msgspec.Struct, rename="camel"):
    my_tags: frozenset[str]

@dataclasses.dataclass
class Plain:
    tags: dict[int, set[str]]

@tool
async def tag(value):
    print("ran")

@handler(name="work")
async def work(turn: Turn):
    tags = set("abcdefghijkl")
    turn.undo("tag", {"value": tags})
    for value in (tags, [Model(tags=tags)], Struct(frozenset(tags)), Plain({1: tags})):
        await turn.call("tag", {"value": value})
        await turn.send("tagged", value)
    await turn.wait("go")

async def main():
    async with Kernel({"url": "sqlite:///state.db"}, plugins=[sys.modules[__name__]]) as kernel:
        if sys.argv[1:]:
            await kernel.put("go", 1)
        print(type(await kernel.run("work", session="s", id="m")).__name__)

asyncio.run(main())
"""


def test_a_set_makes_the_same_call_in_another_process(tmp_path):
    (tmp_path / "sets.py").write_text(SETS)

    def run(seed, *args):
        env = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "sets.py", *args], cwd=tmp_path, env=env, text=True).split()

    assert (run("1"), run("2", "go")) == ([*["ran"] * 4, "Waiting"], ["Committed"])


@pytest.mark.parametrize("gate", [asyncio.Semaphore, asyncio.Lock, lambda: anyio.Semaphore(1)])
@pytest.mark.parametrize("busy_for", [10, 100])
async def test_a_task_behind_a_lock_that_others_hold_keeps_its_turn_awake(gate, busy_for):
    shared = gate()

    @handler
    async def answer(turn: Turn):
        turn.state.put("k", 1)

    @handler(deadline=60)
    async def work(turn: Turn):
        async def ask():
            async with shared:
                await turn.send("go", handler="test.answer")

        await asyncio.gather(turn.wait("k"), ask())

    async def keep_busy():
        async with shared:
            await anyio.sleep(busy_for)

    async with running(work, answer) as kernel:
        _, ending = await asyncio.gather(keep_busy(), finish(kernel) if busy_for > 60 else resume(kernel))
    assert isinstance(ending, Committed)


async def test_each_attempt_has_a_context_of_its_own():
    user, seen = contextvars.ContextVar("user", default=None), []

    @handler(retries=1)
    async def work(turn: Turn):
        seen.append(user.get())
        user.set(turn.id)
        assert len(seen) > 1

    async with running(work) as kernel:
        for _ in range(2):
            await kernel.send("test.work", session="s")
        await kernel.idle()
    assert seen == [None] * 3


async def test_code_that_spins_still_gets_its_outcomes():
    @handler
    async def work(turn: Turn):
        call = asyncio.create_task(turn.state.get("k", 7))
        while not call.done():
            await asyncio.sleep(0)
        return call.result()

    async with running(work) as kernel:
        assert (await finish(kernel)).result == 7


async def deploy(old, new, *members):
    store = new_store()
    async with running(handler(name="test.work")(old), look_up, *members, store=store) as kernel:
        assert isinstance(await resume(kernel), Waiting)
    async with running(handler(name="test.work")(new), look_up, *members, store=store) as kernel:
        await kernel.put("go", 1)
        await resume(kernel)
        await kernel.put("again", 1)
        return await finish(kernel)


def racing(*extra_steps):
    async def work(turn: Turn):
        async def quote(seconds, steps):
            for step in steps:
                await turn.call("look_up", {"seconds": step})
            return await turn.call("look_up", {"seconds": seconds})

        winner = await by_wait([quote(1, ()), quote(0.1, extra_steps)])
        await turn.wait("go")
        await turn.wait("again")
        return winner

    return work


@pytest.mark.parametrize(("old", "new"), [((), (5,)), ((0.2,), ()), ((0.2,), (5, 6))])
async def test_a_deploy_that_adds_or_removes_a_call_keeps_the_winner(old, new):
    assert (await deploy(racing(*old), racing(*new))).result == 0.1


async def test_a_rerun_that_cannot_keep_the_order_diverges_and_names_the_line():
    def version(fast_waits_for_slow):
        async def work(turn: Turn):
            slow_ended = asyncio.Event()

            async def slow():
                await turn.call("look_up", {"seconds": 1})
                slow_ended.set()

            async def fast():
                if fast_waits_for_slow:
                    await slow_ended.wait()
                await turn.call("look_up", {"seconds": 0.1})

            await asyncio.gather(slow(), fast())
            await turn.wait("go")

        return work

    ending = await deploy(version(False), version(True))
    assert isinstance(ending, Failed) and "in the other order" in ending.error and "test_replay.py:" in ending.error


@pytest.mark.parametrize("by", ["reads", "calls"])
async def test_a_rerun_with_a_new_value_may_ask_in_another_order(by):
    mailed = []

    @tool
    async def mail(number: int):
        mailed.append(number)
        await anyio.sleep(1)

    @handler
    async def work(turn: Turn):
        def look(number):
            return (
                turn.state.get(f"rows/{number}") if by == "reads" else turn.call("look_up", {"seconds": number / 100})
            )

        listed = await turn.state.get("listed")
        await asyncio.gather(*map(look, listed))
        await turn.call("mail", {"number": 1})
        await asyncio.gather(*map(look, [3, 4, 5]))
        await turn.call("mail", {"number": 2})
        turn.state.put("listed", [*listed, 9])

    async with running(work, mail, look_up) as kernel:
        await kernel.put("listed", [1, 2])
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(1.5)
        await kernel.put("listed", [1, 2, 5])
        assert isinstance(await finish(kernel), Committed)
        assert (await kernel.get("listed"), mailed) == ([1, 2, 5, 9], [1, 2])


@pytest.mark.parametrize(("old", "new", "ends_at"), [(100, 150, 100), (100, 10, 10), (100, 1000, 1000)])
async def test_a_sleep_whose_length_has_changed(old, new, ends_at):
    def sleeping(seconds):
        async def work(turn: Turn):
            await asyncio.gather(turn.sleep(seconds), turn.wait("go"))
            return turn.now()

        return work

    assert (await deploy(sleeping(old), sleeping(new))).result == pytest.approx(ends_at, abs=1)


# Long turns


@dataclasses.dataclass
class Long:
    runs: Counter = dataclasses.field(default_factory=Counter)

    def members(self, steps, wait, version=1):
        @tool
        async def act(turn: Turn, step: int):
            self.runs["act"] += 1
            turn.state.put(f"done/{step}", True)

        @handler
        async def work(turn: Turn):
            for step in range(steps):
                self.runs["steps"] += 1
                await turn.call("act", {"step": step})
                turn.log("note", step)
                await wait(turn, step)
            return version

        return act, work


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("kind", ["sleeps", "keys"])
async def test_a_turn_with_a_wait_after_each_step_runs_each_about_once(kind, workers):
    turn, store = Long(), new_store()
    members = turn.members(400, lambda turn, step: turn.sleep(0.9) if kind == "sleeps" else turn.wait(f"go/{step}"))
    other = running(*members, store=store, role="worker" if workers == 2 else "client")
    async with running(*members, store=store) as kernel, other as other:
        for step in range(400 if kind == "keys" else 0):
            assert (await resume(kernel)).keys == [f"go/{step}"]
            await (kernel if step % 2 else other).put(f"go/{step}", 1)
        assert isinstance(await finish(kernel), Committed)
        assert [entry.data for entry in (await kernel.history("s"))[0].log] == [*range(400)]
    assert turn.runs["act"] == 400 and turn.runs["steps"] < 700


@pytest.mark.parametrize("then", ["reload", "cancel", "delete", "time passes", "stop"])
async def test_a_turn_that_is_kept_is_let_go(then):
    turn, store = Long(), new_store()

    def members(version):
        return turn.members(40, lambda turn, step: turn.wait("go") if step == 39 else asyncio.sleep(0), version)

    async with running(*members(1), store=store) as kernel:
        before = len(asyncio.all_tasks())
        await resume(kernel)
        await kernel.idle()
        assert len(asyncio.all_tasks()) == before + 1
        if then == "reload":
            await kernel.reload("test")
        elif then == "cancel":
            await kernel.cancel("s")
        elif then == "delete":
            await admin.delete_session(kernel, "s")
        if then != "stop":
            await anyio.sleep(10 if then in ("time passes", "delete") else 1)
            assert len(asyncio.all_tasks()) == before
    async with running(*members(2), store=store) as kernel:
        await kernel.put("go", 1)
        await kernel.idle()
        expected = {"cancel": [None], "delete": []}.get(then, [2])
        assert [each.result for each in await kernel.history("s")] == expected
    assert turn.runs["act"] == 40
