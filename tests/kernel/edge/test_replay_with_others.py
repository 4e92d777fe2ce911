"""Reruns of code that meets other features: shared locks, deploys, approvals, limits, retries and other writers."""

import asyncio
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress

import anyio
import pytest

from quiesce import CallError, Committed, Failed, Kernel, LedgerError, Permanent, Turn, admin, handler, tool
from quiesce.chat import Desk
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, run_until_crash, running
from tests.support import plugin


async def finish(kernel, session="s", data=None):
    return await kernel.run("test.work", data, session=session, id=f"m{session}".removesuffix("s"), through_waits=True)


def result_of(ending):
    assert isinstance(ending, Committed), ending
    return ending.result


@pytest.fixture(params=["run again", "kept"])
def begin(request):
    return lambda turn: [turn.now() for _ in range(200 if request.param == "kept" else 0)]


@tool(effect="none")
async def look_up(seconds: float):
    await anyio.sleep(seconds)
    return seconds


@tool
async def mail(text: str = ""):
    return text


async def test_a_poll_whose_wait_is_cut_short_by_a_timeout_sees_the_key(begin):
    @handler
    async def work(turn, event):
        begin(turn)
        for _ in range(20):
            if await turn.state.get("done"):
                return "seen"
            with suppress(TimeoutError):
                await asyncio.wait_for(turn.wait("nudge"), 5)
        return "never seen"

    async with running(work) as kernel:
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(12)
        await kernel.put("done", True)
        assert result_of(await finish(kernel)) == "seen"


async def test_the_time_read_in_a_finally_block_is_not_that_of_the_park(begin):
    @contextmanager
    def timed(turn, took):
        began = turn.now()
        try:
            yield
        finally:
            took.append(turn.now() - began)

    @handler
    async def work(turn, event):
        begin(turn)
        took = []
        with timed(turn, took):
            await turn.sleep(10)
        return round(took[0])

    async with running(work) as kernel:
        assert result_of(await finish(kernel)) == 10


@pytest.mark.parametrize("turns", [2, 6])
async def test_turns_that_share_a_semaphore_around_their_calls_resume(turns):
    gate = asyncio.Semaphore(3)

    @handler
    async def work(turn, event):
        async def one(seconds):
            async with gate:
                return await turn.call("look_up", {"seconds": seconds})

        found = await asyncio.gather(one(0.3), one(0.2), one(0.1))
        await turn.wait("go")
        return found

    async with running(work, look_up) as kernel:
        for at in range(turns):
            await kernel.run("test.work", session=f"t{at}", id=f"mt{at}")
        await gate.acquire()  # some other turn has one permit for a while
        await kernel.put("go", True)
        await anyio.sleep(100)
        gate.release()
        endings = [await finish(kernel, f"t{at}") for at in range(turns)]
        assert [result_of(each) for each in endings] == [[0.3, 0.2, 0.1]] * turns


@pytest.mark.parametrize("reads_first", [False, True])
async def test_a_write_of_what_a_wait_gave_loses_no_update(reads_first):
    @handler
    async def work(turn, event):
        count = await turn.state.get("count") if reads_first else None
        count = count or await turn.wait("count")
        await turn.sleep(10)
        turn.state.put("count", count + 1)

    async with running(work) as kernel:
        await kernel.run("test.work", session="s", id="m")
        await kernel.put("count", 1)
        await anyio.sleep(5)
        await kernel.put("count", 100)
        await finish(kernel)
        assert await kernel.get("count") >= 100


async def test_a_read_in_another_task_does_not_hide_a_lost_update(begin):
    @handler
    async def work(turn, event):
        begin(turn)

        async def count():
            before = await turn.state.get("count", 0)
            await turn.sleep(10)
            turn.state.put("count", before + 1)

        async def report():
            await turn.sleep(7)
            turn.log("count", await turn.state.get("count"))

        await asyncio.gather(count(), report())

    async with running(work) as kernel:
        await kernel.run("test.work", session="s", id="m")
        await anyio.sleep(5)
        await kernel.put("count", 100)
        await finish(kernel)
        assert await kernel.get("count") == 101


