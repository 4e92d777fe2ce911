"""Subjects that carry the type of their events' data, and the check of a template against that type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from . import _json
from ._errors import InvalidInput, suggest
from ._event import check_subject, snapshot, template_paths
from ._trigger import Trigger
from ._types import json_schema

T = TypeVar("T")
Schema = Mapping[str, Any]


@dataclass(frozen=True)
class Subject(Generic[T]):
    """A subject or a pattern, with the type of its events' data. `@on`, `emit`, `send` and `ask` take one."""

    name: str
    type: type[T]

    def __post_init__(self) -> None:
        check_subject(self.name, wildcards=True)

    def name_for(self, data: Any) -> str:
        """Its name, or `InvalidInput` if the data does not fit its type."""
        _json.decode(snapshot(data), self.type, f'the data of "{self.name}"')
        return self.name


def check_templates(trigger: Trigger, data_type: Any, *more: str) -> None:
    """Raise `InvalidInput` if one of a trigger's templates, or of `more`, reads a field that its data's type lacks."""
    for template in filter(None, (trigger.session, trigger.scope, trigger.reply, *more)):
        for root, *path in template_paths(template):
            problem = missing_field(data_type, path) if root == "data" else None
            if problem:
                raise InvalidInput(f'trigger "{trigger.name}" reads {{data.{".".join(path)}}}, but {problem}')


def data_schema(data_type: Any) -> dict[str, Any]:
    """Of all that an event of this type may hold. Pydantic also writes fields that it does not read, if computed."""
    read = json_schema(data_type)
    written = json_schema(data_type, mode="serialization")
    if written == read:
        return read
    written = _json.decode(_json.dumps(written).replace(b'"#/$defs/', b'"#/$defs/written.'))
    definitions = {f"written.{name}": each for name, each in written.pop("$defs", {}).items()}
    definitions |= read.pop("$defs", {})
    return {"title": _name_of(data_type), "anyOf": [read, written], "$defs": definitions}


def missing_field(data_type: Any, path: Sequence[str]) -> str | None:
    """Says which step of a path into the data no value of that type has."""
    if data_type is Any or not path:
        return None
    root = data_type if isinstance(data_type, dict) else data_schema(data_type)
    schemas: list[Schema] = [root]
    for step in path:
        choices = [choice for schema in schemas for choice in _choices(schema, root)]
        schemas = [inner for choice in choices for inner in _inside(choice, step)]
        if not schemas:
            known = [name for choice in choices for name in choice.get("properties", ())]
            return f'{_name_of(data_type)} has no "{step}" there.{suggest(step, known)}'
    return None


def _name_of(data_type: Any) -> str:
    if isinstance(data_type, dict):
        return str(data_type.get("title") or data_type.get("$ref", "its data").rpartition("/")[2])
    return str(getattr(data_type, "__name__", data_type))


def _choices(schema: Schema, root: Schema) -> list[Schema]:
    if "$ref" in schema:
        return _choices(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    members = schema.get("anyOf") or schema.get("oneOf")
    if members:
        return [choice for member in members for choice in _choices(member, root)]
    return [schema]


def _inside(schema: Schema, step: str) -> list[Schema]:
    """What one step of a path may lead to. An empty schema allows anything."""
    kind = schema.get("type")
    if kind == "array" and step.isdecimal():
        items = [*schema.get("prefixItems", [])[int(step) :], schema.get("items", {})]
        return [items[0]] if isinstance(items[0], dict) else []
    if kind == "object":
        if step in schema.get("properties", ()):
            return [schema["properties"][step]]
        others = schema.get("additionalProperties", "properties" not in schema)
        if isinstance(others, dict):
            return [others]
        return [{}] if others else []
    return [{}] if kind is None and "enum" not in schema else []
