"""Output schemas that the API can enforce. The answer is still checked against the original, by the agent."""

from collections.abc import Iterator

from quiesce.shared.schemas import COMBINATORS, resolve, types_of

from ._messages import Json

_MOST_OPTIONAL = 24
_MOST_UNIONS = 16


def output_schema(schema: Json) -> Json | None:
    """The schema for the API to enforce, or None if it would refuse that schema, or valid answers."""
    from anthropic import transform_schema

    try:
        return transform_schema(schema) if _is_closed(schema, schema, ()) and _is_small(schema) else None
    except (ValueError, TypeError, AttributeError, KeyError):  # a part has no type, or is `true`
        return None


def _is_closed(schema: Json, root: Json, within: tuple[str, ...]) -> bool:
    """Whether a schema lists every key of its objects, has one type for each array's items, and does not recur."""
    reference = schema.get("$ref")
    if reference:
        known = reference.startswith("#/$defs/") and reference.count("/") == 2 and reference not in within
        return (
            bool(known)
            and bool(defined := resolve(root, reference))
            and _is_closed(defined, root, (*within, reference))
        )
    types = types_of(schema)
    branches = _branches(schema)
    is_open = "properties" not in schema or schema.get("additionalProperties") or "patternProperties" in schema
    if ("object" in types and is_open) or ("array" in types and ("items" not in schema or "prefixItems" in schema)):
        return False
    if len(schema.get("allOf", ())) > 1 or (branches and "properties" in schema):
        return False
    return all(_is_closed(each, root, within) for each in _inner(schema))


def _branches(schema: Json) -> list[Json]:
    return [each for key in COMBINATORS for each in schema.get(key, ())]


def _inner(schema: Json) -> list[Json]:
    items = [schema["items"]] if "items" in schema else []
    return [*_branches(schema), *schema.get("properties", {}).values(), *items]


def _is_small(schema: Json) -> bool:
    optional = unions = 0
    for part in _parts(schema, schema):
        optional += len(part.get("properties", {}).keys() - set(part.get("required", ())))
        unions += "anyOf" in part or "oneOf" in part or isinstance(part.get("type"), list)
        if optional > _MOST_OPTIONAL or unions > _MOST_UNIONS:
            return False
    return True


def _parts(schema: Json, root: Json) -> Iterator[Json]:
    """A closed schema and all that is in it, with a definition once for each use."""
    yield schema
    referred = [resolve(root, schema["$ref"])] if "$ref" in schema else []
    for each in [*_inner(schema), *referred]:
        yield from _parts(each, root)
