"""One recorded message, in the form of a provider or a framework."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from quiesce import InvalidInput, convert
from quiesce.contracts.messages import Block, Image, Message, Text, ToolCall, ToolResult

from ..records import decode
from ._ai_sdk import plain_messages

# OpenAI's form has no flag for a failed call, so frameworks say it in the text.
_FAILURE = re.compile(
    r'\s*(error\b\s*:|error (executing|calling|invoking)\b|traceback \(most|\{\s*"error"\s*:\s*["{])', re.I
)
_MEDIA = "image", "image_url", "input_image", "document", "file", "input_file"
_CALL_KEY = re.compile(r"tool_?(calls?|use|invocations?|results?)|function_?(call|response)", re.I)
_CALL_TYPE = re.compile(r"tool|_call", re.I)
_CALL_IN_TEXT = re.compile(r"(<tool_calls?>|<function_?calls?>|\[TOOL_CALLS\])\s*[{\[<]")  # as chat templates write it
# The provider runs these within one reply, so they are no calls of the agent's.
_PROVIDERS_OWN = re.compile(
    r"\w+_search_call|(code_interpreter|image_generation)_call|mcp_\w+|server_tool_use|\w+_tool_result"
)


class _Function(msgspec.Struct):
    name: str
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function | None = None
    name: str = ""
    arguments: Any = None
    args: Any = None
    parameters: Any = None
    input: Any = None
    id: str | None = None


class _Item(msgspec.Struct):
    """A message, an item of a response or a block of content: the providers' forms have no field that disagrees."""

    role: str | None = None
    type: str | None = None
    content: Any = None
    text: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None
    name: str | None = None
    id: str | None = None
    call_id: str | None = None
    tool_call_id: str | None = None
    tool_use_id: str | None = None
    input: Any = None
    arguments: Any = None
    output: Any = None
    is_error: bool | None = None
    status: str | None = None
    error: Any = None


def is_message(value: Any) -> bool:
    kinds = "function_call", "function_call_output", "reasoning"
    return isinstance(value, dict) and ("role" in value or value.get("type") in kinds)


def has_results(message: Message) -> bool:
    return any(isinstance(block, ToolResult) for block in message.content)


def instructions_in(raw: Any) -> str | None:
    item = convert(raw, _Item)
    return _text(item.content) if item.role in ("system", "developer") else None


def add_message(messages: list[Message], raw: Any) -> None:
    plains = [*plain_messages(raw)]
    if raw.get("parts") and not has_calls(plains):  # the parts stand for the whole message
        _refuse_calls_in(raw)
    for plain in plains:
        item = convert(plain, _Item)
        if item.role == "assistant" and isinstance(item.content, dict):
            _refuse_calls_in(item.content)
        if not (item.tool_calls or item.function_call or item.role in ("tool", "function") or _is_a_call(item)):
            _refuse_calls_in({key: value for key, value in plain.items() if key != "content"})
        _add(messages, item)


def has_calls(value: Any) -> bool:
    """In whatever form."""
    try:
        _refuse_calls_in(value)
    except InvalidInput:
        return True
    return False


def _is_a_call(item: _Item) -> bool:
    return item.type in ("tool_use", "tool_result", "function_call", "function_call_output")


def _refuse_calls_in(value: Any) -> None:
    """To pass over a call would give wrong figures, and cases that a correct agent fails."""
    if isinstance(value, list):
        for inner in value:
            _refuse_calls_in(inner)
    if not isinstance(value, dict):
        return
    kind = str(value.get("type") or value.get("part_kind") or "")
    if _PROVIDERS_OWN.fullmatch(kind):
        return
    signs = [key for key, inner in value.items() if inner and _CALL_KEY.fullmatch(key)]
    if _CALL_TYPE.search(kind):
        signs.append(kind)
    if signs:
        raise InvalidInput(f'it has a call as "{signs[0]:.60}", which is in no form that can be read')
    _refuse_calls_in([*value.values()])


