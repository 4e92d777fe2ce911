"""Reading a function's signature: which parameters are injected, and which are arguments."""

import copy
import functools
import inspect
import types
import typing
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import PurePath
from typing import Annotated, Any, Literal, NamedTuple

import msgspec.inspect

from .._edge._frame import Frame
from .._edge._turn import Turn
from .._mounts._marked import injected, marks_of
from .._mounts._mount import contract_of
from .._mounts._tool import Handler, Tool
from .._storage._waking import task_owner
from .._values import _json, _types
from .._values._errors import PluginError
from .._values._event import Event, matches
from ._threads import Threads

_AS_JSON = {"mode": "json", "by_alias": True, "warnings": False, "fallback": msgspec.to_builtins}
AroundThread = Callable[[str], AbstractContextManager[None]]


class Need(NamedTuple):
    parameter: str
    contract: str
    many: Literal["one", "optional", "all"]


class Signature:
    """A tool's parameter is injected if its type is a known contract or has no JSON form. Any other's always is."""

    def __init__(self, function: Callable[..., Any], contracts: Collection[str], given: Collection[str] = ()) -> None:
        self.function = function
        self.hints = hints_of(function)
        self.needs: list[Need] = []
        self.live: dict[str, type] = {}  # the parameters that take the Turn or the Event
        self.data_type: Any = Any  # as in `Event[Order]`
        self.arguments: dict[str, inspect.Parameter] = {}
        is_tool = any(mark.kind == "tool" for mark in marks_of(function))
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise PluginError(f"the parameter {parameter} of {function.__name__}() cannot be passed by name")
            hint = self.hints.get(name, {"turn": Turn, "event": Event}.get(name, Any))
            kind, many = _unwrap(hint)
            is_injected = name in self.hints
            if is_tool:
                is_injected = contract_of(kind) in contracts or _is_opaque(kind) or parameter.default is injected
            if name in given:
                self.arguments[name] = parameter
            elif hint in (Turn, Event):
                self.live[name] = hint
            elif typing.get_origin(hint) is Event:
                self.live[name] = Event
                [self.data_type] = typing.get_args(hint)
            elif is_injected:
                self.needs.append(Need(name, contract_of(kind), many))
            else:
                self.arguments[name] = parameter

    def refuse_arguments(self) -> None:
        for name in self.arguments:
            problem = "a type that nothing provides" if name in self.hints else "no type to inject it by"
            raise PluginError(f'the parameter "{name}" of {self.function.__name__}() has {problem}')

    def bind(self, services: Mapping[str, Any], name: str, around: AroundThread) -> Callable[..., Awaitable[Any]]:
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise PluginError(f"{self.function.__name__}() yields: return one value, and stream with turn.output")
        function = functools.partial(self.function, **services) if services else self.function
        if inspect.iscoroutinefunction(self.function):
            return function
        threads = Threads(name)

        async def in_thread(**arguments: Any) -> Any:
            frame = task_owner.get(None)

            def call() -> Any:
                with frame.running_in_thread() if isinstance(frame, Frame) else nullcontext(), around(name):
                    return function(**arguments)

            result = await threads.run(call)
            return await result if inspect.isawaitable(result) else result

        return in_thread

    def _live(self, turn: Turn, event: Event) -> dict[str, Any]:
        if self.data_type is not Any:
            event = msgspec.structs.replace(event, data=_data_of(event, self.data_type))
        return {name: turn if kind is Turn else event for name, kind in self.live.items()}

    def handler(self, services: Mapping[str, Any], around: AroundThread, name: str, **options: Any) -> Handler:
        self.refuse_arguments()
        function = self.bind(services, name, around)
        subjects = self._typed_subjects()

        def run(turn: Turn, event: Event) -> Awaitable[Any]:
            for pattern, data_type in subjects:
                if matches(pattern, event.subject):
                    _data_of(event, data_type)
            return function(**self._live(turn, event))

        return Handler(name, run, data_type=self.data_type, subjects=dict(self._declared_subjects()), **options)

    def _declared_subjects(self) -> list[tuple[str, Any]]:
        triggers = [mark.options for mark in marks_of(self.function) if mark.kind == "trigger"]
        return [(each["subject"], each["data_type"]) for each in triggers if each["data_type"] is not Any]

    def _typed_subjects(self) -> list[tuple[str, Any]]:
        """Those of its triggers whose type is not checked already as that of its parameter."""
        subjects = self._declared_subjects()
        for kind in [self.data_type, *(data_type for _, data_type in subjects)]:
            if kind is not Any:
                _check_usable(kind, self.function.__name__)
        for subject, data_type in subjects:
            if not _is_one_of(data_type, self.data_type):
                taken = f"{self.function.__name__}() takes an Event[{_name_of(self.data_type)}]"
                raise PluginError(f'{taken}, but the data of "{subject}" is of the type {_name_of(data_type)}')
        return [(subject, data_type) for subject, data_type in subjects if data_type != self.data_type]

    def tool(self, services: Mapping[str, Any], around: AroundThread, name: str | None, **options: Any) -> Tool:
        name = name or self.function.__name__
        function = self.bind(services, name, around)
        returns = self.hints.get("return", Any)
        try:
            options["input_schema"], validate = self._read_arguments(f"{name}_arguments")
            options["output_schema"] = _types.json_schema(returns, mode="serialization")
        except (TypeError, RuntimeError) as error:  # the second is Pydantic's
            raise PluginError(f'tool "{name}" has a parameter or result whose type cannot be used: {error}') from None
        pydantic = None
        if not hasattr(returns, "model_fields"):  # a Pydantic model dumps itself
            pydantic = _types.adapter(returns)

        async def run(turn: Turn, args: dict[str, Any]) -> Any:
            if self.live:
                args = args | self._live(turn, turn.event)
            result = await function(**args)
            if pydantic:
                return pydantic.dump_python(result, **_AS_JSON)
            return result

        vars(run)["in_thread"] = not inspect.iscoroutinefunction(self.function)
        vars(run)["takes_turn"] = bool(self.live)
        return Tool(name, run, inspect.getdoc(self.function) or "", validate=validate, **options)

    def _read_arguments(self, name: str) -> tuple[dict[str, Any], Callable[[dict[str, Any]], dict[str, Any]]]:
        """Their schema and their check. Those that need Pydantic go to it, and the rest to msgspec."""
        plain_fields: list[Any] = []
        pydantic_fields: dict[str, Any] = {}
        for key, parameter in self.arguments.items():
            hint = self.hints.get(key, Any)
            if _needs_pydantic(hint, parameter):
                pydantic_fields[key] = Annotated[hint, _pydantic_field(parameter)]
            else:
                plain_fields.append((key, hint, *_default(parameter)))
        struct = msgspec.defstruct(name, plain_fields, kw_only=True, forbid_unknown_fields=True)
        schema = _types.json_schema(struct)
        del schema["title"]

        def validate_plain(args: dict[str, Any]) -> dict[str, Any]:
            return msgspec.structs.asdict(_json.convert(args, struct))

        # For a process that has only the schema: the types that Pydantic reads, by argument.
        by_pydantic = _types.read_by_pydantic({key: hint for key, hint, *_ in plain_fields})
        if not pydantic_fields:
            vars(validate_plain)["pydantic_types"] = by_pydantic
            return self._with_descriptions(schema), validate_plain

        typed_dict = import_module("typing_extensions").TypedDict(name, pydantic_fields)  # as Pydantic needs it
        pydantic_schema = _types.json_schema(typed_dict)
        pydantic_keys = pydantic_schema["properties"]  # as the caller writes them, which an alias changes
        schema["required"] += pydantic_schema.get("required", [])
        for part in ("properties", "$defs"):
            if part in pydantic_schema:
                schema[part] = schema.get(part, {}) | pydantic_schema[part]

        def validate(args: dict[str, Any]) -> dict[str, Any]:
            checked = validate_plain({key: value for key, value in args.items() if key not in pydantic_keys})
            checked |= _json.convert({key: args[key] for key in pydantic_keys if key in args}, typed_dict)
            return checked

        vars(validate)["pydantic_types"] = by_pydantic | dict.fromkeys(pydantic_keys, (typed_dict,))
        return self._with_descriptions(schema), validate

    def _with_descriptions(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Add those that are written as in `Annotated[int, "How many"]`."""
        for key, described in schema["properties"].items():
            for note in getattr(self.hints.get(key), "__metadata__", ()):
                if isinstance(note, str):
                    described.setdefault("description", note)
        return schema


Signatures = dict[Any, Signature]  # by function


def _data_of(event: Event, kind: Any) -> Any:
    """It is read as JSON, as it was written, so that a date or a strict type comes back."""
    return _json.decode(_json.dumps(event.data), kind, f'the data of "{event.subject}"')


def _check_usable(kind: Any, function: str) -> None:
    try:
        _types.json_schema(kind)
    except (TypeError, RuntimeError) as error:  # the second is Pydantic's
        raise PluginError(f"the type of the data that {function}() takes cannot be used: {error}") from None


def _is_one_of(kind: Any, allowed: Any) -> bool:
    """By name, since a module that two plugins use may have been imported twice."""
    members = [allowed]
    if typing.get_origin(allowed) in (typing.Union, types.UnionType):
        members += typing.get_args(allowed)
    return allowed is Any or not {*map(contract_of, members)}.isdisjoint(
        map(contract_of, getattr(kind, "__mro__", [kind]))
    )


def _name_of(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else repr(kind)


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function, include_extras=True)
    except NameError as error:
        raise PluginError(f"the annotations of {function.__name__}() must be importable at run time: {error}") from None


def provided_by(function: Callable[..., Any]) -> str:
    """The contract of a `@provide` function: the type that it returns or yields."""
    hint = hints_of(function).get("return")
    if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
        hint = next(iter(typing.get_args(hint)), None)
    if hint is None:
        raise PluginError(f"{function.__name__}() needs a return annotation, which names the contract that it provides")
    return contract_of(hint)


def _default(parameter: inspect.Parameter) -> tuple[Any, ...]:
    """What follows the name and the type in a struct's field: its default, or nothing."""
    default = parameter.default
    if default is parameter.empty:
        return ()
    if (isinstance(default, (list, dict, set, PurePath)) and default) or _types.is_foreign(type(default)):
        return (msgspec.field(default_factory=lambda: copy.copy(default)),)
    return (default,)


def _needs_pydantic(hint: Any, parameter: inspect.Parameter) -> bool:
    notes = [parameter.default, *getattr(hint, "__metadata__", ())]
    if any(map(_types.is_field, notes)):
        return True
    return bool(_types.adapter(hint)) and not hasattr(hint, "model_fields")


def _pydantic_field(parameter: inspect.Parameter) -> Any:
    if _types.is_field(parameter.default):
        return parameter.default
    make_field = import_module("pydantic").Field
    if parameter.default is parameter.empty:
        return make_field(...)
    return make_field(parameter.default)


def _unwrap(hint: Any) -> tuple[Any, Literal["one", "optional", "all"]]:
    """The contract in `X`, `X | None` or `list[X]`, and how many of its services are wanted."""
    origin = typing.get_origin(hint)
    inner = [kind for kind in typing.get_args(hint) if kind is not type(None)]
    if origin in (typing.Union, types.UnionType) and len(inner) == 1:
        return inner[0], "optional"
    if origin is list and inner:
        return inner[0], "all"
    return hint, "one"


def _is_opaque(kind: Any) -> bool:
    if not isinstance(kind, type) or kind is object or _types.is_foreign(kind) or issubclass(kind, PurePath):
        return False
    if _types.is_of_pydantic_1(kind):  # it is meant as an argument, and is refused as one
        return False
    try:
        return isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.CustomType)
    except (TypeError, NameError):
        return False
