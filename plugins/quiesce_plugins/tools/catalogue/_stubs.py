"""From JSON Schema to Python types. What a type cannot say becomes `Any`; the call is validated all the same."""

from collections.abc import Mapping
from typing import Any

from quiesce import Tool
from quiesce.shared.schemas import Schema, members, resolve, types_of

from ._names import aliases

_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_DEEPEST = 24


class _Types:
    """The types of one schema. With a `prefix` objects are declared as TypedDicts; without, sketched in place."""

    def __init__(self, root: Schema, prefix: str | None) -> None:
        self.declarations: list[str] = []
        self._root = root
        self._prefix = prefix
        self._known: dict[int, str] = {}
        self._objects = 0

    def of(self, schema: Any, depth: int = 0) -> str:
        if not isinstance(schema, Mapping) or depth > _DEEPEST:
            return "Any"
        if id(schema) not in self._known:
            self._known[id(schema)] = "Any"  # while it is being worked out, for a schema that refers to itself
            text = self._work_out(schema, depth + 1)
            self._known[id(schema)] = text if len(text) < 2000 else "Any"
        return self._known[id(schema)]

    def _work_out(self, schema: Schema, depth: int) -> str:
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if choices and all(choice is None or isinstance(choice, (str, int)) for choice in choices):
            return f"Literal[{', '.join(map(repr, choices))}]"
        if schema.get("properties") and schema.get("type", "object") == "object":
            return self._object(schema, depth)
        if "$ref" in schema:
            return self.of(resolve(self._root, schema["$ref"]), depth)
        parts = schema.get("allOf")
        if parts:
            return self.of(parts[0], depth) if len(parts) == 1 else self._one(schema, "object", depth, otherwise="Any")
        if "type" not in schema:
            return _union([self.of(branch, depth) for branch in schema.get("anyOf") or schema.get("oneOf") or ()])
        return _union([self._one(schema, kind, depth) for kind in types_of(schema)])

    def _one(self, schema: Schema, kind: str, depth: int, otherwise: str | None = None) -> str:
        if kind == "array":
            return f"list[{'Any' if 'prefixItems' in schema else self.of(schema.get('items'), depth)}]"
        if kind != "object":
            return _SCALARS.get(kind, "Any")
        if members(self._root, schema)[0]:
            return self._object(schema, depth)
        values = None if "patternProperties" in schema else schema.get("additionalProperties")
        return otherwise or f"dict[str, {self.of(values, depth)}]"

    def _object(self, schema: Schema, depth: int) -> str:
        if _is_open(schema):
            return "dict[str, Any]"
        properties, required = members(self._root, schema)
        if self._prefix is None:
            sketch = (f"{key}{'' if key in required else '?'}: {self.of(p, depth)}" for key, p in properties.items())
            return "{" + ", ".join(sketch) + "}"
        self._objects += 1
        name = self._known[id(schema)] = f"{self._prefix}{self._objects}"
        fields = dict.fromkeys(required, "Any") | {key: self.of(value, depth) for key, value in properties.items()}
        body = (
            f"{key!r}: {kind!r}" if key in required else f"{key!r}: NotRequired[{kind!r}]"
            for key, kind in fields.items()
        )
        self.declarations.append(f"{name} = TypedDict({name!r}, {{{', '.join(body)}}})")
        return name


def _union(types: list[str]) -> str:
    return "Any" if not types or "Any" in types else " | ".join(dict.fromkeys(types))


def _is_open(schema: Schema) -> bool:
    """Whether it asks for keys that it does not name. One that merely fails to forbid them is taken as closed."""
    return schema.get("additionalProperties", False) is not False or "patternProperties" in schema


def parameters(tool: Tool) -> dict[str, str]:
    properties, required = members(tool.input_schema, tool.input_schema)
    return {alias: name for name, alias in aliases([*properties, *required]).items()}


def stub(alias: str, tool: Tool, offered: Schema) -> str:
    """`offered` is the schema as models get it, with the descriptions from the docstring."""
    inputs = _Types(tool.input_schema, f"{alias}__in")
    outputs = _Types(tool.output_schema, f"{alias}__out")
    properties, required = members(tool.input_schema, tool.input_schema)
    declared = [
        f"{key}: {inputs.of(properties.get(name))}{'' if name in required else ' = ...'}"
        for key, name in parameters(tool).items()
    ]
    signature = [*(["*"] if declared else []), *declared, *(["**_more: Any"] if _is_open(tool.input_schema) else [])]
    function = f"async def {alias}({', '.join(signature)}) -> {outputs.of(tool.output_schema)}: ..."
    notes = [_comment(key, offered["properties"].get(name)) for key, name in parameters(tool).items()]
    return "\n".join([*inputs.declarations, *outputs.declarations, *filter(None, notes), function])


def _comment(parameter: str, schema: Any) -> str:
    if not (isinstance(schema, Mapping) and schema.get("description")):
        return ""
    # Quoted, since "# type: ..." is a directive to the type checker.
    return f"# {parameter!r}: " + "".join(char if char.isprintable() else " " for char in str(schema["description"]))


def sketch(schema: Schema) -> str:
    """A short form of a type, for a model to read."""
    return _Types(schema, None).of(schema)
