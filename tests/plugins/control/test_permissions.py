import anyio
import pytest

from quiesce import Call, Committed, Event, Failed, InvalidInput, Turn, Waiting, admin, handler, hookimpl, on, tool
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store
from tests.plugins.agents.test_agent import Replies, calling
from tests.plugins.programs.test_programs import call
from tests.plugins.rig import desk, running
from tests.support import kernel_with


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool
    async def pay(amount: int = 0) -> str:
        paid.append(amount)
        return "paid"

    return pay


async def ask_to_pay(kernel, amount=5):
    return await kernel.run("call", {"tool": "pay", "args": {"amount": amount}}, session="s", id="m")


@pytest.mark.parametrize(
    ("permissions", "args", "verdict"),
    [
        ({}, {}, "allow"),
        ({"deny": ["p*"], "allow": ["pay"]}, {}, "deny"),
        ({"deny": ["*"], "allow": ["pay"]}, {}, "allow"),
        ({"ask": ["*"], "allow": ["other"]}, {}, "ask"),
        ({"ask": [{"tool": "pay", "when": "args.amount > 100"}]}, {"amount": 100}, "allow"),
        ({"ask": [{"tool": "pay", "when": "args.amount > 100"}]}, {"amount": 101}, "ask"),
        ({"deny": [{"tool": "*", "when": "args.amount > 100"}], "allow": ["pay"]}, {}, "deny"),
        ({"deny": ["*"], "allow": [{"tool": "pay", "when": "args.amount < 100"}]}, {}, "deny"),
    ],
)
async def test_the_strictest_rule_that_names_a_call_decides(pay, paid, permissions, args, verdict):
    async with running(pay, permissions=permissions) as kernel:
        ending = await kernel.run("call", {"tool": "pay", "args": args})
    assert {"Committed": "allow", "Waiting": "ask", "Failed": "deny"}[type(ending).__name__] == verdict
    assert bool(paid) == (verdict == "allow")


async def test_a_child_never_has_more_than_its_parent(pay, paid):
    model = Replies([calling("ask_clerk", prompt="pay")], [calling("pay")], "no", "no", [calling("pay")], "done")
    config = {
        "agents": {"default": {}, "clerk": {}},
        "plugin": {"children": {"agents": {"clerk": "Pays."}}},
        "permissions": {"agents": {"default": {"deny": ["pay"]}, "clerk": {"allow": ["pay"]}}},
    }
    async with running(pay, model=model, **config) as kernel:
        await kernel.run("agent:default", "go", through_waits=True)
        assert not paid and len(model.requests) == 4
        await kernel.run("agent:clerk", "go")
        assert paid == [0]


async def test_a_child_asks_where_its_parent_would():
    @tool(meta={"ask": True})
    async def wipe() -> None: ...

    model = Replies([calling("ask_clerk", prompt="wipe")], [calling("wipe")], [calling("wipe")], "done")
    config = {
        "agents": {"default": {}, "clerk": {}},
        "plugin": {"children": {"agents": {"clerk": "Wipes."}}},
        "permissions": {"agents": {"clerk": {"allow": ["wipe"]}}},
    }
    async with running(wipe, model=model, **config) as kernel:
        await kernel.send("agent:default", "go", session="s")
        await kernel.idle()
        assert [question.tool for question in await desk(kernel).pending("s")] == ["wipe"]
        assert isinstance(await kernel.run("agent:clerk", "go"), Committed)


@pytest.mark.parametrize(
    ("disabled", "ending"), [("approvals", Failed), ("expressions", Waiting), ("children", Waiting)]
)
async def test_a_tool_that_asks_never_runs_unasked_because_a_plugin_is_disabled(disabled, ending):
    @tool(meta={"ask": True})
    async def wipe() -> None: ...

    async with running(wipe, disabled=[disabled]) as kernel:
        assert isinstance(await kernel.run("call", {"tool": "wipe"}), ending)


async def test_listing_one_sessions_questions_reads_nothing_of_the_others(pay, monkeypatch):
    async with running(pay, permissions={"ask": ["pay"]}) as kernel:
        for session in range(20):
            await kernel.run("call", {"tool": "pay"}, session=f"s{session}")
        read, get = [], kernel.get
        monkeypatch.setattr(kernel, "get", lambda key, *args, **more: read.append(key) or get(key, *args, **more))
        [question] = await desk(kernel).pending("s7")
        assert question.session == "s7" and all(question.id in key for key in read if key.startswith("approvals/"))
        assert len(await desk(kernel).pending()) == 20


