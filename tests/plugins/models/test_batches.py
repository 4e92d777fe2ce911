"""Batches, through the real SDKs, against a server on loopback."""

import asyncio
import json
import runpy
import time
from collections import Counter
from contextlib import asynccontextmanager

import anyio
import pytest

from quiesce import CallError, Committed, Event, Kernel, QuiesceError, Turn, admin, handler, tool
from quiesce.contracts.messages import Message, Text, ToolCall, ToolResult
from quiesce.contracts.model import Reply, Request
from quiesce_plugins.agents.sessions._describe import awaited
from quiesce_plugins.models.anthropic._batches import MessageBatches
from tests.examples.test_unattended import copy
from tests.plugins.command import command  # noqa: F401
from tests.plugins.models import anthropic_server
from tests.plugins.models.batch_server import APIS, EXPIRED, HANG_UP, BatchServer, Error, said_back
from tests.support import ROOT, kernel_with, quiesce, until

LIVE_COST = 0.02
each_api = pytest.mark.parametrize("server", APIS, indirect=True)
each_provider = pytest.mark.parametrize("server", APIS[:2], indirect=True)


@pytest.fixture
def server(request):
    with BatchServer(getattr(request, "param", "anthropic")) as server:
        yield server


@tool(effect="none")
async def double(number: int) -> int:
    """Double a number."""
    return 2 * number


async def reply_to(turn, text, key="ask"):
    request = Request([Message("user", [Text(text)])])
    return (await turn.call("model:default", {"request": request}, key=key, type=Reply)).message.text


@handler(name="ask")
async def ask(turn: Turn, event: Event) -> str:
    try:
        return await reply_to(turn, event.data)
    except CallError as error:
        return error.code


@asynccontextmanager
async def running(server, *members, batch=None, model=None, models=None, worker=None, **config):
    config["models"] = {"default": server.section(batch, **(model or {})), **(models or {})}
    async with kernel_with(ask, double, *members, config=config, worker=worker) as kernel:
        with anyio.fail_after(60):
            yield kernel


async def result(kernel, data, handler="ask", **options):
    ending = await kernel.run(handler, data, through_waits=True, **options)
    assert isinstance(ending, Committed), ending
    return ending.result


async def spent(kernel, session, name="cost"):
    return sum(each.amounts.get(name, 0) for turn in await kernel.history(session) for each in turn.usage)


async def until_nothing_is_left(kernel, server):
    async def is_empty():
        return not [key for key in await kernel.scan() if "batches/" in key]

    await until(is_empty)
    assert server.is_clean


async def until_it_waits_for(kernel, session, kind):
    async def waits():
        return [wait for wait in (await admin.session_status(kernel, session)).waits if wait.kind == kind]

    return (await until(waits))[0]


@each_api
async def test_agents_share_batches_at_half_the_price_and_leave_nothing_behind(server):
    def answer(heard):
        if heard[-1][0] == "user":
            return [ToolCall(f"call_{n}", "double", {"number": int(heard[-1][1]) + n}) for n in range(2)]
        return [Text(f"{heard[-2][1]}\u2028{heard[-1][1]}")]

    server.answer = answer
    async with running(server, batch={"gather": 1}, agents={"default": {"tools": ["double"]}}) as kernel:
        answers = await asyncio.gather(*(result(kernel, str(n), "agent:default", session=f"s{n}") for n in range(5)))
        assert [each["text"] for each in answers] == [f"{2 * n}\u2028{2 * n + 2}" for n in range(5)]
        assert len(server.paid) == 10 and len(server.batches) < 5 and not server.live
        assert await spent(kernel, "s0") == pytest.approx(2 * LIVE_COST / 2)
        assert await spent(kernel, "s0", "input_tokens") == 20
        await until_nothing_is_left(kernel, server)


