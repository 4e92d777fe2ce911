"""Plain values that fit a JSON Schema. They come from a small stock, so that two of them are often the same."""

import math
from collections.abc import Collection, Mapping
from random import Random
from typing import Any
from urllib.parse import unquote

from ._patterns import text_matching

_FORMATS = {
    "date": "2026-01-01",
    "date-time": "2026-01-01T09:00:00Z",
    "time": "09:00:00",
    "duration": "PT60S",
    "decimal": "10",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "email": "ada@example.com",
    "uri": "https://example.com/",
}
_DEEPEST = 4


class Samples:
    """`numbers` and `texts` are those that the code compares with. A value is often one of them, or just beside it."""

    def __init__(self, numbers: Collection[float] = (), texts: Collection[str] = ()) -> None:
        self._numbers = sorted({1, 2, 10, *(near for each in numbers for near in (each, each + 1) if near > 0)})
        self._texts = sorted(texts)

    def of(self, schema: Mapping[str, Any], chance: Random) -> Any:
        return self._value(schema, schema, chance, 0)

    def _value(self, schema: Any, root: Mapping[str, Any], chance: Random, depth: int) -> Any:
        if not isinstance(schema, Mapping) or depth > 4 * _DEEPEST:
            return None
        if "$ref" in schema:
            return self._value(_referred(root, schema["$ref"]), root, chance, depth + 1)
        if "const" in schema:
            return schema["const"]
        if schema.get("enum"):
            return chance.choice(schema["enum"])
        options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if options:
            return self._value(chance.choice(options), root, chance, depth + 1)
        kind = schema.get("type", "object" if "properties" in schema else "string")
        if isinstance(kind, list):
            kind = chance.choice(kind)
        if kind == "object":
            return self._object(schema, root, chance, depth)
        if kind == "array":
            return self._array(schema, root, chance, depth)
        if kind in ("integer", "number"):
            return self._number(schema, chance, is_whole=kind == "integer")
        if kind == "boolean":
            return chance.random() < 0.5
        if kind == "string":
            return self._text(schema, chance)
        return None

    def _object(self, schema: Mapping[str, Any], root: Mapping[str, Any], chance: Random, depth: int) -> Any:
        found = {}
        for name, inner in schema.get("properties", {}).items():
            if name in schema.get("required", ()) or (depth < _DEEPEST and chance.random() < 0.5):
                found[name] = self._value(inner, root, chance, depth + 1)
        return found

    def _array(self, schema: Mapping[str, Any], root: Mapping[str, Any], chance: Random, depth: int) -> Any:
        items = schema.get("prefixItems")
        if items is None:
            length = chance.choice([0, 1, 1, 2, 3]) if depth < _DEEPEST else 0
            length = min(max(length, schema.get("minItems", 0)), schema.get("maxItems", math.inf))
            items = [schema.get("items", {})] * length
        return [self._value(item, root, chance, depth + 1) for item in items]

    def _number(self, schema: Mapping[str, Any], chance: Random, *, is_whole: bool) -> float:
        least = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf) + 1)
        most = schema.get("maximum", schema.get("exclusiveMaximum", math.inf) - 1)
        number: float = min(max(chance.choice(self._numbers), least), most)
        if is_whole:
            return math.ceil(number)
        return number

    def _text(self, schema: Mapping[str, Any], chance: Random) -> str:
        if schema.get("format") in _FORMATS:
            return _FORMATS[schema["format"]]
        if "pattern" in schema:
            matching = text_matching(schema["pattern"], chance, schema.get("minLength", 0))
            if matching is not None:
                return matching
        text = chance.choice("ab")
        if self._texts and chance.random() < 0.4:
            text = chance.choice(self._texts)
        return text.ljust(schema.get("minLength", 0), "a")[: schema.get("maxLength")]


def _referred(root: Mapping[str, Any], reference: str) -> Any:
    """Follows a JSON Pointer. `referencing` would, but it is not among the kernel's libraries."""
    found: Any = root
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        try:
            found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return {}
    return found