async def test_a_question_closes_when_its_session_is_deleted(pay):
    async with running(pay, permissions={"ask": ["pay"]}) as kernel:
        await ask_to_pay(kernel)
        await admin.delete_session(kernel, "s")
        assert not await desk(kernel).pending()


async def test_parallel_approvals_each_have_their_own_id_and_last_across_a_restart(pay, paid):
    notices, store = [], new_store()

    @on("approvals.requested")
    async def notice(event: Event):
        notices.append(event.data["args"]["amount"])

    model = Replies([calling("pay", amount=1), calling("pay", amount=2)], "done")
    options = {"model": model, "store": store, "permissions": {"ask": ["pay"]}}
    async with running(pay, notice, **options) as kernel:
        assert isinstance(await kernel.run("agent:default", "go", session="s", id="m"), Waiting)
        await kernel.idle()
        ids = {question.args["amount"]: question.id for question in await desk(kernel).pending()}
        await desk(kernel).answer(ids[2], False, by="ann", answer="too much")
        await kernel.idle()
    async with running(pay, notice, **options) as kernel:
        assert [question.id for question in await desk(kernel).pending()] == [ids[1]] and not paid
        await desk(kernel).answer(ids[1], True, by="bob")
        assert isinstance(await kernel.run("agent:default", "go", session="s", id="m"), Committed)
        with pytest.raises(InvalidInput, match="not open"):
            await desk(kernel).answer(ids[2], True, by="eve")
        assert (await kernel.get(f"approvals/answers/{ids[1]}"))["by"] == "bob" and not await desk(kernel).pending()
    assert paid == [1] and sorted(notices) == [1, 2] and len(model.requests) == 2
    assert [result.content for result in model.results] == ["paid", '"pay" was denied by ann: too much']


async def test_silence_never_grants(pay, paid):
    async with running(pay, permissions={"ask": ["pay"]}, plugin={"approvals": {"timeout": 60}}) as kernel:
        await ask_to_pay(kernel)
        [question] = await desk(kernel).pending()
        await anyio.sleep(61)
        assert "nobody approved" in (await ask_to_pay(kernel)).error
        with pytest.raises(InvalidInput):
            await desk(kernel).answer(question.id, True, by="late")
    assert not paid


async def test_a_deny_rule_added_while_it_waits_beats_the_approval(pay, paid):
    async with running(pay, store=(store := new_store()), permissions={"ask": ["pay"]}) as kernel:
        await ask_to_pay(kernel)
    async with running(pay, store=store, permissions={"deny": ["pay"]}) as kernel:
        await desk(kernel).answer((await desk(kernel).pending())[0].id, True, by="ann")
        assert (await ask_to_pay(kernel)).error == '"pay" is denied by [permissions]' and not paid


async def test_an_approval_is_for_the_final_arguments_and_no_others(pay, paid):
    fee = [1]

    @hookimpl
    def before_call(call: Call):
        return {"amount": call.args["amount"] + fee[0]}

    async with running(pay, before_call, permissions={"ask": ["pay"]}) as kernel:
        await ask_to_pay(kernel)
        [first] = await desk(kernel).pending()
        fee[0] = 1000
        await desk(kernel).answer(first.id, True, by="ann")
        assert isinstance(await ask_to_pay(kernel), Waiting) and not paid
        assert [q.args for q in [first, *await desk(kernel).pending()]] == [{"amount": 6}, {"amount": 1005}]
        await kernel.cancel("s")
        await kernel.idle()
        assert not await desk(kernel).pending()


async def test_a_deferred_call_lets_the_conversation_go_on(pay, paid):
    model = Replies([calling("pay", amount=9)], "asked", "hello", "it is paid")
    async with running(pay, model=model, permissions={"defer": ["pay"]}) as kernel:
        for prompt in ("pay", "hi"):
            assert isinstance(await kernel.run("agent:default", prompt, session="s"), Committed)
        await kernel.idle()
        assert not paid and "awaits approval" in model.results[0].content
        await desk(kernel).answer((await desk(kernel).pending())[0].id, True, by="ann")
        await kernel.idle()
        assert paid == [9] and (await kernel.history("s"))[-1].result == {"text": "it is paid"}
    assert '"result":"paid"' in model.requests[-1].messages[-1].text


