"""Finding what a model meant in the text of a reply."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

# A chat template may have opened the tag itself, and a reply that ran out of tokens never closes it.
_THINKING = re.compile(r"\A(?:.*?</(?:think|thinking|reasoning)>|\s*<(?:think|thinking|reasoning)>.*)", re.DOTALL)
_FENCED = re.compile(r"```(?:json)?[ \t\r]*\n(.*)```", re.DOTALL | re.IGNORECASE)
# Brackets in a sentence, as in "see [1]", are prose. An array must fill its line, or the rest of it after a colon.
_OPENING = re.compile(
    r"""\{(?=\s*["'}])|(?:^|:|```json)[ \t]*(\[)(?=\s*(?:[-\d"{\[\]]|true|false|null))""", re.MULTILINE
)
_LINE_END = re.compile(r"[ \t\r.`]*$", re.MULTILINE)
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
# How the chat templates of Hermes and Qwen, Llama, Mistral, DeepSeek, Kimi and gpt-oss, and Claude's XML, open a call.
_CALL_TAG = re.compile(
    r"<tool_calls?>|<function=|<\|python_tag\|>|\[TOOL_CALLS\]|<\uff5ctool\u2581calls?\u2581begin\uff5c>"
    r"|<\|tool_calls?(?:_section)?_begin\|>|<\|channel\|>commentary to=|<function_calls>|<invoke name="
)
_PYTHON_CALL = re.compile(r"\[([\w-]+)\(.*\)\]", re.DOTALL)


def spoken(text: str) -> str:
    """The text without the thinking that some servers leave in front of it."""
    return _THINKING.sub("", text).strip()


def choice_in(text: str, schema: dict[str, Any]) -> str | None:
    """The JSON of the schema's choice that a reply names without quotes, as a model that classifies often does."""
    choices = [True, False] if schema.get("type") == "boolean" else schema.get("enum", ())
    word = spoken(text).removesuffix(".").lower() if choices else ""
    named = [choice for choice in choices if str(choice).lower() == word]
    return json.dumps(named[0]) if len(named) == 1 else None


def json_in(text: str) -> Any:
    """The one JSON value in a reply, behind any thinking, sentences or fence. Raises `ValueError` if unclear."""
    try:
        return msgspec.json.decode(text)
    except ValueError:
        text = spoken(text)
    try:
        return msgspec.json.decode(text)
    except ValueError:
        found = list(_embedded(text))
        if not found:
            fenced = _FENCED.search(text)
            return msgspec.json.decode(fenced[1] if fenced else text)  # a number or a string, or else the error
    if any(value != found[0] for value in found):
        raise ValueError(f"it holds {len(found)} JSON values, and needs exactly one")
    return found[0]


def _embedded(text: str) -> Iterator[Any]:
    """A broken value is an error, and is never searched for a whole one inside it."""
    end = 0
    while opening := _OPENING.search(text, end):
        start = opening.end() - 1
        value, end = json.JSONDecoder().raw_decode(text, start)
        if (value and isinstance(value, dict)) or _LINE_END.match(text, end):
            yield msgspec.json.decode(text[start:end])  # which, unlike json, refuses NaN


def has_tagged_call(text: str, tools: Collection[str]) -> bool:
    """Whether a reply is a call in a chat template's own markup. A reply may quote or discuss the markup."""
    said = _CODE.sub("`", spoken(text))
    tag = _CALL_TAG.search(said)
    if tag is None:
        python = _PYTHON_CALL.fullmatch(said)
        return python is not None and python[1] in tools
    return tag.start() == 0 or not set(tools).isdisjoint(re.findall(r"[\w-]+", said[tag.end() :][:80])[:4])


def is_bare_call(text: str, tools: Collection[str]) -> bool:
    """Whether a reply is nothing but the JSON of a call to one of the tools."""
    fenced = _FENCED.fullmatch(said := spoken(text))
    try:
        value = msgspec.json.decode(fenced[1] if fenced else said)
    except (ValueError, RecursionError):
        return False
    call = value[0] if isinstance(value, list) and value else value
    call = call.get("function", call) if isinstance(call, dict) else None
    return isinstance(call, dict) and str(call.get("name")) in tools and bool({"arguments", "parameters"} & call.keys())
