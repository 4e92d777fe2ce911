"""Each feature of a framework, run alone and under `durable()`, through its real SDK against a scripted server.

A subclass has a `rig`, and a `feature` fixture: a function from a `World` to a `Case`.
"""

import json
import os
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count, groupby

import anyio
import pytest
from pydantic import BaseModel

from quiesce import Failed, Kernel, Output, hookimpl
from quiesce.chat import Desk
from quiesce.contracts.messages import Text, ToolCall
from quiesce.contracts.usage import TOKENS
from quiesce.shared.conversation import messages_in
from quiesce.testing._faults import FaultyLink
from tests.kernel.rig import new_store
from tests.plugins.adapters.recorded import serving_chat
from tests.plugins.models.dialects import chat_answer, chat_heard, sse
from tests.support import plugin, until

CARD = "4111-1111-1111-1111"
PLAN = 'find {} ; refund {"euros": 5} & refund {"euros": 6}'


class Receipt(BaseModel):
    euros: int


@dataclass
class Case:
    agent: object
    prompt: str = PLAN
    secret: str | None = None  # which the framework alone keeps from its caller
    options: dict = field(default_factory=dict)
    fails_with: str | None = None  # words of the turn's error, where the framework alone raises


class World:
    """Its model makes the calls that a prompt spells and repeats their results, unless its name says otherwise."""

    def __init__(self):
        self.url, self.effects, self.requests, self.billed = "", [], [], 0

    def tools(self):
        async def find() -> str:
            """Look an order up."""
            self.effects.append("find")
            return "found"

        async def refund(euros: int) -> str:
            """Pay a customer back."""
            self.effects.append(f"refund {euros}")
            return f"paid {euros}"

        async def card() -> str:
            """Give the customer's card."""
            self.effects.append("card")
            return f"It is {CARD}"

        return find, refund, card

    def __call__(self, body):
        heard = [*chat_heard(body | {"messages": _with_results_in_order(body["messages"])})]
        self.requests.append(json.dumps([body["model"], heard, body.get("tools"), body.get("response_format")]))
        if body["model"] == "down":
            return 503, {}, {"error": {"message": "busy"}}
        _, _, stream = chat_answer(self._reply(body, heard))
        chunks = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith("data: {")]
        chunks = [chunk | {"model": body["model"].replace("deployment", "gpt-4o")} for chunk in chunks]
        chunks[0]["choices"][0]["delta"]["role"] = "assistant"
        if body["model"] == "gpt-4o-mini":
            chunks[-1]["choices"][0]["finish_reason"] = "content_filter"
        chunks[-1]["usage"]["prompt_tokens_details"] = {"cached_tokens": 3, "cache_write_tokens": 4}
        if body["model"] == "uncounted" or (
            body.get("stream") and not body.get("stream_options", {}).get("include_usage")
        ):
            del chunks[-1]["usage"]
        self.billed += 15
        return sse(chunks, tail="data: [DONE]\n\n")

    def _reply(self, body, heard):
        steps = next(text for role, text, *_ in heard if role == "user").split(" ; ")
        step = sum(bool(message.get("tool_calls")) for message in body["messages"])
        if step < len(steps) and "{" in steps[step]:
            spelt = enumerate(call.split(" ", 1) for call in steps[step].split(" & "))
            return [Text("One moment."), *(ToolCall(f"c{step}-{at}", name, json.loads(a)) for at, (name, a) in spelt)]
        answering = {tool["function"]["name"] for tool in body.get("tools") or ()} & {"final_result", "Receipt"}
        if answering:
            return [ToolCall("answer", answering.pop(), {"euros": 11})]
        if body.get("response_format"):
            return [Text('{"euros": 11}')]
        return [Text("Done: " + " | ".join(each[1] for each in heard if each[0] in ("result", "user")))]