async def test_signed_thinking_goes_back_as_it_came(server):
    first = [anthropic_server.thinking("hm"), ToolCall("a", "double", {"number": 1})]
    server.answer = lambda heard: first if heard[-1][0] == "user" else [Text("2")]
    async with running(server, agents={"default": {"tools": ["double"]}}) as kernel:
        await result(kernel, "go", "agent:default")
    [body] = server.batches[-1].requests.values()
    assert body["messages"][1]["content"][0] == first[0]


@each_api
async def test_expired_and_failed_items_are_retried_alone(server):
    fates = {"a": [EXPIRED, Error(529, "overloaded_error")], "b": [Error(500, "api_error")], "c": []}
    server.answer = lambda heard: (fates[heard[-1][1]] or [said_back(heard)]).pop()
    async with running(server) as kernel:
        assert await asyncio.gather(*(result(kernel, each) for each in "abc")) == ["re: a", "re: b", "re: c"]
    assert sorted(server.paid) == ["a", "b", "c"] and not server.live


async def test_an_item_that_keeps_expiring_goes_live(server):
    server.answer = lambda heard: EXPIRED
    async with running(server) as kernel:
        assert await result(kernel, "a", session="s") == "re: a"
        assert await spent(kernel, "s") == pytest.approx(LIVE_COST)
    assert len(server.batches) == 3


@each_api
async def test_an_items_error_has_the_code_that_a_live_one_has(server):
    errors = {
        "context_overflow": Error(400, "invalid_request_error", "prompt is too long"),
        "safety": Error(400, "invalid_request_error", "stopped by our usage policy"),
        "credentials": Error(403, "permission_error"),
        "rate_limited": Error(402, "billing_error"),
        "error": Error(400, "invalid_request_error", "no such parameter"),
    }
    server.answer = lambda heard: errors[heard[-1][1]]
    async with running(server) as kernel:
        assert await asyncio.gather(*(result(kernel, code) for code in errors)) == [*errors]
    assert server.live == ["error"]


async def test_a_turn_that_is_retried_asks_again(server):
    @handler(name="insist")
    async def insist(turn: Turn) -> str:
        try:
            return await reply_to(turn, "a")
        except CallError as error:
            raise RuntimeError("again") from error

    fates = [Error(403, "permission_error")]
    server.answer = lambda heard: (fates or [said_back(heard)]).pop()
    async with running(server, insist) as kernel:
        assert await result(kernel, None, "insist") == "re: a"
    assert server.paid == ["a"]


async def test_a_conflict_never_gives_the_reply_to_an_old_prompt(server):
    @handler(name="read")
    async def read(turn: Turn, kernel: Kernel) -> list[str]:
        word = await turn.state.get("word", "old")
        await kernel.put("word", "new")
        return [word, await reply_to(turn, word)]

    async with running(server, read) as kernel:
        assert await result(kernel, None, "read") == ["new", "re: new"]
    assert server.paid == ["new"]


async def test_a_refused_key_fails_over(server):
    server.at["submitting"] = lambda key: Error(401, "authentication_error")
    spare = {"spare": {"backend": "scripted", "function": lambda request: "spare"}}
    async with running(server, model={"fallback": ["spare"]}, models=spare) as kernel:
        assert await result(kernel, "a") == "spare"


async def test_a_call_that_fell_back_on_a_batch_does_not_ask_the_first_model_again(server):
    asked = []

    def fails_once(request):
        asked.append(request)
        if len(asked) == 1:
            raise CallError("down", code="overloaded")
        return "first"

    first = {"backend": "scripted", "function": fails_once, "fallback": ["slow"]}
    async with running(server, models={"default": first, "slow": server.section({"gather": 1.2})}) as kernel:
        assert await result(kernel, "a") == "re: a"
    assert len(asked) == 1


