"""The real SDK, against a server on loopback."""

import base64
import copy
import json
import socket
import subprocess
import sys
import threading
import time
import traceback
from typing import Annotated, Any, Literal

import anyio
import jsonschema_rs
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quiesce import (
    CallError,
    Committed,
    Failed,
    Output,
    QuiesceError,
    Started,
    json_schema,
    tool,
)
from quiesce.contracts.messages import Image, Message, Opaque, Text, Thinking, ToolCall, ToolResult
from quiesce.contracts.model import Request, ToolSpec
from quiesce.shared.backends import WireTools
from quiesce_plugins.models.anthropic import anthropic
from quiesce_plugins.models.anthropic._messages import new_conversations
from quiesce_plugins.models.anthropic._request import build
from quiesce_plugins.models.anthropic._settings import Settings
from tests.plugins.models.anthropic_server import (
    HANG_UP,
    KEY,
    AnthropicServer,
    Response,
    error,
    error_event,
    problems,
    reply,
    thinking,
    tool_use,
)
from tests.support import kernel_with, shared_data, stored_bytes

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(16)).decode()
PNG_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
REDACTED = {"type": "redacted_thinking", "data": "c2VhbGVk"}
CACHED = {"type": "ephemeral"}


def user(*blocks):
    return Message("user", [Text(block) if isinstance(block, str) else block for block in blocks])


def assistant(*blocks):
    return Message("assistant", user(*blocks).content)


def text(words):
    return {"type": "text", "text": words}


def delta(index=0, **fields):
    return {"type": "content_block_delta", "index": index, "delta": fields}


def open_model(server, **options):
    backend = anthropic()
    return backend.open(msgspec.convert({"base_url": server.url, "retries": 0, **options}, backend.settings))


class Caller:
    """Asks the backend for one reply at a time, and listens to it."""

    def __init__(self, server):
        self.server, self.pieces, self.usage = server, [], []

    def output(self, kind, data):
        self.pieces.append((kind, data))

    def record_usage(self, **amounts):
        self.usage.append(amounts)

    async def __call__(self, *answers, request=None, **options):
        self.server.queue(*answers)
        async with open_model(self.server, **options) as model:
            return await model.reply(request or Request([user("hello")]), self)

    async def failure(self, *answers, **options):
        with pytest.raises(CallError) as raised:
            await self(*answers, **options)
        return raised.value

    async def body(self, request=None, **options):
        await self(reply("ok"), request=request, **options)
        return self.server.requests[-1]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    with AnthropicServer() as running:
        yield running


@pytest.fixture
def ask(server):
    return Caller(server)


def agent_kernel(server, *members, url="memory://", agent=None, **options):
    models = {"default": server.settings(retries=0, **options)}
    return kernel_with(*members, config={"url": url, "models": models, "agents": {"default": agent or {}}})


# Streams


async def test_blocks_are_kept_whole_and_in_order_and_go_back_as_they_came(ask):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
    unknown = {"type": "from_the_future", "nested": {"a": [1, None]}, "text": 7}
    call = tool_use("f", {"z": None, "a": {"type": "base64", "data": __file__}})  # the SDK reads files named by a Path
    blocks = [thinking("Hm,\n so. "), REDACTED, text("Look."), thinking(""), search, unknown, call]
    answer = await ask(reply(*blocks))
    assert [type(b) for b in answer.message.content] == [Thinking, Opaque, Text, Thinking, Opaque, Opaque, ToolCall]
    assert ask.pieces == [("thinking", "Hm,\n"), ("thinking", " so. "), ("text", "Lo"), ("text", "ok.")]
    stored = msgspec.json.decode(msgspec.json.encode(answer.message), type=Message)
    body = await ask.body(Request([user("hello"), stored, user(ToolResult(blocks[-1]["id"], "1"))]))
    assert body["messages"][1]["content"] == blocks


async def test_usage_is_the_last_running_total(ask):
    await ask(reply("hi", input_tokens=3, output_tokens=9, cache_read_input_tokens=70, cache_creation_input_tokens=20))
    assert ask.usage == [{"input_tokens": 3, "output_tokens": 9, "cache_read_tokens": 70, "cache_write_tokens": 20}]