async def test_a_timeout_around_a_wait_keeps_its_deadline_if_the_turn_was_awake_at_the_crash():
    @handler
    async def work(turn, event):
        with suppress(TimeoutError):
            async with asyncio.timeout(100):
                await asyncio.gather(turn.wait("answer"), turn.call("look_up", {"seconds": 5}))
                return "in time"
        return "too late"

    store = new_store()
    await run_until_crash(work, look_up, store=store)
    await anyio.sleep(500)
    async with running(work, look_up, store=store) as kernel:
        await kernel.put("answer", 1)
        assert result_of(await finish(kernel)) == "too late"


@pytest.mark.parametrize("fired", [False, True])
@pytest.mark.parametrize("change", ["moved to a helper", "an earlier time-out is added"])
async def test_a_deploy_keeps_a_timeout(change, fired):
    async def helper(turn):
        async with asyncio.timeout(100):
            return await turn.wait("answer")

    def code(change):
        @handler
        async def work(turn, event):
            if change == "an earlier time-out is added":
                async with asyncio.timeout(30):
                    await turn.call("look_up", {"seconds": 0})
            else:
                await turn.call("look_up", {"seconds": 0})
            try:
                if change == "moved to a helper":
                    answer = await helper(turn)
                else:
                    async with asyncio.timeout(100):
                        answer = await turn.wait("answer")
            except TimeoutError:
                answer = "too late"
            await turn.wait("go")
            return answer

        return work

    store = new_store()
    async with running(code(None), look_up, store=store) as kernel:
        await kernel.run("test.work", session="s", id="m")
        await anyio.sleep(200 if fired else 1)
    await anyio.sleep(500)
    async with running(code(change), look_up, store=store) as kernel:
        await kernel.put("answer", "yes")
        await kernel.put("go", 1)
        assert result_of(await finish(kernel)) == "too late"


async def test_tasks_in_cancel_scopes_are_cancelled_in_the_same_order():
    seen = set()
    litter = []

    @handler
    async def work(turn, event):
        stopped = []

        async def one(name):
            litter.append([anyio.CancelScope() for _ in range(len(litter) % 5)])
            try:
                with anyio.move_on_after(60):
                    await anyio.Event().wait()
            finally:
                stopped.append(name)

        async with anyio.create_task_group() as group:
            for name in "abcdef":
                group.start_soon(one, name)
            await turn.call("look_up", {"seconds": 1})
            group.cancel_scope.cancel()
        seen.add("".join(stopped))
        await turn.call("mail", {"text": "".join(stopped)})
        for _ in range(3):
            await turn.sleep(10)

    async with running(work, look_up, mail) as kernel:
        result_of(await finish(kernel))
    assert len(seen) == 1


async def test_a_timer_that_a_callback_sets_keeps_its_race():
    @handler
    async def work(turn, event):
        loop = asyncio.get_running_loop()
        fast = asyncio.create_task(turn.call("look_up", {"seconds": 1}))
        slow = asyncio.create_task(turn.call("look_up", {"seconds": 9}))
        fast.add_done_callback(lambda _: loop.call_later(2, slow.cancel))  # a grace period
        await asyncio.wait([fast, slow])
        await turn.call("mail", {"text": str(slow.cancelled())})
        await turn.sleep(10)
        return slow.cancelled()

    async with running(work, look_up, mail) as kernel:
        assert result_of(await finish(kernel)) is True


async def test_a_task_that_sleeps_for_ever_lets_its_turn_park():
    @handler
    async def work(turn, event):
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            await turn.wait("go")
            group.cancel_scope.cancel()

    async with running(work) as kernel:
        with anyio.fail_after(60):
            await kernel.run("test.work", session="s", id="m")


async def test_an_async_generator_that_calls_as_it_closes(begin):
    acts = []

    @tool
    async def act(what: str):
        acts.append(what)

    async def pages(turn):
        try:
            for at in range(5):
                yield await turn.call("look_up", {"seconds": at})
        finally:
            await turn.call("act", {"what": "close"})

    @handler
    async def work(turn, event):
        begin(turn)
        async with aclosing(pages(turn)) as each:
            async for page in each:
                await turn.sleep(3)
                if page == 2:
                    break
        await turn.call("act", {"what": "after"})
        await turn.sleep(3)

    async with running(work, act, look_up) as kernel:
        result_of(await finish(kernel))
    assert acts == ["close", "after"]


@asynccontextmanager
async def with_plugins(*members, **config):
    with anyio.fail_after(2000):
        async with Kernel(config, plugins=[plugin(*members)], driver=new_store(), clock=anyio.current_time) as kernel:
            yield kernel


