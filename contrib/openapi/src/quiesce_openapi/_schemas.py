"""From OpenAPI's schemas, and the ways in which real documents bend them, to plain JSON Schema."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from ._document import Document

FILE = {
    "description": "A file: its text, or an object with either `text` or `base64`.",
    "anyOf": [
        {"type": "string"},
        {
            "type": "object",
            "properties": {key: {"type": "string"} for key in ("name", "media_type", "text", "base64")},
            "additionalProperties": False,
        },
    ],
}
_ONE = {"items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"}
_ONE |= {"unevaluatedProperties", "unevaluatedItems"}
_SEVERAL = {"allOf", "anyOf", "oneOf", "prefixItems"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas"}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_NUMBERS |= {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
# The rest, such as `discriminator` and each `x-`, says nothing about which values fit.
_AS_THEY_ARE: dict[str, Any] = {"type": str | list, "enum": list, "const": object, "default": object, "example": object}
_AS_THEY_ARE |= {"examples": list, "uniqueItems": bool, "deprecated": bool, "dependentRequired": dict}
_AS_THEY_ARE |= dict.fromkeys(("description", "title", "format", "pattern", "contentEncoding"), str)
_RECURSIVE = ("$recursiveRef", "$dynamicRef")
_TYPED_IN_A_RESPONSE = 30  # components. In a large API each one leads to all the others.


def is_true(flag: Any) -> bool:
    return str(flag).lower() == "true"


def is_file(schema: Mapping[str, Any]) -> bool:
    is_raw = "contentMediaType" in schema and "contentEncoding" not in schema
    return schema.get("type") == "file" or (
        schema.get("type") == "string" and (is_raw or schema.get("format") == "binary")
    )


def marked(document: Document, schema: Any, flag: str) -> set[str]:
    """The names of an object's properties that have a flag, such as `readOnly`."""
    fields = (field for part in document.parts(schema) for field in (part.get("properties") or {}).items())
    return {name for name, inner in fields if any(is_true(each.get(flag)) for each in document.parts(inner))}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class Translator:
    """Each component is translated when it is first reached, and then shared by the operations that use it."""

    def __init__(self, document: Document, use: Literal["request", "upload", "response"]) -> None:
        self._document = document
        self._use = use
        self._components: dict[str, tuple[Any, list[str]]] = {}  # by reference, with the references in each
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()

    def standalone(self, schema: Any) -> dict[str, Any]:
        """The schema with the components that it uses. A response is typed only as far as the nearest of them."""
        reached: list[str] = []
        root = self._translate(schema, reached, None)
        definitions = dict[str, Any]()
        for reference in reached:  # it grows as it is read
            name = self._name(reference)
            if name not in definitions:
                is_far = self._use == "response" and len(definitions) >= _TYPED_IN_A_RESPONSE
                definitions[name], further = ({}, []) if is_far else self._component(reference)
                reached += further
        return (root if isinstance(root, dict) else {}) | ({"$defs": definitions} if definitions else {})

    def _component(self, reference: str) -> tuple[Any, list[str]]:
        if reference not in self._components:
            reached: list[str] = []
            target = self._document.resolve(reference)
            self._components[reference] = self._translate(target, reached, reference), reached
        return self._components[reference]

    def _name(self, reference: str) -> str:
        if reference not in self._names:
            name = re.sub(r"\W", "_", reference.removeprefix("#/components/schemas/"), flags=re.ASCII)
            self._names[reference] = name = f"{name}_{len(self._names)}" if name in self._taken else name
            self._taken.add(name)
        return self._names[reference]

    def _translate(self, node: Any, reached: list[str], within: str | None, hidden: set[str] | None = None) -> Any:
        if not isinstance(node, dict):
            return {} if node is None else is_true(node) if node in ("true", "false") else node
        if is_file(node):
            return _described(FILE, node) if self._use == "upload" else _described({"type": "string"}, node)
        hidden = (hidden or set()) | self._hidden(node)
        plain = {key: node[key] for key in node if isinstance(node[key], _AS_THEY_ARE.get(key, ()))} | _bounds(node)
        for key in (key for key in node if node[key] is not None):
            if key in _BY_NAME:
                shown = (name for name in node[key] if name not in hidden)
                plain[key] = {name: self._translate(node[key][name], reached, within) for name in shown}
            elif key in _SEVERAL:
                inherited = None if key == "prefixItems" else hidden
                branches = [self._translate(each, reached, within, inherited) for each in _listed(node[key])]
                if branches:
                    # Branches often overlap, and a discriminator or the server tells them apart.
                    plain["anyOf" if key == "oneOf" and "anyOf" not in node else key] = branches
            elif key in _ONE:
                inner = {"anyOf": node[key]} if isinstance(node[key], list) else node[key]
                plain[key] = self._translate(inner, reached, within)
        if isinstance(node.get("required"), list):
            plain["required"] = [name for name in dict.fromkeys(map(str, node["required"])) if name not in hidden]
        reference = node.get("$ref") or (within if any(key in node for key in _RECURSIVE) else None)
        if reference:
            reached.append(reference)
            plain["$ref"] = f"#/$defs/{self._name(reference)}"
        return {"anyOf": [plain, {"type": "null"}]} if is_true(node.get("nullable")) else plain

    def _hidden(self, node: dict[str, Any]) -> set[str]:
        if not node.keys() & {"properties", "required", "allOf"}:
            return set()
        return marked(self._document, node, "writeOnly" if self._use == "response" else "readOnly")


def _described(schema: dict[str, Any], node: dict[str, Any]) -> dict[str, Any]:
    said = " ".join(str(each["description"]) for each in (node, schema) if each.get("description"))
    return schema | ({"description": said} if said else {})


def _bounds(node: dict[str, Any]) -> dict[str, Any]:
    """Some are written as text. In 3.0, `exclusiveMinimum` is a flag on `minimum`."""
    bounds: dict[str, Any] = {}
    for key in (key for key in node if key in _NUMBERS and not isinstance(node[key], bool)):
        with suppress(TypeError, ValueError):
            number = node[key] if isinstance(node[key], int) else float(node[key])
            bounds[key] = int(number) if number % 1 == 0 else number
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if is_true(node.get(flag)) and bound in bounds:
            bounds[flag] = bounds.pop(bound)
    return bounds
