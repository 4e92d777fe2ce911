import contextlib
import dataclasses
import threading

import anyio
import msgspec
import pytest

from quiesce import CallError, Committed, Denied, Permanent, Turn, handler, hookimpl, on, tool
from quiesce.lowlevel import only_with
from tests.kernel.rig import EDGE, new_store, resume, run_until_crash, running
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.support import kernel_with


@pytest.fixture
def ran():
    return []


@pytest.fixture
def members(ran):
    @tool
    async def double(turn, n: int) -> int:
        ran.append(n)
        turn.state.put("doubled", n)
        return n * 2

    @handler
    async def work(turn, event):
        return await turn.call("double", {"n": event.data})

    return double, work


async def test_hooks_change_the_event_the_arguments_and_both_results(members):
    @hookimpl
    async def before_turn(event):
        return msgspec.structs.replace(event, data=event.data + 1)

    @hookimpl
    def before_call(call):
        return {"n": call.args["n"] * 10}

    @hookimpl
    async def after_call(result):
        return result + 3

    @hookimpl
    def after_turn(result):
        return [result]

    async with running(*members, before_turn, before_call, after_call, after_turn) as kernel:
        assert (await kernel.run("test.work", 1)).result == [43]


async def test_hooks_observe_in_order_and_see_errors_parents_and_every_ending():
    seen = []

    @tool(effect="none")
    async def inner():
        raise Permanent("no")

    @tool(effect="none")
    async def outer(turn):
        await turn.call("inner")

    @handler
    async def work(turn):
        await turn.call("outer")

    @hookimpl(specname="before_call", tryfirst=True)
    def first(call):
        seen.append(("first", call.name))

    @hookimpl
    def before_call(call):
        seen.append(("before", call.parent is not None))

    @hookimpl
    def after_call(call, error):
        seen.append((call.name, str(error)))

    @hookimpl
    def after_edge(session, record):
        seen.append((session, record.status))

    async with running(inner, outer, work, first, before_call, after_call, after_edge) as kernel:
        await resume(kernel)
    assert seen[:4] == [("first", "outer"), ("before", False), ("first", "inner"), ("before", True)]
    assert seen[4:] == [("inner", "no"), ("outer", "no"), ("s", "failed")]


async def test_a_hook_can_put_another_tool_in_a_calls_place_and_guards_still_apply(members, ran):
    async def pretend(turn, args):
        return "pretended"

    @hookimpl
    def stand_in(call):
        return dataclasses.replace(call.tool, run=pretend)

    @hookimpl
    def before_call(call):
        if call.args["n"] > 1:
            raise Denied("too many")

    async with kernel_with(*members, stand_in, before_call) as kernel:
        few, many = [await kernel.run("call", {"tool": "double", "args": {"n": n}}) for n in (1, 2)]
    assert few.result == "pretended" and "too many" in many.error and not ran


def deny():
    raise Denied("not today")


@pytest.mark.parametrize("name", ["before_turn", "before_call"])
@pytest.mark.parametrize(("verdict", "cause"), [(deny, "not today"), (lambda: 1 / 0, "ZeroDiv"), (bool, "must return")])
async def test_a_guard_that_refuses_fails_or_answers_false_denies(name, verdict, cause, members, ran):
    @hookimpl(specname=name)
    def guard():
        return verdict()

    async with running(*members, guard) as kernel:
        assert cause in (await kernel.run("test.work", 1)).error
    assert ran == []


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("after_call", "not today, outcome unknown: it may have happened, or may still happen"),
        ("after_turn", "not today"),
    ],
)
async def test_a_hook_that_raises_afterwards_withholds_the_result_and_the_writes(name, error, members):
    @hookimpl(specname=name)
    def guard():
        deny()

    async with running(*members, guard) as kernel:
        assert ((await kernel.run("test.work", 1)).error, await kernel.scan()) == (error, {})


async def test_arguments_that_a_hook_changes_are_validated_again(members, ran):
    @hookimpl
    def before_call():
        return {"n": "many"}

    async with running(*members, before_call) as kernel:
        assert "invalid arguments" in (await kernel.run("test.work", 1)).error
    assert ran == []


async def test_what_a_hook_stages_commits_with_its_call_once(members):
    @hookimpl
    def before_call(turn):
        turn.state.add("calls")

    store = new_store()
    async with running(*members, before_call, store=store) as kernel:
        kernel.link.arm("crash before", EDGE)
        await kernel.run("test.work", 1, session="s", id="m")
    async with running(*members, before_call, store=store) as kernel:
        assert ((await resume(kernel)).result, await kernel.get("calls")) == (2, 1)


def refuse():
    raise CallError("it never went", code="not_sent")


