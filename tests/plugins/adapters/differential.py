"""Each feature of a framework, run alone and under `durable()`, through its real SDK against a scripted server.

A feature is a function from a `World` to a `Case`, and may be async. Each package subclasses `SameAsAloneSuite`.
"""

import inspect
import json
import os
import random
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby, product

import pytest
from pydantic import BaseModel

from quiesce import Failed, Kernel, Output, Turn, Waiting, handler, hookimpl
from quiesce.chat import Desk
from quiesce.contracts.control import Children
from quiesce.contracts.messages import Text, ToolCall
from quiesce.contracts.usage import TOKENS
from quiesce.drivers import Driver
from quiesce.shared.conversation import messages_in
from quiesce.testing._reruns import _Stop, _StoppingLedger
from tests.kernel.rig import new_store
from tests.plugins.adapters import services
from tests.plugins.adapters.recorded import serving_chat
from tests.plugins.models.dialects import SSE, chat_answer, chat_heard, sse
from tests.support import long, plugin, until

CARD = "4111-1111-1111-1111"
PLAN = 'find {} ; refund {"euros": 5} & refund {"euros": 6}'
IS_LONG = bool(os.environ.get("QUIESCE_LONG"))
# Outside `make test-long`, the features that each of these ways is tried with
STOPPED = ("approvals", "a_tool_s_http_error")
STOPS = 6  # a seeded sample
AS_A_CHILD = ("approvals", "typed_by_a_tool", "typed_output", "an_output_guardrail", "pii_in_a_reply")
SHIPPING = 'ship {"parcels": 2} & ship {"parcels": 0} ; find {}'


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
        self.stack = AsyncExitStack()  # for what a feature connects

    def serve_another_path(self, request):
        body = request.json
        if request.path == "/mcp":
            return services.mcp(body, self.effects) if body else (405, {}, "")
        for item in body["input"]:
            if isinstance(item, dict) and item.get("type") == "function_call":
                item.pop("status", None)  # LangChain keeps it from a whole reply, and not from a stream
        sent = [body.get(key) for key in ("model", "input", "tools", "context_management")]
        self.requests.append(json.dumps(sent, sort_keys=True))
        self.billed += 15
        paths = {"/embeddings": services.embeddings, "/responses/compact": services.compacted}
        return paths.get(request.path, services.responses)(body)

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


@asynccontextmanager
async def a_world():
    world = World()
    with serving_chat(world, world.serve_another_path) as world.url:
        async with world.stack:
            yield world


@pytest.fixture
async def world():
    async with a_world() as world:
        yield world


async def case_of(feature, world):
    case = feature(world)
    return await case if inspect.isawaitable(case) else case


class Features(list):
    """A decorator that collects them."""

    def __call__(self, feature):
        self.append(feature)
        return feature


def tokens_in(ending):
    return sum(each.amounts.get(name, 0) for each in ending.usage for name in TOKENS)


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
    history: list = field(default_factory=list)  # in the framework's own form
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
    run.history = record.log
    return record


