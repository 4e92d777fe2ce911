"""A tool's schema in the form that providers accept. Arguments are still checked against the original, by its owner."""

from typing import Any

import msgspec

from ..references import resolve
from ._names import wire_key

Json = dict[str, Any]

_COMBINATORS = ("oneOf", "anyOf", "allOf")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_VALUES = ("const", "default", "enum", "examples")


def plain_object(schema: Json) -> Json:
    """The root must be a plain object, so the properties of its alternatives are gathered into one."""
    plain = {key: value for key, value in schema.items() if key not in (*_COMBINATORS, "$ref")}
    plain |= {"type": "object", "properties": schema.get("properties") or {}}
    rules = {key: schema[key] for key in (*_COMBINATORS, "$ref") if key in schema}
    if not rules:
        return plain
    found: dict[str, list[Any]] = {}
    for branch in _branches(schema, schema, set()):
        for name, shape in branch.get("properties", {}).items():
            if shape not in found.setdefault(name, []):
                found[name].append(shape)
    plain["properties"] = {name: shapes[0] if len(shapes) == 1 else {"anyOf": shapes} for name, shapes in found.items()}
    plain["description"] = f"{schema.get('description', '')} The arguments must also fit $defs._arguments.".lstrip()
    plain["$defs"] = {**schema.get("$defs", {}), "_arguments": rules}
    data = msgspec.json.encode(plain)
    for key in _COMBINATORS:
        data = data.replace(b'"$ref":"#/%b/' % key.encode(), b'"$ref":"#/$defs/_arguments/%b/' % key.encode())
    return msgspec.json.decode(data, type=Json)


def _branches(schema: Any, root: Json, seen: set[int]) -> list[Json]:
    if not isinstance(schema, dict) or id(schema) in seen:
        return []
    seen.add(id(schema))
    referred = [resolve(root, schema["$ref"])] if "$ref" in schema else []
    inner = [*referred, *(each for key in _COMBINATORS for each in schema.get(key, ()))]
    return [schema, *(branch for each in inner for branch in _branches(each, root, seen))]


def with_aliases(schema: Any, aliases: dict[str, str]) -> Any:
    """The schema with an alias for each property whose name Claude refuses. They are added to `aliases`, by name."""
    if isinstance(schema, list):
        return [with_aliases(each, aliases) for each in schema]
    if not isinstance(schema, dict):
        return schema
    changed = {}
    for word, value in schema.items():
        if word in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            changed[word] = {name: with_aliases(inner, aliases) for name, inner in value.items()}
        else:
            changed[word] = value if word in _VALUES else with_aliases(value, aliases)
    if isinstance(properties := changed.get("properties"), dict):
        changed["properties"] = dict(_aliased(name, shape, aliases) for name, shape in properties.items())
    if isinstance(required := changed.get("required"), list):
        changed["required"] = [aliases.get(str(name), name) for name in required]
    return changed


def _aliased(name: str, shape: Any, aliases: dict[str, str]) -> tuple[str, Any]:
    if (alias := wire_key(name)) == name:
        return name, shape
    aliases[name] = alias
    if isinstance(shape, dict):  # the alias of a name in another script says nothing
        shape = {**shape, "description": f'Stands for "{name}". {shape.get("description", "")}'.rstrip()}
    return alias, shape
