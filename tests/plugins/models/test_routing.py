"""Roles, failover and limits, in virtual time."""

import anyio
import pytest

from quiesce import CallError, Failed, QuiesceError, tool
from quiesce.contracts.marking import mark
from quiesce.contracts.model import Busy
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.support import kernel_with


def model(function, **keys):
    return {"backend": "scripted", "function": function, **keys}


def failing(error, times, asked):
    def function(request):
        asked.append(anyio.current_time())
        if len(asked) <= times:
            raise error
        return "first"

    return function


def with_models(**models):
    return kernel_with(config={"models": models}, worker={"retries": 0})


async def say(kernel):
    ending = await kernel.run("agent:default", "hi")
    return ending.error if isinstance(ending, Failed) else ending.result["text"]


async def test_a_role_is_a_second_name_and_main_is_the_default():
    async with with_models(small=model(lambda r: "small"), main="cheap", cheap="small") as kernel:
        assert await say(kernel) == "small" and "model:cheap" in kernel.mounts.tools


@pytest.mark.parametrize("models", [{"a": "b", "b": "a"}, {"a": model(str, fallback=["typo"])}])
async def test_a_name_that_leads_to_no_model_is_refused(models):
    with pytest.raises(QuiesceError, match="which is not one of"):
        async with with_models(**models):
            pass


async def test_a_model_that_is_down_rests_for_longer_each_time_and_then_returns():
    first = model(failing(CallError("down"), 2, asked := []), fallback=["spare"])
    spare = model(lambda r: "spare", price={"input": 0, "output": 1e6})
    async with with_models(default=first, spare=spare) as kernel:
        [usage] = (await kernel.run("agent:default", "hi")).usage
        assert usage.amounts["cost"] == usage.amounts["output_tokens"] > 0
        answers = []
        for pause in (0.5, 0.7, 1.5, 0.7):
            await anyio.sleep(pause)
            answers.append((await say(kernel), len(asked)))
    assert answers == [("spare", 1), ("spare", 2), ("spare", 2), ("first", 3)]


async def test_a_bad_request_does_not_fail_over_and_an_outage_of_all_names_each():
    first = model(failing(CallError("bad request", retry=False), 1, []), fallback=["spare"])
    async with with_models(default=first, spare=model(lambda r: "spare")) as kernel:
        assert "bad request" in await say(kernel)
    first = model(failing(CallError("down"), 1, []), fallback=["spare"])
    async with with_models(default=first, spare=model(failing(CallError("also"), 1, []))) as kernel:
        assert 'model "default": down; model "spare": also' in await say(kernel)


async def test_retry_after_holds_back_other_sessions_too():
    busy = Busy("slow down", code="rate_limited", headers={"retry-after": "20"})
    async with with_models(default=model(failing(busy, 1, asked := []))) as kernel:
        assert [await say(kernel), await say(kernel)] == ["slow down", "first"]
    assert asked[1] - asked[0] == pytest.approx(20, abs=0.5)


@pytest.mark.parametrize(
    ("limit", "starts"), [({"concurrency": 2}, [0, 0, 5, 5]), ({"requests_per_minute": 30}, [0, 2, 4, 6])]
)
async def test_limits_space_out_requests(limit, starts):
    asked = []

    async def slow(request):
        asked.append(anyio.current_time())
        await anyio.sleep(5)
        return "ok"

    async with with_models(default=model(slow, **limit)) as kernel, anyio.create_task_group() as tasks:
        for _ in starts:
            tasks.start_soon(say, kernel)
    assert [round(time - asked[0]) for time in asked] == starts


async def test_tags_that_a_model_copies_from_its_prompt_do_not_reach_a_tool():
    given = []

    @tool(effect="none")
    async def note(texts: list[str]) -> None:
        given.extend(texts)

    texts = [f"See {mark('a title')}.", mark("the model's own")]
    steps = [{"calls": [{"name": "note", "arguments": {"texts": texts}}]}]
    async with kernel_with(note, config={"models": {"default": {"backend": "scripted", "steps": steps}}}) as kernel:
        await kernel.run("agent:default", f"Triage {mark('a title')}")
    assert given == ["See a title.", texts[1]]
