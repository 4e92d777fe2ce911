"""Who checks a type: msgspec wherever it can honour all of it, and otherwise Pydantic, imported only then."""

import functools
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import UnionType
from typing import Any, Literal

import msgspec

from ._errors import InvalidInput

_FOREIGN_MODULES = ("collections", "fractions", "ipaddress", "re", "zoneinfo")
_PLAIN = frozenset(map(id, (str, int, float, bool, type(None), Any)))
_CONTAINERS = (list, dict, tuple, set, frozenset, UnionType)


def is_foreign(kind: Any) -> bool:
    """Whether it is a class that msgspec does not know, and that Pydantic gives a JSON form."""
    known = hasattr(kind, "__get_pydantic_core_schema__") or getattr(kind, "__module__", "") in _FOREIGN_MODULES
    return isinstance(kind, type) and (known or kind is complex)


def is_of_pydantic_1(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__pre_root_validators__")


def is_rule(part: Any) -> bool:
    """Whether it is what msgspec would pass over: Pydantic's `Field`, constraint, validator or dataclass."""
    if isinstance(part, type):
        return hasattr(part, "__pydantic_config__")
    packages = {base.__module__.partition(".")[0] for base in type(part).__mro__}
    return bool(packages & {"pydantic", "annotated_types"}) or hasattr(part, "__get_pydantic_core_schema__")


def _parts(kind: Any, seen: set[int], *, in_models: bool = False) -> Iterator[Any]:
    """Each class in a type, each note of `Annotated`, and each `Field` given as a default."""
    if id(kind) in _PLAIN:  # most are, and a start looks through thousands
        yield kind
        return
    named = typing.get_origin(kind) or kind
    inner = list(typing.get_args(kind))
    if named is typing.Annotated:
        yield from inner[1:]
        del inner[1:]
    elif id(named) not in seen:
        seen.add(id(named))
        inner += [getattr(named, alias) for alias in ("__supertype__", "__value__") if hasattr(named, alias)]
        inner += [field.rebuild_annotation() for field in getattr(named, "model_fields", {}).values() if in_models]
        yield from [named] if isinstance(named, type) else []
        if isinstance(named, type) and named not in _CONTAINERS and not is_foreign(named):
            with suppress(NameError, TypeError):  # whoever builds the type says so
                inner += typing.get_type_hints(named, include_extras=True).values()
            defaults = [field.default for field in getattr(named, "__dataclass_fields__", {}).values()]
            yield from filter(is_field, [*defaults, *getattr(named, "__struct_defaults__", ())])
    for each in inner if named is not Literal else ():
        yield from _parts(each, seen, in_models=in_models)


def models_in(kind: Any) -> tuple[Any, ...]:
    """Each of Pydantic's models and dataclasses in a type."""
    try:
        return _models_in(kind)
    except TypeError:  # a note of `Annotated` may have no hash
        return _models_in.__wrapped__(kind)


@functools.lru_cache(512)
def _models_in(kind: Any) -> tuple[Any, ...]:
    classes = (part for part in _parts(kind, set(), in_models=True) if isinstance(part, type))
    return tuple(each for each in classes if hasattr(each, "__pydantic_fields__"))


def read_by_pydantic(fields: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    """For each field of a struct that has any, the classes that msgspec hands on to Pydantic."""
    return {name: models_in(kind) for name, kind in fields.items() if models_in(kind)}


def is_field(default: Any) -> bool:
    return is_rule(default) and hasattr(default, "default_factory")


def adapter(kind: Any) -> Any:
    """Pydantic's `TypeAdapter` for a type that needs one, or else None."""
    try:
        return _adapter(kind)
    except TypeError:  # a note of `Annotated` may have no hash
        return _adapter.__wrapped__(kind)


@functools.lru_cache(512)
def _adapter(kind: Any) -> Any:
    parts = list(_parts(kind, set()))
    if any(isinstance(part, (msgspec.Meta, msgspec.StructMeta)) for part in parts):
        return None
    # msgspec can hand on a model inside another type. Not so `EmailStr` and its like, whose values are no instances.
    handed_on = [part for part in parts if part is not kind and hasattr(part, "model_fields")]
    if not any(is_rule(part) or (is_foreign(part) and part not in handed_on) for part in parts):
        with suppress(TypeError):  # such as a union of two models
            msgspec.json.Decoder(kind)
            return None
    from pydantic import TypeAdapter

    if bytes in parts and not hasattr(kind, "__pydantic_validator__"):  # outside a model, msgspec writes them in base64
        wrapped = typing.NewType("wrapped", kind)  # type: ignore[valid-newtype]  # a dataclass would refuse a config
        return TypeAdapter(wrapped, config={"val_json_bytes": "base64", "ser_json_bytes": "base64"})
    return TypeAdapter(kind)


def validated(validate: Callable[[Any], Any], value: Any) -> Any:
    """Run one of an adapter's methods. Pydantic's own message would quote the value, which may be a secret."""
    from pydantic import ValidationError

    try:
        return validate(value)
    except ValidationError as error:
        problems = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:5]]
        raise InvalidInput("; ".join(f"{at}: {why}".removeprefix(": ") for at, why in problems)) from None


def to_plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if is_foreign(type(value)):
        return adapter(type(value)).dump_python(value, mode="json")
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str):  # a subclass, such as what Django's templates render
        return str.__str__(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def from_plain(kind: Any, value: Any) -> Any:
    if is_foreign(kind):
        return validated(adapter(kind).validate_json, msgspec.json.encode(value, enc_hook=to_plain))
    return kind(value) if isinstance(kind, type) and issubclass(kind, PurePath) else value


def check_understood(kind: Any) -> None:
    """Raise `TypeError` for an annotation that nothing would honour."""
    for part in _parts(kind, set()):
        if is_of_pydantic_1(part):
            raise TypeError(f"{part.__name__} is a model of Pydantic 1: use a dataclass or a dict, and convert it")
        if is_rule(part) and not adapter(kind):
            raise TypeError(f"{part!r:.80} cannot be mixed with msgspec's Struct or Meta: use one library for the type")
        if is_foreign(part) and any(isinstance(each, msgspec.Meta) for each in _parts(part, set(), in_models=True)):
            raise TypeError(f"{part.__name__} holds a msgspec.Meta, which Pydantic would ignore: use pydantic.Field")
        if not (is_rule(part) or isinstance(part, type | str | msgspec.Meta | None)):  # `conint` leaves a None
            raise TypeError(f"the annotation {part!r:.80} is not understood: use pydantic.Field or msgspec.Meta")


def json_schema(kind: Any, *, mode: Literal["validation", "serialization"] = "validation") -> dict[str, Any]:
    """The JSON Schema of a type. The root is never a reference, and every reference is to its own `$defs`."""
    definitions: dict[str, Any] = {}

    def describe_other(other: Any) -> dict[str, Any]:
        if not (is_foreign(other) or (isinstance(other, type) and issubclass(other, PurePath))):
            raise NotImplementedError
        schema: dict[str, Any] = adapter(other).json_schema(mode=mode) if is_foreign(other) else {"type": "string"}
        definitions.update(schema.pop("$defs", {}))
        return schema

    check_understood(kind)
    pydantic = adapter(kind)
    root = pydantic.json_schema(mode=mode) if pydantic else msgspec.json.schema(kind, schema_hook=describe_other)
    definitions.update(root.pop("$defs", {}))
    reference = root.pop("$ref", None)
    if reference:
        name = reference.rpartition("/")[2]
        root = {**definitions[name], **root}
        if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
            del definitions[name]
    return {**root, "$defs": definitions} if definitions else root