@pytest.mark.parametrize(
    ("reason", "stop"),
    [
        ("end_turn", "end"),
        ("stop_sequence", "end"),
        ("max_tokens", "max_tokens"),
        ("pause_turn", "pause"),
        ("refusal", "refusal"),
    ],
)
async def test_a_call_is_whole_only_if_the_model_stopped_for_it(ask, reason, stop):
    answer = await ask(reply("So", tool_use("f", '{"a": 1, "b'), tool_use("f", ""), stop=reason))
    assert (answer.stop, answer.message.text) == (stop, "So")
    assert [(call.arguments, reason in call.error) for call in answer.message.calls] == [({}, True)] * 2


@pytest.mark.parametrize(
    ("reason", "code", "retry", "says"),
    [
        ("model_context_window_exceeded", "context_overflow", False, "context window"),
        ("schema_enforcement_failed", "error", True, "discarded"),
        ("something_new", "error", False, "something_new"),
    ],
)
async def test_a_reply_that_cannot_be_used_is_an_error_and_is_paid_for(ask, reason, code, retry, says):
    failure = await ask.failure(reply(tool_use("f"), stop=reason))
    assert (failure.code, failure.retry, says in str(failure)) == (code, retry, True)
    assert ask.usage[0]["output_tokens"] == 5


async def test_a_stop_for_calls_without_any_is_an_end(ask):
    assert (await ask(reply("no calls", stop="tool_use"))).stop == "end"


@pytest.mark.parametrize("ending", [[], [HANG_UP]], ids=["closed", "dropped"])
async def test_a_stream_cut_at_any_event_gives_the_whole_call_or_none(server, ask, ending):
    events = reply(thinking("hm"), "Paying.", tool_use("pay", {"amount": 100, "to": "ann"}))
    async with open_model(server) as model:
        for cut in range(len(events) - 1):
            server.queue(events[:cut] + ending)
            with pytest.raises(CallError) as raised:
                await model.reply(Request([user("pay")]), ask)
            assert raised.value.retry
            assert ask.usage[cut]["input_tokens"] == (10 if cut else 0)
    answer = await ask(events[:-1] + ending)
    assert answer.message.calls[0].arguments == {"amount": 100, "to": "ann"}


def _changed(change):
    """The events are: start, block start, two deltas, block stop, message delta, stop."""
    return change(reply(tool_use("f", {"a": 1, "b": 2}, id="toolu_1")))


def _with_block(events, **fields):
    return [events[0], {**events[1], "content_block": {**events[1]["content_block"], **fields}}, *events[2:]]


TOLERATED = {
    "no index on deltas": lambda e: [*e[:2], *({"type": d["type"], "delta": d["delta"]} for d in e[2:4]), *e[4:]],
    "no index at all": lambda e: [{key: value for key, value in each.items() if key != "index"} for each in e],
    "input in the start": lambda e: _with_block([*e[:2], *e[4:]], input={"a": 1, "b": 2}),
    "no call id": lambda e: _with_block(e, id=None),
    "pings and news": lambda e: [*e[:3], {"type": "ping"}, {"type": "news"}, delta(type="new"), b": hi\n\n", *e[3:]],
    "no usage": lambda e: [{"type": "message_start"}, *e[1:5], {**e[5], "usage": None}, e[6]],
    "byte by byte": lambda e: [
        bytes([byte]) for each in e for byte in f"event: {each['type']}\ndata: {json.dumps(each)}\n\n".encode()
    ],
}
MALFORMED = {
    "not json": lambda e: [*e[:3], b"event: content_block_delta\ndata: {oops\n\n", *e[3:]],
    "not utf-8": lambda e: [*e[:3], b"event: content_block_delta\ndata: \xff\n\n", *e[3:]],
    "not an object": lambda e: [*e[:3], b"event: content_block_delta\ndata: [1]\n\n", *e[3:]],
    "no block start": lambda e: [e[0], *e[2:]],
    "no block stop": lambda e: [*e[:4], *e[5:]],
    "delta after stop": lambda e: [*e[:3], e[4], e[3], *e[5:]],
    "wrong index": lambda e: [*e[:3], {**e[3], "index": 4}, *e[4:]],
    "wrong delta": lambda e: [*e[:3], delta(type="text_delta", text="x"), *e[3:]],
    "null piece": lambda e: [*e[:3], delta(type="input_json_delta", partial_json=None), *e[4:]],
    "block twice": lambda e: [*e[:3], *e[1:]],
    "message twice": lambda e: [*e[:5], e[0], *e[5:]],
    "no name": lambda e: _with_block(e, name=""),
    "no type": lambda e: _with_block(e, type=None),
    "a web page": lambda e: Response(200, b"<html>Sign in</html>", {"content-type": "text/html"}),
}