@each_provider
@pytest.mark.parametrize("point", ["submitting", "submitted"])
@pytest.mark.parametrize("trouble", [HANG_UP, Error(500, "api_error")], ids=["cut", "500"])
async def test_a_submission_with_no_clear_answer_is_paid_for_once(server, point, trouble):
    def meet(key):
        for _ in range(3):
            server.add_a_strangers_batch(size=1)
        return trouble

    server.heard = lambda body, heard=server.heard: heard(body) if "model" in body else [("user", "theirs")]
    server.at[point] = meet
    async with running(server, worker={"lease": 0.5}) as kernel:
        assert await result(kernel, "a") == "re: a"
    assert Counter(server.paid)["a"] == 1
    assert not any(batch.is_cancelled or batch.is_deleted for batch in server.batches if "theirs-0" in batch.requests)


async def test_a_batch_that_hides_its_ids_is_waited_for(server):
    server.is_held = True
    server.at["submitted"] = lambda key: HANG_UP
    async with running(server, worker={"lease": 0.3}) as kernel:
        answer = asyncio.ensure_future(result(kernel, "a"))
        await until(lambda: server.batches)
        for _ in range(25):  # more looks than a batch that is missing gets
            server.at["preparing"] = lambda key: None
            await until(lambda: not server.at)
        server.is_held = False
        assert await answer == "re: a"
    assert len(server.batches) == 1


async def test_an_older_batch_of_the_same_size_is_not_waited_for(server):
    server.add_a_strangers_batch(size=1)
    server.batches[0].never_ends = True
    server.at["submitting"] = lambda key: HANG_UP
    async with running(server, worker={"lease": 0.3}) as kernel:
        assert await result(kernel, "a") == "re: a"
    assert server.paid == ["a"]


@pytest.mark.parametrize("error", [Error(429, "rate_limit_error"), Error(413, "request_too_large")])
async def test_a_batch_that_is_turned_away_is_sent_again(server, error, caplog):
    server.at["submitting"] = lambda key: error
    async with running(server, batch={"gather": 1}) as kernel:
        assert await asyncio.gather(*(result(kernel, each) for each in "ab")) == ["re: a", "re: b"]
    assert sorted(server.paid) == ["a", "b"]
    assert f'the batches of model "default": "m" failed with status {error.status}' in caplog.text


async def test_a_long_turn_with_parallel_calls_pays_and_counts_each_once(server):
    @handler(name="many")
    async def many(turn: Turn) -> list[str]:
        replies = []
        for step in range(5):
            replies += await asyncio.gather(*(reply_to(turn, f"{step}.{n}", key=f"{step}.{n}") for n in range(3)))
        return replies

    prompts = [f"{step}.{n}" for step in range(5) for n in range(3)]
    async with running(server, many, budgets={"turn": {"calls": 15, "money": 50}}) as kernel:
        assert await result(kernel, None, "many", session="s") == [f"re: {prompt}" for prompt in prompts]
        assert await spent(kernel, "s", "calls") == 15
        assert await spent(kernel, "s") == pytest.approx(15 * LIVE_COST / 2)
    assert sorted(server.paid) == prompts


async def test_a_parked_call_outlasts_a_reload(server):
    server.is_held = True
    async with running(server) as kernel:
        answer = asyncio.ensure_future(result(kernel, "a"))
        await until(lambda: server.batches)
        await kernel.reload("models")
        server.is_held = False
        assert await answer == "re: a"
    assert len(server.batches) == 1


async def test_at_its_deadline_a_call_goes_live(server):
    server.is_held = True
    async with running(server, batch={"deadline": 1}) as kernel:
        assert await result(kernel, "a") == "re: a"
        await until_nothing_is_left(kernel, server)
    assert server.live == ["a"] and not server.paid


@each_provider
async def test_a_batch_is_cancelled_in_time_to_take_the_replies_that_are_ready(server):
    server.is_held = True
    server.finishes_on_cancel = True
    async with running(server, batch={"deadline": 3600}) as kernel:
        answer = asyncio.ensure_future(result(kernel, "a"))
        await until(lambda: server.batches)
        kernel.clock = lambda: time.time() + 3400
        assert await answer == "re: a"
    assert server.paid == ["a"] and not server.live


