"""What holds for every provider, through its real SDK against a server on loopback."""

import base64
import json
from contextlib import ExitStack

import pytest

from quiesce import CallError, Event, Turn, handler
from quiesce.contracts.messages import Image, Message, Text, ToolCall, ToolResult
from quiesce.contracts.model import Reply, Request, ToolSpec
from quiesce.testing import ModelContract
from tests.plugins.models.dialects import DIALECTS, Heard, open_section
from tests.support import kernel_with

MAIN = ["anthropic", "chat", "responses", "gemini"]
HELLO = Message("user", [Text("hello")])
PDF = Image("application/pdf", base64.b64encode(b"%PDF-1.4 report").decode(), name="report.pdf")


@pytest.mark.parametrize("name", ["responses", "gemini", "vertex", "mistral", "azure", "bedrock"])
class TestContract(ModelContract):
    @pytest.fixture
    def open_model(self, name):
        dialect = DIALECTS[name]

        def open_model(script):
            def respond(body):
                heard = [*dialect.heard(body)]
                since = max((at for at, each in enumerate(heard) if each[0] in ("call", "assistant")), default=-1)
                only_results = len(heard) - since > 3
                return dialect.answer(script("" if only_results else heard[-1][1]))

            return open_section(stack.enter_context(dialect.serve(respond)))

        with ExitStack() as stack:
            yield open_model


async def exchange(name, request, answer, **settings):
    """The reply, and the body that the server got."""
    bodies, dialect = [], DIALECTS[name]

    def respond(body):
        bodies.append(body)
        return answer(body) if callable(answer) else dialect.answer(answer)

    with dialect.serve(respond, **settings) as section:
        async with open_section(section) as model:
            return await model.reply(request, Heard()), bodies[-1]


@pytest.mark.parametrize("name", [*MAIN, "bedrock"])
@pytest.mark.parametrize("place", ["prompt", "result"])
async def test_a_pdf_reaches_the_provider_as_a_document(name, place):
    called = [HELLO, Message("assistant", [ToolCall("a", "read")]), Message("user", [ToolResult("a", [PDF])])]
    messages = [Message("user", [Text("read it"), PDF])] if place == "prompt" else called
    _, body = await exchange(name, Request(messages, tools=[ToolSpec("read", "Reads.", {})]), [Text("ok")])
    form = {
        "anthropic": f'"document", "source": {{"type": "base64", "media_type": "application/pdf", "data": "{PDF.data}"',
        "chat": f'"file": {{"filename": "report.pdf", "file_data": "data:application/pdf;base64,{PDF.data}"',
        "responses": f'"input_file", "filename": "report.pdf", "file_data": "data:application/pdf;base64,{PDF.data}"',
        "gemini": f'"data": "{PDF.data}"',
        "bedrock": f'"format": "pdf", "source": {{"bytes": "{PDF.data}"',
    }
    assert form[name] in json.dumps(body)