@pytest.mark.parametrize("change", TOLERATED)
async def test_an_odd_stream_whose_meaning_is_clear_gives_one_whole_call(ask, change):
    answer = await ask(_changed(TOLERATED[change]))
    [call] = answer.message.calls
    assert (answer.stop, call.arguments, call.error, bool(call.id)) == ("tool_calls", {"a": 1, "b": 2}, None, True)


@pytest.mark.parametrize("change", MALFORMED)
async def test_a_malformed_stream_is_an_error_worth_retrying(ask, change):
    failure = await ask.failure(_changed(MALFORMED[change]))
    assert failure.retry and "stream" in str(failure)
    assert len(ask.usage) == 1


async def test_interleaved_calls_with_one_id_stay_apart(ask):
    e = reply(tool_use("f", {"a": 1}, id="same"), tool_use("f", {"b": 2}, id="same"))
    calls = (await ask([e[0], e[1], e[5], e[2], e[6], e[3], e[7], e[8], e[4], *e[9:]])).message.calls
    assert [call.arguments for call in calls] == [{"a": 1}, {"b": 2}]
    assert calls[0].id != calls[1].id


async def test_arguments_are_an_object_or_the_call_is_marked(ask):
    empty = ["", "  ", "{}", "null"]
    broken = ['{"a": 1', "[1]", '{"a": 1}{"a": 2}', '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}']
    broken += ['{"a":' * depth + "1" + "}" * depth for depth in (70, 100_000)]
    calls = (await ask(reply(*(tool_use("f", each) for each in empty + broken)))).message.calls
    assert [(call.arguments, bool(call.error)) for call in calls] == [({}, False)] * 4 + [({}, True)] * len(broken)


async def test_a_character_split_across_events_is_joined(ask):
    e = reply("ab")
    answer = await ask([*e[:2], *(delta(type="text_delta", text=t) for t in ("\ud83d", "\ude00", "\ud83d")), *e[4:]])
    assert answer.message.text == "😀\ufffd"
    assert msgspec.json.encode(ask.pieces)


async def test_text_is_shown_before_the_stream_ends_and_a_cancel_still_records_usage(server, ask):
    events = reply("Hello there")
    server.queue([*events[:3], threading.Event()])
    async with open_model(server) as model:
        with anyio.CancelScope() as scope:
            ask.output = lambda kind, piece: scope.cancel()
            await model.reply(Request([user("hi")]), ask)
        assert scope.cancelled_caught and ask.usage[0]["input_tokens"] == 10
        server.queue(events)
        assert (await model.reply(Request([user("hi")]), ask)).message.text == "Hello there"


# Errors


