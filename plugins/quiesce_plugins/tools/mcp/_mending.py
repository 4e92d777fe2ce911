"""The SDK refuses a whole list or result for one odd entry. This sees each first, so that the rest still arrives."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from mcp import types
from pydantic import TypeAdapter, ValidationError

_BLOCK: TypeAdapter[Any] = TypeAdapter(types.ContentBlock)
_LISTS: dict[str, tuple[str, Any]] = {
    "tools/list": ("tools", types.Tool),
    "prompts/list": ("prompts", types.Prompt),
    "resources/list": ("resources", types.Resource),
    "resources/templates/list": ("resourceTemplates", types.ResourceTemplate),
}


class Mender:
    def __init__(self, warn: Callable[[str], None], redact: Callable[[str], str]) -> None:
        self._warn = warn
        self._redact = redact

    async def __call__(self, message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        result = await call_next(message)
        if message.method in _LISTS:
            key, kind = _LISTS[message.method]
            if isinstance(result.get(key), list):
                entries = map(_with_object_schemas, result[key]) if key == "tools" else result[key]
                result[key] = [entry for entry in entries if self._is_valid(entry, kind)]
        elif message.method == "tools/call" and result.get("resultType", "complete") == "complete":
            content = result.get("content") or []
            result["content"] = [*map(_readable, content if isinstance(content, list) else [content])]
            if message.context.protocol_version < "2026" and not isinstance(result.get("structuredContent", {}), dict):
                typed = result.pop("structuredContent")  # then it had to be an object
                result["content"] += [] if typed is None else [_readable(typed)]
        if message.method in ("tools/call", "resources/read", "prompts/get"):
            return {key: value if key == "requestState" else self._redacted(value) for key, value in result.items()}
        return result

    def _is_valid(self, entry: Any, kind: Any) -> bool:
        try:
            kind.model_validate(entry, by_name=False)
        except ValidationError as error:
            name = entry.get("name") if isinstance(entry, dict) else entry
            first = error.errors()[0]
            self._warn(f'left out "{name!s:.80}": {".".join(map(str, first["loc"]))}: {first["msg"]}')
            return False
        return True

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._redacted(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._redacted(item) for item in value]
        return self._redact(value) if isinstance(value, str) else value


def _with_object_schemas(tool: Any) -> Any:
    """Servers leave out the `type` that the protocol demands, or the whole schema of a tool with no arguments."""
    if not isinstance(tool, dict):
        return tool
    schema = tool.get("inputSchema") or {}
    output = tool.get("outputSchema")
    if isinstance(schema, dict):
        schema = {key: value for key, value in schema.items() if value is not None} | {"type": "object"}
    mended = {key: value for key, value in tool.items() if value is not None} | {"inputSchema": schema}
    if not (isinstance(output, dict) and output.get("type") == "object"):
        mended.pop("outputSchema", None)
    return mended


def _readable(block: Any) -> Any:
    try:
        _BLOCK.validate_python(block, by_name=False)
    except ValidationError:
        return {"type": "text", "text": block if isinstance(block, str) else msgspec.json.encode(block).decode()}
    return block