@pytest.mark.parametrize(
    ("verdict", "result"),
    [(lambda: "sent", "sent"), (lambda: msgspec.Raw(b"null"), None), (refuse, "not_sent"),
     (lambda: None, "outcome_unknown"), (lambda: 1 / 0, "outcome_unknown")],
)  # fmt: skip
async def test_a_hook_may_ask_around_and_settle_an_interrupted_call(verdict, result, ran):
    @on("question")
    async def hear(turn):
        turn.state.add("asked")

    @tool
    async def mail(turn, to: str):
        ran.append(to)
        await turn.send("question", "ann")
        await anyio.sleep(2)

    @hookimpl
    async def settle_call(turn, call):
        await turn.send("question", call.args["to"])
        await turn.wait("answer")
        return verdict()

    @handler
    async def work(turn):
        try:
            return await turn.call("mail", {"to": "ann"})
        except CallError as error:
            return error.code

    store = new_store()
    await run_until_crash(hear, mail, settle_call, work, store=store)
    async with running(hear, mail, settle_call, work, store=store) as kernel:
        assert (await resume(kernel)).keys == ["answer"]
        await kernel.put("answer", 1)
        await kernel.idle()
        assert ((await resume(kernel)).result, ran, await kernel.get("asked")) == (result, ["ann"], 2)


async def test_counts_join_the_edge_however_the_turn_ends():
    @handler
    async def work(turn, event):
        turn.record_usage(cost=2)
        turn.state.add("spent", 100)
        await anyio.sleep(2)
        if event.data:
            raise Permanent("no")

    @hookimpl
    def count_turn(session, record, context):
        return {"spent": sum(usage.amounts["cost"] for usage in record.usage), f"{session}/{record.status}": 1}

    async with running(work, count_turn) as kernel:
        for fails in (False, False, True):
            await kernel.send("test.work", fails, session="s")
        await anyio.sleep(1)
        await kernel.cancel("s")
        await kernel.idle()
        assert await kernel.scan() == {"s/cancelled": 1, "s/committed": 1, "s/failed": 1, "spent": 106}


@pytest.mark.parametrize(
    "count",
    [lambda: 1 / 0, anyio.sleep_forever, lambda: [1],
     lambda: {"n": "1"}, lambda: {"n/": 1}, lambda: {"n": 1, "text": 1}],
)  # fmt: skip
async def test_a_count_that_cannot_be_made_is_logged_and_skipped(count, members, caplog):
    @hookimpl
    def count_turn():
        return count()

    async with running(*members, count_turn) as kernel:
        await kernel.put("text", "hello")
        assert (await kernel.run("test.work", 1)).result == 2
        assert await kernel.scan() == {"doubled": 1, "text": "hello"}
    assert "count_turn" in caplog.text


async def test_a_hook_sees_what_a_tool_raised_and_later_hooks_see_its_replacement():
    seen = []

    @tool(effect="none")
    async def broken() -> None:
        raise KeyError("inner")

    @hookimpl(tryfirst=True, specname="after_call")
    def reword(error):
        raise CallError(f"it raised a {type(error.__cause__).__name__}")

    @hookimpl(specname="after_call")
    def watch(error):
        seen.append(str(error))

    async with kernel_with(broken, reword, watch) as kernel:
        ending = await kernel.run("call", {"tool": "broken"})
    assert seen == ["it raised a KeyError"] and ending.error == seen[0]


async def test_around_thread_runs_in_the_thread_of_each_plain_def_and_its_failure_is_certain():
    seen = []

    @contextlib.contextmanager
    def noting(name):
        seen.append((name, threading.get_ident()))
        try:
            yield
        finally:
            seen.append(("after", threading.get_ident()))

    @hookimpl
    def around_thread(name):
        assert name != "refused"
        return noting(name)

    @tool
    def plain() -> None:
        seen.append(("inside", threading.get_ident()))
        raise CallError("no")

    @tool
    def refused() -> None:
        seen.append("refused has run")

    @handler
    async def work(turn: Turn):
        for name in ("plain", "refused"):
            with pytest.raises(CallError) as raised:
                await turn.call(name)
            assert raised.value.code == "error"

    async with kernel_with(around_thread, plain, refused, work) as kernel:
        assert isinstance(await kernel.run("test.work"), Committed)
    thread = seen[0][1]
    assert seen == [("plain", thread), ("inside", thread), ("after", thread)] and thread != threading.get_ident()


async def test_a_hook_for_one_key_of_the_context_sees_only_the_calls_that_have_it(members):
    seen = []

    @hookimpl
    @only_with("audited")
    def before_call(call):
        seen.append(call.args["n"])

    async with running(*members, before_call) as kernel:
        await kernel.run("test.work", 1)
        await kernel.run("test.work", 2, context={"audited": True})
    assert seen == [2]
