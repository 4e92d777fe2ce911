"""What the agent loop relies on in a model backend, as tests that any backend can inherit."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

import anyio
import msgspec

from quiesce.contracts.messages import Block, Image, Message, Opaque, Text, Thinking, ToolCall, ToolResult
from quiesce.contracts.model import Model, Reply, Request, ToolSpec

Script = Callable[[str], list[Text | ToolCall]]
OpenModel = Callable[[Script], AbstractAsyncContextManager[Model]]

_PIXEL = Image("image/gif", "R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs=")
_ADD = ToolSpec("add", "Adds.", {"type": "object", "properties": {"a": {}}})
_AMOUNTS = {"input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"}


@dataclass
class _Heard:
    pieces: list[tuple[str, Any]] = field(default_factory=list)
    usage: list[dict[str, float]] = field(default_factory=list)

    def output(self, kind: str, data: Any) -> None:
        self.pieces.append((kind, data))

    def record_usage(self, **amounts: float) -> None:
        self.usage.append(amounts)


def _ask(prompt: str, **options: Any) -> Request:
    return Request([Message("user", [Text(prompt)])], **options)


def _echo(prompt: str) -> list[Text | ToolCall]:
    return [Text(prompt)]


class ModelContract:
    """Inherit it as `TestNAME`, with a fixture `open_model`.

    `open_model(script)` opens a model whose provider answers with `script(prompt)`, where `prompt` is the text in the
    request's last message. A call with no id needs one from the provider or the backend.
    """

    async def test_text_is_streamed_and_returned_unchanged(self, open_model: OpenModel) -> None:
        heard, words = _Heard(), '  Grüße, 世界 😀\n\n"$x" {y} \\n\ndata: z '
        async with open_model(_echo) as model:
            reply = await model.reply(_ask(words + "."), heard)
        assert reply == Reply(Message("assistant", [Text(words + ".")]), "end")
        assert len(heard.pieces) > 1
        assert "".join(piece for kind, piece in heard.pieces if kind == "text") == words + "."

    async def test_usage_is_recorded_once_a_request(self, open_model: OpenModel) -> None:
        heard = _Heard()
        async with open_model(_echo) as model:
            await model.reply(_ask("hello"), heard)
        [usage] = heard.usage
        assert usage.keys() <= _AMOUNTS
        assert usage["input_tokens"] > 0 and usage["output_tokens"] > 0

    async def test_an_isolated_request_is_paid_for_and_not_streamed(self, open_model: OpenModel) -> None:
        heard = _Heard()
        async with open_model(_echo) as model:
            reply = await model.reply(_ask("hello", isolated=True), heard)
        assert (reply.message.text, heard.pieces, len(heard.usage)) == ("hello", [], 1)

    async def test_calls_are_whole_and_in_order_and_can_be_answered(self, open_model: OpenModel) -> None:
        arguments: list[dict[str, Any]] = [{"a": [1, 2.5, None, {"é": "\n"}]}, {}, {}]

        def script(prompt: str) -> list[Text | ToolCall]:
            return [Text("Adding."), *(ToolCall("", "add", each) for each in arguments)] if prompt else [Text("3")]

        request = _ask("add", tools=[_ADD])
        async with open_model(script) as model:
            reply = await model.reply(request, _Heard())
            calls = reply.message.calls
            assert (reply.stop, reply.message.content[0]) == ("tool_calls", Text("Adding."))
            assert [(call.name, call.arguments, call.error) for call in calls] == [("add", a, None) for a in arguments]
            assert len({call.id for call in calls} - {""}) == 3
            assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply
            results = [
                ToolResult(calls[0].id, [Text("a chart"), _PIXEL]),
                ToolResult(calls[1].id, ""),
                ToolResult(calls[2].id, "it failed", is_error=True),
            ]
            messages = [*request.messages, reply.message, Message("user", [*results])]
            assert (await model.reply(Request(messages, tools=[_ADD]), _Heard())).message.text == "3"

    async def test_it_takes_over_another_providers_conversation_and_leaves_it_unchanged(
        self, open_model: OpenModel
    ) -> None:
        foreign: list[Block] = [Thinking("hm", "signature", "other"), Opaque("other", {"type": "reasoning"})]
        request = Request(
            [
                Message("user", [Text("look"), _PIXEL]),
                Message("assistant", [*foreign, Text(" "), ToolCall("functions.add:0", "add")]),
                Message("user", [ToolResult("functions.add:0", "")]),
                Message("assistant", [*foreign]),
                Message("user", [Text("go on")]),
            ],
            tools=[_ADD],
        )
        before = msgspec.json.encode(request)
        async with open_model(_echo) as model:
            assert (await model.reply(request, _Heard())).message.text == "go on"
        assert msgspec.json.encode(request) == before

    async def test_typed_output_comes_back_as_json_text(self, open_model: OpenModel) -> None:
        schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
        async with open_model(_echo) as model:
            reply = await model.reply(_ask('{"n": 2}', output_schema=schema), _Heard())
        assert msgspec.json.decode(reply.message.text) == {"n": 2}

    async def test_requests_at_once_do_not_mix(self, open_model: OpenModel) -> None:
        answers: dict[str, tuple[str, str]] = {}
        prompts = [f"this is request {number}" for number in range(8)]

        async def ask(model: Model, prompt: str) -> None:
            reply = await model.reply(_ask(prompt), heard := _Heard())
            answers[prompt] = reply.message.text, "".join(piece for _, piece in heard.pieces)

        async with open_model(_echo) as model, anyio.create_task_group() as tasks:
            for prompt in prompts:
                tasks.start_soon(ask, model, prompt)
        assert answers == {prompt: (prompt, prompt) for prompt in prompts}

    async def test_a_count_of_tokens_covers_the_whole_request_and_asks_for_no_reply(
        self, open_model: OpenModel
    ) -> None:
        asked: list[str] = []

        def script(prompt: str) -> list[Text | ToolCall]:
            asked.append(prompt)
            return _echo(prompt)

        async with open_model(script) as model:
            least = await model.count_tokens(_ask("hello"))
            for request in (_ask("hello " * 50), _ask("hello", instructions="Be brief."), _ask("hello", tools=[_ADD])):
                assert await model.count_tokens(request) > least > 0
        assert not asked
