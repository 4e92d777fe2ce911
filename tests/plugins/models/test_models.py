"""The mounting of models, the scripted backend, and the contract that every backend keeps."""

from contextlib import asynccontextmanager

import msgspec
import pytest

from quiesce import CallError, Event, QuiesceError, Turn, handler, provide, tool
from quiesce.contracts.messages import Message, Text, ToolCall
from quiesce.contracts.model import Backend, Reply, Request
from quiesce.testing import ModelContract
from quiesce_plugins.models.anthropic import anthropic
from quiesce_plugins.models.scripted import scripted as scripted_backend
from tests.plugins.models.anthropic_server import KEY, AnthropicServer, reply, tool_use
from tests.support import kernel_with, scripted


def open_backend(backend, **options):
    return backend.open(msgspec.convert(options, backend.settings))


class TestScripted(ModelContract):
    @pytest.fixture
    def open_model(self):
        return lambda script: open_backend(scripted_backend(), function=lambda asked: script(asked.messages[-1].text))


class TestAnthropic(ModelContract):
    @pytest.fixture
    def open_model(self, monkeypatch):
        def open_model(script):
            def respond(body):
                said = script("".join(block.get("text", "") for block in body["messages"][-1]["content"]))
                return reply(*(b.text if isinstance(b, Text) else tool_use(b.name, b.arguments) for b in said))

            server.respond = respond
            return open_backend(anthropic(), base_url=server.url)

        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        with AnthropicServer() as server:
            yield open_model


@handler(name="use")
async def use(turn: Turn, event: Event):
    return await turn.call(*event.data)


@tool(effect="none")
async def shout(words: list[str]) -> str:
    return " ".join(words).upper()


def model_names(kernel):
    return sorted(name for name, each in kernel.mounts.tools.items() if each.kind in ("model", "tokens"))


def steps(*listed):
    return {"models": {"default": {"backend": "scripted", "steps": list(listed)}}}


async def say(kernel, prompt):
    return (await kernel.run("agent:default", prompt, session="s")).result["text"]


async def test_a_plugin_adds_a_backend_whose_models_open_and_close_with_the_kernel():
    lives = []

    class Options(msgspec.Struct):
        word: str

    class Parrot:
        def __init__(self, word):
            self.word = word

        async def reply(self, request, listener):
            listener.record_usage(output_tokens=1)
            return Reply(Message("assistant", [Text(self.word)]))

        async def count_tokens(self, request):
            return len(request.messages)

    @asynccontextmanager
    async def open_parrot(options):
        lives.append(f"open {options.word}")
        yield Parrot(options.word)
        lives.append(f"close {options.word}")

    @provide
    def parrot() -> Backend:
        return Backend("parrot", Options, open_parrot)

    models = {"default": {"backend": "parrot", "word": "a"}, "other": {"backend": "parrot", "word": "b"}}
    request = {"request": Request([Message("user", [Text("hi")])] * 3)}
    async with kernel_with(parrot, use, config={"models": models}) as kernel:
        assert model_names(kernel) == ["model:default", "model:other", "tokens:default", "tokens:other"]
        assert await say(kernel, "hi") == "a"
        ending = await kernel.run("use", ["model:other", request])
        assert ending.result["message"]["content"] == [{"type": "text", "text": "b"}]
        assert [(usage.call, usage.amounts) for usage in ending.usage] == [("model:other", {"output_tokens": 1})]
        assert (await kernel.run("use", ["tokens:other", request])).result == 3
        assert "invalid arguments" in (await kernel.run("use", ["model:other", {"request": "hi"}])).error
    assert lives == ["open a", "open b", "close b", "close a"]


async def test_with_no_models_configured_the_default_is_claude():
    async with kernel_with() as kernel:
        assert model_names(kernel) == ["model:default", "tokens:default"]
    async with kernel_with(config={"disabled": ["anthropic"]}) as kernel:
        assert model_names(kernel) == []


@pytest.mark.parametrize(
    ("section", "problem"),
    [
        ({}, 'has no key "backend". Use one of: .*scripted'),
        ({"backend": "antropic"}, 'has the backend "antropic". Use one of: .*anthropic'),
        ({"backend": "scripted", "step": []}, 'Did you mean "steps"'),
        ({"backend": "scripted", "steps": [{"when": "("}]}, "not a regular expression"),
        ({"backend": "scripted", "function": 3}, '"module:function"'),
        ({"backend": "scripted", "latency": -1}, "latency"),
    ],
)
async def test_a_wrong_section_is_named(section, problem):
    with pytest.raises(QuiesceError, match=problem) as raised:
        async with kernel_with(config={"models": {"fast": section}}):
            pass
    assert "[models.fast" in str(raised.value)


async def test_steps_are_chosen_by_the_prompt_and_start_again_each_turn():
    config = steps(
        {"when": r"shout (?P<word>\S+)", "calls": [{"name": "shout", "arguments": {"words": ["$word", "now"]}}]},
        {"when": "shout", "text": "I said $result for $5."},
    )
    async with kernel_with(shout, config=config) as kernel:
        assert await say(kernel, "shout hey") == "I said HEY NOW for $5."
        assert await say(kernel, "shout $prompt") == "I said $PROMPT NOW for $5."
        assert await say(kernel, "hello") == "(scripted) You said: hello"


async def test_once_the_steps_run_out_the_last_result_is_the_answer():
    config = steps({"calls": [{"name": "shout", "arguments": {"words": ["$prompt"]}}]})
    async with kernel_with(shout, config=config) as kernel:
        assert await say(kernel, "hey") == "HEY"


async def test_an_empty_request_gets_a_reply():
    async with kernel_with(use, config=steps()) as kernel:
        assert (await kernel.run("use", ["model:default", {"request": Request([])}])).result["stop"] == "end"


async def count_messages(request):
    return f"{len(request.messages)} so far"


async def test_a_function_may_be_async_and_named_by_its_module():
    async with kernel_with(config=scripted(f"{__name__}:count_messages")) as kernel:
        assert [await say(kernel, "hi"), await say(kernel, "hi")] == ["1 so far", "3 so far"]


def _refuse(request):
    raise CallError("too long", code="context_overflow", retry=False)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        ("no_such_module:reply", '"no_such_module:reply" cannot be imported'),
        (lambda request: None, "must return text, a list of blocks or a Reply"),
        (lambda request: ToolCall("", "shout"), "must return text, a list of blocks or a Reply"),
        (_refuse, "too long"),
    ],
)
async def test_a_function_that_fails_is_explained(function, problem):
    async with kernel_with(config=scripted(function)) as kernel:
        assert problem in (await kernel.run("agent:default", "hi")).error
