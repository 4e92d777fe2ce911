"""JSON Schemas in the forms that the API accepts. Values are still checked against the originals, by their owners."""

from typing import Any

import msgspec

from ._messages import Json

_COMBINATORS = ("oneOf", "anyOf", "allOf")


def tool_schema(schema: Json) -> Json:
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
    inner = [_resolve(schema.get("$ref", ""), root), *(each for key in _COMBINATORS for each in schema.get(key, ()))]
    return [schema, *(branch for each in inner for branch in _branches(each, root, seen))]


def _resolve(reference: str, root: Any) -> Any:
    if not reference.startswith("#/"):
        return None
    for step in reference[2:].split("/"):
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def output_schema(schema: Json) -> Json | None:
    """The schema for the API to enforce, or None if it could enforce only one that refuses valid answers."""
    from anthropic import transform_schema

    try:
        return transform_schema(schema) if _is_closed(schema, schema, ()) else None
    except (ValueError, TypeError, AttributeError):  # a part has no type, or is `true`
        return None


def _is_closed(schema: Json, root: Json, within: tuple[str, ...]) -> bool:
    """Whether a schema lists every key of its objects, has one type for each array's items, and does not recur."""
    if reference := schema.get("$ref"):
        known = reference.startswith("#/$defs/") and reference.count("/") == 2 and reference not in within
        return bool(known) and _is_closed(_resolve(reference, root), root, (*within, reference))
    types = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    branches = [each for key in _COMBINATORS for each in schema.get(key, ())]
    is_open = "properties" not in schema or schema.get("additionalProperties") or "patternProperties" in schema
    if ("object" in types and is_open) or ("array" in types and ("items" not in schema or "prefixItems" in schema)):
        return False
    if len(schema.get("allOf", ())) > 1 or (branches and "properties" in schema):
        return False
    inner = [*branches, *schema.get("properties", {}).values(), *([schema["items"]] if "items" in schema else [])]
    return all(_is_closed(each, root, within) for each in inner)