def _with_results_in_order(messages):
    """Alone, a call that waited for an approval gives its result after the others."""
    runs = groupby(messages, lambda message: message["role"])
    return [each for _, run in runs for each in sorted(run, key=lambda message: message.get("tool_call_id", ""))]


@dataclass
class Run:
    result: object = None
    error: str | None = None
    approvals: list = field(default_factory=list)
    asked: set = field(default_factory=set)
    shown: str = ""  # to people
    stored: str = ""  # in the framework's own form


@asynccontextmanager
async def hosting(rig, case, *members, config=None, **options):
    config = {"url": "memory://", "worker": {"backoff": 0.001, "drain": 0}, **(config or {})}
    mounted = rig.durable(case.agent, name="shop", **case.options)
    async with Kernel(config, plugins=[plugin(mounted, *members)], **options) as kernel:
        yield kernel


async def finish(kernel, run):
    """Approves whatever is asked, until the turn has ended."""

    async def ended():
        for question in await Desk(kernel).pending():
            if question.id not in run.asked:  # noted first, since a kill may come as soon as it is answered
                run.asked.add(question.id)
                run.approvals.append(question.tool)
            await Desk(kernel).answer(question.id, True, by="ann")
        return await kernel.history("s")

    [record] = await until(ended)
    run.error = record.error
    run.result = record.result and record.result.get("output", record.result["text"])
    run.shown += str([messages_in(record.log), record.result, record.error])
    run.stored = str(record.log)
    return record


class DifferentialSuite:
    rig = None

    @pytest.fixture
    def worlds(self):
        """One for the framework alone, and one for it under `durable()`."""
        alone, hosted = World(), World()
        with serving_chat(alone) as alone.url, serving_chat(hosted) as hosted.url:
            yield alone, hosted

    async def alone(self, feature, world):
        case, run = feature(world), Run()
        try:
            run.result = await self.rig.run_alone(case, run)
        except Exception as error:
            if case.fails_with is None:
                raise
            run.error = repr(error)
        assert (run.error is None) == (case.fails_with is None)
        assert not (case.secret and case.secret in str(run.result))
        return run

    def compare(self, case, expected, found, alone, hosted):
        assert found.result == expected.result, found.error
        assert (case.fails_with or "") in (found.error or "")
        assert sorted(found.approvals) == sorted(expected.approvals)
        assert sorted(hosted.effects) == sorted(alone.effects)
        assert [*dict.fromkeys(hosted.requests)] == [*dict.fromkeys(alone.requests)]
        if case.secret:
            assert case.secret not in found.shown
            assert case.secret not in found.stored or case.secret in expected.stored

    @pytest.mark.parametrize("waits", [False, True], ids=["straight", "waiting"])
    async def test_it_does_what_the_framework_does_alone(self, feature, worlds, waits):
        alone, hosted = worlds
        expected, found, case = await self.alone(feature, alone), Run(), feature(hosted)
        attempts = []

        @hookimpl
        def before_turn(turn):
            attempts.append(turn.id)

        @hookimpl
        async def before_call(turn, call):
            if waits and call.tool.kind in ("model", "tool"):
                await turn.sleep(0.02)

        def watch(update):
            found.shown += str(update.data) if isinstance(update, Output) else ""

        async with hosting(self.rig, case, before_turn, before_call) as kernel, kernel.watch("s", watch):
            await kernel.send("shop", case.prompt, session="s")
            record = await finish(kernel, found)
        self.compare(case, expected, found, alone, hosted)
        assert len(hosted.requests) == len(alone.requests)
        assert sum(each.amounts.get(name, 0) for each in record.usage for name in TOKENS) == alone.billed
        assert len(attempts) > 1 or not (waits and alone.requests)

    async def test_it_does_the_same_if_it_is_killed_before_a_call(self, feature, worlds, request):
        """Before the third call, or with QUIESCE_LONG before each. A kill within a tool leaves its outcome unknown."""
        if not os.environ.get("QUIESCE_LONG") and feature.__name__ not in ("parallel_tools", "approvals"):
            pytest.skip("part of QUIESCE_LONG=1, since each kill waits for a lease to run out")
        alone, hosted = worlds
        if reason := getattr(feature, "differs_after_a_kill", None):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
        expected = await self.alone(feature, alone)
        for point in count(1) if os.environ.get("QUIESCE_LONG") else [3]:
            hosted.effects, hosted.requests = [], []
            case, found, store = feature(hosted), Run(), new_store()
            link = await self.killed_at(point, case, found, store)
            if link.crashed:
                async with hosting(self.rig, case, driver=store) as kernel:
                    await finish(kernel, found)
            self.compare(case, expected, found, alone, hosted)
            if not link.crashed:
                break

    async def killed_at(self, point, case, found, store):
        calls, running = count(1), set()

        @hookimpl
        async def before_call(turn, call):
            if call.tool.kind in ("model", "tool"):
                if not running and next(calls) == point:
                    link.crash()
                    await anyio.sleep_forever()
                running.add(call.id)

        @hookimpl
        def after_call(call):
            running.discard(call.id)

        with anyio.CancelScope() as life:
            link = FaultyLink(store, life.cancel)
            config = {"worker": {"backoff": 0.001, "drain": 0, "lease": 0.3}}
            async with hosting(self.rig, case, before_call, after_call, config=config, driver=link.driver) as kernel:
                await kernel.send("shop", case.prompt, session="s")
                await finish(kernel, found)
        return link