@pytest.mark.parametrize("mid_stream", [False, True], ids=["status", "mid-stream"])
@pytest.mark.parametrize(
    ("status", "kind", "message", "code", "retry"),
    [
        (400, "invalid_request_error", "bad field", "error", False),
        (400, "invalid_request_error", "prompt is too long: 9 tokens > 8 maximum", "context_overflow", False),
        (401, "authentication_error", "who?", "credentials", False),
        (402, "billing_error", "no credit", "rate_limited", False),
        (403, "permission_error", "not you", "credentials", False),
        (404, "not_found_error", "model: x", "error", False),
        (413, "request_too_large", "too big", "context_overflow", False),
        (429, "rate_limit_error", "slow down", "rate_limited", True),
        (500, "api_error", "oops", "error", True),
        (529, "overloaded_error", "busy", "overloaded", True),
    ],
)
async def test_errors_have_a_code_and_say_whether_to_retry(ask, mid_stream, status, kind, message, code, retry):
    answer = [*reply("partial")[:3], error_event(kind, message)] if mid_stream else error(status, kind, message)
    failure = await ask.failure(answer)
    assert (failure.code, failure.retry) == (code, retry)
    assert message in str(failure) and "req_test" in str(failure)
    assert [usage["input_tokens"] for usage in ask.usage] == [10 if mid_stream else 0]


async def test_a_rate_limit_is_waited_out_for_as_long_as_it_asks(server, ask):
    times = []
    answers = [error(429, "rate_limit_error", headers={"retry-after": "1"}), reply("at last")]
    server.respond = lambda body: times.append(time.monotonic()) or answers.pop(0)
    assert (await ask(retries=1)).message.text == "at last"
    assert times[1] - times[0] >= 0.9  # the SDK's own first back-off is at most 0.5 s


async def test_retries_end_and_a_spend_limit_is_not_worth_another_turn(server, ask):
    limit = error(429, "rate_limit_error", headers={"retry-after-ms": "1"}, error_code="enforced_spend_limit_reached")
    server.respond = lambda body: limit
    failure = await ask.failure(retries=2)
    assert (failure.code, failure.retry, len(server.requests)) == ("rate_limited", False, 3)


async def test_a_silent_stream_times_out(ask):
    failure = await ask.failure([*reply("hi")[:3], threading.Event()], timeout=0.2)
    assert (failure.code, failure.retry) == ("timeout", True)


async def test_a_server_that_is_down_is_named_without_its_password(ask):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{deaf.getsockname()[1]}"
        failure = await ask.failure(base_url=f"http://me:hunter2@{host}")
    assert failure.retry and host in str(failure) and "hunter2" not in str(failure)


@pytest.mark.parametrize("key", ["wrong-secret", "wrong-secret\nmore", "wrong-secret\u200b"])
async def test_a_wrong_key_is_named_by_its_variable_and_never_shown(ask, monkeypatch, key):
    monkeypatch.setenv("MY_KEY", key)
    failure = await ask.failure(api_key_env="MY_KEY")
    assert (failure.code, failure.retry, failure.__context__) == ("credentials", False, None)
    assert "MY_KEY" in str(failure) and "wrong-secret" not in "".join(traceback.format_exception(failure))


async def test_a_proxys_page_is_cut_short_and_loses_the_key(ask):
    failure = await ask.failure(Response(502, f"<html>{KEY} {'x' * 9000}".encode(), {"content-type": "text/html"}))
    assert failure.retry and KEY not in str(failure) and len(str(failure)) < 700


async def test_a_missing_key_fails_the_turn_and_no_other_credential_stands_in(server, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    async with agent_kernel(server) as kernel:
        async with kernel.stream("agent:default", "hi") as stream:
            updates = [update async for update in stream]
        assert [type(update) for update in updates] == [Started, Failed]
        assert "ANTHROPIC_API_KEY is not set" in updates[-1].error and not server.headers
        monkeypatch.setenv("ANTHROPIC_API_KEY", f" {KEY}\n")
        server.queue(reply("hello"))
        assert (await kernel.run("agent:default", "hi")).result == {"text": "hello"}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"api_key_env": "sk-ant-secret"}, "not the key itself"),
        ({"base_url": "localhost:80"}, "http://"),
        ({"base_url": "http://127.0.0.1:secret"}, "http://"),
        ({"thinking": 100}, "at least 1024"),
        ({"thinking": 2000, "max_tokens": 2000}, "less than max_tokens"),
        ({"effort": "lots"}, "effort"),
        ({"max_token": 5}, 'Did you mean "max_tokens"'),
    ],
)
async def test_wrong_settings_stop_the_start(server, options, problem):
    with pytest.raises(QuiesceError, match=problem) as raised:
        async with agent_kernel(server, **options):
            pass
    assert "models.default" in str(raised.value) and "secret" not in str(raised.value)


