"""A tool as another process describes it."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, Literal, NoReturn

import msgspec

from quiesce import Tool, Turn
from quiesce.lowlevel import digest, dump_json
from quiesce.shared.schemas import map_inner

__all__ = ["Offer", "offer_of", "takes_turn"]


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
            validate=_validator(self.input_schema) if self.kind == "tool" else dict,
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


def _validator(schema: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    @functools.cache
    def compiled() -> Any:
        import jsonschema_rs

        try:
            return jsonschema_rs.validator_for(_with_numbers_for_decimals(schema), retriever=_fetch_nothing)
        except Exception:  # a schema that only its provider understands is left to its provider
            return None

    def validate(args: dict[str, Any]) -> dict[str, Any]:
        for error in compiled().iter_errors(args) if compiled() else ():
            raise ValueError(f"{error.message[:300]} - at `{'.'.join(map(str, ['$', *error.instance_path]))}`")
        return args

    return validate


def _with_numbers_for_decimals(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A `Decimal` is described as text, but its tool takes a number too."""
    wider = map_inner(schema, _with_numbers_for_decimals)
    if wider.get("format") == "decimal" and wider.get("type") == "string":
        wider["type"] = ["string", "number"]
    return wider


def _fetch_nothing(uri: str) -> NoReturn:
    raise ValueError("a schema may refer only to itself")
