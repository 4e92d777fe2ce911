"""Conversations that were recorded here or elsewhere, as messages and as the calls in them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from quiesce import InvalidInput, TurnRecord, convert
from quiesce.contracts.messages import Block, Image, Message, Text, ToolCall, ToolResult
from quiesce.contracts.names import model_of
from quiesce.contracts.transcripts import Transcript
from quiesce.contracts.usage import PROMPT_TOKENS

from .conversation import messages_in
from .records import decode, read_records, refuse_lines

__all__ = [
    "BYTES_A_TOKEN",
    "Performed",
    "Transcript",
    "exchanges",
    "messages_of",
    "performed",
    "read_transcripts",
    "transcripts_of",
]

BYTES_A_TOKEN = 4  # where tokens are estimated

# OpenAI's form has no flag for a failed call, so frameworks say it in the text.
_FAILURE = re.compile(
    r'\s*(error\b\s*:|error (executing|calling|invoking)\b|traceback \(most|\{\s*"error"\s*:\s*["{])', re.I
)
_MEDIA = "image", "image_url", "input_image", "document", "file", "input_file"
_FORMS = "a list of messages in OpenAI's or Anthropic's form, or an object that has one under \"messages\""


class Performed(NamedTuple):
    """A call and what came of it. `at` is the index of the message that asked for it."""

    at: int
    name: str
    arguments: dict[str, Any]
    text: str
    failed: bool

    @property
    def value(self) -> Any:
        """The result as data, if it is JSON."""
        with suppress(InvalidInput):
            return decode(self.text)
        return self.text


def messages_of(turn: TurnRecord) -> list[Message]:
    return messages_in(turn.log)


def transcripts_of(turns: Sequence[TurnRecord], session: str | None = None) -> list[Transcript]:
    """The committed turns: as one conversation if they are one session's, and otherwise each alone."""
    committed = [turn for turn in turns if turn.status == "committed"]
    groups = [committed] if session and committed else [[turn] for turn in committed]
    return [_stored(session or group[0].id, group) for group in groups]


def _stored(name: str, turns: Sequence[TurnRecord]) -> Transcript:
    """A log holds neither the instructions nor the tools. The first request's bill shows how large they were."""
    messages = [each for turn in turns for each in messages_of(turn)]
    prompt = takewhile(lambda message: message.role == "user", messages)
    bills = (call.amounts for call in turns[0].usage if model_of(call.call))
    first_bill: Mapping[str, float] = next(bills, {})
    billed = sum(first_bill.get(kind, 0) for kind in PROMPT_TOKENS) * BYTES_A_TOKEN
    unrecorded = int(billed) - sum(Transcript(name, list(prompt)).sizes())
    return Transcript(name, messages, scope=turns[0].scope, unrecorded=max(unrecorded, 0))


def performed(messages: Sequence[Message]) -> list[Performed]:
    """A call that got no result counts as failed. Ids need be unique only within a message."""
    found = []
    for at, message in enumerate(messages):
        results = [
            block for each in messages[at + 1 : at + 2] for block in each.content if isinstance(block, ToolResult)
        ]
        for call in message.calls:
            result = ToolResult(call.id, "", is_error=True)
            answering = [each for each in results if each.call_id == call.id]
            if answering:
                results.remove(result := answering[0])
            text = "".join(part.text for part in result.parts if isinstance(part, Text))
            found.append(Performed(at, call.name, call.arguments, text, result.is_error or bool(call.error)))
    return found


def exchanges(messages: Sequence[Message]) -> list[list[Message]]:
    """The turns of a conversation: each is what the user said, and all that followed until they spoke again."""
    found: list[list[Message]] = []
    for message in messages:
        speaks = message.role == "user" and not _has_results(message)
        if not found or (speaks and any(each.role == "assistant" for each in found[-1])):
            found.append([])
        found[-1].append(message)
    return found


def _has_results(message: Message) -> bool:
    return any(isinstance(block, ToolResult) for block in message.content)


