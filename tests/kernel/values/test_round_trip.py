"""A value comes back as it went in, or is refused, on each route that a value can take."""

import dataclasses
import itertools
import math
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Any, NamedTuple
from uuid import UUID

import anyio
import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AliasChoices, AliasPath, BaseModel, Field, HttpUrl, SecretStr

from quiesce import (
    CallError,
    Committed,
    Event,
    InvalidInput,
    Kernel,
    Turn,
    convert,
    handler,
    on,
    provide,
    tool,
)
from quiesce.contracts.agent import Agent
from quiesce.contracts.control import Children
from quiesce.lowlevel import copy_json, dump_json
from tests.support import kernel_with, scripted

REFUSED = object()
_numbers = itertools.count()


class Shape(NamedTuple):
    kind: Any
    values: st.SearchStrategy
    may_be_refused: bool = False


SCALARS = st.sampled_from(
    [
        Shape(int, st.integers(-(2**63), 2**63 - 1)),
        Shape(bool, st.booleans()),
        Shape(str, st.text(max_size=5)),
        Shape(float, st.floats(allow_nan=False, allow_infinity=False)),
        Shape(date, st.dates()),
        Shape(datetime, st.datetimes(timezones=st.just(UTC))),
        Shape(Decimal, st.decimals(-1000, 1000, places=2)),
        Shape(UUID, st.uuids()),
        Shape(frozenset[int], st.frozensets(st.integers(0, 9), max_size=3)),
        Shape(bytes, st.text(max_size=5).map(str.encode)),
        Shape(float | None, st.sampled_from([math.inf, -math.inf, math.nan, 1.5, None]), True),
        Shape(SecretStr, st.just(SecretStr("hunter2")), True),
    ]
)
ALIASES = [
    lambda name: {},
    lambda name: {"alias": f"{name}-both"},
    lambda name: {"validation_alias": f"{name}-in"},
    lambda name: {"serialization_alias": f"{name}-out"},
    lambda name: {"validation_alias": f"{name}-in", "serialization_alias": f"{name}-out"},
    lambda name: {"validation_alias": AliasChoices(f"{name}-one", f"{name}-two")},
    lambda name: {"validation_alias": AliasPath(f"{name}-all", 1, "inner")},
]


def containers(shapes):
    return shapes.flatmap(
        lambda shape: st.sampled_from(
            [
                shape,
                shape._replace(kind=list[shape.kind], values=st.lists(shape.values, max_size=2)),
                shape._replace(kind=shape.kind | None, values=shape.values | st.none()),
                shape._replace(kind=dict[int, shape.kind], values=st.dictionaries(st.just(1), shape.values)),
                shape._replace(kind=tuple[int, shape.kind], values=st.tuples(st.just(7), shape.values)),
            ]
        )
    )


@st.composite
def records(draw, library, shapes):
    """Each field has a default, so that one which is lost would be replaced without an error."""
    fields = {f"field_{number}": shape for number, shape in enumerate(draw(st.lists(shapes, min_size=1, max_size=3)))}
    name = f"Record{next(_numbers)}"
    if library == "msgspec":
        described = [(key, shape.kind, None) for key, shape in fields.items()]
        options = {"rename": draw(st.sampled_from([None, "camel"])), "array_like": draw(st.booleans())}
        kind = build = msgspec.defstruct(name, described, **options)
    else:
        aliases = {key: draw(st.sampled_from(ALIASES))(key) for key in fields}
        described = {key: (shape.kind, Field(None, **aliases[key])) for key, shape in fields.items()}
        config = {"extra": draw(st.sampled_from(["ignore", "forbid"])), "validate_by_name": draw(st.booleans())}
        kind = pydantic.create_model(name, __config__=config, **described)

        def build(**values):
            return kind.model_validate(values, by_alias=False, by_name=True)

    values = st.builds(build, **{key: shape.values for key, shape in fields.items()})
    return Shape(kind, values, any(shape.may_be_refused for shape in fields.values()))


MODELS = records("pydantic", containers(SCALARS | records("pydantic", SCALARS)))
STRUCTS = records("msgspec", containers(SCALARS | records("msgspec", SCALARS) | records("pydantic", SCALARS)))