FIRST_USE = """
import asyncio, sys, threading
from quiesce import Kernel

class Watch:
    threads = set()
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "anthropic":
            self.threads.add((name, threading.current_thread().name))

async def main():
    sys.meta_path.insert(0, Watch())
    models = {"default": {"backend": "anthropic", "base_url": sys.argv[1]}}
    async with Kernel({"url": "memory://", "models": models}) as kernel:
        assert not Watch.threads
        print((await kernel.run("agent:default", "hi")).result["text"])
    assert Watch.threads
    print([name for name, thread in Watch.threads if thread == "MainThread"])

asyncio.run(main())
"""


def test_the_sdk_is_imported_on_first_use_and_off_the_event_loop(server):
    server.queue(reply("hello"))
    done = subprocess.run([sys.executable, "-c", FIRST_USE, server.url], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("hello\n[]\n", "")


# Requests


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({}, {"model": "claude-sonnet-5-6", "max_tokens": 16384, "thinking": None, "output_config": None}),
        ({"model": "m", "max_tokens": 100_000}, {"model": "m", "max_tokens": 100_000, "cache_control": CACHED}),
        ({"thinking": "adaptive"}, {"thinking": {"type": "adaptive", "display": "summarized"}}),
        ({"thinking": 2048}, {"thinking": {"type": "enabled", "budget_tokens": 2048, "display": "summarized"}}),
        (
            {"thinking": "disabled", "effort": "low"},
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
        ),
        ({"cache": "1h"}, {"cache_control": {**CACHED, "ttl": "1h"}}),
        ({"cache": False}, {"cache_control": None}),
    ],
)
async def test_settings_reach_the_request(ask, options, sent):
    body = await ask.body(**options)
    assert {key: body.get(key) for key in sent} == sent


async def test_cache_breakpoints_cover_the_shared_prefix_and_a_wide_step(ask):
    tools = [ToolSpec("f", "", {"type": "object"})]
    assert (await ask.body(Request([user("hi")], " ", tools)))["tools"][-1]["cache_control"] == CACHED
    assert "cache_control" not in json.dumps(await ask.body(Request([user("hi")], "Be.", tools, isolated=True)))
    calls = [ToolCall(f"c{number}", "f") for number in range(12)]
    messages = [user("hi"), assistant(*calls), user(*(ToolResult(call.id, "1") for call in calls))]
    body = await ask.body(Request(messages, "Be.", tools))
    assert body["system"][-1]["cache_control"] == body["messages"][0]["content"][-1]["cache_control"] == CACHED


async def test_images_are_sent_by_what_they_are_or_left_out_with_a_note(server, ask):
    linked = f"{server.url}/a.png"
    good = [Image("image/png", PNG), Image("image/jpg", f"{PNG[:8]}\n{PNG[8:]}"), Image(url=f"data:x;base64,{PNG}")]
    bad = [Image(), Image("image/svg+xml", "PHN2Zz4="), Image("image/png", "é!"), Image(url="file:///a.png")]
    messages = [user(*good, Image(url=linked), *bad), assistant(ToolCall("c", "f")), user(ToolResult("c", good))]
    first, _, last = (message["content"] for message in (await ask.body(Request(messages)))["messages"])
    assert first[:4] == [*[PNG_BLOCK] * 3, {"type": "image", "source": {"type": "url", "url": linked}}]
    assert ["left out" in block["text"] for block in first[4:]] == [True] * 4
    assert last[0]["content"] == [PNG_BLOCK] * 3


async def test_thinking_whose_signature_no_longer_holds_is_dropped(server, ask):
    messages = [
        user("hi"),
        assistant(Thinking("hm", "stale", "anthropic"), ToolCall("c", "f")),
        user(ToolResult("c", "1")),
    ]
    body = await ask.body(Request(messages), thinking=2048)
    assert server.refused.pop() == "messages.1.content.0: invalid signature in thinking block"
    assert [block["type"] for block in body["messages"][1]["content"]] == ["tool_use"]


