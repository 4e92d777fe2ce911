"""The real SDK, against a server on loopback that holds our own reading of the protocol's rules."""

import json
import re
from contextlib import ExitStack

import msgspec
import pytest

from quiesce import CallError, tool
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Request, ToolSpec
from quiesce.shared.backends import WireTools
from quiesce.testing import ModelContract
from quiesce_plugins.models.openai import openai
from quiesce_plugins.models.openai._chat_request import build
from quiesce_plugins.models.openai._settings import Settings
from tests.plugins.models.anthropic_server import KEY, AnthropicServer, reply, tool_use
from tests.plugins.tools.rig import web_server
from tests.support import kernel_with

USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}


def stream(*deltas, finish="stop", usage=USAGE, tail=""):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks += [{"choices": [{"delta": {}, "finish_reason": finish}]}, {"choices": [], "usage": usage}] if finish else []
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + tail + "data: [DONE]\n\n"
    return 200, {"content-type": "text/event-stream"}, body


def piece(name=None, arguments=None, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


def broken_rule(messages):
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting or not isinstance(message["content"], str):
                return "a result must be text and answer a call"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            return "a call has no result"
        else:
            waiting = [call["id"] for call in message.get("tool_calls", ())]
            if not all(re.fullmatch(r"[\w-]{1,40}", id) for id in waiting) or not (waiting or message["content"]):
                return "an id is invalid, or a message is empty"


@pytest.fixture
def serve():
    """`serve(respond)` gives the settings of a model whose server answers with `respond(body)`."""

    def serve(respond):
        def checked(request):
            assert request.path == "/v1/chat/completions"
            problem = broken_rule(request.json["messages"])
            return (400, {}, {"error": {"message": problem}}) if problem else respond(request.json)

        return {"model": "gpt-4o", "base_url": stack.enter_context(web_server(checked)) + "/v1", "retries": 0}

    with ExitStack() as stack:
        yield serve


def open_backend(options):
    return openai().open(msgspec.convert(options, openai().settings))


class TestOpenAI(ModelContract):
    @pytest.fixture
    def open_model(self, serve):
        def open_model(script):
            def respond(body):
                last, deltas = body["messages"][-1]["content"], []
                for index, block in enumerate(script(last if isinstance(last, str) else "")):
                    if isinstance(block, Text):
                        deltas += [{"content": character} for character in block.text]
                    else:
                        deltas.append(piece(block.name, "", index=index, id=f"c{index}"))
                        deltas += [piece(None, character, index=index) for character in json.dumps(block.arguments)]
                return stream(*deltas)

            return open_backend(serve(respond))

        return open_model


class Heard(dict):
    def output(self, kind, data):
        pass

    def record_usage(self, **amounts):
        self.update(amounts)


async def ask(options, heard=None):
    tools = [ToolSpec(name, "", {"type": "object"}) for name in ("add", "now")]
    async with open_backend(options) as model:
        return await model.reply(
            Request([Message("user", [Text("hi")])], tools=tools), Heard() if heard is None else heard
        )


A, B, NOW = ("add", {"a": 1}), ("add", {"a": 2}), ("now", {})
ONE, TWO = '{"a": 1}', '{"a": 2}'
STREAMS = {
    "no index": ([piece("add", '{"a"', id="x"), piece(None, ": 1}")], [A]),
    "no index or id": ([piece("add", '{"a"'), piece(None, ": 1}"), piece("add", TWO)], [A, B]),
    "no index, interleaved": (
        [
            piece("add", '{"a"', id="x"),
            piece("add", '{"a"', id="y"),
            piece(None, ":1}", id="x"),
            piece(None, ":2}", id="y"),
        ],
        [A, B],
    ),
    "index only at first": ([piece("add", '{"a"', index=0), piece(None, ":1}")], [A]),
    "index always 0": ([piece("now", "", index=0, id="x"), piece("add", ONE, index=0, id="y")], [NOW, A]),
    "interleaved": ([piece("add", "{", index=0), piece("add", TWO, index=1), piece(None, '"a":1}', index=0)], [A, B]),
    "one id for all": ([piece("add", ONE, index=0, id="x"), piece("add", TWO, index=1, id="x")], [A, B]),
    "a new id each time": ([piece("add", '{"a"', index=0, id="x"), piece(None, ":1}", index=0, id="y")], [A]),
    "name repeated": ([piece("add", '{"a"', index=0), piece("add", ":1}", index=0)], [A]),
    "name in pieces": ([piece("a", index=0), piece("dd", ONE, index=0)], [A]),
    "arguments as an object": ([piece("add", {"a": 1})], [A]),
    "empty arguments": ([piece("now", "", index=0)], [NOW]),
    "null arguments": ([piece("now", "null", index=0)], [NOW]),
}


@pytest.mark.parametrize("case", STREAMS)
async def test_calls_are_whole_however_a_server_streams_them(serve, case):
    deltas, expected = STREAMS[case]
    answer = await ask(serve(lambda body: stream(*deltas)))
    calls = answer.message.calls
    assert answer.stop == "tool_calls" and [(c.name, c.arguments, c.error) for c in calls] == [
        (*e, None) for e in expected
    ]
    assert len({call.id for call in calls} - {""}) == len(expected)


async def test_a_call_that_is_cut_short_or_not_an_object_is_never_run(serve):
    assert (await ask(serve(lambda body: stream(piece("add", '{"a"'), finish="length")))).stop == "max_tokens"
    [call] = (await ask(serve(lambda body: stream(piece("add", "[1]"))))).message.calls
    assert "not one JSON object" in call.error


def refusal(status, message="no", code=None):
    return status, {}, {"error": {"message": message, "code": code}}


@pytest.mark.parametrize(
    ("response", "code", "retry"),
    [
        (stream(piece("add", '{"a"'), finish=None), "error", True),
        (stream(finish=None), "error", True),
        (stream(finish=None, tail="data: {oops\n\n"), "error", True),
        (stream(finish=None, tail='data: {"choices": 3}\n\n'), "error", True),
        (stream(finish=None, tail='data: {"error": {"message": "busy", "code": 429}}\n\n'), "rate_limited", True),
        ((200, {}, "<html>"), "error", True),
        (refusal(401, "wrong key sk-dummy-key"), "credentials", False),
        (refusal(400, code="context_length_exceeded"), "context_overflow", False),
        (refusal(400), "error", False),
        (refusal(429, code="insufficient_quota"), "rate_limited", False),
        (refusal(503), "overloaded", True),
    ],
)
async def test_a_failure_says_whether_to_try_again(serve, monkeypatch, response, code, retry):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-dummy-key")
    with pytest.raises(CallError) as caught:
        await ask(serve(lambda body: response))
    assert (caught.value.code, caught.value.retry) == (code, retry) and "sk-dummy" not in str(caught.value)


async def test_a_key_that_is_named_must_be_set(serve):
    with pytest.raises(CallError, match="NOT_SET_ANYWHERE is not set"):
        await ask(serve(lambda body: stream()) | {"api_key_env": "NOT_SET_ANYWHERE"})


async def test_usage_that_a_server_leaves_out_is_estimated(serve):
    await ask(serve(lambda body: stream({"content": "12345678"}, usage=None)), heard := Heard())
    assert heard["output_tokens"] == 2 and heard["input_tokens"] > 0


@tool(effect="none")
async def now() -> str:
    return "noon"


async def test_a_session_changes_provider_between_turns_and_each_call_has_its_listed_cost(serve, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    bodies, signature = [], {"google": {"thought_signature": "abc"}}

    def respond(body):
        bodies.append(body)
        answered = body["messages"][-1]["role"] == "tool"
        return stream({"content": "two"} if answered else piece("now", "", id="0", extra_content=signature))

    with AnthropicServer() as claude:
        models = {"a": {"backend": "anthropic", "base_url": claude.url}, "b": {"backend": "openai", **serve(respond)}}
        config = {"models": models, "agents": {name: {"model": name} for name in models}}
        replies = iter([reply(tool_use("now", {})), reply("one"), reply("three")])
        claude.respond = lambda body: next(replies)
        async with kernel_with(now, config=config) as kernel:
            endings = [await kernel.run(f"agent:{name}", "time?", session="s") for name in "aba"]
    assert [ending.result["text"] for ending in endings] == ["one", "two", "three"]
    assert [m["content"] for m in bodies[1]["messages"] if m["role"] == "tool"] == ["noon", "noon"]
    assert bodies[1]["messages"][-2]["tool_calls"][0]["extra_content"] == signature
    assert endings[1].usage[0].amounts["cost"] == pytest.approx((600 * 2.5 + 400 * 1.25 + 100 * 10) / 1e6)


async def two_requests(serve, *responses, request=None, **options):
    """The first reply, and every body sent for it and for the request that follows it."""
    bodies, answers = [], iter([*responses, stream({"content": "ok"})])
    request = request or Request([Message("user", [Text("hi")])], tools=[ToolSpec("add", "", {})])
    async with open_backend(serve(lambda body: bodies.append(body) or next(answers)) | options) as model:
        first = await model.reply(request, Heard())
        await model.reply(Request([*request.messages, first.message]), Heard())
    return first, bodies


THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
DETAIL = {"type": "reasoning.text", "index": 0}


@pytest.mark.parametrize(
    ("deltas", "sent_back"),
    [
        ([{"reasoning_content": "h"}, {"reasoning_content": "m"}], {"reasoning_content": "hm"}),
        ([{"reasoning": "hm"}], {"reasoning": "hm"}),
        ([{"content": [THOUGHT]}], {"content": [THOUGHT]}),
        (
            [{"reasoning_details": [DETAIL | each]} for each in ({"text": "h"}, {"text": "m"}, {"signature": "s"})],
            {"reasoning_details": [DETAIL | {"text": "hm", "signature": "s"}]},
        ),
    ],
)
async def test_reasoning_goes_back_with_its_call_as_it_came_and_only_to_the_same_model(serve, deltas, sent_back):
    first, bodies = await two_requests(serve, stream(*deltas, piece("add", ONE, id="x")))
    assert first.message.content[0].text == "hm"
    history = Request([Message("user", [Text("hi")]), first.message])
    _, others = await two_requests(serve, stream({"content": "ok"}), request=history, model="another")
    plain = others[0]["messages"][1]
    assert plain.keys() == {"role", "content", "tool_calls"} and bodies[1]["messages"][1] == plain | sent_back


async def test_reasoning_that_a_server_refuses_to_take_back_is_left_out(serve):
    refused = refusal(400, "property 'reasoning_content' is unsupported")
    _, bodies = await two_requests(serve, stream({"reasoning_content": "hm"}, {"content": "so"}), refused)
    assert ["reasoning_content" in body["messages"][1] for body in bodies[1:]] == [True, False]


async def test_a_server_that_requires_reasoning_gets_a_blank_where_there_was_none(serve):
    refused = refusal(400, "thinking is enabled but reasoning_content is missing in assistant tool call message")
    _, bodies = await two_requests(serve, stream(piece("add", ONE)), refused)
    assert [body["messages"][1].get("reasoning_content") for body in bodies[1:]] == [None, " "]


async def test_a_stream_that_ends_properly_needs_no_finish_reason(serve):
    assert (await ask(serve(lambda body: stream({"content": "4"}, finish=None)))).stop == "end"
    assert (await ask(serve(lambda body: stream(piece("now", ""), finish=None)))).stop == "tool_calls"


async def test_the_limit_of_a_reply_takes_its_new_name_once_a_server_asks_for_that(serve):
    refused = refusal(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    _, bodies = await two_requests(serve, refused, stream({"content": "a"}), max_tokens=9)
    assert [(b.get("max_tokens"), b.get("max_completion_tokens")) for b in bodies] == [(9, None), (None, 9), (None, 9)]


@pytest.mark.parametrize(
    ("options", "api", "limit", "enforced_beside_tools"),
    [
        ({}, "responses", "max_completion_tokens", True),
        ({"base_url": "https://eu.api.openai.com/v1"}, "responses", "max_completion_tokens", True),
        ({"extra": {"seed": 1}}, "responses", "max_completion_tokens", True),
        ({"api": "chat"}, "chat", "max_completion_tokens", True),
        ({"base_url": "https://x.openai.azure.com/openai/v1"}, "chat", "max_completion_tokens", True),
        ({"base_url": "http://127.0.0.1:11434/v1"}, "chat", "max_tokens", False),
        ({"base_url": "https://api.openai.com.example/v1"}, "chat", "max_tokens", False),
    ],
)
def test_the_host_decides_how_a_request_is_put(options, api, limit, enforced_beside_tools):
    settings = Settings("m", max_tokens=9, **options)  # nothing is sent
    assert settings.spoken_api() == api
    for tools, enforced in (([], True), ([ToolSpec("add", "", {})], enforced_beside_tools)):
        body = build(Request([], tools=tools, output_schema={"type": "object"}), [], WireTools(tools), settings)
        assert body[limit] == 9 and ("response_format" in body) == enforced and "JSON" in body["messages"][0]["content"]


async def test_openrouters_error_has_the_words_of_the_provider_behind_it(serve):
    metadata = {"raw": '{"error": "prompt is too long"}', "provider_name": "Upstream"}
    error = {"error": {"message": "Provider returned error", "code": 400, "metadata": metadata}}
    for response in ((400, {}, error), stream(finish=None, tail=f"data: {json.dumps(error)}\n\n")):
        with pytest.raises(CallError, match=r"Upstream said: .*prompt is too long") as caught:
            await ask(serve(lambda body, response=response: response))
        assert caught.value.code == "context_overflow"


async def test_cache_writes_and_thinking_that_is_only_in_the_total_are_counted(serve):
    details = {"cached_tokens": 10, "cache_write_tokens": 20}
    usage = {"prompt_tokens": 100, "completion_tokens": 5, "total_tokens": 405, "prompt_tokens_details": details}
    await ask(serve(lambda body: stream({"content": "a"}, usage=usage)), heard := Heard())
    assert heard == {"input_tokens": 70, "output_tokens": 305, "cache_read_tokens": 10, "cache_write_tokens": 20}


async def test_counts_may_be_floats_and_a_call_that_the_server_lost_is_warned_of(serve, caplog):
    lost = stream({"content": "Adding."}, finish="tool_calls", usage={"prompt_tokens": 7.0, "completion_tokens": 2.0})
    assert (await ask(serve(lambda body: lost))).message.text == "Adding."
    assert "sent no call" in caplog.text