@each_provider
@pytest.mark.parametrize("how", ["cancel", "delete", "erase"])
async def test_stopping_a_turn_removes_its_request_here_and_at_the_provider(server, how):
    server.is_held = True
    async with running(server) as kernel:
        await kernel.send("ask", "a", session="s", scope="ann")
        await until(lambda: server.batches)
        wait = await until_it_waits_for(kernel, "s", "batch")
        assert awaited(wait) == 'a batch of the model "default"'
        if how == "cancel":
            assert await kernel.cancel("s")
        elif how == "delete":
            await admin.delete_session(kernel, "s")
        else:
            await admin.erase(kernel, "ann")
        await until_nothing_is_left(kernel, server)
    assert not server.paid


async def test_a_cancel_leaves_the_rest_of_its_batch_running(server):
    server.is_held = True
    async with running(server, batch={"gather": 0.5}) as kernel:
        await kernel.send("ask", "a", session="a")
        other = asyncio.ensure_future(result(kernel, "b"))
        await until(lambda: sum(len(batch.requests) for batch in server.batches) == 2)
        await kernel.cancel("a")
        for _ in range(3):
            server.at["polling"] = lambda key: None
            await until(lambda: not server.at)
        server.is_held = False
        assert await other == "re: b"
    assert sum(len(batch.requests) for batch in server.batches) == 2


async def test_a_client_deletes_a_stored_request_which_holds_no_secret(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "hunter2-hunter2")
    url = f"sqlite:///{tmp_path}/state.db"
    async with running(server, batch={"gather": 600}, url=url, secrets={"shop": {"env": "SHOP_TOKEN"}}) as kernel:
        await kernel.send("ask", "it is hunter2-hunter2", session="s")
        await until(lambda: kernel.scan("batches/calls"))
        stored = json.dumps(await kernel.scan("batches"))
        assert "it is [secret shop]" in stored and "hunter2" not in stored
    async with Kernel({"url": url}, role="client") as client:
        await admin.delete_session(client, "s", undo=False)
        assert not await client.scan("batches")


async def test_a_call_counts_once_and_gets_the_reply_that_spends_its_budget(server):
    async with running(server, budgets={"session": {"calls": 1, "money": 5}}) as kernel:
        assert await result(kernel, "a", session="s") == "re: a"
        assert await spent(kernel, "s", "calls") == 1
        assert await result(kernel, "b", session="s") == "budget"


async def test_parked_calls_keep_their_room_in_a_budget(server):
    budgets = {"agents": {"default": {"money": 4 * LIVE_COST / 2}}}
    server.is_held = True
    async with running(server, budgets=budgets) as kernel:
        turns = [kernel.run("agent:default", "a", session=f"s{n}", through_waits=True) for n in range(12)]
        endings = asyncio.gather(*turns)

        async def are_parked():
            statuses = [await admin.session_status(kernel, f"s{n}") for n in range(12)]
            return Counter(wait.kind for each in statuses for wait in each.waits) == {"batch": 4, "budget": 8}

        await until(are_parked)
        server.is_held = False
        assert sum(isinstance(ending, Committed) for ending in await endings) == len(server.paid) == 4


async def test_a_rate_counts_each_request_once(server):
    async with running(server, limits=[{"model": "default", "rate": 2, "per": 3600}]) as kernel:
        assert [await result(kernel, each) for each in "ab"] == ["re: a", "re: b"]
        await kernel.send("ask", "c", session="c")
        await until_it_waits_for(kernel, "c", "limit")
        assert not await kernel.scan("batches/sessions/c")


@pytest.mark.parametrize(("limit", "most"), [("most_requests", 2), ("most_bytes", 3000)])
async def test_a_batch_keeps_to_the_providers_limits(server, monkeypatch, limit, most):
    monkeypatch.setattr(MessageBatches, limit, most)
    async with running(server, batch={"gather": 0.5}) as kernel:
        await asyncio.gather(*(result(kernel, str(n) * 1000) for n in range(5)))
    assert max(len(batch.requests) for batch in server.batches) == 2 and len(server.paid) == 5


