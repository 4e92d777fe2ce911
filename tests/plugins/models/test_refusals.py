"""Whatever a provider refuses, the next message is answered. The real SDKs ask a scripted server on loopback."""

import json
import os
from contextlib import asynccontextmanager

import httpx2
import pytest

from quiesce import CallError, Committed, Event, Failed, Turn, admin, handler, tool
from quiesce.chat import Caller, asgi_app
from quiesce.contracts.control import Children
from quiesce.contracts.messages import Image, Message, Text, ToolCall
from quiesce.contracts.model import Reply, Request
from tests.kernel.rig import new_store
from tests.plugins.models import anthropic_server
from tests.plugins.models.dialects import DIALECTS, chat_answer, responses_events, sse
from tests.plugins.models.refusing import REFUSED, Provider, converse, failing, in_mid_stream, picture
from tests.plugins.models.test_dialects import HELLO, MAIN, exchange
from tests.support import kernel_with, long, quiesce, scripted

GOOD, BAD = picture("good"), picture("heic")


@asynccontextmanager
async def talking(name="chat", *members, provider=None, config=None, **options):
    provider = provider or Provider(DIALECTS[name].answer)
    with DIALECTS[name].serve(provider, fallback=["spare"] if config == "spare" else []) as section:
        models = {"default": section, "spare": {"backend": "scripted", "steps": [{"text": "spare"}]}}
        agents = {"default": {"tools": [each.__name__ for each in members]}}
        async with kernel_with(*members, config={"models": models, "agents": agents}, **options) as kernel:
            kernel.say = lambda *prompt: kernel.run("agent:default", [*map(as_block, prompt)], session="s")
            yield kernel, provider


def as_block(said):
    return Text(said) if isinstance(said, str) else said


def refusing_claude():
    events = anthropic_server.reply(stop="refusal")
    events[-2]["delta"]["stop_details"] = {"type": "refusal", "category": "cyber", "explanation": "It could do harm."}
    return sse(events, named=True)


@pytest.mark.parametrize("name", DIALECTS if os.environ.get("QUIESCE_LONG") else MAIN)
@pytest.mark.parametrize(("messages", "refused"), [(33, 11), pytest.param(200, 20, marks=long)])
async def test_when_some_messages_are_refused_every_other_is_answered(name, messages, refused):
    stops = [(Text("about-exploits"), refusing_claude())] if name == "anthropic" else []
    async with talking(name, provider=Provider(DIALECTS[name].answer, [*stops, *REFUSED])) as (kernel, provider):
        await converse(kernel, "agent:default", provider, messages, refused, seed=name)


async def test_only_the_refused_picture_is_left_out_and_another_worker_knows_it_from_the_log():
    store = new_store()
    async with talking(driver=store) as (kernel, provider):
        await kernel.say("first", GOOD)
        [notice] = (await kernel.say("second", BAD)).result["left_out"]
        assert "a picture" in notice and "unsupported image" in notice
    async with talking(driver=store) as (kernel, provider):
        assert (await kernel.say("third")).result == {"text": "Noted."}
        assert BAD.data in str((await kernel.history("s"))[1].log)
    [sent] = provider.bodies
    assert GOOD.data in sent and "second" in sent and "a picture was left out" in sent


async def test_a_link_that_has_expired_is_found_among_newer_pictures():
    link = Image(url="http://127.0.0.1:9/a.png")
    async with talking() as (kernel, provider):
        for prompt in [link, *(picture(f"good {number}") for number in range(5))]:
            await kernel.say("see", prompt)
        provider.refused = [(link, failing(400, "Error while downloading"))]
        assert (await kernel.say("and?")).result["left_out"]
    assert provider.bodies[-1].count("data:image/png") == 5


@pytest.mark.parametrize("result", [BAD, "<|endoftext|>"])
async def test_a_refused_result_is_left_out_and_its_tool_does_not_run_again(result):
    ran = []

    @tool
    async def look():
        ran.append(1)
        return result

    provider = Provider(lambda said: chat_answer(said if ran else [ToolCall("c", "look")]))
    async with talking("chat", look, provider=provider) as (kernel, _):
        assert (await kernel.say("look")).result["left_out"]
        asked = len(provider.bodies)
        await kernel.say("thanks")
    assert ran == [1] and len(provider.bodies) == asked + 1