async def test_unpaired_and_odd_calls_are_mended_and_nothing_said_is_lost(ask):
    messages = [
        assistant("Welcome."),
        user(ToolResult("gone", "stray")),
        assistant(ToolCall("a.0", "f"), ToolCall("a.0", "f"), ToolCall("lost", "f")),
        user("first", ToolResult("a.0", "one")),
        user(ToolResult("a.0", " ", is_error=True)),
    ]
    *_, stray, calls, results = (message["content"] for message in (await ask.body(Request(messages)))["messages"])
    assert stray[-1] == text("stray") and results[-1] == text("first")
    assert [block["tool_use_id"] for block in results[:3]] == [block["id"] for block in calls]
    assert [block["content"][0]["text"][:11] for block in results[:3]] == ["one", "[no output]", "interrupted"]


_words = st.sampled_from(["", " \n", "word", "word "])
_ids = st.sampled_from(["", "a", "a_1", "a_2", "b:0", "x" * 100])
_media = st.builds(Text, _words) | st.sampled_from([Image("image/png", PNG), Image()])
_signed = Thinking("hm", thinking("hm")["signature"], "anthropic")
_blocks = st.one_of(
    _media,
    st.sampled_from([_signed, Thinking("cut", "", "anthropic"), Thinking("hm", "theirs", "other")]),
    st.sampled_from([Opaque("anthropic", REDACTED), Opaque("other", {"type": "text"})]),
    st.builds(ToolCall, _ids, st.sampled_from(["f", "a.b", ""])),
    st.builds(ToolResult, _ids, _words | st.lists(_media, max_size=2), st.booleans()),
)
_histories = st.lists(
    st.builds(Message, st.sampled_from(["user", "assistant"]), st.lists(_blocks, max_size=4)), max_size=7
)


async def test_any_history_is_accepted_and_grows_only_at_its_end(server, ask):
    server.respond = lambda body: reply("ok")

    @settings(max_examples=150, deadline=None, database=None)
    @given(_histories, _histories)
    def check(before, after):
        for messages in (before, [*before, user("next")], [*before, user("next"), assistant("ok"), *after]):
            anyio.from_thread.run(model.reply, Request(messages), ask)
        shorter, longer = (body["messages"] for body in server.requests[-2:])
        assert not server.refused and json.dumps(longer[: len(shorter)]) == json.dumps(shorter)

    async with open_model(server, thinking=1024, cache=False) as model:
        await anyio.to_thread.run_sync(check)


async def test_a_request_does_not_depend_on_the_ones_before_it(server, ask):
    server.respond = lambda body: reply("ok")
    busy = [user("hi"), assistant(ToolCall("a", "f")), user(ToolResult("a", "1")), assistant("so "), user(*["w"] * 20)]

    def afresh(messages):
        return build(Request(copy.deepcopy(messages)), WireTools([]), Settings(), new_conversations())["messages"]

    @settings(max_examples=100, deadline=None, database=None)
    @given(_histories, st.lists(st.tuples(st.integers(1, 16), _histories), min_size=2, max_size=4))
    def check(history, edits):
        messages = [*busy, *history]
        for kept, added in edits:
            messages = [*messages[:kept], *added]
            anyio.from_thread.run(model.reply, Request(messages), ask)
            assert json.dumps(server.requests[-1]["messages"]) == json.dumps(afresh(messages))

    async with open_model(server) as model:
        await anyio.to_thread.run_sync(check)


def test_the_server_refuses_what_the_backend_must_mend():
    call, result = tool_use("f", id="c"), {"type": "tool_result", "tool_use_id": "c", "content": "1"}
    for *contents, problem in [
        ([], "empty content"),
        ([text(" ")], "blank text"),
        ("hi", [call], "no results"),
        ("hi", [call], [text("x"), result], "must start with one result"),
        ([result], "must start with one result"),
        ("hi", [call], [result], [call], [result], "repeated"),
        ("hi", [thinking("hm")], "hi", "cannot end in thinking"),
        ("hi", [{**thinking("hm"), "thinking": "edited"}, text("x")], "hi", "invalid signature"),
        ("hi", "so ", "white space"),
    ]:
        messages = [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(contents)]
        assert problem in next(problems({"model": "m", "max_tokens": 1, "messages": messages}))