class DifferentialSuite:
    @pytest.fixture
    async def worlds(self):
        """One for the framework alone, and one for it under `durable()`."""
        async with a_world() as alone, a_world() as hosted:
            yield alone, hosted

    async def alone(self, feature, world):
        case = await case_of(feature, world)
        run = Run()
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
            assert case.secret not in str(found.history) or case.secret in str(expected.history)

    @pytest.mark.parametrize("waits", [pytest.param(False, marks=long), True], ids=["straight", "waiting"])
    async def test_it_does_what_the_framework_does_alone(self, feature, worlds, waits):
        alone, hosted = worlds
        expected = await self.alone(feature, alone)
        case = await case_of(feature, hosted)
        found = Run()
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
        assert tokens_in(record) == alone.billed
        assert len(attempts) > 1 or not (waits and alone.requests)

    async def test_it_does_the_same_as_a_child(self, feature, worlds):
        if not (IS_LONG or feature.__name__ in AS_A_CHILD):
            pytest.skip("part of `make test-long`")
        alone, hosted = worlds
        expected = await self.alone(feature, alone)
        case = await case_of(feature, hosted)
        found = Run()

        @handler
        async def parent(turn: Turn, event, children: Children):
            return {"text": "", "output": await children.run(turn, "agent:shop", case.prompt)}

        async with hosting(self.rig, case, parent) as kernel, kernel.watch("s", found.watch):
            await kernel.send("test.parent", session="s")
            await finish(kernel, found)
        self.compare(case, expected, found, alone, hosted)

    async def test_it_does_the_same_wherever_it_is_stopped(self, feature, worlds):
        """Just before each commit lands, and just after. The next attempt has only the journal, as after a kill."""
        if not (IS_LONG or feature.__name__ in STOPPED):
            pytest.skip("part of `make test-long`")
        alone, hosted = worlds
        expected = await self.alone(feature, alone)
        case = await case_of(feature, hosted)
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
            points = [*product(range(1, ledger.commits["whole"] + 1), [False, True])]
            if not IS_LONG:
                points = random.Random(feature.__name__).sample(points, STOPS)
            for commit, after in points:
                session = f"{commit}-{after}"
                ledger.stops[session] = _Stop(commit, after, 0)
                await check(session)
        assert len(in_doubt) < len(ledger.stops)


class ConversationSuite:
    """For the features that leave something in the history: the next turn sends what it would send alone."""

    async def test_a_second_turn_is_the_same(self, lasting):
        async with a_world() as alone, a_world() as hosted:
            expected = Run()
            first = await case_of(lasting, alone)
            await self.rig.run_alone(first, expected)
            result = await self.rig.run_alone(replace(first, prompt="And again."), expected)
            case = await case_of(lasting, hosted)
            async with hosting(self.rig, case) as kernel:
                endings = [await kernel.run("shop", prompt, session="s") for prompt in (case.prompt, "And again.")]
        assert hosted.requests == alone.requests
        assert endings[1].result == {"text": result}
        assert sum(map(tokens_in, endings)) == alone.billed


def chat_ending(reason):
    _, _, stream = chat_answer([Text("So far")])
    return (
        200,
        SSE,
        stream.replace('"stop"', f'"{reason}"').replace('"delta": {"c', '"delta": {"role": "assistant", "c'),
    )


class EndingsSuite:
    """An answer that is cut short or refused passes for no whole one, and costs no later message its answer."""

    @pytest.mark.parametrize("stream", [True, False])
    @pytest.mark.parametrize(
        ("api", "reason", "stop"),
        [
            ("chat", "length", "max_tokens"),
            ("chat", "content_filter", "refusal"),
            ("responses", "max_output_tokens", "max_tokens"),
            ("responses", "content_filter", "refusal"),
        ],
    )
    async def test_a_reply_that_stops_early_is_never_a_whole_answer(self, api, reason, stop, stream):
        bodies = []

        def on_chat(body):
            bodies.append(body)
            return chat_ending(reason if len(bodies) == 1 else "stop")

        def on_responses(request):
            bodies.append(request.json)
            return services.saying(request.json, "So far", reason if len(bodies) == 1 else None)

        with serving_chat(on_chat, on_responses) as url:
            agent = self.rig.on_chat(url) if api == "chat" else self.rig.on_loopback(url)
            async with hosting(self.rig, Case(agent, options={"stream": stream})) as kernel:
                short, whole = [await kernel.run("shop", prompt, session="s") for prompt in ("first", "second")]
        assert isinstance(short, Failed) or short.result.get("stop") == stop
        assert whole.result["text"] == "So far" and "stop" not in whole.result
        assert len(bodies) == 2 and ("first" in str(bodies[1])) == (stop != "refusal")
        assert tokens_in(short) == 15


class CountingSuite:
    """Every token is counted and priced. The rig's `on_chat` makes an agent for a model's name."""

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


class SameAsAloneSuite(DifferentialSuite, ConversationSuite, EndingsSuite, CountingSuite):
    """A subclass has a `rig`, its `features`, and those of them that are `lasting` in the history."""

    def pytest_generate_tests(self, metafunc):
        for name, values in {"feature": self.features, "lasting": self.lasting}.items():
            if name in metafunc.fixturenames:
                metafunc.parametrize(name, values)