async def test_a_turn_does_not_pay_from_a_balance_that_changed_during_an_approval(begin):
    paid = []

    @tool
    async def pay():
        paid.append(50)

    @handler
    async def work(turn, event):
        begin(turn)
        balance = await turn.state.get("balance")
        if balance >= 50:
            await turn.call("pay")
            turn.state.put("balance", balance - 50)

    async with with_plugins(work, pay, permissions={"ask": ["pay"]}) as kernel:
        await kernel.put("balance", 50)
        await kernel.run("test.work", session="s", id="m")
        await kernel.put("balance", 0)
        [question] = await Desk(kernel).pending("s")
        await Desk(kernel).answer(question.id, True, by="test")
        await finish(kernel)
    assert not paid


@pytest.mark.parametrize("how", ["get", "scan", "tool"])
async def test_a_second_look_does_not_hide_a_lost_update(how):
    @tool(effect="none")
    async def peek(turn: Turn):
        return await turn.state.get("c/k")

    async def look(turn):
        if how == "scan":
            return (await turn.state.scan("c"))["c/k"]
        return await (turn.call("peek") if how == "tool" else turn.state.get("c/k"))

    @handler
    async def work(turn, event):
        before = await look(turn)
        await turn.sleep(5)
        turn.log("now", await look(turn))
        turn.state.put("c/k", before + 1)

    async with running(work, peek) as kernel:
        await kernel.put("c/k", 0)
        await kernel.run("test.work", session="s", id="m")
        await kernel.put("c/k", 100)
        await finish(kernel)
        assert await kernel.get("c/k") >= 100


async def test_an_idle_ticker_may_make_an_effect():
    @handler
    async def work(turn, event):
        async def tick():
            while True:
                await asyncio.sleep(1)
                await turn.call("mail", {"text": "tick"})

        ticker = asyncio.create_task(tick(), name="idle")
        try:
            await turn.call("look_up", {"seconds": 2.5})
            await turn.sleep(10)
            await turn.call("mail")
        finally:
            ticker.cancel()

    async with running(work, mail, look_up) as kernel:
        result_of(await finish(kernel))


async def test_a_retry_gets_a_new_timeout_though_the_block_had_slept():
    takes = [100, 0]

    @tool(effect="none")
    async def api():
        await anyio.sleep(takes.pop(0))

    @handler
    async def work(turn, event):
        async with asyncio.timeout(5):
            await turn.sleep(1)
            await turn.call("api")

    async with running(work, api) as kernel:
        result_of(await finish(kernel))


async def test_again_revives_a_turn_that_cleaned_up_after_its_timeout():
    takes = [100]

    @tool(effect="idempotent")
    async def api():
        await anyio.sleep(takes[0])

    @handler
    async def work(turn, event):
        try:
            async with asyncio.timeout(5):
                await turn.call("api")
        finally:
            await turn.call("mail", {"text": "release"})

    async with running(work, api, mail) as kernel:
        assert isinstance(await finish(kernel), Failed)
        takes[0] = 0
        [letter] = await admin.dead_letters(kernel)
        await admin.retry_dead_letter(kernel, letter.id, again=True)
        await anyio.sleep(100)
        assert (await kernel.history("s"))[-1].status == "committed"


async def test_time_spent_waiting_awake_does_not_count_to_the_deadline():
    @tool
    async def slow():
        await anyio.sleep(5)

    @handler
    async def work(turn, event):
        async def tick():
            while True:
                await asyncio.sleep(0.5)

        ticker = asyncio.create_task(tick())
        try:
            await turn.sleep(27)
            await turn.call("slow")
        finally:
            ticker.cancel()

    async with running(work, slow, deadline=30) as kernel:
        result_of(await finish(kernel))


async def test_an_approval_that_timed_out_is_withdrawn():
    @handler
    async def work(turn, event):
        with suppress(TimeoutError):
            await asyncio.wait_for(turn.call("mail"), 10)
        await turn.wait("go")

    async with with_plugins(work, mail, permissions={"ask": ["mail"]}) as kernel:
        await kernel.run("test.work", session="s", id="m")
        await anyio.sleep(15)
        assert not await Desk(kernel).pending("s")