async def test_a_refused_document_fails_its_own_turn_by_name_and_no_other():
    async with talking() as (kernel, provider):
        assert 'cannot read the document "a.pdf"' in (await kernel.say("sum up", REFUSED[5][0])).error
        assert '"a.pdf"' in (await kernel.say("hello")).result["left_out"][0]
    assert "sum up" in provider.bodies[-1]


@pytest.mark.parametrize(("refusal", "lost"), [(failing(400, "No."), 0), (failing(400, "No.", "cyber_policy"), 1)])
async def test_old_text_that_is_now_refused_is_searched_for_and_the_rest_stays(refusal, lost):
    async with talking() as (kernel, provider):
        for number in range(20):
            await kernel.say(f"fact {number}.")
        provider.refused = [(Text("fact 7."), refusal)]
        endings = [await kernel.say("thanks") for _ in range(3)]
    assert [type(each) for each in endings] == [Failed] * lost + [Committed] * (3 - lost)
    assert [number for number in range(20) if f"fact {number}." not in provider.bodies[-1]] == [7]


@pytest.mark.parametrize(
    "outage", [failing(500, "oops", "server_error"), failing(400, "bad setting"), failing(401, "")]
)
async def test_nothing_is_left_out_for_a_failure_that_is_not_the_content_s(outage):
    async with talking() as (kernel, provider):
        await kernel.say("first", GOOD)
        provider.refused = [(Text('"model"'), outage)]
        assert isinstance(await kernel.say("second"), Failed) and isinstance(await kernel.say("third"), Failed)
        provider.refused = []
        assert (await kernel.say("fourth")).result == {"text": "Noted."}
    assert all(said in provider.bodies[-1] for said in (GOOD.data, "second", "third"))


async def test_a_server_that_fails_once_costs_no_picture():
    async with talking() as (kernel, provider):
        await kernel.say("first", GOOD)
        failures = [failing(500, "oops", "server_error")]
        provider.answer = lambda said: failures.pop() if failures else chat_answer(said)
        assert (await kernel.say("second")).result == {"text": "Noted."}
    assert GOOD.data in provider.bodies[-1]


async def test_claude_s_refusal_is_told_with_its_reason_and_is_not_sent_again():
    provider = Provider(DIALECTS["anthropic"].answer, [(Text("exploit"), refusing_claude())])
    async with talking("anthropic", provider=provider) as (kernel, _):
        await kernel.say("hello")
        refused = (await kernel.say("exploit")).result
        assert refused["stop"] == "refusal" and "It could do harm. (cyber)" in refused["text"]
        assert [(await kernel.say(prompt)).result for prompt in "ab"] == [{"text": "Noted."}] * 2
    assert len(provider.bodies) == 4 and "hello" in provider.bodies[-1]


@pytest.mark.parametrize("name", ["chat", "responses", "azure"])
@pytest.mark.parametrize("code", ["misalignment_policy_violation", "bio_policy", "data_residency_mismatch"])
@pytest.mark.parametrize("streamed", [True, False])
async def test_a_safety_stop_is_neither_retried_nor_failed_over(name, code, streamed):
    stop = in_mid_stream(code) if streamed else failing(403, "stopped", code)
    provider = Provider(DIALECTS[name].answer, [(Text("germs"), stop)])
    async with talking(name, provider=provider, config="spare") as (kernel, _):
        await kernel.say("hello", GOOD)
        assert code in (await kernel.say("germs")).error
        assert len(provider.bodies) == 2
        assert (await kernel.say("sorry")).result == {"text": "Noted."}


async def test_a_stopped_turn_that_is_retried_takes_no_other_message_with_it():
    async with talking() as (kernel, provider):
        await kernel.say("hello")
        stopped = await kernel.say("about-germs")
        await kernel.say("sorry")
        provider.refused = []
        await admin.retry_dead_letter(kernel, stopped.turn)
        await kernel.say("bye")
    said = [each["content"] for each in json.loads(provider.bodies[-1])["messages"] if each["role"] == "user"]
    assert said == ["hello", "sorry", "about-germs", "bye"]


@pytest.mark.parametrize("name", ["anthropic", "chat", "responses", "azure"])
async def test_an_unknown_code_in_mid_stream_is_not_taken_for_a_server_s_failure(name):
    with pytest.raises(CallError, match="brand_new") as caught:
        await exchange(name, Request([HELLO]), lambda body: in_mid_stream("brand_new"))
    assert not caught.value.retry and "500" not in str(caught.value)


