"""Typed output: the schema that the model is given, and the check of what it returns."""

import pkgutil
import re
from typing import Any

import msgspec

from quiesce import InvalidInput, Permanent, convert, json_schema
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Reply
from quiesce.contracts.tools import Schemas

_FENCED = re.compile(r"\s*```(?:json)?\s*\n(.*)```\s*", re.DOTALL)


class Output:
    """`shape` is a type, "module:Type", a JSON Schema, or None for plain text."""

    def __init__(self, shape: Any, schemas: Schemas) -> None:
        self.value: Any = None
        self.schema: dict[str, Any] | None = None
        self._corrected = False
        shape = _import(shape) if isinstance(shape, str) else shape
        if isinstance(shape, dict):
            self.schema, self._validate = shape, schemas.validator(shape)
        elif shape is not None:
            self.schema, self._validate = json_schema(shape), lambda value: convert(value, shape)

    def check(self, reply: Reply) -> Message | None:
        """Keep the reply's value, or return a correction for the model. It gets only one."""
        if self.schema is None:
            return None
        if reply.stop == "refusal":
            raise Permanent("the model refused to answer")
        try:
            fenced = _FENCED.fullmatch(text := reply.message.text)
            self.value = self._validate(msgspec.json.decode(fenced[1] if fenced else text))
        except (ValueError, RecursionError) as error:
            if self._corrected:
                raise Permanent(f"the model's output is still invalid after one correction: {error}") from None
            self._corrected = True
            return Message("user", [Text(f"That output is invalid: {error}\nReply with only the corrected JSON.")])
        return None


def _import(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidInput(f'the output type "{name}" cannot be imported as "module:Type": {error}') from None
