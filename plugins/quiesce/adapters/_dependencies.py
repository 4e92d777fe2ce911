"""What a framework hands its tools: its "deps" or "context".

A tool may change it, and a tool that the journal answers does not run. So the changes are journalled with the result.
"""

import dataclasses
import functools
import inspect
import typing
from contextlib import suppress
from typing import Any

import msgspec

from quiesce import InvalidInput, Turn, convert, json_schema
from quiesce.lowlevel import copy_json


def check(source: Any, option: str) -> None:
    if not isinstance(source, type):
        return
    with suppress(InvalidInput, TypeError, NameError):
        schema = json_schema(source)
        if schema.get("type") == "object" or "$ref" in schema:
            return
    raise InvalidInput(
        f"a {source.__name__} cannot be built from a message's context, which is a JSON object: "
        f"give {option}= a value, or a function from the turn to one"
    )


async def build(source: Any, turn: Turn) -> "Dependencies":
    if isinstance(source, type):
        try:
            return Dependencies(convert(dict(turn.context), source), is_own=True)
        except InvalidInput as error:
            raise InvalidInput(f"the message's context does not fit {source.__name__}: {error}") from None
    if inspect.isroutine(source) or isinstance(source, functools.partial):
        made = source(turn)
        return Dependencies(await made if inspect.isawaitable(made) else made, is_own=True)
    return Dependencies(source, is_own=False)


class Dependencies:
    """One that all turns share is not watched, since to restore it would undo the changes of others."""

    def __init__(self, value: Any, *, is_own: bool) -> None:
        self.value = value
        self._is_own = is_own
        self._count = 0
        self._changed_at: dict[str, int] = {}

    def snapshot(self) -> dict[str, bytes]:
        """The fields that have a JSON form."""
        found: dict[str, bytes] = {}
        for name, field in self._fields().items():
            with suppress(TypeError, ValueError, RecursionError):
                found[name] = msgspec.json.encode(copy_json(field, name))
        return found

    def changes_since(self, before: dict[str, bytes]) -> tuple[int, dict[str, Any]] | None:
        changed = {name: msgspec.json.decode(now) for name, now in self.snapshot().items() if before.get(name) != now}
        if not changed:
            return None
        self._count += 1
        self._changed_at |= dict.fromkeys(changed, self._count)
        return self._count, changed

    def restore(self, count: int, changed: dict[str, Any]) -> None:
        """Parallel calls may be answered in another order than they ended in, so the later change wins."""
        self._count = max(self._count, count)
        hints = {}
        with suppress(NameError, TypeError):
            hints = typing.get_type_hints(type(self.value))
        for name, data in changed.items():
            if self._changed_at.get(name, 0) >= count:
                continue
            self._changed_at[name] = count
            field = convert(data, hints.get(name, Any))
            if isinstance(self.value, dict):
                self.value[name] = field
            else:
                object.__setattr__(self.value, name, field)  # a frozen one's list can still have grown

    def _fields(self) -> dict[str, Any]:
        if not self._is_own:
            return {}
        if isinstance(self.value, dict):
            return self.value
        if dataclasses.is_dataclass(self.value):
            return {field.name: getattr(self.value, field.name) for field in dataclasses.fields(self.value)}
        return dict(getattr(self.value, "__dict__", {}))
