"""Checking values against JSON Schemas that someone else wrote."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from quiesce import InvalidInput, Tool, Turn

_TYPES = "object, array, string, number, integer, boolean or null"
_LONGEST_MESSAGE = 300  # it quotes the value


class JsonSchemas:
    def validator(self, schema: Mapping[str, Any]) -> Callable[[Any], Any]:
        import jsonschema_rs

        try:  # nothing is fetched, and no pattern backtracks without a limit
            patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)
            compiled = jsonschema_rs.validator_for(dict(schema), offline=True, pattern_options=patterns)
        except jsonschema_rs.ValidationError as error:
            wrong_type = error.instance_path[-1:] == ["type"]
            why = f'"{error.instance}" is not a type; use {_TYPES}' if wrong_type else error.message
            raise InvalidInput(f"the schema is invalid: {_at(why, error.instance_path)}") from None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise InvalidInput(f"the schema is invalid: {str(error).splitlines()[0]}") from None

        def validate(value: Any) -> Any:
            try:
                compiled.validate(value)
            except jsonschema_rs.ValidationError as error:
                raise InvalidInput(_at(error.message, error.instance_path)) from None
            return value

        return validate

    def tool(
        self, name: str, run: Callable[[Turn, Any], Awaitable[Any]], input_schema: Mapping[str, Any], **fields: Any
    ) -> Tool:
        try:
            return Tool(name, run, input_schema=input_schema, validate=self.validator(input_schema), **fields)
        except InvalidInput as error:
            raise InvalidInput(f'tool "{name}": {error}') from None


def _at(message: str, path: list[str | int]) -> str:
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    return f"{message} - at `{'.'.join(['$', *map(str, path)])}`"
