"""Reading a JSON Schema's structure: its references, and the properties of its root."""

from collections.abc import Mapping
from typing import Any

from quiesce.contracts.references import resolve

Schema = Mapping[str, Any]

_HOLD_DATA = {"const", "default", "enum", "examples"}
_HOLD_NAMES = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_NOT_AT_THE_ROOT = {*_COMBINING, "not", "if", "then", "else", "enum", "definitions"}


def always(root: Schema, schema: Schema) -> list[Any]:
    """The other schemas that a value must fit too."""
    return [*schema.get("allOf", ()), *([resolve(root, schema["$ref"])] if "$ref" in schema else ())]


def members(root: Schema, schema: Any, entered: tuple[int, ...] = ()) -> tuple[dict[str, Any], list[str]]:
    """The properties that an object may have, through references and combinators, and those that it must."""
    if not isinstance(schema, Mapping) or id(schema) in entered:
        return {}, []
    entered = (*entered, id(schema))
    properties, required = dict(schema.get("properties") or {}), list(schema.get("required") or ())
    for part in always(root, schema):
        more, needed = members(root, part, entered)
        properties, required = more | properties, required + needed
    for keyword in ("anyOf", "oneOf"):
        branches = [members(root, branch, entered) for branch in schema.get(keyword, ())]
        for name in dict.fromkeys(name for more, _ in branches for name in more if name not in properties):
            options = [more[name] for more, _ in branches if name in more]
            properties[name] = options[0] if all(option == options[0] for option in options) else {"anyOf": options}
        required += [name for _, needed in branches[:1] for name in needed if all(name in b[1] for b in branches)]
    return properties, list(dict.fromkeys(required))


def plain_object(root: Schema) -> dict[str, Any]:
    """The schema as providers take it: an object with properties, whose references all lead to its own `$defs`."""
    properties, required = members(root, root)
    flat = {key: value for key, value in root.items() if key not in _NOT_AT_THE_ROOT and key != "$defs"}
    flat |= {"type": "object", "properties": properties, **({"required": required} if required else {})}
    names: dict[str, str] = {}
    definitions: dict[str, Any] = {}

    def define(reference: str) -> str:
        if reference not in names:
            name = "".join(char for char in reference.rpartition("/")[2] if char.isascii() and char.isalnum()) or "Root"
            names[reference] = name = name if name not in definitions else f"{name}_{len(names)}"
            definitions[name] = {}
            definitions[name] = rewrite(resolve(root, reference))
        return f"#/$defs/{names[reference]}"

    def rewrite(node: Any) -> Any:
        if isinstance(node, list):
            return [rewrite(item) for item in node]
        if not isinstance(node, Mapping):
            return node
        return {key: under(key, value) for key, value in node.items() if key not in ("$defs", "$id", "$anchor")}

    def under(key: str, value: Any) -> Any:
        if key == "$ref" and isinstance(value, str):
            return define(value)
        if key in _HOLD_NAMES and isinstance(value, Mapping):
            return {name: rewrite(schema) for name, schema in value.items()}
        return value if key in _HOLD_DATA else rewrite(value)

    plain: dict[str, Any] = rewrite(flat)
    return plain | ({"$defs": definitions} if definitions else {})