def _add(messages: list[Message], item: _Item) -> None:
    if item.role == "assistant" or item.type == "function_call":
        blocks = [*_blocks(item)]
        _refuse_calls_in_text(blocks)
        is_same_reply = messages and messages[-1].role == "assistant" and (item.role is None or messages[-1].calls)
        if is_same_reply:  # a response lists its parts apart, and so do some logs
            blocks = [*messages.pop().content, *blocks]
        messages.append(Message("assistant", blocks))
    elif item.role in ("user", "tool", "function") or item.type == "function_call_output":
        blocks = [*_blocks(item)]
        results: list[Block] = [block for block in blocks if isinstance(block, ToolResult)]
        if results and messages and has_results(messages[-1]):
            results = [*messages.pop().content, *results]
        if results and item.role in ("tool", "function") and not item.tool_call_id and messages:
            results[-1] = _with_its_id(results, messages[-1].calls, item.name)
        said: list[Block] = [block for block in blocks if not isinstance(block, ToolResult)]
        messages += [Message("user", content) for content in (results, said) if content]
    elif item.role or not item.type:
        raise InvalidInput(f'its role is {item.role!r}, and must be "system", "user", "assistant" or "tool"')


def _refuse_calls_in_text(blocks: list[Block]) -> None:
    reply = Message("assistant", blocks)
    found = None if reply.calls else _CALL_IN_TEXT.search(reply.text)
    if found:
        raise InvalidInput(f'it has a call as "{found[1]}", which is in no form that can be read')


def _with_its_id(results: list[Block], calls: list[ToolCall], name: str | None) -> Block:
    """The last result names no call. It answers the first that is still open, of its tool if it names one."""
    *earlier, last = (each for each in results if isinstance(each, ToolResult))
    answered = {each.call_id for each in earlier}
    waiting = [call.id for call in calls if call.id not in answered and name in (None, call.name)]
    if not waiting or last.call_id in waiting:
        return last
    return msgspec.structs.replace(last, call_id=waiting[0])


def _blocks(item: _Item) -> Iterator[Block]:
    if item.role in ("tool", "function") or item.type in ("tool_result", "function_call_output"):
        text = _text(item.content if item.output is None else item.output)
        is_flagged = item.is_error or item.status == "error" or item.error is True
        failed = is_flagged or (item.is_error is None and bool(_FAILURE.match(text)))
        yield ToolResult(item.tool_call_id or item.tool_use_id or item.call_id or item.id or "", text, failed)
    elif item.type in ("tool_use", "function_call"):
        yield _call(item.call_id or item.id, item.name or "", item.input if item.type == "tool_use" else item.arguments)
    elif item.type in _MEDIA:
        yield Image()
    else:
        listed = {call.id for call in item.tool_calls or () if call.id}
        for part in item.content if isinstance(item.content, list) else ():
            block = _Item(text=part) if isinstance(part, str) else convert(part, _Item)
            if not _is_a_call(block):
                _refuse_calls_in(part)
            elif (block.call_id or block.id) in listed:  # LangChain keeps a call in both places
                continue
            yield from _blocks(block)
        plain = "" if isinstance(item.content, list) else _text(item.content)
        yield from (Text(text) for text in (plain, item.text, item.refusal) if text)
        for call in item.tool_calls or ([_Call(item.function_call)] if item.function_call else []):
            function = call.function or _Function(
                call.name, call.arguments or call.args or call.parameters or call.input
            )
            yield _call(call.id, function.name, function.arguments)


def _text(content: Any) -> str:
    """Text, the text of a list of blocks, or else any data as JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    if content and isinstance(content, list) and all(map(_is_block, content)):
        return "".join(str(block.get("text", "")) for block in content)
    return msgspec.json.encode(content).decode()


def _is_block(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "input_text", "output_text", *_MEDIA)


def _call(id: str | None, name: str, arguments: Any) -> ToolCall:
    if not name:
        raise InvalidInput("a call has no name")
    with suppress(InvalidInput):
        arguments = decode(arguments or "{}") if isinstance(arguments, str | None) else arguments
    if not isinstance(arguments, dict):
        return ToolCall(id or "", name, error="its arguments are not a JSON object")
    return ToolCall(id or "", name, arguments)
