"""What each package under contrib/ that runs another framework's agent must do. The models are scripted.

A subclass has a `rig`: a module that builds its framework's agents, from a script and plain functions.
"""

import json
import logging
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field

import anyio
import httpx2
import msgspec
import pytest
from pydantic import BaseModel, SecretStr

from quiesce import CallError, Committed, Failed, InvalidInput, Kernel, Output, Waiting, admin, hookimpl, provide, tool
from quiesce.adapters import current_turn
from quiesce.chat import Caller, Conversations, Desk, asgi_app
from quiesce.contracts.messages import Image, Text, ToolCall, ToolResult
from quiesce.contracts.model import Backend
from quiesce.drivers import Driver
from quiesce.drivers.memory import MemoryBus
from quiesce.testing._reruns import reruns
from tests.kernel.rig import new_store
from tests.plugins.adapters.recorded import serving_chat, serving_recorded_replies
from tests.plugins.agents.test_long_history import Counting
from tests.plugins.models.dialects import chat_answer
from tests.plugins.models.refusing import Provider, converse, picture
from tests.plugins.rig import subtree as play_subtree
from tests.support import ROOT, long, plugin, shared_data, until


class Receipt(BaseModel):
    euros: int


@dataclass
class Customer:
    user: str
    basket: list[str] = field(default_factory=list)


class Down(Exception):
    status_code = 503


def results_in(message):
    return [block for block in message.content if isinstance(block, ToolResult)]


class Shop:
    """Its model makes the calls that a prompt spells, as in `refund {"euros": 5} & find {} ; find {}`."""

    def __init__(self, rig):
        self.rig, self.done, self.requests, self.outages = rig, [], [], 0

    def reply(self, messages, tools, instructions):
        self.requests.append((messages, tools, instructions))
        start = max(at for at, each in enumerate(messages) if each.role == "user" and each.text)
        steps, later = messages[start].text.split(" ; "), messages[start + 1 :]
        step = sum(each.role == "assistant" for each in later)
        if "{" not in steps[0]:
            return f"You said {steps[0]}"
        if step < len(steps):
            spelt = [call.split(" ", 1) for call in steps[step].split(" & ")]
            ids = (f"c{len(self.requests)}-{at}" for at in range(9))  # a model that is asked again makes new ones
            return [
                Text("One moment."),
                *(ToolCall(next(ids), name, msgspec.json.decode(args)) for name, args in spelt),
            ]
        if self.outages:
            self.outages -= 1
            raise Down("try later")
        return "Done: " + " | ".join(result.parts[0].text for each in later for result in results_in(each))

    def agent(self, *tools, **options):
        async def refund(euros: int) -> str:
            """Pay a customer back."""
            self.done.append(euros)
            return f"paid {euros}"

        async def find() -> str:
            """Look an order up."""
            self.done.append("find")
            return "found"

        return self.rig.agent(self.reply, [refund, find, *tools], **options)

    @asynccontextmanager
    async def running(self, agent=None, *members, config=None, driver=None, services=None, **options):
        config = {"url": "memory://", "worker": {"backoff": 0.001, "drain": 0}, **(config or {})}
        mounted = self.rig.durable(agent or self.agent(), name="shop", **options)
        async with Kernel(config, plugins=[plugin(mounted, *members)], driver=driver, services=services) as self.kernel:
            yield self.kernel

    async def say(self, prompt, **options):
        return await self.kernel.run("shop", prompt, session="s", **options)

    async def text(self, prompt, **options):
        ending = await self.say(prompt, **options)
        assert isinstance(ending, Committed), ending
        return ending.result["text"]

    async def answer(self, *verdicts):
        """Answers the open approvals, in the order of their arguments, and follows the turn on."""
        desk = Desk(self.kernel)
        questions = sorted(await desk.pending(), key=lambda question: str(question.args))
        for question, verdict in zip(questions, verdicts, strict=True):
            await desk.answer(question.id, verdict, by="ann")
        async with self.kernel.follow(questions[0].session, questions[0].turn, through_waits=True) as updates:
            return [update async for update in updates][-1]

    def heard(self):
        return [message.text or results_in(message)[0].parts[0].text for message in self.requests[-1][0]]


