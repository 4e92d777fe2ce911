"""Typed output: the schema that the model is given, and the check of what it returns."""

import logging
import pkgutil
from typing import Any

import msgspec

from quiesce import Config, InvalidInput, Permanent, convert, json_schema
from quiesce.contracts.agent import Agent
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Reply
from quiesce.contracts.tools import Lenience, Schemas

from ._replies import choice_in, json_in


class Output:
    """`shape` is a type, "module:Type", a JSON Schema, or None for plain text."""

    def __init__(self, shape: Any, schemas: Schemas, lenience: Lenience | None) -> None:
        self.value: Any = None
        self.schema: dict[str, Any] | None = None
        self._lenience = lenience
        self._corrected = False
        shape = _import(shape) if isinstance(shape, str) else shape
        if isinstance(shape, dict):
            self.schema = shape
            self._validate = schemas.validator(shape)
        elif shape is not None:
            self.schema = _schema(shape)
            self._validate = lambda value: convert(value, shape)

    def check(self, reply: Reply) -> Message | None:
        """Keep the reply's value, or return a correction for the model. It gets only one."""
        if self.schema is None:
            return None
        try:
            text, is_cut = reply.message.text, reply.stop == "max_tokens"  # a value inside a cut reply may be a draft
            value = msgspec.json.decode(text) if is_cut else json_in(choice_in(text, self.schema) or text)
            self.value = self._validate(self._lenience.read(self.schema, value) if self._lenience else value)
        except (ValueError, RecursionError) as error:
            if self._corrected:
                raise Permanent(f"the model's output is still invalid after one correction: {error}") from None
            self._corrected = True
            return Message("user", [Text(f"That output is invalid: {error}\nReply with only the corrected JSON.")])
        return None


async def warn_of_unusable_outputs(config: Config, agents: list[Agent]) -> None:
    """It is not an error, which would stop the other agents too."""
    for agent in agents:
        try:
            if not isinstance(agent.output, dict | None):
                _schema(_import(agent.output) if isinstance(agent.output, str) else agent.output)
        except InvalidInput as error:
            logging.getLogger("quiesce").warning("%s", config.error(f"agents.{agent.name}", str(error)))


def _schema(kind: Any) -> dict[str, Any]:
    try:
        return json_schema(kind)
    except (TypeError, RuntimeError) as error:  # the second is Pydantic's
        raise InvalidInput(f"the output type cannot be used: {error}") from None


def _import(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidInput(f'the output type "{name}" cannot be imported as "module:Type": {error}') from None