def read_transcripts(path: Path) -> list[Transcript]:
    """Conversations in the form of OpenAI's Chat Completions or Responses, or of Anthropic's Messages."""
    records, problems = read_records(path)
    if records and all(_is_message(value) for _, value in records):  # one conversation, a message on each line
        records = [(records[0][0], [value for _, value in records])]
    found = []
    for number, value in records:
        several = isinstance(value, list) and value and not _is_message(value[0])
        for item, record in enumerate(value if several else [value], 1):
            try:
                found.append(_transcript(f"{path.name}:{number}" + (f".{item}" if several else ""), record))
            except InvalidInput as error:
                problems.setdefault(number, f"item {item}: {error}" if several else str(error))
    refuse_lines(path, problems)
    return found


class _Function(msgspec.Struct):
    name: str
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function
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


def _is_message(value: Any) -> bool:
    kinds = "function_call", "function_call_output", "reasoning"
    return isinstance(value, dict) and ("role" in value or value.get("type") in kinds)


def _transcript(name: str, record: Any) -> Transcript:
    fields = dict(record) if isinstance(record, dict) else {"messages": record}
    lists = [key for key, value in fields.items() if isinstance(value, list) and value and _is_message(value[0])]
    if not lists:
        raise InvalidInput(f"it is no conversation: give {_FORMS}")
    items = fields.pop("messages" if "messages" in lists else lists[0])
    if "input" in lists and "output" in lists and "messages" not in lists:  # a request, and its response
        items = items + fields.pop("output", [])
    opening = [{"role": "system", "content": fields.pop(key)} for key in ("system", "instructions") if key in fields]
    messages = list[Message]()
    instructions = list[str]()
    for number, raw in enumerate([*opening, *items], 1 - len(opening)):
        try:
            item = convert(raw, _Item)
            if item.role in ("system", "developer"):
                instructions.append(_text(item.content))
            else:
                _add(messages, item)
        except InvalidInput as error:
            raise InvalidInput(f"message {number}: {error}" if number > 0 else f"its instructions: {error}") from None
    return Transcript(name, messages, "\n\n".join(instructions), fields)


def _add(messages: list[Message], item: _Item) -> None:
    if item.role == "assistant" or item.type == "function_call":
        blocks = [*_blocks(item)]
        if item.role is None and messages and messages[-1].role == "assistant":  # a response lists its parts apart
            blocks = [*messages.pop().content, *blocks]
        messages.append(Message("assistant", blocks))
    elif item.role in ("user", "tool", "function") or item.type == "function_call_output":
        blocks = [*_blocks(item)]
        results: list[Block] = [block for block in blocks if isinstance(block, ToolResult)]
        if results and messages and _has_results(messages[-1]):
            results = [*messages.pop().content, *results]
        said: list[Block] = [block for block in blocks if not isinstance(block, ToolResult)]
        messages += [Message("user", content) for content in (results, said) if content]
    elif item.role or not item.type:
        raise InvalidInput(f'its role is {item.role!r}, and must be "system", "user", "assistant" or "tool"')


def _blocks(item: _Item) -> Iterator[Block]:
    if item.role in ("tool", "function") or item.type in ("tool_result", "function_call_output"):
        text = _text(item.content if item.output is None else item.output)
        failed = item.is_error or item.status == "error" or (item.is_error is None and bool(_FAILURE.match(text)))
        yield ToolResult(item.tool_call_id or item.tool_use_id or item.call_id or "", text, failed)
    elif item.type in ("tool_use", "function_call"):
        yield _call(item.call_id or item.id, item.name or "", item.input if item.type == "tool_use" else item.arguments)
    elif item.type in _MEDIA:
        yield Image()
    else:
        for part in item.content if isinstance(item.content, list) else ():
            yield from _blocks(_Item(text=part) if isinstance(part, str) else convert(part, _Item))
        plain = "" if isinstance(item.content, list) else _text(item.content)
        yield from (Text(text) for text in (plain, item.text, item.refusal) if text)
        for call in item.tool_calls or ([_Call(item.function_call)] if item.function_call else []):
            yield _call(call.id, call.function.name, call.function.arguments)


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
