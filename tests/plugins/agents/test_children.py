import anyio
import pytest

from quiesce import Committed, Event, Turn, handler, tool
from quiesce.contracts.control import Children, Steering
from quiesce.contracts.messages import Message, Text, ToolCall
from quiesce.contracts.model import Reply
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.plugins.agents.test_agent import Replies, calling
from tests.plugins.rig import running

HELPER = {"agents": {"default": {}, "helper": {}}, "plugin": {"children": {"agents": {"helper": "Helps."}}}}


@handler(retries=0)
async def square(event: Event):
    return event.data**2


@handler
async def total(event: Event):
    return sum(event.data)


@tool(effect="none")
async def pause(seconds: float = 10) -> None:
    await anyio.sleep(seconds)


async def test_map_and_reduce_finish_with_a_single_slot():
    @handler
    async def work(turn: Turn, event: Event, children: Children):
        return await children.reduce(turn, "test.total", await children.map(turn, "test.square", event.data), fan_in=4)

    async with running(square, total, work, worker={"concurrency": 1}) as kernel:
        assert (await kernel.run("test.work", [*range(30)], through_waits=True)).result == sum(n * n for n in range(30))
        assert not await kernel.scan()
        assert "TypeError" in (await kernel.run("test.work", [1, "x"], through_waits=True)).error


async def test_a_subagent_has_its_own_context():
    model = Replies([calling("ask_helper", prompt="small task")], "small answer", "done")
    async with running(model=model, **HELPER) as kernel:
        await kernel.run("agent:default", "private", through_waits=True)
    assert model.requests[1].messages == [Message("user", [Text("small task")])]
    assert model.results[0].content == "small answer"


async def test_a_background_job_reports_back_and_a_cancel_reaches_grandchildren():
    def model(request):
        last = request.messages[-1]
        if last.text in ("later", "now"):
            return [calling("ask_helper", prompt="slow", background=last.text == "later")]
        return [calling("pause")] if last.text == "slow" else "heard" if "jobs.finished" in last.text else "ok"

    async with running(pause, model=model, **HELPER) as kernel:
        assert isinstance(await kernel.run("agent:default", "later", session="s"), Committed)
        await kernel.idle()
        assert [turn.result["text"] for turn in await kernel.history("s")] == ["ok", "heard"]
        before = set(await kernel.sessions())
        await kernel.send("agent:default", "now", session="t")
        await anyio.sleep(2)
        await kernel.cancel("t")
        await kernel.idle()
        assert [(await kernel.history(s))[0].status for s in set(await kernel.sessions()) - before] == ["cancelled"] * 2


async def test_a_job_reports_back_to_an_agent_that_a_joining_message_woke():
    model = Replies([calling("ask_helper", prompt="task", background=True)], "ok")
    config = HELPER | {"plugin": HELPER["plugin"] | {"steering": {"join": True}}}
    async with running(model=model, **config) as kernel:
        await kernel.mounts.services(Steering)["steering"].send("default", "go", session="s", when_busy="join")
        await kernel.idle()
        assert [turn.event.subject for turn in await kernel.history("s")] == ["message", "jobs.finished"]


@pytest.mark.parametrize(
    ("when_busy", "delay", "turns"),
    [
        ("queue", 1, [("committed", ["go"]), ("committed", ["also"])]),
        ("interrupt", 1, [("cancelled", ["go"]), ("committed", ["also"])]),
        ("join", 1, [("committed", ["go", "also"]), ("committed", [])]),
        ("join", 20, [("committed", ["go"]), ("committed", ["also"])]),
    ],
)
async def test_a_message_to_a_busy_session_is_said_exactly_once(when_busy, delay, turns):
    async with running(pause, model=Replies([calling("pause")], "ok"), plugin={"steering": {"join": True}}) as kernel:
        await kernel.send("agent:default", "go", session="s")
        await anyio.sleep(delay)
        await kernel.mounts.services(Steering)["steering"].send("default", "also", session="s", when_busy=when_busy)
        await kernel.idle()
        history = await kernel.history("s")
    users = [[e.data["content"][0] for e in turn.log if e.data["role"] == "user"] for turn in history]
    assert [
        (t.status, [b["text"] for b in said if "text" in b]) for t, said in zip(history, users, strict=True)
    ] == turns


@tool(effect="none", meta={"price": 0.25})
async def spend(n: int, turn: Turn) -> None:
    turn.record_usage(output_tokens=100)
    await anyio.sleep(10)


def spender(request):
    return Reply(
        Message("assistant", [ToolCall(str(len(request.messages)), "spend", {"n": len(request.messages)})]),
        "tool_calls",
    )


async def spends(kernel, session):
    ending = await kernel.run("agent:default", "go", session=session, through_waits=True)
    assert "budget" in ending.error
    return sum("output_tokens" in usage.amounts for usage in ending.usage)


@pytest.mark.parametrize("limit", [{"tokens": 300}, {"money": 0.75}, {"calls": 6}, {"seconds": 29}])
@pytest.mark.parametrize(("level", "expected"), [("turn", [3, 3, 3]), ("session", [3, 0, 3]), ("agents", [3, 0, 0])])
async def test_a_budget_is_checked_before_each_call_and_failed_turns_count(limit, level, expected):
    async with running(
        spend, model=spender, budgets={level: {"default": limit} if level == "agents" else limit}
    ) as kernel:
        assert [await spends(kernel, session) for session in "aab"] == expected


async def test_children_draw_on_their_parents_budget():
    @handler(retries=0)
    async def child(turn: Turn):
        await turn.call("spend", {"n": 1})

    @handler
    async def parent(turn: Turn, children: Children):
        for number in range(9):
            await children.run(turn, "test.child", number)

    async with running(spend, child, parent, budgets={"turn": {"tokens": 300}}) as kernel:
        assert "turn budget" in (await kernel.run("test.parent", through_waits=True)).error
        assert len(await kernel.sessions()) == 1 + 3 + 1


async def test_a_shared_budget_causes_no_rerun():
    runs = []

    def model(request):
        runs.append(1)
        return "ok" if len(request.messages) > 1 else [calling("pause")]

    async with running(pause, model=model, budgets={"agents": {"default": {"calls": 1000}}}) as kernel:
        for _ in range(20):
            await kernel.send("agent:default", "go")
        await kernel.idle()
        assert len(runs) == 40 and await kernel.get("budgets/agents/default/ever/calls") == 60
