import msgspec
import pytest

from quiesce import Denied, Permanent, handler, hookimpl, tool
from tests.kernel.rig import EDGE, new_store, resume, running
from tests.kernel.rig import anyio_backend as anyio_backend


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


@pytest.mark.parametrize("name", ["after_call", "after_turn"])
async def test_a_hook_that_raises_afterwards_withholds_the_result_and_the_writes(name, members):
    @hookimpl(specname=name)
    def guard():
        deny()

    async with running(*members, guard) as kernel:
        assert ((await kernel.run("test.work", 1)).error, await kernel.scan()) == ("not today", {})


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