@pytest.mark.parametrize("server", ["chat"], indirect=True)
async def test_a_full_queue_is_waited_out(server):
    server.failures = ["token_limit_exceeded"] * 5
    async with running(server) as kernel:
        assert await asyncio.gather(*(result(kernel, each) for each in "ab")) == ["re: a", "re: b"]
    assert not server.live


@pytest.mark.parametrize("server", ["chat"], indirect=True)
async def test_a_server_with_no_batches_says_so(server):
    @handler(name="plain")
    async def plain(turn: Turn) -> str:
        return await reply_to(turn, "a")

    server.at["preparing"] = lambda key: Error(404, "not_found_error")
    async with running(server, plain) as kernel:
        assert 'remove "batch"' in (await kernel.run("plain", through_waits=True)).error


async def test_a_once_tool_cannot_wait_and_asks_live(server):
    @tool
    async def act(turn: Turn) -> str:
        return await reply_to(turn, "a")

    @handler(name="acting")
    async def acting(turn: Turn) -> str:
        return await turn.call("act")

    async with running(server, act, acting) as kernel:
        assert await result(kernel, None, "acting") == "re: a"
    assert server.live == ["a"] and not server.batches


@pytest.mark.parametrize(
    ("section", "problem"),
    [
        ({"backend": "scripted", "batch": True}, 'the backend "scripted" has no batches'),
        ({"backend": "anthropic", "batch": {"gathr": 1}}, '"gather"'),
        ({"backend": "anthropic", "batch": {"poll": 0}}, "poll"),
        ({"backend": "anthropic", "batch": {"deadline": 5}}, "every call would go live"),
    ],
)
async def test_a_bad_section_is_refused(section, problem):
    with pytest.raises(QuiesceError, match=problem):
        async with kernel_with(config={"models": {"default": section | {"base_url": "http://127.0.0.1:1"}}}):
            pass


def test_run_and_eval_wait_for_their_batches(server, command, tmp_path):  # noqa: F811
    verdict = [Text("It is.\nPASS")]
    server.answer = lambda heard: verdict if "polite" in str(heard) else said_back(heard)
    (tmp_path / "quiesce.toml").write_text(f"[models.default]\n{server.as_toml()}")
    assert "re: hello" in command("run", "hello").stdout
    cases = [{"name": f"c{n}", "input": f"hi {n}", "judge": "It is polite."} for n in range(2)]
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    report = json.loads(command("eval", "cases.jsonl", "--json").stdout)
    assert report["passed"] == 2 and len(server.paid) == 5 and not server.live


def test_the_compiler_asks_through_batches(server, tmp_path):
    script = runpy.run_path(ROOT / "examples/compile_skill/compile_script.py")["reply"]

    def answer(heard):
        messages = []
        for kind, *said in heard:
            role = "assistant" if kind in ("assistant", "call") else "user"
            if kind != "system" and not (messages and messages[-1].role == role):
                messages.append(Message(role, []))
            if kind in ("user", "result"):
                messages[-1].content.append(Text(*said) if kind == "user" else ToolResult("", *said))
        reply = script(Request(messages, heard[0][1] if heard[0][0] == "system" else ""))
        return [Text(reply)] if isinstance(reply, str) else reply

    server.answer = answer
    folder = copy("compile_skill", tmp_path, f"[models.batched]\n{server.as_toml()}")
    config = folder / "quiesce.toml"
    config.write_text(config.read_text().replace('model = "default"', 'model = "batched"'))
    report = json.loads(quiesce("skills", "compile", "release-notes", "--json", cwd=folder).stdout)
    assert len(report["rejected"]) == 2 and report["savings"]["compiling_tokens"]
    assert server.paid and not server.live
