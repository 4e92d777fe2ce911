"""A deterministic model, for tests and for demos that need no key. Its reply depends on the request alone."""

import asyncio
import inspect
import pkgutil
import re
from collections.abc import Mapping
from contextlib import nullcontext
from string import Template
from typing import Annotated, Any

import msgspec

from quiesce import InvalidInput, provide
from quiesce.contracts.marking import unmark
from quiesce.contracts.messages import Block, Message, Text, ToolCall, ToolResult
from quiesce.contracts.model import Backend, Listener, Reply, Request

_WORDS = re.compile(r"\S+\s*|\s+")


class _Call(msgspec.Struct):
    name: str
    arguments: dict[str, Any] = {}


class _Step(msgspec.Struct):
    when: str = ""
    text: str = ""
    calls: list[_Call] = []

    def __post_init__(self) -> None:
        try:
            re.compile(self.when)
        except re.error as error:
            raise ValueError(f'"when" is not a regular expression: {error}') from None


class _Settings(msgspec.Struct):
    steps: list[_Step] = []
    function: Any = None
    latency: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    pace: Annotated[float, msgspec.Meta(ge=0)] = 0.0  # seconds for each word
    # Accepted and unused, so that `backend` is the only line to change between this model and a real one.
    model: str = ""
    base_url: str = ""
    api_key_env: str = ""

    def __post_init__(self) -> None:
        if not (self.function is None or isinstance(self.function, str) or callable(self.function)):
            raise ValueError('"function" must be a function, or its name as "module:function"')


@provide
def scripted() -> Backend:
    return Backend("scripted", _Settings, lambda settings: nullcontext(_Scripted(settings)))


class _Scripted:
    def __init__(self, settings: _Settings) -> None:
        self._settings = settings

    async def reply(self, request: Request, listener: Listener) -> Reply:
        if self._settings.latency:
            await asyncio.sleep(self._settings.latency)
        function = self._settings.function or self._follow_steps
        said = (_import(function) if isinstance(function, str) else function)(request)
        said = await said if inspect.isawaitable(said) else said
        if isinstance(said, Reply):
            reply = said
        elif not isinstance(said, (str, list, tuple)):
            raise InvalidInput(
                f"a scripted model's function must return text, a list of blocks or a Reply: {said!r:.80}"
            )
        else:
            reply = _complete([Text(said)] if isinstance(said, str) else [*said], len(request.messages))
            listener.record_usage(input_tokens=_estimate(request), output_tokens=_estimate(reply.message.content))
        for word in () if request.isolated else _WORDS.findall(reply.message.text):
            listener.output("text", word)
            if self._settings.pace:
                await asyncio.sleep(self._settings.pace)
        return reply

    async def count_tokens(self, request: Request) -> int:
        return _estimate(request)

    def _follow_steps(self, request: Request) -> list[Block]:
        """Play the steps whose `when` matches the prompt, one for each reply since that prompt."""
        recent = request.messages[::-1] or [Message("user", [])]
        since = next((at for at, message in enumerate(recent) if message.role == "user" and message.text), 0)
        prompt = unmark(recent[since].text)
        taken = sum(message.role == "assistant" for message in recent[:since])
        results = [block.content for block in recent[0].content if isinstance(block, ToolResult)]
        fields = {"prompt": prompt, "result": "\n".join(result for result in results if isinstance(result, str))}
        steps = [(step, match) for step in self._settings.steps if (match := re.search(step.when, prompt))]
        if taken >= len(steps):
            return [Text(fields["result"] or f"(scripted) You said: {prompt}")]
        step, match = steps[taken]
        fields |= match.groupdict("")
        calls = [ToolCall("", call.name, _fill(call.arguments, fields)) for call in step.calls]
        return [*([Text(_fill(step.text, fields))] if step.text else []), *calls]


def _import(name: str) -> Any:
    """On each use, since the function may be in a plugin that loads later or is reloaded."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidInput(f'the function "{name}" cannot be imported as "module:function": {error}') from None


def _fill(value: Any, fields: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _fill(item, fields) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill(item, fields) for item in value]
    return Template(value).safe_substitute(fields) if isinstance(value, str) else value


def _complete(blocks: list[Block], position: int) -> Reply:
    content: list[Block] = [
        msgspec.structs.replace(block, id=f"call_{position}_{at}")
        if isinstance(block, ToolCall) and not block.id
        else block
        for at, block in enumerate(blocks)
    ]
    message = Message("assistant", content)
    return Reply(message, "tool_calls" if message.calls else "end")


def _estimate(value: Any) -> int:
    return -(-len(msgspec.json.encode(value)) // 4)
