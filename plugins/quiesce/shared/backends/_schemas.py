"""A tool's schema in the form that providers accept. Arguments are still checked against the original, by its owner."""

from typing import Any

from ..schemas import COMBINATORS, Schema, map_inner, plain_object
from ._names import wire_key


def with_plain_root(schema: Schema) -> dict[str, Any]:
    """Most come from the catalogue and are plain already, so they are not walked again for each request."""
    if "$ref" in schema or any(keyword in schema for keyword in COMBINATORS):
        return plain_object(schema)
    return {**schema, "type": "object", "properties": schema.get("properties") or {}}


def with_aliases(schema: Schema, aliases: dict[str, str]) -> dict[str, Any]:
    """The schema with an alias for each property whose name Claude refuses. They are added to `aliases`, by name."""
    changed = map_inner(schema, lambda inner: with_aliases(inner, aliases))
    properties = changed.get("properties")
    if isinstance(properties, dict):
        changed["properties"] = dict(_aliased(name, shape, aliases) for name, shape in properties.items())
    required = changed.get("required")
    if isinstance(required, list):
        changed["required"] = [aliases.get(str(name), name) for name in required]
    return changed


def _aliased(name: str, shape: Any, aliases: dict[str, str]) -> tuple[str, Any]:
    alias = wire_key(name)
    if alias == name:
        return name, shape
    aliases[name] = alias
    if isinstance(shape, dict):  # the alias of a name in another script says nothing
        shape = {**shape, "description": f'Stands for "{name}". {shape.get("description", "")}'.rstrip()}
    return alias, shape
