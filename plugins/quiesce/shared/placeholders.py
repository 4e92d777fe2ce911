"""What stands in for the result of an effect that is not run."""

from collections.abc import Mapping
from typing import Any

from .schemas import resolve

__all__ = ["placeholder"]

_SAMPLES = {"string": "dry-run", "integer": 0, "number": 0, "boolean": True, "array": []}


def placeholder(schema: Mapping[str, Any]) -> Any:
    """What a dry run returns: the least that fits a tool's result type."""
    return _sample(schema, schema, 0)


def _sample(schema: Any, root: Mapping[str, Any], depth: int) -> Any:
    if not isinstance(schema, Mapping) or depth > 8:
        return None
    if "$ref" in schema or schema.get("anyOf"):
        inner = resolve(root, schema["$ref"]) if "$ref" in schema else schema["anyOf"][0]
        return _sample(inner, root, depth + 1)
    if schema.get("type") == "object":
        return {name: _sample(inner, root, depth + 1) for name, inner in schema.get("properties", {}).items()}
    return schema["enum"][0] if schema.get("enum") else _SAMPLES.get(str(schema.get("type")))