@pytest.mark.parametrize(("name", "model"), [("anthropic", None), ("bedrock", None), ("chat", "anthropic/claude-x")])
async def test_claude_gets_aliases_for_parameter_names_that_it_refuses_and_the_tool_its_own(name, model):
    inner = {"type": "object", "properties": {"page[size]": {"type": "integer"}}}
    schema = {"type": "object", "properties": {"$top": {"type": "integer"}, "filter": inner}, "required": ["$top"]}
    own = {"$top": 3, "filter": {"page[size]": 2, "$free": 1}}
    earlier = [HELLO, Message("assistant", [ToolCall("a", "list", own)]), Message("user", [ToolResult("a", "x")])]

    def repeat_the_call(body):
        [(_, tool, arguments)] = [each for each in DIALECTS[name].heard(body) if each[0] == "call"]
        return DIALECTS[name].answer([ToolCall("b", tool, arguments)])

    request = Request(earlier, tools=[ToolSpec("list", "Lists.", schema)])
    reply, body = await exchange(name, request, repeat_the_call, **({"model": model} if model else {}))
    assert reply.message.calls[0].arguments == own
    sent = json.dumps(body).replace('\\"', '"').replace('Stands for "', "for ")
    assert '"$top"' not in sent and '"page[size]"' not in sent and '"$free"' in sent and sent.count('"_top_') == 3


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(
    ("status", "said", "code", "retry"),
    [
        (401, "wrong key dummy-key-for-loopback", "credentials", False),
        (400, "API key not valid. Please pass a valid API key.", "credentials", False),
        (400, "The input token count (9) exceeds the maximum number of tokens allowed (8).", "context_overflow", False),
        (400, "bad field", "error", False),
        (429, "slow down", "rate_limited", True),
        (503, "busy", "overloaded", True),
        (500, "oops", "error", True),
    ],
)
async def test_a_refusal_means_the_same_from_every_provider(name, status, said, code, retry):
    with pytest.raises(CallError) as caught:
        await exchange(name, Request([HELLO]), lambda body: (status, {}, {"error": {"message": said, "code": status}}))
    assert (caught.value.code, caught.value.retry) == (code, retry)
    assert said[:8] in str(caught.value) and "dummy-key" not in str(caught.value)


@pytest.mark.parametrize("name", [*MAIN, "mistral", "azure"])
async def test_a_stream_that_is_cut_is_never_a_reply(name):
    status, headers, body = DIALECTS[name].answer([Text("all is well")])
    cut = body[: body.rindex("\n\n", 0, body.index("s well"))] + "\n\n"
    with pytest.raises(CallError) as caught:
        await exchange(name, Request([HELLO]), lambda body: (status, headers, cut))
    assert caught.value.retry


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (402, "no credit"),
        (400, "Your credit balance is too low to access the Anthropic API."),
        (400, "You have reached your specified workspace API usage limits."),
    ],
)
async def test_spent_credit_fails_over(status, said):
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": said}}
    with DIALECTS["anthropic"].serve(lambda body: (status, {}, error), fallback=["spare"]) as first:
        models = {"default": first, "spare": {"backend": "scripted", "steps": [{"text": "spare"}]}}
        async with kernel_with(config={"models": models}) as kernel:
            assert (await kernel.run("agent:default", "hi")).result["text"] == "spare"


@pytest.mark.parametrize(("model", "said"), [("nobody:x", "nobody"), ("google:x", "GOOGLE_API_KEY")])
async def test_a_provider_that_is_unknown_or_has_no_key_is_named(model, said):
    async with open_section({"backend": "pydantic-ai", "model": model, "base_url": "http://127.0.0.1:9"}) as opened:
        with pytest.raises(CallError, match=said) as caught:
            await opened.reply(Request([HELLO]), Heard())
    assert not caught.value.retry


def refusing_files(body):
    if '"file"' in json.dumps(body):
        return 400, {}, {"error": {"message": "invalid message format"}}
    return DIALECTS["chat"].answer([Text(body["messages"][-1]["content"])])


async def test_a_model_that_takes_no_documents_is_told_of_one_in_a_result_and_the_user_of_one_in_a_prompt():
    @handler(retries=0)
    async def ask(turn: Turn, event: Event):
        return (await turn.call("model:default", {"request": {"messages": event.data}}, type=Reply)).message.text

    called = [HELLO, Message("assistant", [ToolCall("a", "read")]), Message("user", [ToolResult("a", [PDF])])]
    with DIALECTS["chat"].serve(refusing_files) as section:
        async with kernel_with(ask, config={"models": {"default": section}}) as kernel:
            assert '"report.pdf" was left out' in (await kernel.run("test.ask", called)).result
            ending = await kernel.run("test.ask", [Message("user", [Text("read it"), PDF])])
            assert 'cannot read the document "report.pdf"' in ending.error
