"""A tool as another process describes it."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, Literal, NoReturn

import msgspec

from quiesce import InvalidInput, Tool, Turn
from quiesce.lowlevel import digest, dump_json
from quiesce.shared.coercion import Unforeseen, coerced, is_foreseeable
from quiesce.shared.schemas import map_inner

__all__ = ["Offer", "as_foreseen", "offer_of", "takes_turn"]


class Offer(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    description: str = ""
    effect: Literal["none", "idempotent", "once"] = "once"
    kind: str = "tool"
    input_schema: dict[str, Any] = msgspec.field(default_factory=lambda: {"type": "object", "properties": {}})
    output_schema: dict[str, Any] = {}
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    retries: Annotated[int, msgspec.Meta(ge=0)] | None = None
    meta: dict[str, Any] = {}
    since: float = 0.0
    unpredictable: bool = False
    lenient: dict[str, bool] = {}  # the arguments that Pydantic reads, and whether the schema shows how it will

    def contract(self) -> str:
        """Providers share load only if this is the same."""
        terms = self.kind, self.effect, self.input_schema, self.output_schema
        return digest(msgspec.json.encode(terms, order="sorted"))

    def as_tool(self, run: Callable[[Turn, Any], Awaitable[Any]], meta: Mapping[str, Any] = {}) -> Tool:
        """Its arguments are checked here too, so that a bad call is refused before it counts as an effect."""
        return Tool(
            self.name,
            run,
            description=self.description,
            effect=self.effect,
            input_schema=self.input_schema,
            output_schema=self.output_schema,
            validate=_Validator(self.input_schema, self.lenient) if self.kind == "tool" else dict,
            timeout=self.timeout,
            retries=self.retries,
            kind=self.kind,
            meta={**self.meta, **meta},
            unpredictable=self.unpredictable,
        )


def offer_of(tool: Tool) -> Offer:
    return Offer(
        name=tool.name,
        description=tool.description,
        effect=tool.effect,
        kind=tool.kind,
        input_schema=dict(tool.input_schema),
        output_schema=dict(tool.output_schema),
        timeout=tool.timeout,
        retries=tool.retries,
        meta={name: value for name, value in tool.meta.items() if _has_json_form(value)},
        unpredictable=tool.unpredictable,
        lenient=_lenient_arguments(tool),
    )


def takes_turn(tool: Tool) -> bool:
    """False only for a `@tool` that has no parameter for the turn or the event."""
    return getattr(tool.run, "takes_turn", True)


def _has_json_form(value: Any) -> bool:
    try:
        dump_json(value)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def _lenient_arguments(tool: Tool) -> dict[str, bool]:
    if isinstance(tool.validate, _Validator):
        return tool.validate.lenient
    types = getattr(tool.validate, "pydantic_types", {})
    return {name: all(map(_is_foreseeable, kinds)) for name, kinds in types.items()}


_is_foreseeable = functools.lru_cache(512)(is_foreseeable)


def as_foreseen(tool: Tool, args: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a tool that runs elsewhere, as it will read them. Raises `InvalidInput` if only it can tell."""
    if not isinstance(tool.validate, _Validator):
        return args
    read, unforeseen = tool.validate.read(args)
    if unforeseen:
        raise InvalidInput(f'only the tool itself can tell what "{unforeseen[0]}" stands for')
    return read


class _Validator:
    """Refuses what the tool would surely refuse. The arguments go on as they came, and the tool has the last word."""

    def __init__(self, schema: dict[str, Any], lenient: dict[str, bool]) -> None:
        self.lenient = lenient
        self._schema = schema

    def __call__(self, args: dict[str, Any]) -> dict[str, Any]:
        self.read(args)
        return args

    @functools.cached_property
    def _compiled(self) -> Any:
        import jsonschema_rs

        try:
            return jsonschema_rs.validator_for(_with_numbers_for_decimals(self._schema), retriever=_fetch_nothing)
        except Exception:  # a schema that only its provider understands is left to its provider
            return None

    def read(self, args: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The arguments once coerced, and the names of those that are left to the tool."""
        read = dict(args)
        unforeseen = []
        for name in self.lenient.keys() & args.keys():
            try:
                read[name] = coerced(self._schema, [self._schema.get("properties", {}).get(name)], args[name])
            except Unforeseen:
                unforeseen.append(name)
        for error in self._compiled.iter_errors(read) if self._compiled else ():
            name = next(iter(error.instance_path), "")
            if name not in unforeseen and self.lenient.get(name, True):
                raise ValueError(f"{error.message[:300]} - at `{'.'.join(map(str, ['$', *error.instance_path]))}`")
            unforeseen.append(name)
        return read, unforeseen


def _with_numbers_for_decimals(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A `Decimal` is described as text, but its tool takes a number too."""
    wider = map_inner(schema, _with_numbers_for_decimals)
    if wider.get("format") == "decimal" and wider.get("type") == "string":
        wider["type"] = ["string", "number"]
    return wider


def _fetch_nothing(uri: str) -> NoReturn:
    raise ValueError("a schema may refer only to itself")
