"""Each feature of a framework, run alone and under `durable()`, through its real SDK against a scripted server.

A subclass has a `rig`, and a `feature` fixture: a function from a `World` to a `Case`.
"""

import json
import os
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import groupby, product

import pytest
from pydantic import BaseModel

from quiesce import Failed, Kernel, Output, Waiting, hookimpl
from quiesce.chat import Desk
from quiesce.contracts.messages import Text, ToolCall
from quiesce.contracts.usage import TOKENS
from quiesce.drivers import Driver
from quiesce.shared.conversation import messages_in
from quiesce.testing._reruns import _Stop, _StoppingLedger
from tests.kernel.rig import new_store
from tests.plugins.adapters.recorded import serving_chat
from tests.plugins.models.dialects import chat_answer, chat_heard, sse
from tests.support import long, plugin, until

CARD = "4111-1111-1111-1111"
PLAN = 'find {} ; refund {"euros": 5} & refund {"euros": 6}'
STOPPED_IN_CI = ("approvals", "a_tool_s_http_error")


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
        if body["model"] == "silent":
            return [Text(" ")]
        if body["model"] == "selector":
            return [Text('{"tools": ["find", "refund"]}')]
        if body["model"] == "helper":
            return [Text("Helped.")]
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
    parked_on: list = field(default_factory=list)

    def watch(self, update):
        if isinstance(update, Output):
            self.shown += str(update.data)
        elif isinstance(update, Waiting):
            self.parked_on += [key for key in update.keys if key.startswith("go/")]


@asynccontextmanager
async def hosting(rig, case, *members, config=None, **options):
    config = {"url": "memory://", "worker": {"backoff": 0.001, "drain": 0}, **(config or {})}
    mounted = rig.durable(case.agent, name="shop", **case.options)
    async with Kernel(config, plugins=[plugin(mounted, *members)], **options) as kernel:
        yield kernel


async def finish(kernel, run, session="s"):
    """Approves whatever is asked and ends each wait once the turn has parked, until the turn has ended."""

    async def ended():
        while run.parked_on:
            await kernel.put(run.parked_on.pop(), True)
        for question in await Desk(kernel).pending():
            if question.id not in run.asked:  # noted first, since a kill may come as soon as it is answered
                run.asked.add(question.id)
                run.approvals.append(question.tool)
            await Desk(kernel).answer(question.id, True, by="ann")
        return await kernel.history(session)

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

    @pytest.mark.parametrize("waits", [pytest.param(False, marks=long), True], ids=["straight", "waiting"])
    async def test_it_does_what_the_framework_does_alone(self, feature, worlds, waits):
        alone, hosted = worlds
        expected, found, case = await self.alone(feature, alone), Run(), feature(hosted)
        attempts = []
        cannot_wait = set()

        @hookimpl
        def before_turn(turn):
            attempts.append(turn.id)

        @hookimpl
        async def before_call(turn, call):
            if call.tool.effect == "once":
                cannot_wait.add(call.id)
            if waits and call.tool.kind in ("model", "tool") and call.parent not in cannot_wait:
                await turn.wait(f"go/{call.id}")

        async with hosting(self.rig, case, before_turn, before_call) as kernel, kernel.watch("s", found.watch):
            await kernel.send("shop", case.prompt, session="s")
            record = await finish(kernel, found)
        self.compare(case, expected, found, alone, hosted)
        assert len(hosted.requests) == len(alone.requests)
        assert sum(each.amounts.get(name, 0) for each in record.usage for name in TOKENS) == alone.billed
        assert len(attempts) > 1 or not (waits and alone.requests)

    async def test_it_does_the_same_wherever_it_is_stopped(self, feature, worlds):
        """Just before each commit lands, and just after. The next attempt has only the journal, as after a kill."""
        if not (os.environ.get("QUIESCE_LONG") or feature.__name__ in STOPPED_IN_CI):
            pytest.skip("part of `make test-long`")
        alone, hosted = worlds
        expected = await self.alone(feature, alone)
        case = feature(hosted)
        store = new_store()
        ledger = _StoppingLedger(store.ledger)
        driver = Driver(ledger, store.bus, store.services, applies_updates=store.applies_updates)
        in_doubt = set()

        @hookimpl
        def settle_call(turn):
            in_doubt.add(turn.session)

        async def check(session):
            hosted.effects = []
            hosted.requests = []
            found = Run()
            async with kernel.watch(session, found.watch):
                await kernel.send("shop", case.prompt, session=session)
                await finish(kernel, found, session)
            for name, effect in case.options.get("effects", {}).items():
                while effect == "none" and hosted.effects.count(name) > alone.effects.count(name):
                    hosted.effects.remove(name)  # such a tool may run again
            if session in in_doubt:  # a tool was cut short, and the model is told so
                assert not Counter(hosted.effects) - Counter(alone.effects)
                assert not (case.secret and case.secret in found.shown)
            else:
                self.compare(case, expected, found, alone, hosted)

        async with hosting(self.rig, case, settle_call, driver=driver) as kernel:
            await check("whole")
            for commit, after in product(range(1, ledger.commits["whole"] + 1), [False, True]):
                session = f"{commit}-{after}"
                ledger.stops[session] = _Stop(commit, after, 0)
                await check(session)
        assert len(in_doubt) < len(ledger.stops)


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

    async def test_a_price_that_a_reload_gives_lifts_the_refusal(self, world):
        config = {"budgets": {"agents": {"shop": {"money": 1}}}}
        agent = self.rig.on_chat(world.url, "unheard-of")
        async with hosting(self.rig, Case(agent), config=config) as kernel:
            await kernel.run("shop", "hi")
            assert "price=" in (await kernel.run("shop", "hi")).error
            await kernel.load(plugin(self.rig.durable(agent, name="shop", price={"input": 1, "output": 1})))
            assert (await kernel.run("shop", "hi")).result == {"text": "Done: hi"}

    async def test_an_empty_answer_fails_unless_the_agent_may_stay_silent(self, world):
        agent = self.rig.on_chat(world.url, "silent")
        async with hosting(self.rig, Case(agent)) as kernel:
            assert "may_stay_silent" in (await kernel.run("shop", "hi")).error
        async with hosting(self.rig, Case(agent, options={"may_stay_silent": True})) as kernel:
            assert not (await kernel.run("shop", "hi")).result["text"].strip()