async def test_a_limited_turn_whose_calls_carry_a_busy_counter_commits():
    @tool(effect="none")
    async def think(count: int, step: int):
        await anyio.sleep(0.1)

    @handler
    async def work(turn, event):
        count = await turn.state.get("count", 0)
        for step in range(4):
            await turn.call("think", {"count": count, "step": step})

    @handler
    async def bump(turn, event):
        turn.state.add("count")

    async with with_plugins(work, think, bump, limits=[{"tool": "think", "rate": 2, "per": 1}]) as kernel:
        await kernel.send("test.work", session="s", id="m")
        for _ in range(300):
            await kernel.send("test.bump")
            await anyio.sleep(0.2)
        assert await kernel.history("s")


async def test_a_tool_that_is_entered_again_gives_its_io_time():
    @tool(effect="none")
    async def job(turn: Turn):
        ready_at = anyio.current_time() + 0.75  # stands for a subprocess that it has just started
        for _ in range(10):
            if anyio.current_time() >= ready_at:
                return await turn.wait("go")
            await asyncio.sleep(0.1)
        raise CallError("it did not end in time")

    @handler
    async def work(turn, event):
        await turn.call("job")

    async with running(work, job) as kernel:
        await kernel.run("test.work", session="s", id="m")
        await kernel.put("go", 1)
        result_of(await finish(kernel))


@pytest.mark.parametrize("stopped_by", ["a park", "a drain", "a conflict"])
async def test_an_undo_in_an_except_block_is_not_registered_by(stopped_by):
    undone = []

    @tool
    async def apologise():
        undone.append(1)

    @handler
    async def work(turn, event):
        try:
            await turn.state.get("k")
            await turn.call("look_up", {"seconds": 2})
            await turn.call("mail")
            if stopped_by == "a park":
                await turn.sleep(5)
        except BaseException:
            turn.undo("apologise")
            raise
        raise Permanent("later")

    store = new_store()
    async with running(work, apologise, look_up, mail, store=store, drain=0) as kernel:
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(1)
        if stopped_by == "a conflict":
            await kernel.put("k", 1)
        if stopped_by != "a drain":
            await finish(kernel)
    async with running(work, apologise, look_up, mail, store=store) as kernel:
        await finish(kernel)
    assert not undone


@pytest.mark.parametrize("change", ["moved to a helper", "the first is removed"])
async def test_a_deploy_does_not_give_a_timeout_the_end_of_one_that_was_met(change):
    async def helper(turn, key):
        async with asyncio.timeout(100):
            await turn.wait(key)

    def code(change):
        @handler
        async def work(turn, event):
            for key in "ab":
                if change == "the first is removed" and key == "a":
                    await turn.wait(key)
                elif change == "moved to a helper":
                    await helper(turn, key)
                else:
                    async with asyncio.timeout(100):
                        await turn.wait(key)
                if key == "a":
                    await turn.sleep(500)

        return work

    store = new_store()
    async with running(code(None), store=store) as kernel:
        await kernel.run("test.work", session="s", id="m")
        await kernel.put("a", 1)
        await anyio.sleep(5)
    async with running(code(change), store=store) as kernel:
        await anyio.sleep(510)  # 15 s into the wait for "b"
        await kernel.put("b", 1)
        result_of(await finish(kernel))


@pytest.mark.parametrize("effect", ["none", "idempotent", "once"])
async def test_a_keyed_call_on_what_was_read_loses_no_update(effect):
    @tool(effect=effect)
    async def extend(notes: list[str]):
        return [*notes, "mine"]

    @handler
    async def work(turn, event):
        notes = await turn.call("extend", {"notes": await turn.state.get("notes", [])}, key="extend")
        await turn.wait("go")
        turn.state.put("notes", notes)

    async with running(work, extend) as kernel:
        await kernel.run("test.work", session="s", id="m")
        await kernel.put("notes", ["theirs"])
        await kernel.put("go", True)
        await finish(kernel)
        assert "theirs" in await kernel.get("notes")


async def test_a_signal_that_is_sent_twice_does_not_fail_the_turn_that_clears_it():
    @handler
    async def work(turn, event):
        shipped = await turn.wait("shipped")
        await turn.call("mail", {"text": str(shipped)})
        await turn.sleep(10)
        turn.state.delete("shipped")

    async with running(work, mail) as kernel:
        await kernel.put("shipped", {"at": 1})
        await kernel.run("test.work", session="s", id="m")
        await kernel.put("shipped", {"at": 2})
        result_of(await finish(kernel))
        assert await kernel.get("shipped") == {"at": 2}


