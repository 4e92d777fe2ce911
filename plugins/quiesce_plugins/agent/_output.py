"""Typed output: the schema that the model is given, and the check of what it returns."""

import pkgutil
import re
from typing import Any

import msgspec

from quiesce import InvalidInput, Permanent, convert, json_schema
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Reply

_FENCED = re.compile(r"\s*```(?:json)?\s*\n(.*)```\s*", re.DOTALL)


class Output:
    """`shape` is a type, "module:Type", a JSON Schema, or None for plain text."""

    def __init__(self, shape: Any) -> None:
        self.value: Any = None
        self._corrected = False
        self._shape = _import(shape) if isinstance(shape, str) else shape
        self.schema: dict[str, Any] | None = None
        if isinstance(self._shape, dict):
            self.schema, self._validator = self._shape, _validator(self._shape)
        elif self._shape is not None:
            self.schema = json_schema(self._shape)

    def check(self, reply: Reply) -> Message | None:
        """Keep the reply's value, or return a correction for the model. It gets only one."""
        if self.schema is None:
            return None
        if reply.stop == "refusal":
            raise Permanent("the model refused to answer")
        try:
            self.value = self._parse(reply.message.text)
        except (ValueError, RecursionError) as error:
            if self._corrected:
                raise Permanent(f"the model's output is still invalid after one correction: {error}") from None
            self._corrected = True
            return Message("user", [Text(f"That output is invalid: {error}\nReply with only the corrected JSON.")])
        return None

    def _parse(self, text: str) -> Any:
        value = msgspec.json.decode(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
        if not isinstance(self._shape, dict):
            return convert(value, self._shape)
        for error in self._validator.iter_errors(value):
            raise ValueError(f"{error.message} - at `{'.'.join(['$', *map(str, error.instance_path)])}`")
        return value


def _import(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidInput(f'the output type "{name}" cannot be imported as "module:Type": {error}') from None


def _validator(schema: dict[str, Any]) -> Any:
    import jsonschema_rs

    try:  # a model may have written the schema, so nothing is fetched and no pattern backtracks
        return jsonschema_rs.validator_for(schema, offline=True, pattern_options=jsonschema_rs.RegexOptions())
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise InvalidInput(f"the output schema is invalid: {str(error).partition(chr(10))[0]}") from None
