"""A value comes back as it went in, or is refused.

JSON has no NaN, and Pydantic does not always read what it writes: it may write a field under one alias and read it
under another, write asterisks for a secret, or leave a field out. So a Pydantic value is read back before it is stored.
"""

import dataclasses
import functools
import math
import typing
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ._errors import InvalidInput
from ._types import adapter, is_foreign, models_in, to_plain, validated

MASK = b"**********"  # what Pydantic writes for a secret
_SCALARS = frozenset({str, int, bool, bytes, type(None), msgspec.Raw})
_COLLECTIONS = (list, tuple, set, frozenset)
# The second leaves out computed fields, and the third such defaults as `count: int = None`.
_WAYS_TO_DUMP: tuple[dict[str, bool], ...] = ({}, {"round_trip": True}, {"round_trip": True, "exclude_defaults": True})
_dumps = msgspec.json.Encoder(enc_hook=to_plain, order="deterministic").encode


def to_readable(value: Any) -> Any:
    """As `to_plain`, but a form that the value's type reads as an equal value. Otherwise it raises `ValueError`."""
    kind = type(value)
    if not hasattr(kind, "__pydantic_validator__") and not is_foreign(kind):
        return to_plain(value)
    problems = []
    for options in _WAYS_TO_DUMP:
        plain = _dump(value, **options)
        if has_one_way_aliases(kind):
            plain = as_input(kind, plain)
        problem = _problem_in(plain, value)
        if not problem:
            return plain
        problems.append(problem)
    raise ValueError(problems[0])


def _dump(value: Any, **options: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, warnings=False, **options)
    return adapter(type(value)).dump_python(value, mode="json", by_alias=True, warnings=False, **options)


def _problem_in(plain: Any, value: Any) -> str | None:
    name = type(value).__name__
    try:
        read_back = validated(adapter(type(value)).validate_json, _dumps(plain))
    except InvalidInput as error:
        return f"{name} would not be read back: {error}"
    return _difference(value, read_back, name)


def check_same(value: Any, read_back: Any) -> None:
    """For a plugin with a codec of its own: raise `ValueError` unless a value has come back as it was."""
    problem = _difference(value, read_back, type(value).__name__, untyped=isinstance(value, dict))
    if problem:
        raise ValueError(problem)


def _difference(value: Any, read_back: Any, place: str, *, untyped: bool = False) -> str | None:
    """Why a value has not come back as it was. What has no type need only keep its JSON form."""
    if _is_secret(value) and value != read_back:
        return f"{place} is a secret, which would be stored as asterisks. Pass its name, and look it up in the tool."
    if type(value) is type(read_back) and value == read_back:
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return f"{place} is {value}, which JSON lacks. Use None or a text in its place."
    if type(value) is type(read_back) and _has_fields(value):
        loose = _untyped_fields(value.__class__)
        theirs = dict(_fields(read_back))
        for name, inner in _fields(value):
            found = _difference(inner, theirs.get(name), f"{place}.{name}", untyped=loose.get(name, True))
            if found:
                return found
        return None
    pairs = _pairs(value, read_back)
    if pairs is None or (isinstance(value, dict) and not untyped and list(value) != list(read_back)):
        if value == read_back or (untyped and _json_form(value) == _json_form(read_back)):
            return None
        return f"{place} would come back as another value"
    return next(filter(None, (_difference(a, b, f"{place}[...]", untyped=untyped) for a, b in pairs)), None)


def _json_form(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=to_readable))


def _pairs(one: Any, other: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(one, dict) and isinstance(other, dict) and len(one) == len(other):
        return zip(one.values(), other.values(), strict=True)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other):
        return zip(one, other, strict=True)
    return None


@functools.lru_cache(512)
def _untyped_fields(kind: Any) -> dict[str, bool]:
    def is_untyped(hint: Any) -> bool:
        is_open = hint in (Any, object, dict, *_COLLECTIONS) or isinstance(hint, typing.TypeVar)
        return is_open or any(map(is_untyped, typing.get_args(hint)))

    return {name: is_untyped(field.annotation) for name, field in getattr(kind, "__pydantic_fields__", {}).items()}


def _is_secret(value: Any) -> bool:
    return hasattr(type(value), "get_secret_value")


def _has_fields(value: Any) -> bool:
    kind = type(value)
    return any(hasattr(kind, mark) for mark in ("__struct_fields__", "__dataclass_fields__", "__pydantic_fields__"))


def _fields(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value).items()
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    declared = {name: vars(value).get(name) for name in type(value).__pydantic_fields__}
    return (declared | (value.__pydantic_extra__ or {})).items()


