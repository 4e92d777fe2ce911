import asyncio
import json
import os
import re

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from quiesce import CallError, Committed, Failed, Permanent, Plugin, Tool, admin, lifespan, tool
from quiesce.contracts.messages import ToolCall
from tests.plugins.context.rig import Replies, call, calling, check_valid, results, searching_kernel
from tests.support import kernel_with

BUDGET = 3000


@tool(effect="none")
async def fetch(size: int, tag: int = 0) -> str:
    return f"{tag}:" + "x" * size


def tokens(request):
    return len(msgspec.json.encode(request)) / 4


def config(model, summariser=lambda request: "SUMMARY", tools=("fetch", "read_result"), **limits):
    models = {"default": model, "cheap": summariser}
    return {
        "models": {name: {"backend": "scripted", "function": function} for name, function in models.items()},
        "agents": {"default": {"tools": [*tools], "max_steps": 100}},
        "plugin": {"compaction": {"budget": BUDGET, **limits}},
    }


async def talk(kernel, *prompts):
    for prompt in prompts:
        assert isinstance(ending := await kernel.run("agent:default", prompt, session="s"), Committed), ending


async def logged(kernel, kind):
    return [entry.data for turn in await kernel.history("s") for entry in turn.log if entry.kind == kind]


_SIZES = st.sampled_from([0, 200, 1500, 9000, 30_000])
_TURNS = st.tuples(st.integers(1, 2500), st.lists(st.lists(_SIZES, min_size=1, max_size=3), max_size=3))


def run_session(pattern, turns, handles):
    steps, problems = [], []

    def model(request):
        check_valid(request)
        problems.extend([tokens(request)] * (tokens(request) > BUDGET))
        if request.isolated:
            return "\u8981\u7d04 " * 5000  # far more than it was asked for
        sizes = steps.pop() if steps else None
        return [ToolCall("", "fetch", {"size": size, "tag": len(steps)}) for size in sizes] if sizes else "done"

    async def session():
        tools = ["fetch", *["read_result"] * handles]
        async with kernel_with(fetch, config=config(model, model, tools)) as kernel:
            for number in range(turns):
                length, steps[:] = pattern[number % len(pattern)]
                await talk(kernel, "p" * length)
            assert len(await logged(kernel, "message")) == sum(
                2 + 2 * len(pattern[number % len(pattern)][1]) for number in range(turns)
            )

    asyncio.run(session())
    assert not problems


@settings(max_examples=12, deadline=None)
@given(st.lists(_TURNS, min_size=1, max_size=8), st.booleans())
def test_any_session_stays_within_its_budget_with_every_request_valid(pattern, handles):
    run_session(pattern, 1000 if os.environ.get("QUIESCE_LONG") else 16, handles)


def test_a_session_of_1000_turns_does_too():
    run_session([(40, []), (900, [[1500, 200]]), (10, []), (300, [[9000], [0]]), (2000, [])], 1000, True)


async def test_old_results_become_handles_before_anything_is_summarised():
    model, summariser = Replies(*(calling("fetch", size=2000, tag=n) for n in range(6)), "done"), Replies("SUMMARY")
    async with kernel_with(fetch, config=config(model, summariser)) as kernel:
        await talk(kernel, "go")
        first, *_, last = results(model.requests[-1])
        assert not summariser.requests and last.content == "5:" + "x" * 2000
        handle = re.search(r"result_\w+", first.content)[0]
        assert (await call(kernel, "read_result", handle=handle)).endswith("0:" + "x" * 2000)


async def test_a_long_turn_is_summarised_in_its_middle_and_keeps_its_prompt():
    model, summariser = Replies(*(calling("fetch", size=250, tag=n) for n in range(40)), "done"), Replies("SUMMARY")
    async with kernel_with(fetch, config=config(model, summariser)) as kernel:
        await talk(kernel, "the task")
        summary, prompt, *_ = sent = model.requests[-1].messages
        assert summary.text.endswith("SUMMARY") and prompt.text == "the task"
        assert "the task" in summariser.requests[0].messages[0].text and len(await logged(kernel, "message")) == 82
        await kernel.reload("agent")  # so that the next turn reads the log from its start
        await talk(kernel, "next")
    assert model.requests[-1].messages[:-2] == sent


async def test_asked_to_keep_four_messages_it_moves_the_cut_so_that_a_result_keeps_its_call():
    model = Replies(*(calling("fetch", size=100, tag=n) for n in range(3)), "done")
    async with kernel_with(fetch, config=config(model, keep=4)) as kernel:
        await talk(kernel, "p" * 3000)
        assert (await kernel.run("compact", session="s")).result == {"before": 8, "after": 6}
        await talk(kernel, "next")
    assert [result.content[0] for result in results(model.requests[-1])] == ["1", "2"]


async def test_an_overflow_from_the_provider_compacts_and_retries():
    def narrow(request):
        check_valid(request)
        if tokens(request) > 1200:
            raise CallError("too long", code="context_overflow", retry=False)
        return "fine"

    async with kernel_with(fetch, config=config(narrow, narrow, budget=100_000)) as kernel:
        await talk(kernel, *["p" * 900] * 12)
        assert await logged(kernel, "compaction")
        ending = await kernel.run("agent:default", "p" * 9000, session="s")
        assert isinstance(ending, Failed) and "too long" in ending.error
        await talk(kernel, "the session goes on")


async def test_a_dead_letter_that_is_retried_after_a_compaction_is_told_once():
    def model(request):
        check_valid(request)
        requests.append(request)
        if request.messages[-1].text == "flaky" and not mended:
            raise Permanent("down")
        return "ok"

    requests, mended = [], False
    async with kernel_with(fetch, config=config(model, keep=3)) as kernel:
        await talk(kernel, "p" * 2000, "two")
        failed = await kernel.run("agent:default", "flaky", session="s")
        await kernel.run("compact", session="s")
        mended = True
        await admin.retry_dead_letter(kernel, failed.turn)
        await talk(kernel, "last")
    assert [[m.text for m in request.messages].count("flaky") for request in requests[-2:]] == [1, 1]


async def test_unused_pages_are_evicted_and_used_ones_stay():
    @lifespan
    def many(plugin: Plugin):
        async def run(turn, args):
            return "ran"

        for number in range(30):
            plugin.mount(Tool(f"chore_{number:02}", run, f"Does chore {number}. " + "Well. " * 20, "none"))

    filling = [calling("fetch", size=2000, tag=n) for n in range(5)]
    model = Replies(calling("contextual_search", query="chore 17"), calling("chore_17"), *filling, "done")
    async with searching_kernel(fetch, many, config=config(model, tools=["fetch", "read_result", "chore_*"])) as kernel:
        await talk(kernel, "go")
    before, after = (json.loads(results(request)[0].content) for request in (model.requests[1], model.requests[-1]))
    assert len(before["hits"]) == 5 and after["hits"] == before["hits"][:1] and "evicted" in after["note"]
