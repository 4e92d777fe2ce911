"""Collections that agents define. They lie apart from plugins' ones, so no choice of name reaches a plugin's rows."""

import functools
from typing import Any, Literal

import msgspec

from quiesce import InvalidInput, Turn
from quiesce.contracts.stores import Collection

from ._rows import Rows

_AREA = "agent-stores"
_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "list": list[Any], "object": dict[str, Any]}


class Field(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    type: Literal["string", "integer", "number", "boolean", "list", "object"]
    required: bool = True


class _Definition(msgspec.Struct):
    fields: tuple[Field, ...]
    description: str
    version: int


class Defined:
    """A model never chooses a scope: what it defines, name and all, belongs to the scope of its turn."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._scoped = turn.scope is not None
        self._definitions = Rows(turn, Collection("definitions", _Definition, scoped=self._scoped), "agent-schemas")

    async def all(self) -> list[Collection[Any]]:
        return [self._collection(name, found) for name, found in (await self._definitions.scan()).items()]

    async def open(self, name: str) -> Rows[Any] | None:
        found = await self._definitions.get(name)
        return None if found is None else Rows(self._turn, self._collection(name, found), _AREA)

    async def define(self, name: str, fields: list[Field], description: str) -> None:
        names = [field.name for field in fields]
        if not names or len(set(names)) < len(names) or not all(each.isidentifier() for each in names):
            raise InvalidInput('a collection needs at least one field, each with its own name, such as "due_date"')
        new = _Definition(tuple(fields), description, 1)
        old = await self._definitions.get(name)
        if old:
            added = {*fields} - {*old.fields}
            if {*old.fields} - {*fields} or any(field.required for field in added):
                raise InvalidInput(
                    f'"{name}" exists. To change it, repeat its fields and add only ones that are not required. '
                    f"It has: {msgspec.json.encode(old.fields).decode()}"
                )
            new = _Definition(new.fields, description or old.description, old.version + bool(added))
        self._collection(name, new)
        self._definitions.put(name, new)

    def _collection(self, name: str, definition: _Definition) -> Collection[Any]:
        return Collection(
            name,
            _struct(definition.fields),
            version=definition.version,
            scoped=self._scoped,
            upgrades=dict.fromkeys(range(1, definition.version), dict),  # only optional fields are ever added
            description=definition.description,
        )


@functools.lru_cache(maxsize=256)
def _struct(fields: tuple[Field, ...]) -> type[msgspec.Struct]:
    # Attributes are numbered, so that a field called "__class__" is only a name in the JSON.
    attributes: list[Any] = [
        (f"_{at}", _TYPES[field.type], msgspec.field(name=field.name))
        if field.required
        else (f"_{at}", _TYPES[field.type] | None, msgspec.field(name=field.name, default=None))
        for at, field in enumerate(fields)
    ]
    return msgspec.defstruct("Row", attributes, kw_only=True, forbid_unknown_fields=True)