@pytest.mark.parametrize("used_again", [False, True])
async def test_a_deferred_call_ends_with_the_session_that_asked_for_it(pay, paid, used_again):
    model = Replies([calling("pay", amount=9)], "asked", "hello")
    async with running(pay, model=model, permissions={"defer": ["pay"]}) as kernel:
        await kernel.run("agent:default", "pay", session="s")
        await kernel.idle()
        assert len(await desk(kernel).pending()) == 1
        await admin.delete_session(kernel, "s")
        if used_again:
            await kernel.run("agent:default", "hi", session="s")
        await kernel.idle()
        assert await desk(kernel).pending() == []
        assert paid == [] and len(await kernel.history("s")) == used_again
        assert ("s" in await kernel.sessions()) == used_again


async def test_a_sessions_questions_are_deleted_with_it(pay):
    async with running(pay, permissions={"ask": ["pay"]}) as kernel:
        await ask_to_pay(kernel)
        await admin.delete_session(kernel, "s")
        assert await kernel.scan("approvals") == {}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # virtual time does not wait for the sandbox
async def test_a_program_that_waits_for_approval_is_parked_only_once_its_other_parts_have_run(pay, paid):
    @tool
    async def notify() -> None:
        paid.append("notified")

    code = "import asyncio\nasync def later():\n    await asyncio.sleep(0.2)\n    await notify()\n"
    async with kernel_with(pay, notify, config={"permissions": {"ask": ["pay"]}}) as kernel:
        ending = await kernel.run(
            "call", {"tool": "compose", "args": {"code": f"{code}await asyncio.gather(pay(), later())"}}
        )
        assert isinstance(ending, Waiting) and paid == ["notified"]


async def test_ask_user_returns_the_answer():
    async with running(plugin={"approvals": {"ask_user": True}}) as kernel:
        message = {"tool": "ask_user", "args": {"question": "Which?"}}
        await kernel.run("call", message, id="m", scope="ann")
        [question] = await desk(kernel).pending()
        with pytest.raises(InvalidInput, match="needs an answer"):
            await desk(kernel).answer(question.id, True, by="ann")
        await desk(kernel).answer(question.id, True, by="ann", answer="blue")
        assert (await kernel.run("call", message, id="m", scope="ann")).result == "blue"


@pytest.mark.parametrize("happened", [True, False])
async def test_an_operator_settles_an_unknown_outcome(happened):
    runs = []

    @tool
    async def wire() -> str:
        runs.append(1)
        await anyio.sleep_forever()

    @handler(deadline=1)
    async def work(turn: Turn):
        return await turn.call("wire")

    async with running(wire, work, permissions={"settle": ["wire"]}) as kernel:
        assert isinstance(await kernel.run("test.work", id="m"), Waiting)
        [question] = await desk(kernel).pending()
        await desk(kernel).answer(question.id, happened, by="ann", answer="receipt 7")
        ending = await kernel.run("test.work", id="m")
    assert question.kind == "unknown" and runs == [1]
    assert ending.result == "receipt 7" if happened else "did not happen" in ending.error


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # the sandbox is another process, so time must be real
async def test_rules_and_approvals_hold_inside_a_program(pay, paid, anyio_backend):
    permissions = {
        "ask": [{"tool": "pay", "when": "args.amount == 2"}],
        "deny": [{"tool": "pay", "when": "args.amount > 9"}],
    }
    async with kernel_with(pay, config={"permissions": permissions}) as kernel:
        assert "is denied" in await call(kernel, "compose", code="await pay(amount=10)")
        message = {"tool": "compose", "args": {"code": "[await pay(amount=n) for n in (1, 2, 3)]"}}
        assert isinstance(await kernel.run("call", message, id="m"), Waiting) and paid == [1]
        await desk(kernel).answer((await desk(kernel).pending())[0].id, True, by="ann")
        assert (await kernel.run("call", message, id="m")).result == ["paid"] * 3 and paid == [1, 2, 3]