async def through_each_route(kind, value):
    """What each route gives back, by its name."""
    back = {}

    @tool(effect="once")
    async def take(given: kind) -> None:
        back["arguments"] = given

    @tool(effect="none")
    async def give() -> kind:
        return value

    @on("sent")
    async def hear(event: Event):
        back["event"] = event.data_as(kind)

    @handler(name="echo")
    async def echo(event: Event):
        return event.data_as(kind)

    @handler(name="send", retries=0)
    async def send(turn: Turn, event: Event, children: Children):
        try:
            match event.data:
                case "state":
                    turn.state.put("kept", value)
                    back["state"] = await turn.state.get("kept", type=kind)
                case "event":
                    turn.emit("sent", value)
                case "arguments":
                    await turn.call("take", {"given": value})
                case "result":
                    back["result"] = await turn.call("give", type=kind)
                case "child":
                    [back["child"]] = await children.map(turn, "echo", [value], type=kind)
        except (InvalidInput, CallError):
            back[event.data] = REFUSED

    routes = ["state", "event", "arguments", "result", "child"]
    async with kernel_with(take, give, hear, echo, send) as kernel:
        for route in routes:
            assert isinstance(await kernel.run("send", route, through_waits=True), Committed)
        await kernel.idle()
    return {route: back[route] for route in routes}


@settings(max_examples=60, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_a_value_of_any_type_comes_back_or_is_refused(data):
    shape = data.draw(containers(MODELS | STRUCTS))
    value = data.draw(shape.values)
    for route, back in anyio.run(through_each_route, shape.kind, value).items():
        assert back == value or (back is REFUSED and shape.may_be_refused), route


@settings(max_examples=60, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_typed_output_of_any_type_comes_back_or_is_refused(data):
    """The model writes the value as it would be stored."""
    shape = data.draw(containers(MODELS | STRUCTS))
    value = data.draw(shape.values)
    try:
        written = dump_json(copy_json(value, "the value")).decode()
    except InvalidInput:
        assert shape.may_be_refused
        return
    ending = anyio.run(answer_of, shape.kind, written)
    assert isinstance(ending, Committed), ending
    assert convert(ending.result["output"], shape.kind) == value


class Order(BaseModel):
    quantity: int = Field(1, validation_alias="qty")


class Login(BaseModel):
    password: SecretStr


async def answer_of(kind, reply):
    @provide
    def typed() -> Agent:
        return Agent(name="typed", output=kind)

    async with kernel_with(typed, config=scripted(lambda request: reply)) as kernel:
        return await kernel.run("agent:typed", "Go")


async def test_typed_output_keeps_an_aliased_field_and_refuses_a_secret():
    assert convert((await answer_of(Order, '{"qty": 40}')).result["output"], Order).quantity == 40
    assert "Login.password is a secret" in (await answer_of(Login, '{"password": "hunter2"}')).error


async def test_what_an_earlier_release_stored_by_name_is_read():
    async with Kernel({"url": "memory://"}, role="client") as kernel:
        await kernel.put("order", {"quantity": 40})
        await kernel.put("login", {"password": "**********"})
        assert (await kernel.get("order", type=Order)).quantity == 40
        with pytest.raises(InvalidInput, match="only asterisks"):
            await kernel.get("login", type=Login)


class Doubling(BaseModel):
    cents: Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100)]


class Excluding(BaseModel):
    note: str = Field("", exclude=True)


class Rush(Order):
    fee: int = 0


class Basket(BaseModel):
    order: Order


class Loose(BaseModel):
    extra: dict[str, Any]


@pydantic.dataclasses.dataclass
class Parcel:
    grams: int = Field(1, alias="g")


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (Doubling(cents=2), "Doubling.cents would come back as another value"),
        (Excluding(note="kept?"), "Excluding.note"),
        (Basket(order=Rush(fee=5)), "Basket.order"),
        (Loose(extra={"ratio": math.nan}), "nan"),
        (Loose(extra={"key": SecretStr("hunter2")}), "is a secret"),
        ({"ratio": [math.inf]}, "JSON has no inf"),
        ([Parcel(g=5)], "Parcel.grams"),
    ],
)
async def test_what_would_change_is_refused_by_name(value, why):
    async with Kernel({"url": "memory://"}, role="client") as kernel:
        with pytest.raises(InvalidInput, match=why):
            await kernel.put("k", value)


class Computing(BaseModel, extra="forbid"):
    side: int
    count: int = None

    @pydantic.computed_field
    def area(self) -> int:
        return self.side**2


@dataclasses.dataclass
class Upload:
    content: bytes
    source: HttpUrl


@pytest.mark.parametrize("value", [Computing(side=2), Parcel(g=5), Upload(b"\xff\xfe?", HttpUrl("https://a.example/"))])
async def test_what_needs_care_comes_back(value):
    async with Kernel({"url": "memory://"}, role="client") as kernel:
        await kernel.put("k", value)
        assert await kernel.get("k", type=type(value)) == value


async def test_a_field_with_no_type_keeps_its_json_form():
    async with Kernel({"url": "memory://"}, role="client") as kernel:
        await kernel.put("k", Loose(extra={"on": date(2030, 1, 2), "pair": (1, 2)}))
        assert (await kernel.get("k", type=Loose)).extra == {"on": "2030-01-02", "pair": [1, 2]}