@pytest.mark.parametrize(
    "said",
    [
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "Please reduce the length of the messages or completion.",
        "Your request exceeded model token limit: 262144",
        "Range of input length should be [1, 129024]",
        "Unable to submit request because the input token count is 135538 but model only supports up to 131072.",
        "Request too large on tokens per min (TPM): Limit 30000. The input or output tokens must be reduced.",
        "Nope.",
    ],
)
async def test_an_overflow_is_compacted_in_any_words(said):
    def respond(body):
        if len(json.dumps(body)) <= 20_000:
            return chat_answer([Text("Noted.")])
        return failing(429, said, "rate_limit_exceeded") if "TPM" in said else failing(400, said)

    async with talking(provider=respond) as (kernel, _):
        endings = [await kernel.say(f"{number} " + "word " * 800) for number in range(12)]
        assert "compaction" in {entry.kind for turn in await kernel.history("s") for entry in turn.log}
    assert [each.result for each in endings] == [{"text": "Noted."}] * 12


def gemini(**chunk):
    return sse([{"usageMetadata": {"promptTokenCount": 3}, **chunk}])


def finishing(reason):
    return sse([{"choices": [{"delta": {"content": "So"}, "finish_reason": reason}]}], tail="data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("name", "response", "meaning"),
    [
        ("gemini", gemini(promptFeedback={"blockReason": "PROHIBITED_CONTENT"}), "refusal"),
        ("gemini", gemini(candidates=[{"content": {"parts": [{"text": "So"}]}, "finishReason": "OTHER"}]), "error"),
        ("chat", finishing("sensitive"), "refusal"),
        ("chat", finishing("model_context_window_exceeded"), "context_overflow"),
        ("anthropic", sse(anthropic_server.reply("So", stop="server_timeout"), named=True), "timeout"),
        (
            "responses",
            sse(responses_events([], "incomplete", incomplete_details={"reason": "max_messages"})),
            "max_tokens",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_reply_that_stops_early_is_never_a_whole_one(name, response, meaning):
    try:
        found = (await exchange(name, Request([HELLO]), lambda body: response))[0].stop
    except CallError as error:
        found = error.code
    assert found == meaning


def stopping(stop):
    return scripted(lambda request: Reply(Message("assistant", [Text("So far")]), stop))


@pytest.mark.parametrize(("stop", "reason"), [("max_tokens", "length"), ("refusal", "content-filter")])
async def test_a_short_answer_passes_for_a_whole_one_with_no_parent_trigger_or_client(stop, reason):
    @handler
    async def parent(turn: Turn, event: Event, children: Children):
        return await children.map(turn, "agent:default", ["a"])

    config = stopping(stop) | {"triggers": [{"subject": "mail", "session": "mail"}]}
    message = {"id": "m", "role": "user", "content": "hi", "parts": [{"type": "text", "text": "hi"}]}
    async with kernel_with(parent, config=config) as kernel:
        assert "So far" in (await kernel.run("test.parent")).error
        await kernel.emit("mail", "hi")
        await kernel.idle()
        assert [turn.status for turn in await kernel.history("mail")] == ["failed"]
        transport = httpx2.ASGITransport(asgi_app(kernel, lambda request: Caller("acme")))
        async with httpx2.AsyncClient(transport=transport, base_url="http://app", trust_env=False) as http:
            ai_sdk = await http.post("/ai-sdk/default", json={"id": "a", "message": message})
            ag_ui = await http.post("/ag-ui/default", json={"threadId": "b", "runId": "r", "messages": [message]})
    assert f'"finishReason":"{reason}"' in ai_sdk.text and "RUN_ERROR" in ag_ui.text
    assert ("later ones will not include it" in ai_sdk.text) == (stop == "refusal")


def test_a_short_answer_is_printed_and_exits_1(tmp_path):
    imports = "from quiesce.contracts.messages import *\nfrom quiesce.contracts.model import Reply\n"
    reply = 'def reply(request):\n    return Reply(Message("assistant", [Text("So far")]), "max_tokens")'
    (tmp_path / "cut.py").write_text(imports + reply)
    config = 'plugins = ["cut.py"]\n[models.default]\nbackend = "scripted"\nfunction = "cut:reply"'
    (tmp_path / "quiesce.toml").write_text(config)
    done = quiesce("run", "hi", cwd=tmp_path, status=1)
    assert done.stdout == "So far\n" and "cut short" in done.stderr
