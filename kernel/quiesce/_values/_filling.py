"""Filling in the references in a part of the config. They are in strings, so the type says what they become."""

import tomllib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec.inspect as types

from ._errors import InvalidInput
from ._variables import AS_WRITTEN, NO_SECRETS, Variables

_ANY = types.AnyType()
_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)


class Filling:
    def __init__(
        self,
        variables: Variables,
        fields_of: Callable[[types.Type], dict[str, types.Type] | None],
        error: Callable[[str, str], InvalidInput],
    ) -> None:
        self._variables = variables
        self._fields_of = fields_of
        self._error = error

    def fill(self, value: Any, kind: types.Type, where: str, may_be_secret: bool = True) -> Any:
        options, marks = _options_of(kind, value)
        if AS_WRITTEN.extra in marks:
            return value
        may_be_secret = may_be_secret and NO_SECRETS.extra not in marks
        if isinstance(value, list):
            item_type = next((each.item_type for each in options if isinstance(each, types.CollectionType)), _ANY)
            return [self.fill(item, item_type, f"{where}[{at}]", may_be_secret) for at, item in enumerate(value)]
        if isinstance(value, dict):
            return {
                key: self.fill(item, self._type_of(key, value, options), f"{where}.{key}".lstrip("."), may_be_secret)
                for key, item in value.items()
            }
        if not isinstance(value, str) or "${" not in value:
            return value
        try:
            text = self._variables.expand(value, may_be_secret=may_be_secret, may_be_a_template=True)
            return _as_one_of(options, text, value)
        except InvalidInput as error:
            raise self._error(where, str(error)) from None

    def _type_of(self, key: str, table: dict[str, Any], options: list[types.Type]) -> types.Type:
        for option in options:
            if isinstance(option, types.DictType):
                return option.value_type
            if isinstance(option, types.TypedDictType):
                return next((field.type for field in option.fields if field.encode_name == key), _ANY)
            is_another = isinstance(option, types.StructType) and table.get(option.tag_field or "") != option.tag
            fields = self._fields_of(option)
            if fields and key in fields and not is_another:
                return fields[key]
        return _ANY


def _options_of(kind: types.Type, value: Any) -> tuple[list[types.Type], list[Any]]:
    """The members of a union, and the marks on it or on those that could take the value."""
    if isinstance(kind, types.Metadata):
        options, marks = _options_of(kind.type, value)
        return options, [*marks, kind.extra]
    if isinstance(kind, types.UnionType):
        inner = [_options_of(each, value) for each in kind.types]
        if isinstance(value, str):
            inner = [(options, marks) for options, marks in inner if not isinstance(options[0], types.DictType)]
        return [each for options, _ in inner for each in options], [each for _, marks in inner for each in marks]
    return [kind], []


def _as_one_of(options: list[types.Type], text: str, written: str) -> Any:
    kinds = {type(option) for option in options}
    if not text and types.NoneType in kinds:
        return None
    for option in options:
        for choice in option.values if isinstance(option, types.LiteralType) else ():
            if str(choice) == text:
                return choice
    wanted = {}
    if kinds & {types.IntType, types.FloatType}:
        wanted["a number" if types.FloatType in kinds else "a whole number"] = _number
    if types.BoolType in kinds:
        wanted["true or false"] = _boolean
    if any(isinstance(option, types.CollectionType) for option in options):
        wanted['a list, as in ["a", "b"]'] = _list
    for read in wanted.values():
        with suppress(ValueError, KeyError, RecursionError):
            return read(text)
    if not wanted or kinds & {types.StrType, types.AnyType, types.CustomType}:
        return text
    raise InvalidInput(f'must be {" or ".join(wanted)}, and "{written}" gives "{text}"')


def _number(text: str) -> Any:
    with suppress(ValueError):
        return int(text)
    return float(text)


def _boolean(text: str) -> Any:
    return _BOOLEANS[text.lower()]


def _list(text: str) -> Any:
    value = tomllib.loads(f"value = {text}")["value"]
    if not isinstance(value, list):
        raise ValueError
    return value
