"""OpenAI's Responses API, through the real SDK on loopback."""

import pytest
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

from quiesce import CallError
from quiesce.contracts.messages import Message, Text, ToolCall, ToolResult
from quiesce.contracts.model import Request, ToolSpec
from tests.plugins.models.dialects import DIALECTS, Heard, open_section, responses_events, responses_item, sse

HELLO = Message("user", [Text("hello")])
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
SAID = responses_item(Text("Adding.")) | {"phase": "commentary"}
CALL = responses_item(ToolCall("c", "add", {"a": 1}))
OK = DIALECTS["responses"].answer([Text("ok")])


async def converse(*answers, **options):
    """Asks, answers any call, and asks again. Gives the first reply, and the bodies."""
    bodies, queue = [], iter([*answers, OK])
    with DIALECTS["responses"].serve(lambda body: bodies.append(body) or next(queue), **options) as section:
        async with open_section(section) as model:
            tools, schema = [ToolSpec("add", "Adds.", {})], {"type": "object"}
            first = await model.reply(Request([HELLO], tools=tools), Heard())
            results = [ToolResult(call.id, "2") for call in first.message.calls]
            messages = [HELLO, first.message, Message("user", results or [Text("more")])]
            await model.reply(Request(messages, output_schema=schema), Heard())
    return first, bodies


async def test_reasoning_goes_back_with_the_items_that_it_led_to_and_nothing_is_stored():
    extra = {"reasoning": {"summary": "auto"}}
    _, (first, second) = await converse(sse(responses_events([REASONING, SAID, CALL])), effort="low", extra=extra)
    assert (first["store"], first["include"]) == (False, ["reasoning.encrypted_content"])
    assert first["reasoning"] == {"effort": "low", "summary": "auto"}
    assert first["tools"][0]["strict"] is False and second["text"]["format"]["type"] == "json_schema"
    assert second["input"][1:4] == [REASONING, SAID | {"status": "completed"}, CALL | {"arguments": '{"a":1}'}]
    TypeAdapter(list[ResponseInputItemParam]).validate_python(second["input"])


async def test_reasoning_that_could_only_be_looked_up_is_left_out_with_the_ids_tied_to_it():
    _, (_, second) = await converse(sse(responses_events([REASONING | {"encrypted_content": None}, SAID, CALL])))
    assert not any("id" in item for item in second["input"]) and second["input"][1]["phase"] == "commentary"


async def test_reasoning_that_is_refused_does_not_end_the_session():
    refused = 400, {}, {"error": {"message": "It could not be verified.", "code": "invalid_encrypted_content"}}
    _, bodies = await converse(sse(responses_events([REASONING, CALL])), refused)
    assert [REASONING in body["input"] for body in bodies] == [False, True, False]


async def test_a_reply_that_is_all_reasoning_is_cut_short_and_is_not_sent_back():
    events = responses_events([REASONING], "incomplete", incomplete_details={"reason": "max_output_tokens"})
    first, (_, second) = await converse(sse(events))
    assert first.stop == "max_tokens" and [item["role"] for item in second["input"]] == ["user"]


async def test_a_refusal_is_told_from_an_answer():
    first, _ = await converse(sse(responses_events([SAID | {"content": [{"type": "refusal", "refusal": "No."}]}])))
    assert (first.stop, first.message.text) == ("refusal", "No.")


@pytest.mark.parametrize(
    ("event", "code", "retry"),
    [
        ({"type": "error", "code": "rate_limit_exceeded", "message": "why"}, "rate_limited", True),
        ({"type": "error", "error": {"code": "insufficient_quota", "message": "why"}}, "rate_limited", False),
        ({"type": "error", "error": {"code": "context_length_exceeded", "message": "why"}}, "context_overflow", False),
        ({"type": "response.failed", "response": {"error": {"code": "server_error", "message": "why"}}}, "error", True),
        ({"type": "response.incomplete", "response": {"incomplete_details": {"reason": "why"}}}, "error", True),
    ],
)
async def test_a_failure_in_mid_stream_says_why(event, code, retry):
    with pytest.raises(CallError, match="why") as caught:
        await converse(sse([event], named=True))
    assert (caught.value.code, caught.value.retry) == (code, retry)