def _inside(value: Any) -> list[Any]:
    """The value and all that it holds, but for plain scalars, collections and structs."""
    found = []
    pending = [value]
    seen = set()  # a field that is not written may refer to its owner
    for each in pending:  # grows while it is read
        if type(each) in _SCALARS or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, msgspec.Struct):
            pending += msgspec.structs.astuple(each)
        elif isinstance(each, dict):
            pending += each.values()
        elif isinstance(each, _COLLECTIONS):
            pending += each
        else:
            found.append(each)
            if _has_fields(each):
                pending += [field for _, field in _fields(each)]
    return found


def check_whole(value: Any, read_back: Any, *, has_null: bool, may_hold_dataclass: bool) -> None:
    """Raise `ValueError` for what msgspec writes wrongly without a word: NaN, and a Pydantic dataclass by its names."""
    if type(value) is type(read_back) and value == read_back:
        return
    for each in _inside(value):
        if has_null and isinstance(each, float) and not math.isfinite(each):
            raise ValueError(f"JSON has no {each}. Use None or a text in its place.")
        is_nested = may_hold_dataclass and each is not value and is_pydantic_dataclass(each)
        if is_nested and (problem := _problem_in(each, each)):
            raise ValueError(problem)


def is_pydantic_dataclass(value: Any) -> bool:
    """The value is asked first, since a class is slow to say no."""
    return hasattr(value, "__is_pydantic_dataclass__") and hasattr(type(value), "__is_pydantic_dataclass__")


def check_no_mask(value: Any) -> None:
    """A tool's result shows its secrets as asterisks, which must not then be read as the secret."""
    if any(_is_secret(each) and each.get_secret_value() in (MASK, MASK.decode()) for each in _inside(value)):
        raise InvalidInput("it holds a secret of which only asterisks were kept")


def has_one_way_aliases(kind: Any) -> bool:
    return any(map(_renames, models_in(kind)))


@functools.lru_cache(512)
def _renames(model: Any) -> dict[str, list[str | int]]:
    """By each key that a model writes and does not read, the path at which it reads that field."""
    paths = {name: _input_paths(model, name) for name in model.__pydantic_fields__}
    read = [path for choices in paths.values() for path in choices]
    renames = {}
    for name, field in model.__pydantic_fields__.items():
        written = field.serialization_alias or name
        if [written] not in read:
            renames[written] = paths[name][0]
    return renames


def _input_paths(model: Any, name: str) -> list[list[str | int]]:
    config = getattr(model, "model_config", None) or getattr(model, "__pydantic_config__", {})
    alias = model.__pydantic_fields__[name].validation_alias
    if alias is None or config.get("validate_by_alias") is False:
        return [[name]]
    choices: list[list[str | int]] = [
        [each] if isinstance(each, str) else each.path for each in getattr(alias, "choices", [alias])
    ]
    if config.get("validate_by_name") or config.get("populate_by_name"):
        choices.append([name])
    return choices


def as_input(kind: Any, data: Any) -> Any:
    """JSON data, with each field of each model in it moved to where that model reads it."""
    fields = getattr(kind, "__pydantic_fields__", None)
    if getattr(kind, "__pydantic_root_model__", False) and fields:
        return as_input(fields["root"].annotation, data)
    if fields is not None:
        return _model_as_input(kind, data) if isinstance(data, dict) else data
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if not isinstance(origin, type) or origin.__name__ in ("UnionType", "Union", "Annotated"):
        return functools.reduce(lambda data, option: as_input(option, data), arguments, data)
    if isinstance(data, dict) and issubclass(origin, Mapping) and arguments:
        return {key: as_input(arguments[-1], item) for key, item in data.items()}
    if isinstance(data, list) and origin is tuple and len(arguments) == len(data) and ... not in arguments:
        return [as_input(argument, item) for argument, item in zip(arguments, data, strict=True)]
    if isinstance(data, list) and arguments:
        return [as_input(arguments[0], item) for item in data]
    return data


def _model_as_input(model: Any, data: dict[str, Any]) -> dict[str, Any]:
    data = dict(data)
    for name, field in model.__pydantic_fields__.items():
        written = field.serialization_alias or name
        if written in data:
            data[written] = as_input(field.annotation, data[written])
    for written, path in _renames(model).items():
        if written in data and path[0] != written:
            _put_at(data, path, data.pop(written))
    return data


def _put_at(holder: Any, path: list[str | int], value: Any) -> Any:
    if not path:
        return value
    step = path[0]
    if isinstance(step, str):
        holder = holder if isinstance(holder, dict) else {}
        holder[step] = _put_at(holder.get(step), path[1:], value)
    else:
        holder = holder if isinstance(holder, list) else []
        holder += [None] * (max(step + 1, -step) - len(holder))
        holder[step] = _put_at(holder[step], path[1:], value)
    return holder