@pytest.mark.parametrize("gate", ["semaphore", "queue"])
async def test_reruns_that_share_a_pool_do_not_hold_each_other_up(gate):
    semaphore = asyncio.Semaphore(3)
    pool = asyncio.Queue()
    for each in range(3):
        pool.put_nowait(each)

    @asynccontextmanager
    async def from_the_pool():
        connection = await pool.get()
        try:
            yield
        finally:
            pool.put_nowait(connection)

    @handler
    async def work(turn, event):
        async def one(seconds):
            await turn.call("look_up", {"seconds": 0.001 / seconds})
            async with semaphore if gate == "semaphore" else from_the_pool():
                return await turn.call("look_up", {"seconds": seconds})

        await asyncio.gather(one(0.3), one(0.2), one(0.1))
        await turn.wait("go")

    async with running(work, look_up) as kernel:
        for at in range(10):
            await kernel.run("test.work", session=f"t{at}", id=f"mt{at}")
        began = anyio.current_time()
        await kernel.put("go", True)
        endings = [type(await finish(kernel, f"t{at}")).__name__ for at in range(10)]
        assert (endings.count("Failed"), round(anyio.current_time() - began)) < (0, 60)


async def test_a_reload_reaches_a_turn_that_is_parked(begin):
    def code(answer):
        @handler
        async def work(turn, event):
            begin(turn)
            async with asyncio.timeout(100):
                await asyncio.gather(turn.call("mail"), turn.wait("go"))
            return answer

        return work

    async with running(code("old"), mail) as kernel:
        await kernel.run("test.work", session="s", id="m")
        await kernel.unload("test")
        await kernel.load(plugin(code("new"), mail))
        await kernel.put("go", 1)
        assert result_of(await finish(kernel)) == "new"


@pytest.mark.parametrize("then", ["put", "delete"])
@pytest.mark.parametrize("look", ["get", "tool"])
async def test_a_poll_that_goes_on_to_write_its_key_repeats_its_reminders(look, then, begin):
    reminded = []

    @tool(effect="none")
    async def peek(turn: Turn):
        return await turn.state.get("status")

    @tool
    async def remind(status: str):
        reminded.append(status)

    @handler
    async def work(turn, event):
        begin(turn)
        while (status := await (turn.call("peek") if look == "tool" else turn.state.get("status"))) != "paid":
            await turn.call("remind", {"status": status})
            await turn.sleep(2)
        turn.state.put("status", "shipped") if then == "put" else turn.state.delete("status")
        await turn.sleep(2)
        return turn.now()

    async with running(work, peek, remind) as kernel:
        await kernel.put("status", "open")
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(3.5)
        await kernel.put("status", "paid")
        assert result_of(await finish(kernel)) >= 6
        assert (reminded, await kernel.get("status")) == (["open"] * 2, "shipped" if then == "put" else None)


async def test_a_turn_that_is_stopped_inside_a_wait_still_gets_the_result_of_its_effect(monkeypatch):
    charges = []

    @tool
    async def charge():
        await anyio.sleep(1)
        charges.append(1)

    @handler
    async def work(turn, event):
        async def wait_soon():
            await turn.call("look_up", {"seconds": 0.5})
            return await turn.wait("answer")

        return await asyncio.gather(turn.call("charge"), wait_soon())

    store = new_store()
    real_get = store.ledger.get

    async def fail_once(key):
        if "answer" in key:
            monkeypatch.undo()
            raise LedgerError("the link broke")
        return await real_get(key)

    async with running(work, charge, look_up, store=store) as kernel:
        await kernel.put("answer", 42)
        monkeypatch.setattr(store.ledger, "get", fail_once)
        with anyio.fail_after(30):
            assert result_of(await finish(kernel)) == [None, 42]
    assert charges == [1]


async def test_a_tool_that_reads_a_key_before_an_effect_and_then_writes_it_takes_the_new_value():
    runs = []
    charges = []

    @tool
    async def charge(kernel: Kernel):
        charges.append(1)
        await kernel.put("n", 10)

    @tool(effect="none")
    async def count(turn: Turn):
        runs.append(1)
        if len(runs) > 5:
            raise Permanent("it keeps losing")
        seen = await turn.state.get("n", 0)
        await turn.call("charge")
        turn.state.put("n", seen + 1)

    @handler
    async def work(turn, event):
        await turn.call("count")

    async with running(work, count, charge) as kernel:
        result_of(await finish(kernel))
        assert await kernel.get("n") == 11
    assert charges == [1]
