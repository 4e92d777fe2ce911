"""What stands in for the result of an effect that is not run."""

from collections.abc import Mapping
from typing import Any

from .schemas import resolve, types_of

__all__ = ["placeholder"]

_SAMPLES = {"string": "dry-run", "integer": 0, "number": 0, "boolean": True, "array": []}
_FORMATTED = {
    "date": "1970-01-01",
    "date-time": "1970-01-01T00:00:00Z",
    "time": "00:00:00",
    "duration": "PT0S",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def placeholder(schema: Mapping[str, Any]) -> Any:
    """What a dry run returns: the least that fits a tool's result type."""
    return _sample(schema, schema, 0)


def _sample(schema: Any, root: Mapping[str, Any], depth: int) -> Any:
    if not isinstance(schema, Mapping) or depth > 8:
        return None
    if "$ref" in schema:
        return _sample(resolve(root, schema["$ref"]), root, depth + 1)
    options = schema.get("anyOf") or schema.get("oneOf")
    if options:
        return _sample(options[0], root, depth + 1)
    if "const" in schema:
        return schema["const"]
    if schema.get("enum"):
        return schema["enum"][0]
    if "prefixItems" in schema:
        return [_sample(item, root, depth + 1) for item in schema["prefixItems"]]
    kind = next(iter(types_of(schema)), None)
    if kind == "object":
        return {name: _sample(inner, root, depth + 1) for name, inner in schema.get("properties", {}).items()}
    if kind == "string" and schema.get("format") in _FORMATTED:
        return _FORMATTED[schema["format"]]
    return _SAMPLES.get(str(kind))
