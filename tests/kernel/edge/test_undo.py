import anyio
import pytest

from quiesce import CallError, Permanent, Turn, admin, handler, tool
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import logged, new_store, run_until_crash, running, saving


@pytest.fixture
def done():
    return []


@pytest.fixture
def act(done):
    @tool
    async def act(what: str, turn: Turn, seconds: float = 0) -> None:
        done.append(what)
        turn.state.add(what)
        await anyio.sleep(seconds)
        if what == "broken":
            raise CallError("it is broken")

    return act


async def step(turn, what):
    await turn.call("act", {"what": what})
    turn.undo("act", {"what": f"un{what}"})


@handler(retries=1)
async def work(turn: Turn):
    turn.log("note", "began")
    await step(turn, "book")
    await step(turn, "pay")
    if await turn.wait("verdict") == "fail":
        raise ValueError("no stock")


async def finish(kernel):
    return await kernel.run("test.work", session="s", id="m", through_waits=True)


@pytest.mark.parametrize("how", ["commit", "fail", "cancel"])
async def test_undo_calls_run_in_reverse_before_the_turn_ends_and_never_for_a_park(act, done, how):
    async with running(work, act) as kernel:
        await kernel.run("test.work", session="s", id="m")
        await anyio.sleep(100)
        assert done == ["book", "pay"]
        await (kernel.cancel("s") if how == "cancel" else kernel.put("verdict", how))
        ending = await finish(kernel)
        assert done[2:] == ([] if how == "commit" else ["unpay", "unbook"]) and anyio.current_time() < 102
        [record] = await kernel.history("s")
        assert logged(record) == ["began"]
        if how != "commit":
            assert ending.cancelled == (how == "cancel") and await kernel.get("unpay") == 1
            assert len(await admin.dead_letters(kernel)) == (how == "fail") == ("no stock" in ending.error)


@pytest.mark.parametrize("side", ["crash before", "crash after"])
@pytest.mark.parametrize("commit", range(13))
async def test_each_undo_call_runs_once_wherever_the_worker_dies(act, done, commit, side):
    store, commits = new_store(), iter(range(100))
    async with running(store=store, role="client") as client:
        await client.put("verdict", "fail")
    await run_until_crash(work, act, store=store, arm=(side, lambda b: saving("")(b) and next(commits) == commit))
    async with running(work, act, store=store) as kernel:
        await finish(kernel)
        unknown = [each.event.data for each in await admin.dead_letters(kernel) if "unknown" in each.error]
    assert len(set(done)) == len(done) and done == [each for each in ("book", "pay", "unpay", "unbook") if each in done]
    assert unknown or done == ["book", "pay", "unpay", "unbook"]
    assert len(unknown) < 2 and (unknown == [None] or len(done) >= 3)


async def test_a_cancel_undoes_a_step_whose_worker_died_before_it_was_registered(act, done):
    @handler
    async def work(turn: Turn):
        await step(turn, "book")
        await anyio.sleep(100)

    await run_until_crash(work, act, store=(store := new_store()))
    async with running(work, act, store=store) as kernel:
        await kernel.cancel("s")
        assert (await finish(kernel)).cancelled and done == ["book", "unbook"]


async def test_an_undo_that_fails_is_a_dead_letter_of_its_own_and_stops_no_other(act, done):
    @handler
    async def work(turn: Turn):
        await step(turn, "book")
        turn.undo("act", {"what": "broken"})
        raise Permanent("no stock")

    async with running(work, act) as kernel:
        assert (await finish(kernel)).error == "no stock" and done == ["book", "broken", "unbook"]
        assert {each.error for each in await admin.dead_letters(kernel)} == {"it is broken", "no stock"}


async def test_children_stop_and_undo_first_and_the_next_turn_waits(act, done):
    @handler
    async def child(turn: Turn):
        await turn.call("act", {"what": "child"})
        turn.undo("act", {"what": "unchild", "seconds": 20})
        await turn.sleep(5)
        await turn.call("act", {"what": "late"})

    @handler
    async def work(turn: Turn):
        await step(turn, "book")
        await turn.send("go", handler="test.child", reply_key="reply")
        await turn.wait("reply")

    @handler
    async def after(turn: Turn):
        await turn.call("act", {"what": "next"})

    async with running(work, child, after, act) as kernel:
        await kernel.send("test.work", session="s")
        await anyio.sleep(1)
        await kernel.cancel("s")
        await anyio.sleep(10)
        await kernel.cancel("s")  # a second one does not stop the undoing
        assert done == ["book", "child", "unchild"]
        await kernel.run("test.after", session="s")
        assert done[3:] == ["unbook", "next"]


async def test_an_undo_that_rests_on_a_stale_read_is_dropped(act, done):
    @handler
    async def work(turn: Turn):
        seat = await turn.state.get("seat", "a")
        await kernel.put("seat", "b")
        turn.undo("act", {"what": f"free {seat}"})
        await turn.call("act", {"what": f"take {seat}"})
        raise Permanent("no stock")

    async with running(work, act) as kernel:
        await finish(kernel)
    assert done == ["take b", "free b"]


async def test_an_undo_whose_arguments_differ_between_attempts_still_runs_once(act, done):
    attempts = iter(range(100))

    @handler(retries=1)
    async def work(turn: Turn):
        await turn.call("act", {"what": "book"})
        turn.undo("act", {"what": f"unbook {next(attempts)}"})
        await turn.sleep(1)
        await step(turn, "pay")
        raise ValueError("no stock")

    async with running(work, act) as kernel:
        await finish(kernel)
    assert done == ["book", "pay", "unpay", "unbook 2"]


async def test_hundreds_of_undo_calls_keep_their_order_in_a_kernel_that_is_no_worker(act, done):
    @handler
    async def work(turn: Turn):
        for number in range(230):
            turn.undo("act", {"what": str(number)})
        raise Permanent("no stock")

    async with running(work, act, role="caller") as kernel:
        await finish(kernel)
    assert done == [*map(str, range(230))][::-1]


@pytest.mark.parametrize(("name", "args", "said"), [("akt", {}, 'mean "act"'), ("act", {"wat": 1}, "invalid arg")])
async def test_a_mistake_in_an_undo_shows_when_it_is_registered(act, name, args, said):
    @handler
    async def work(turn: Turn):
        turn.undo(name, args)

    async with running(work, act) as kernel:
        assert said in (await finish(kernel)).error