async def test_a_tool_with_a_name_that_the_api_refuses_is_called_by_its_own(server, ask):
    names = ["math.add", "math_add", "math add", "x" * 100, "é"]
    server.respond = lambda body: reply(*(tool_use(each["name"]) for each in body["tools"]))
    answer = await ask(request=Request([user("hi")], tools=[ToolSpec(name, "", {"type": "object"}) for name in names]))
    assert [call.name for call in answer.message.calls] == names
    assert server.requests[0]["tools"][1] == {
        "name": "math_add",
        "description": "",
        "input_schema": {"type": "object", "properties": {}},
    }


async def test_alternatives_at_the_root_of_a_tools_schema_become_one_object(ask):
    schema = {
        "oneOf": [{"properties": {"id": {"type": "integer"}}, "required": ["id"]}, {"$ref": "#/$defs/ByUrl"}],
        "$defs": {"ByUrl": {"properties": {"url": {"type": "string"}, "near": {"$ref": "#/oneOf/0/properties/id"}}}},
    }
    sent = (await ask.body(Request([user("hi")], tools=[ToolSpec("f", "", schema)])))["tools"][0]["input_schema"]
    assert list(sent["properties"]) == ["id", "url", "near"]
    validator = jsonschema_rs.validator_for(sent, offline=True)
    assert validator.is_valid({"url": "u", "near": 1}) and not validator.is_valid({"near": "1"})


async def test_real_tools_keep_their_parameters(ask):
    found = [json.loads(line) for line in shared_data("tool-schemas/schemas.jsonl").read_text().splitlines()]
    tools = [ToolSpec(each["name"], each["description"], each["inputSchema"]) for each in found]
    sent = (await ask.body(Request([user("hi")], tools=tools)))["tools"]
    assert [each["input_schema"]["properties"] for each in sent] == [each.input_schema["properties"] for each in tools]


class Label(msgspec.Struct):
    name: Literal["bug", "idea"]


class Verdict(msgspec.Struct):
    score: Annotated[int, msgspec.Meta(ge=1)]
    labels: list[Label] = []
    main: Label | None = None


class Folder(msgspec.Struct):
    folders: "list[Folder]"


@pytest.mark.parametrize("shape", [dict[str, int], Folder, tuple[int, str], list[Any], list[dict], Any], ids=str)
async def test_an_output_schema_that_the_api_cannot_enforce_goes_in_the_instructions(ask, shape):
    body = await ask.body(Request([user("hi")], output_schema=json_schema(shape)))
    assert "output_config" not in body
    assert json.loads(body["system"][-1]["text"].partition("Schema: ")[2]) == json_schema(shape)


# Through the agent loop


async def test_typed_output_is_enforced_by_the_api_and_checked_in_code(server):
    server.queue(reply('{"score": 0}'), reply('{"score": 2}'))
    async with agent_kernel(server, agent={"output": Verdict}) as kernel:
        ending = await kernel.run("agent:default", "judge")
    assert ending.result["output"] == {"score": 2, "labels": [], "main": None}
    assert list(server.requests[0]["output_config"]["format"]["schema"]["properties"]) == ["score", "labels", "main"]


