"""The AI SDK's messages, for a page or for a model, rewritten in Anthropic's form."""

from collections.abc import Iterator
from typing import Any

_Json = dict[str, Any]


def plain_messages(message: _Json) -> Iterator[_Json]:
    """A message in any other form comes back as it is."""
    parts = message.get("parts")
    content = message.get("content")
    if isinstance(parts, list) and parts:
        yield from _from_page(message.get("role", ""), parts)
    elif isinstance(content, list) and any(_type_of(part) in ("tool-call", "tool-result") for part in content):
        role = "user" if message.get("role") == "tool" else message.get("role")
        yield {"role": role, "content": [*map(_from_model_part, content)]}
    else:
        yield message


def _type_of(part: Any) -> str:
    return str(part.get("type")) if isinstance(part, dict) else ""


def _from_model_part(part: Any) -> Any:
    if _type_of(part) == "tool-call":
        return _call(part, part.get("toolName"))
    if _type_of(part) != "tool-result":
        return part
    output = part.get("output", part.get("result"))
    if isinstance(output, dict) and output.keys() == {"type", "value"}:
        return _result(part, output["value"], failed=_type_of(output).startswith("error"))
    return _result(part, output, failed=bool(part.get("isError")))


def _from_page(role: str, parts: list[Any]) -> Iterator[_Json]:
    """One message holds all the steps of an answer, and each call holds its result."""
    said: list[Any] = []
    results: list[_Json] = []
    for part in [*parts, {"type": "step-start"}]:
        kind = _type_of(part)
        if said and (kind == "step-start" or (results and kind == "text")):
            yield {"role": role, "content": said}
            yield {"role": "user", "content": results}
            said = []
            results = []
        if kind == "tool-invocation" and isinstance(part.get("toolInvocation"), dict):
            part = part["toolInvocation"]
        elif not (kind.startswith("tool-") or kind == "dynamic-tool"):
            said += [] if kind in ("step-start", "reasoning") or kind.startswith("data-") else [part]
            continue
        said.append(_call(part, part.get("toolName") or kind.removeprefix("tool-")))
        if "errorText" in part:
            results.append(_result(part, part["errorText"], failed=True))
        elif "output" in part or "result" in part:
            results.append(_result(part, part.get("output", part.get("result")), failed=False))


def _call(part: _Json, name: Any) -> _Json:
    return {
        "type": "tool_use",
        "id": part.get("toolCallId"),
        "name": name,
        "input": part.get("input", part.get("args")),
    }


def _result(part: _Json, content: Any, *, failed: bool) -> _Json:
    return {"type": "tool_result", "tool_use_id": part.get("toolCallId"), "content": content, "is_error": failed}