class CountingSuite:
    """Every token is counted and priced. The rig's `on_chat` makes an agent for a model's name."""

    rig = None

    @pytest.fixture
    def world(self):
        with serving_chat(world := World()) as world.url:
            yield world

    @pytest.mark.parametrize("stream", [True, False])
    async def test_the_cache_s_tokens_are_priced_apart(self, world, stream):
        price = {"input": 1e6, "output": 10e6, "cache_read": 100e6, "cache_write": 1000e6}
        case = Case(self.rig.on_chat(world.url), options={"price": price, "stream": stream})
        async with hosting(self.rig, case) as kernel:
            [used] = (await kernel.run("shop", "hi")).usage
        assert used.amounts["cost"] == 3 + 50 + 300 + 4000

    async def test_a_reply_with_no_count_is_estimated(self, world):
        async with hosting(self.rig, Case(self.rig.on_chat(world.url, "uncounted"))) as kernel:
            [used] = (await kernel.run("shop", "word " * 400)).usage
        assert 500 <= used.amounts["input_tokens"] < 550 and 500 <= used.amounts["output_tokens"] < 550

    async def test_a_reply_that_breaks_off_is_estimated(self):
        _, headers, stream = chat_answer([Text("word " * 400)])
        broken = stream[: stream.index("\n\n")] + '\n\ndata: {"error": {"message": "lost", "code": "brand_new"}}\n\n'
        with serving_chat(lambda body: (200, headers, broken)) as url:
            async with hosting(self.rig, Case(self.rig.on_chat(url))) as kernel:
                ending = await kernel.run("shop", "hi")
        assert isinstance(ending, Failed) and [each.amounts["output_tokens"] for each in ending.usage] == [250]
        assert ending.usage[0].amounts["cost"] > 0

    @pytest.mark.parametrize("model", ["deployment", "unheard-of"])
    async def test_a_money_budget_is_never_spent_for_free(self, world, model):
        config = {"budgets": {"agents": {"shop": {"money": 1e-9}}}}
        async with hosting(self.rig, Case(self.rig.on_chat(world.url, model)), config=config) as kernel:
            endings = [await kernel.run("shop", "hi") for _ in range(3)]
        assert len(world.requests) == 1 and all(isinstance(each, Failed) for each in endings[1:])
        assert "is spent" in endings[1].error or "price=" in endings[1].error