async def test_a_conversation_survives_a_restart_byte_for_byte(server, tmp_path):
    @tool(effect="none")
    async def chart(zoom: int = 1, area: str = "") -> Image:
        """Draws."""
        return Image("image/png", PNG)

    first = [thinking("I should draw."), REDACTED, tool_use("chart", ""), tool_use("chart", {"zoom": 2, "area": "é"})]
    server.queue(reply(*first), reply(thinking("Seen."), "It rises."), reply("Still rising."))
    options = {"url": f"sqlite:///{tmp_path}/state.db", "agent": {"instructions": "Be brief."}, "thinking": 2048}
    for prompt, answer, requests in [("Draw it.", "It rises.", 2), ("And now?", "Still rising.", 1)]:
        async with agent_kernel(server, chart, **options) as kernel:
            ending = await kernel.run("agent:default", prompt, session="s")
        assert ending.result == {"text": answer}
        assert [usage.amounts["output_tokens"] for usage in ending.usage] == [5] * requests
    last = server.requests[-1]
    assert last["messages"][1]["content"] == [*first[:2], {**first[2], "input": {}}, first[3]]
    assert [result["content"] for result in last["messages"][2]["content"]] == [[PNG_BLOCK]] * 2
    for earlier in server.requests[:-1]:
        assert json.dumps({**last, "messages": last["messages"][: len(earlier["messages"])]}) == json.dumps(earlier)
    assert b"I should draw." in (stored := stored_bytes(tmp_path / "state.db")) and KEY.encode() not in stored


async def test_a_broken_stream_restarts_the_attempt_and_no_partial_call_runs(server):
    paid = []

    @tool
    async def pay(amount: int = 0) -> None:
        paid.append(amount)

    events = reply("Paying.", tool_use("pay", {"amount": 100}))
    server.queue(events[:7], events, [*reply("Do")[:3], error_event("overloaded_error")], reply("Done."))
    async with agent_kernel(server, pay) as kernel, kernel.stream("agent:default", "pay") as stream:
        updates = [update async for update in stream]
    assert isinstance(updates[-1], Committed) and paid == [100]
    assert len(updates[-1].usage) == len(server.requests) == 4
    restart = max(at for at, update in enumerate(updates) if isinstance(update, Started))
    shown = [update.data for update in updates[restart:] if isinstance(update, Output) and update.kind == "text"]
    assert updates[restart].attempt == 3 and "".join(shown).endswith("Done.") and "DDo" not in "".join(shown)


async def test_a_session_goes_on_after_every_kind_of_short_reply(server):
    cut_thinking = reply(thinking("and then"), stop="max_tokens")
    del cut_thinking[4]  # its signature
    server.queue(cut_thinking, reply(), reply(" \n"), reply(stop="refusal"))
    server.queue(reply("Searching ", stop="pause_turn"), reply("Found."))
    server.queue(reply(thinking("hm"), tool_use("f", '{"a'), stop="max_tokens"), reply("Fine."))
    async with agent_kernel(server, thinking="adaptive") as kernel:
        endings = [await kernel.run("agent:default", f"prompt {number}", session="s") for number in range(6)]
    assert "max_tokens" in endings.pop(4).error and "empty answer twice" in endings.pop(1).error
    assert [(ending.result["text"], ending.result.get("stop", "end")) for ending in endings] == [
        ("", "max_tokens"),
        ("", "refusal"),
        ("Found.", "end"),
        ("Fine.", "end"),
    ]


@pytest.mark.parametrize(
    ("optional", "unions", "enforced"), [(24, 0, True), (25, 0, False), (0, 16, True), (0, 17, False)]
)
async def test_an_output_schema_past_the_apis_limits_goes_in_the_instructions(ask, optional, unions, enforced):
    fields = [(f"u{n}", int | None) for n in range(unions)] + [(f"o{n}", int, 0) for n in range(optional)]
    outer = msgspec.defstruct("Outer", [("inner", list[msgspec.defstruct("Inner", fields)])])
    body = await ask.body(Request([user("hi")], output_schema=json_schema(outer)))
    assert ("output_config" in body, "system" in body) == (enforced, not enforced)


async def test_an_output_schema_that_the_api_finds_too_complex_is_sent_again_in_words(server, ask):
    refused = error(400, "invalid_request_error", "Schema is too complex for compilation.")
    await ask(refused, reply("{}"), request=Request([user("hi")], output_schema=json_schema(Verdict)))
    assert [("output_config" in body, "system" in body) for body in server.requests] == [(True, False), (False, True)]
