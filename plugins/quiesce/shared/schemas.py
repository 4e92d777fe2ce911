"""Walking a JSON Schema: its references, the schemas that it combines, and those inside it. Nothing is ever fetched."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

__all__ = [
    "COMBINATORS",
    "Schema",
    "always",
    "fields_of",
    "look_up",
    "map_inner",
    "members",
    "parts",
    "plain_object",
    "resolve",
    "types_of",
]

Schema = Mapping[str, Any]

COMBINATORS = ("allOf", "anyOf", "oneOf")
_HOLD_DATA = {"const", "default", "enum", "examples"}
_HOLD_NAMES = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_NOT_AT_THE_ROOT = {*COMBINATORS, "$ref", "not", "if", "then", "else", "enum", "definitions", "$defs"}


def look_up(root: Schema, reference: str) -> Any:
    """What a reference points to within a document. Raises `LookupError` if it points nowhere, or elsewhere."""
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        document = Resource.from_contents(root, default_specification=DRAFT202012)
        return Registry().resolver_with_root(document).lookup(reference).contents
    except (Unresolvable, AttributeError, TypeError, ValueError):  # the others are of a malformed document or pointer
        raise LookupError(reference) from None


def resolve(root: Schema, reference: str) -> Any:
    """What a reference points to, or an empty schema, which allows anything."""
    try:
        return look_up(root, reference)
    except LookupError:
        return {}


def types_of(schema: Schema) -> list[Any]:
    """What its own `type` names."""
    return _listed(schema.get("type"))


def always(root: Schema, schema: Schema) -> list[Any]:
    """The other schemas that a value must fit too."""
    return _combined(root, schema, ("allOf",))


def parts(root: Schema, schema: Any, keywords: tuple[str, ...] = COMBINATORS) -> Iterator[Schema]:
    """A schema and, once each, all that describe the same value: those that it refers to, or combines by `keywords`."""
    queue = deque([schema])
    seen: set[int] = set()
    while queue:
        part = queue.popleft()
        if isinstance(part, Mapping) and id(part) not in seen:
            seen.add(id(part))
            yield part
            queue.extend(_combined(root, part, keywords))


def map_inner(schema: Schema, change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy in which `change` has replaced each schema that is directly inside. Data, such as a default, stays."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, Mapping) else value

    copy = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_DATA:
            copy[keyword] = value
        elif keyword in _HOLD_NAMES and isinstance(value, Mapping):
            copy[keyword] = {name: changed(inner) for name, inner in value.items()}
        else:
            copy[keyword] = changed(value)
    return copy


def members(root: Schema, schema: Any, entered: tuple[int, ...] = ()) -> tuple[dict[str, Any], list[str]]:
    """The properties that an object may have, through references and combinators, and those that it must."""
    if not isinstance(schema, Mapping) or id(schema) in entered:
        return {}, []
    entered = (*entered, id(schema))
    properties = dict(schema.get("properties") or {})
    required = list(schema.get("required") or ())
    for part in always(root, schema):
        more, needed = members(root, part, entered)
        properties = more | properties
        required += needed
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
    flat = {key: value for key, value in root.items() if key not in _NOT_AT_THE_ROOT}
    flat |= {"type": "object", "properties": properties}
    if required:
        flat["required"] = required
    names: dict[str, str] = {}
    definitions: dict[str, Any] = {}

    def define(reference: str) -> str:
        if reference not in names:
            name = "".join(char for char in reference.rpartition("/")[2] if char.isascii() and char.isalnum()) or "Root"
            if name in definitions:
                name = f"{name}_{len(names)}"
            names[reference] = name
            definitions[name] = {}  # takes the name, for a definition that refers to itself
            definitions[name] = rewrite(resolve(root, reference))
        return f"#/$defs/{names[reference]}"

    def rewrite(schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return schema
        kept = {key: value for key, value in schema.items() if key not in ("$defs", "$id", "$anchor")}
        rewritten = map_inner(kept, rewrite)
        if isinstance(kept.get("$ref"), str):
            rewritten["$ref"] = define(kept["$ref"])
        return rewritten

    plain: dict[str, Any] = rewrite(flat)
    if definitions:
        plain["$defs"] = definitions
    return plain


def _combined(root: Schema, schema: Schema, keywords: tuple[str, ...]) -> list[Any]:
    combined = [each for keyword in keywords for each in _listed(schema.get(keyword))]
    if isinstance(schema.get("$ref"), str):
        combined.append(resolve(root, schema["$ref"]))
    return combined


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def fields_of(schema: Any) -> Iterator[str]:
    """The names of the properties that it declares, at any depth."""
    if isinstance(schema, Mapping):
        yield from schema["properties"] if isinstance(schema.get("properties"), Mapping) else ()
    for inner in schema.values() if isinstance(schema, Mapping) else schema if isinstance(schema, list) else ():
        yield from fields_of(inner)