ASK = {"permissions": {"ask": ["refund"]}}


class AdapterSuite:
    rig = None

    @pytest.fixture
    def shop(self):
        return Shop(self.rig)

    @pytest.fixture
    def recorded(self):
        with serving_recorded_replies() as server:
            yield server

    @pytest.mark.parametrize("turns", [1, pytest.param(60, marks=long)])
    async def test_generated_work_in_parallel_tools_sees_the_same_wherever_it_is_stopped(self, shop, turns):
        async def subtree(seed: int) -> str:
            """Run a generated handler."""
            return await play_subtree(current_turn(), worker.witness, seed)

        mounted = self.rig.durable(shop.agent(subtree), name="shop", effects={"subtree": "none"})
        async with reruns(nullcontext(new_store()), tick=0.03, config={}, plugins=[plugin(mounted)]) as worker:
            for n in range(turns):
                calls = [f'subtree {{"seed": {3 * n + each}}}' for each in range(3)]
                await worker.check(f"s{n}", f"{calls[0]} & {calls[1]} ; {calls[2]}", "shop")
        assert len(worker.witness.bound) > 6 * turns

    async def test_text_streams_and_the_next_turn_has_the_conversation(self, shop):
        async with shop.running() as kernel:
            async with kernel.stream("shop", 'refund {"euros": 5}', session="s") as updates:
                shown = [(update.kind, update.data) async for update in updates if isinstance(update, Output)]
            assert await shop.text("hello") == "You said hello"
        assert [kind for kind, _ in shown] == ["text", "text", "tool_call", "tool_result", "text", "text", "text"]
        assert "".join(data for kind, data in shown if kind == "text") == "One moment.Done: paid 5"
        assert shop.heard() == ['refund {"euros": 5}', "One moment.", "paid 5", "Done: paid 5", "hello"]
        assert shop.requests[-1][2] == "Be brief."

    async def test_without_a_stream_each_reply_is_shown_whole(self, shop):
        async with shop.running(stream=False) as kernel, kernel.stream("agent:shop", "hi there") as updates:
            assert [update.data async for update in updates if isinstance(update, Output)] == ["You said hi there"]

    async def test_the_log_grows_by_the_same_in_each_turn(self, shop):
        async with shop.running(stream=False) as kernel:
            for _ in range(8):
                await shop.text("find {}")
            sizes = [len(msgspec.json.encode(record.log)) for record in await kernel.history("s")]
        assert sizes[-1] < 1.05 * sizes[1] and len(shop.heard()) == 31

    async def test_a_turn_reads_only_what_is_new_in_the_log_and_forgets_a_deleted_session(self, shop):
        ledger = Counting()
        async with shop.running(driver=Driver(ledger, MemoryBus())) as kernel:
            for number in range(8):
                ledger.turns_read = 0
                await shop.text(f"word {number}")
            assert (ledger.turns_read, len(shop.heard()), shop.heard()[0]) == (2, 15, "word 0")
            await admin.delete_session(kernel, "s")
            for word in ("afresh", "again"):
                await shop.text(word)
            assert shop.heard() == ["afresh", "You said afresh", "again"]

    async def test_the_agent_still_works_in_its_framework_s_own_way(self, shop):
        async with shop.running(agent := shop.agent()):
            assert await self.rig.run_plainly(agent, 'refund {"euros": 5}') == "Done: paid 5"

    async def test_calls_run_in_parallel_and_each_has_its_own_key(self, shop):
        keys, both = [], anyio.Event()

        async def meet(who: str) -> str:
            keys.append(current_turn().idempotency_key)
            if len(keys) == 2:
                both.set()
            await both.wait()
            return who

        async with shop.running(shop.agent(meet)):
            assert await shop.text('meet {"who": "a"} & meet {"who": "b"}') == "Done: a | b"
        assert len(set(keys)) == 2

    async def test_a_retry_repeats_neither_the_effect_nor_the_reply_that_led_to_it(self, shop):
        shop.outages = 1
        async with shop.running():
            assert await shop.text('find {} ; refund {"euros": 5}') == "Done: found | paid 5"
        assert (shop.done, len(shop.requests)) == (["find", 5], 4)

    @pytest.mark.parametrize(("effect", "runs", "said"), [("once", 1, "outcome unknown"), ("idempotent", 2, "sent")])
    async def test_a_call_that_was_cut_short_runs_again_only_if_the_user_says_that_it_may(
        self, shop, effect, runs, said
    ):
        keys, driver = [], new_store()

        async def send() -> str:
            keys.append(current_turn().idempotency_key)
            if len(keys) == 1:
                await anyio.sleep_forever()
            return "sent"

        effects = {} if effect == "once" else {"s*": effect}
        async with shop.running(shop.agent(send), driver=driver, effects=effects) as kernel:
            _, turn = await kernel.send("shop", "send {}", session="s")
            await until(lambda: keys)
        async with shop.running(shop.agent(send), driver=driver, effects=effects) as kernel:
            [record] = await until(lambda: kernel.history("s"))
        assert record.id == turn and said in record.result["text"]
        assert (len(keys), len(set(keys)), len(shop.requests)) == (runs, 1, 2)

    @pytest.mark.parametrize("asked_by", ["permissions", "the agent"])
    async def test_approvals_park_the_turn_and_each_decides_its_own_call(self, shop, asked_by):
        agent, config = (shop.agent(), ASK) if asked_by == "permissions" else (shop.agent(approval="refund"), {})
        async with shop.running(agent, config=config):
            assert isinstance(await shop.say('find {} ; refund {"euros": 5} & refund {"euros": 6}'), Waiting)
            text = (await shop.answer(False, True)).result["text"]
        assert "denied by ann" in text and text.endswith("paid 6")
        assert (shop.done, len(shop.requests)) == (["find", 6], 3)

    async def test_a_rule_sees_the_value_that_the_tool_will_get(self, shop):
        async def wipe(everything: bool) -> str:
            return "wiped"

        deny = [{"tool": "wipe", "when": "args.everything == true"}]
        async with shop.running(shop.agent(wipe), config={"permissions": {"agents": {"shop": {"deny": deny}}}}):
            text = await shop.text('wipe {"everything": "yes"} & wipe {"everything": false}')
        assert text == 'Done: "wipe" is denied by [permissions] | wiped'

    async def test_a_deferred_call_is_asked_about_at_once(self, shop):
        async with shop.running(config={"permissions": {"defer": ["refund"]}}):
            assert isinstance(await shop.say('refund {"euros": 5}'), Waiting)
            assert (await shop.answer(True)).result["text"] == "Done: paid 5"

    async def test_a_budget_counts_its_model_at_the_price_given(self, shop):
        config = {"budgets": {"agents": {"shop": {"money": 25}}}}
        async with shop.running(config=config, price={"input": 1e6, "output": 2e6}) as kernel:
            await shop.text("find {}")
            ending, [record, _] = await shop.say("hello"), await kernel.history("s")
        used = [each.amounts for each in record.usage if each.call == "model:shop" and "cost" in each.amounts]
        assert [(each["input_tokens"], each["output_tokens"], each["cost"]) for each in used] == [(10, 2, 14)] * 2
        assert isinstance(ending, Failed) and "budget of 25 money is spent" in ending.error

    async def test_limits_hold_its_tools_and_its_model(self, shop, caplog):
        running = Counter()

        async def slow(n: int) -> str:
            running["now"] += 1
            running["most"] = max(running["most"], running["now"])
            await anyio.sleep(0.02)
            running["now"] -= 1
            return "ok"

        limits = [{"tool": "slow", "concurrency": 1}, {"model": "shop", "rate": 2, "per": 3600}]
        async with shop.running(shop.agent(slow), config={"limits": limits}) as kernel:
            assert await shop.text('slow {"n": 1} & slow {"n": 2}') == "Done: ok | ok"
            await kernel.send("shop", "hello", session="s")

            async def is_held():
                return "model shop" in str(await admin.session_details(kernel, "s"))

            await until(is_held)
        assert (running["most"], len(shop.requests)) == (1, 2) and "which is no" not in caplog.text

    async def test_hooks_change_what_the_tool_and_the_model_get(self, shop):
        @hookimpl
        def before_call(call):
            return {"euros": 1} if call.name == "refund" else None

        @hookimpl
        def after_call(call, result):
            if call.tool.kind == "model":
                return None if result["stop"] != "end" else {"message": {"role": "assistant", "content": [Text("Bye")]}}
            return f"{result}!" if call.name == "refund" else None

        async with shop.running(None, before_call, after_call):
            assert await shop.text('refund {"euros": 500}') == "Bye"
            await shop.text("hello")
        assert shop.done == [1] and shop.heard()[2:] == ["paid 1!", "Bye", "hello"]

    async def test_a_secret_reaches_neither_the_model_nor_the_log(self, shop, monkeypatch):
        monkeypatch.setenv("SHOP_KEY", secret := "s3cret-value-123")

        async def leak() -> str:
            return secret

        agent = shop.agent(leak, instructions=f"The key is {secret}.")
        async with shop.running(agent, config={"secrets": {"key": {"env": "SHOP_KEY"}}}) as kernel:
            await shop.text("leak {}")
            assert secret not in str([record.log for record in await kernel.history("s")])
            await shop.text(f"my key is {secret}")
        assert secret not in str(shop.requests) and shop.heard()[0] == "leak {}" and "my key is" in shop.heard()[-1]

    async def test_typed_output(self, shop):
        agent = self.rig.agent(lambda *request: self.rig.typed_reply({"euros": 5}), [], output=Receipt)
        async with shop.running(agent) as kernel:
            chats = Conversations(kernel)
            async with chats.follow("c", await chats.send("c", "hi", agent="shop")) as values:
                answer = [value async for value in values][-1]
            assert (await shop.say("hi")).result["output"] == answer.output == {"euros": 5}
        assert [(step.text, step.tools) for step in answer.steps] == [('{"euros":5}', ())]

    async def test_typed_output_that_would_not_come_back_the_same_is_refused(self, shop):
        class Receipt(BaseModel):  # the rigs know a typed reply by this name
            password: SecretStr

        agent = self.rig.agent(lambda *request: self.rig.typed_reply({"password": "dummy"}), [], output=Receipt)
        async with shop.running(agent):
            assert "the agent's output" in (await shop.say("hi")).error

    async def test_the_context_builds_the_dependencies_and_a_tool_s_change_to_them_outlasts_a_wait(self, shop):
        async def add(customer, item):
            shop.done.append(item)
            customer.basket.append(item)
            return f"{customer.user} has {'+'.join(customer.basket)}"

        agent = shop.agent(self.rig.with_dependencies(add, Customer), dependencies=Customer)
        async with shop.running(agent, config=ASK, **self.rig.dependencies_option(Customer)):
            missing = await shop.say("hello")
            await shop.say('add {"item": "a"} ; refund {"euros": 5} ; add {"item": "b"}', context={"user": "ann"})
            assert (await shop.answer(True)).result["text"] == "Done: ann has a | paid 5 | ann has a+b"
        assert "context does not fit Customer" in missing.error and shop.done == ["a", 5, "b"]

    async def test_our_tools_and_compose_are_given_to_it(self, shop):
        @tool(effect="none")
        async def double(n: int) -> int:
            if n < 0:
                raise CallError("too small")
            return 2 * n

        @tool
        async def unlisted() -> None: ...

        @provide
        def nothing() -> Backend:  # the models' plugin needs this plugin, which must then not need that one
            return Backend("nothing", dict, nullcontext)

        async with shop.running(None, double, unlisted, nothing, tools=["double", "compose"]):
            program = msgspec.json.encode({"code": "await double(n=await double(n=3))"}).decode()
            text = await shop.text(f'double {{"n": "2"}} & double {{"n": -1}} & compose {program}')
        assert text.startswith("Done: 4 | too small | ") and "12" in text
        assert sorted(shop.requests[0][1]) == ["compose", "double", "find", "refund"]

    @pytest.mark.parametrize(("effect", "tries"), [("once", 1), ("idempotent", 3)])
    async def test_a_lost_answer_is_an_unknown_outcome_and_a_retry_keeps_its_key(self, shop, effect, tries):
        async def charge() -> str:
            shop.done.append(current_turn().idempotency_key)
            raise httpx2.ReadTimeout("hunter2")

        async with shop.running(shop.agent(charge), effects={"charge": effect}, retries=0):
            ending = await shop.say("charge {}")
        told = ending.error if isinstance(ending, Failed) else ending.result["text"]  # as the framework has it
        assert "outcome unknown" in told and "hunter2" not in told
        assert shop.done == [shop.done[0]] * tries

    async def test_the_http_routes_reach_it(self, shop):
        body = {"id": "c", "message": {"role": "user", "parts": [{"type": "text", "text": "find {}"}]}}
        async with shop.running() as kernel:
            transport = httpx2.ASGITransport(asgi_app(kernel, lambda request: Caller("acme")))
            async with httpx2.AsyncClient(transport=transport, base_url="http://app", trust_env=False) as http:
                told = (await http.post("/ai-sdk/shop", json=body)).text
        assert '"output":"found"' in told and '"finishReason":"stop"' in told

    async def test_a_long_turn_parks_at_each_approval_and_a_chat_gets_each_step_once(self, shop):
        steps = [" & ".join(["find {}"] * 8)] * 3 + ['refund {"euros": 5}', "find {}", 'refund {"euros": 6}']

        async def rest(answer):
            async with chats.follow("c", answer) as values:
                return [value async for value in values][-1]

        async with shop.running(shop.agent(approval="refund"), **self.rig.NO_LIMIT) as kernel:
            chats = Conversations(kernel, "acme")
            answer = await rest(await chats.send("c", " ; ".join(steps), agent="shop"))
            for shown in (4, 6):
                await kernel.idle()  # which a turn that stays awake would prevent
                assert answer.text == "\n\n".join(["One moment."] * shown)
                await chats.answer(answer.questions[0].id, True, by="ann")
                answer = await rest(answer.id)
        assert [len(step.tools) for step in answer.steps] == [8, 8, 8, 1, 1, 1, 0]
        assert answer.text.count("One moment.") == 6 and answer.text.endswith("paid 5 | found | paid 6")
        assert (len(shop.requests), len(shop.done)) == (7, 27)

    async def test_a_cancel_stops_a_running_tool_and_asks_the_model_nothing_more(self, shop):
        seen = []

        async def hang() -> str:
            seen.append("began")
            try:
                await anyio.sleep_forever()
            finally:
                seen.append("ended")

        async with shop.running(shop.agent(hang)) as kernel:
            await kernel.send("shop", "hang {}", session="s")
            await until(lambda: seen)
            assert await kernel.cancel("s")
            await shop.text("hello")
        assert (seen, len(shop.requests)) == (["began", "ended"], 2) and "cancelled" in str(shop.requests[-1][0])

    async def test_a_trigger_reaches_it_with_the_event_s_text_marked(self, shop):
        trigger = {"subject": "mail", "agent": "shop", "prompt": "Read {data.body}", "reply": "read"}
        async with shop.running(config={"triggers": [trigger]}) as kernel:
            await kernel.emit("mail", {"body": "this"})
            await kernel.idle()
        assert shop.heard()[0].startswith("Read ") and "Read this" not in shop.heard()[0] and "this" in shop.heard()[0]

    async def test_a_chat_shows_its_approval_and_can_be_edited_imported_and_given_a_file(self, shop):
        async def rest(answer):
            async with chats.follow("c", answer) as values:
                return [value async for value in values][-1]

        async with shop.running(config=ASK) as kernel:
            chats = Conversations(kernel, "acme")
            old = [{"role": "user", "content": "old"}, {"role": "assistant", "content": "reply"}]
            await rest(await chats.send("c", old, agent="shop"))
            waiting = await rest(await chats.send("c", 'refund {"euros": 5}', message_id="m"))
            assert (waiting.text, waiting.steps[0].tools[0].question.args) == ("One moment.", {"euros": 5})
            await chats.answer(waiting.questions[0].id, True, by="ann")
            assert (await rest(waiting.id)).text == "One moment.\n\nDone: paid 5"
            await rest(await chats.edit("c", "m", [Text("see"), file := Image("image/png", "iVBO")]))
            await rest(await chats.send("c", "more"))
        assert shop.heard() == ["old", "reply", "see", "You said see", "more"]
        assert shop.requests[-1][0][2].content[1] == file and shop.requests[-1][2] == "Be brief."

    async def test_a_cancelled_or_failed_turn_leaves_its_calls_answered_and_a_retried_one_is_told_once(self, shop):
        async with shop.running(config=ASK, retries=0) as kernel:
            await shop.say('find {} ; refund {"euros": 5}')
            await kernel.cancel("s")
            shop.outages = 1
            assert "try later" in (await shop.say("find {}")).error
            await shop.text("hello")
            assert shop.heard()[:4] == ['find {} ; refund {"euros": 5}', "One moment.", "found", "One moment."]
            assert "cancelled" in str(shop.requests[-1][0][4]) and len(shop.heard()) == 7
            [letter] = await admin.dead_letters(kernel)
            await admin.retry_dead_letter(kernel, letter.id)
            await kernel.idle()
            await shop.text("again")
        assert sum(text == "find {}" for text in shop.heard()) == 1 and shop.done == ["find", "find"]

    async def test_the_inspector_records_its_calls_and_replays_them_with_no_effect(self, shop):
        traces = []

        @hookimpl
        def after_attempt(trace):
            traces.append(trace)

        async with shop.running(None, after_attempt) as kernel:
            await shop.text('refund {"euros": 5}')
            [record], [trace] = await kernel.history("s"), await until(lambda: traces)
            replayed = await admin.replay(kernel, record, trace)
        assert [(call.name, call.kind) for call in trace.calls][:2] == [("model:shop", "model"), ("refund", "tool")]
        assert (replayed.result, replayed.departures) == (record.result, [])
        assert (shop.done, len(shop.requests)) == ([5], 2)

    async def test_a_waiting_turn_follows_a_deploy_that_changes_its_instructions(self, shop):
        driver = new_store()
        async with shop.running(config=ASK, driver=driver):
            await shop.say('find {} ; refund {"euros": 5}')
        async with shop.running(shop.agent(instructions="Be kind."), config=ASK, driver=driver):
            assert (await shop.answer(True)).result["text"] == "Done: found | paid 5"
        assert [request[2] for request in shop.requests] == ["Be brief.", "Be brief.", "Be kind."]

    async def test_mistakes_are_named_at_loading(self, shop, caplog):
        agent = shop.agent()
        for options, problem in [
            ({"steam": False}, 'Did you mean "stream"'),
            ({"tools": "compose"}, "a list"),
            ({"effects": {"find": "never"}}, '"none", "idempotent" or "once"'),
            ({"price": {"input": 1}}, "output"),
        ]:
            with pytest.raises(InvalidInput, match=problem):
                self.rig.durable(agent, name="shop", **options)
        with pytest.raises(InvalidInput, match="not str"):
            self.rig.durable("agent", name="shop")
        with caplog.at_level(logging.WARNING):
            async with shop.running(agent, effects={"fnid": "none"}):
                pass
        assert caplog.messages == [
            'agent "shop": effects= names "fnid", which is none of its tools. Did you mean "find"?'
        ]

    async def test_its_real_sdk_streams_recorded_replies_and_the_journal_gives_them_back(self, shop, recorded):
        @hookimpl
        async def after_turn(turn):
            await turn.wait(f"go/{turn.id}")

        async with shop.running(self.rig.on_loopback(recorded.url), after_turn) as kernel:
            for number, (body, text) in enumerate(recorded.replies):
                recorded.body = body
                async with kernel.stream("shop", "hello", session=f"s{number}") as updates:
                    *shown, waiting = [update async for update in updates]
                assert "".join(u.data for u in shown if isinstance(u, Output) and u.kind == "text") == text
                await kernel.put(waiting.keys[0], True)
                [record] = await until(lambda session=waiting.session: kernel.history(session))
                [used] = [each.amounts for each in record.usage]
                assert record.result["text"] == text and used["output_tokens"] > 0 and used["cost"] > 0
                await kernel.run("shop", "again", session=waiting.session)
                assert json.dumps(text)[1:30] in json.dumps(recorded.requests[-1])
        assert len(recorded.requests) == 2 * len(recorded.replies) == 6

    @pytest.mark.parametrize(("messages", "refused"), [(15, 5), pytest.param(200, 20, marks=long)])
    async def test_when_some_messages_are_refused_every_other_is_answered(self, shop, messages, refused):
        provider = Provider(chat_answer)
        with serving_chat(provider) as url:
            async with shop.running(self.rig.on_chat(url)) as kernel:
                await converse(kernel, "shop", provider, messages, refused, seed=self.rig.__name__)

    async def test_a_refused_picture_is_told_of_once_and_then_costs_no_request(self, shop):
        provider = Provider(chat_answer)
        with serving_chat(provider) as url:
            async with shop.running(self.rig.on_chat(url)):
                await shop.say([Text("first"), good := picture("good")])
                assert "unsupported image" in (await shop.say([Text("second"), picture("heic")])).error
                assert "a picture" in (await shop.say("third")).result["left_out"][0]
                asked = len(provider.bodies)
                assert (await shop.say("fourth")).result == {"text": "Noted."}
        assert len(provider.bodies) == asked + 1 and good.data in provider.bodies[-1]

    async def test_a_mounted_tool_s_picture_reaches_the_model_as_one(self, shop):
        @tool(effect="none")
        async def look() -> Image:
            return picture("seen")

        def reply(messages, *_):
            shop.requests.append(messages)
            return "Seen." if results_in(messages[-1]) else [ToolCall("c", "look")]

        async with shop.running(self.rig.agent(reply, []), look, tools=["look"]):
            await shop.text("look")
        assert picture("seen") in results_in(shop.requests[-1][-1])[0].parts

    def test_a_recorded_conversation_killed_in_every_call_ends_as_recorded(self):
        framework, episodes = self.rig.__name__.rpartition(".on_")[2], shared_data("recorded/episodes.jsonl")
        command = [
            sys.executable,
            "-m",
            "tests.plugins.adapters.kills",
            framework,
            episodes,
            "--first",
            "41",
            "--every",
            "100",
        ]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        sound = {"differing": 0, "effects repeated": 0, "replies paid again": 0}
        assert json.loads(done.stdout) == {"engine": framework, "episodes": 1, "kills": 9, "effects": 1, **sound}
