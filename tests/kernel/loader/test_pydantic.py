import dataclasses
import ipaddress
import subprocess
import sys
from collections import deque
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, NewType, TypedDict

import annotated_types
import jsonschema_rs
import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, HttpUrl

from quiesce import Config, Failed, InvalidInput, Kernel, PluginError, convert, handler, settings, tool
from tests.support import kernel_with, plugin

Euros = Annotated[int, Field(gt=0, le=100, description="Whole euros")]


class Card(BaseModel):
    kind: Literal["card"] = "card"
    number: str


class Transfer(BaseModel):
    kind: Literal["transfer"] = "transfer"
    iban: str


@dataclasses.dataclass
class Plain:
    euros: Euros


@dataclasses.dataclass
class Defaulted:
    euros: int = Field(1, le=100)


@pydantic.dataclasses.dataclass
class Checked:
    euros: int

    @pydantic.field_validator("euros")
    @classmethod
    def small(cls, euros):
        assert euros <= 100
        return euros


class Seat(msgspec.Struct):
    row: Annotated[int, msgspec.Meta(ge=1)]


class Row(BaseModel):
    seats: list[Annotated[int, msgspec.Meta(le=30)]]


class Booking(BaseModel):
    row: Row | None


class Link(msgspec.Struct):
    url: HttpUrl


class Wallet(TypedDict):
    card: Card


class Mixed(msgspec.Struct):
    euros: Euros


def even(number):
    if number % 2:
        raise ValueError("it is odd")
    return number


async def call(kernel, name, args):
    return await kernel.run("call", {"tool": name, "args": args})


async def test_a_refund_past_its_limit_does_not_run():
    refunded = []

    @tool
    def refund(euros: Euros) -> None:
        refunded.append(euros)

    async with kernel_with(refund) as kernel:
        endings = [await call(kernel, "refund", {"euros": euros}) for euros in (20, 5000, -3)]
        schema = kernel.mounts.tools["refund"].input_schema
    assert refunded == [20] and "euros: Input should be less than or equal to 100" in endings[1].error
    assert schema["required"] == ["euros"]
    assert schema["properties"]["euros"].items() >= {"exclusiveMinimum": 0, "maximum": 100}.items()
    assert schema["properties"]["euros"]["description"] == "Whole euros"


CARD, TRANSFER = {"kind": "card", "number": "4"}, {"kind": "transfer", "iban": "NO1"}
TYPES = [
    (Euros | None, 5, 500),
    (list[Euros], [5], [500]),
    (dict[str, tuple[Euros, str]], {"a": [5, "b"]}, {"a": [500, "b"]}),
    (NewType("Named", Euros), 5, 500),
    (Annotated[int, annotated_types.Le(100)], 5, 500),
    (Annotated[int, AfterValidator(even)], 2, 3),
    (Annotated[list[Card], Field(max_length=1)], [CARD], [CARD, CARD]),
    (Annotated[Decimal, Field(decimal_places=2)], "1.25", "1.255"),
    (pydantic.constr(pattern="^a"), "ab", "ba"),
    (pydantic.PositiveInt, 1, 0),
    (Plain, {"euros": 5}, {"euros": 500}),
    (Defaulted, {"euros": 5}, {"euros": 500}),
    (Checked, {"euros": 5}, {"euros": 500}),
    (Card | Transfer, TRANSFER, {}),
    (Annotated[Card | Transfer, Field(discriminator="kind")], CARD, {"kind": "cash"}),
    (Card | str, CARD, 1),
    (date | str, "2027-01-02", []),
    (HttpUrl, "https://example.com/", "ftp://example.com/"),
    (pydantic.AwareDatetime, "2027-01-02T03:04:05Z", "2027-01-02T03:04:05"),
    (pydantic.RootModel[list[Euros]], [5], [500]),
    (ipaddress.IPv4Address, "10.0.0.1", "10.0.0"),
    (deque[int], [1], ["a"]),
    (Literal[0.5, 1.5], 0.5, 1),
    (Link, {"url": "https://example.com/"}, {"url": "no"}),
    (Wallet, {"card": CARD}, {"card": {}}),
    (tuple[Seat, Card], [{"row": 1}, CARD], [{"row": 0}, CARD]),
]


@pytest.mark.parametrize(("kind", "good", "bad"), TYPES)
async def test_what_pydantic_validates_is_a_parameter_and_a_result(kind, good, bad):
    @tool(effect="none")
    async def echo(value: kind, seat: Seat | None = None) -> kind:
        assert value == convert(good, kind)
        return value

    async with kernel_with(echo) as kernel:
        assert (await call(kernel, "echo", {"value": good, "seat": {"row": 1}})).result == good
        for args in ({"value": bad}, {}, {"value": good, "other": 1}, {"value": good, "seat": {"row": 0}}):
            assert "invalid arguments" in (await call(kernel, "echo", args)).error
        mounted = kernel.mounts.tools["echo"]
        await kernel.put("kept", convert(good, kind))
        assert await kernel.get("kept", type=kind) == convert(good, kind)
    jsonschema_rs.validator_for(mounted.input_schema, offline=True).validate({"value": good, "seat": {"row": 1}})
    jsonschema_rs.validator_for(mounted.output_schema, offline=True).validate(good)


async def test_a_field_may_be_the_default_and_have_an_alias():
    @tool
    def find(
        schema: Annotated[str, "Where to look"],
        wait: Annotated[int, Field(default=3)],
        start: date = Field(alias="from"),  # noqa: B008
        limit: int = Field(5, le=10, description="At most"),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        euros: Euros = 7,
    ) -> Annotated[list, pydantic.PlainSerializer(str)]:
        return [start.year, wait, limit, tags, euros]

    async with kernel_with(find) as kernel:
        args = {"schema": "s", "from": "2027-01-02"}
        assert (await call(kernel, "find", args)).result == "[2027, 3, 5, [], 7]"
        assert isinstance(await call(kernel, "find", args | {"limit": 11}), Failed)
        schema = kernel.mounts.tools["find"].input_schema
    assert schema["required"] == ["schema", "from"] and schema["properties"]["limit"]["default"] == 5
    assert schema["properties"]["schema"]["description"] == "Where to look"


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Annotated[int, range(100)], r"range\(0, 100\) is not understood"),
        (list[Annotated[int, {"le": 100}]], "is not understood"),
        (Annotated[int, Field], "is not understood"),
        (Mixed, "cannot be mixed"),
        (list[Booking] | None, "Booking holds a msgspec.Meta"),
        (Annotated[Euros, msgspec.Meta(ge=5)], "cannot be mixed"),
        (Card | Kernel | str, "Kernel"),
    ],
)
async def test_an_annotation_that_nothing_would_honour_is_refused_at_loading(kind, cause):
    @tool
    def pay(value: kind) -> None: ...

    with pytest.raises(PluginError, match=f'tool "pay".*{cause}'):
        async with kernel_with(pay):
            pass


class Database(BaseModel):
    password: pydantic.SecretStr = Field(min_length=8)


@settings
class Shop(BaseModel):
    limit: Euros = 10
    prices: pydantic.FilePath | None = None
    pay_by: Card | Transfer | None = Field(None, alias="pay-by")
    database: Database | None = None


async def test_settings_may_be_a_model(tmp_path):
    @handler(name="read")
    async def read(own: Shop):
        return [own.limit, own.prices, own.pay_by.iban, own.database.password.get_secret_value()]

    (tmp_path / "prices.csv").touch()
    own = {"prices": "prices.csv", "pay-by": TRANSFER, "database": {"password": "long enough"}}
    config = Config({"url": "memory://", "plugin": {"test": own}}, path=tmp_path / "quiesce.toml")
    async with Kernel(config, plugins=[plugin(Shop, read)]) as kernel:
        assert (await kernel.run("read")).result == [10, str(tmp_path / "prices.csv"), "NO1", "long enough"]


class Holder(msgspec.Struct):
    database: Database
    where: tuple[Path, Path] | None = None


@pytest.mark.parametrize(
    ("kind", "value", "problem"),
    [
        (Shop, {"limit": 500}, r"\[shop\] limit: Input should be less"),
        (Shop, {"limt": 5}, r"\[shop\] limt: Extra inputs"),
        (Shop, {"database": {"password": "hunter2"}}, r"\[shop\] database.password: Value should have at least 8"),
        (Holder, {"database": {"password": "hunter2"}}, r"\[shop.database\] password: Value should have"),
        (Plain, {"euros": 500}, r"\[shop\] euros: Input should be less"),
        (Plain, {"euro": 5}, 'Did you mean "euros"'),
    ],
)
def test_a_wrong_setting_is_named_and_not_quoted(kind, value, problem):
    with pytest.raises(InvalidInput, match=problem) as raised:
        Config().parse(value, kind, "shop")
    assert "hunter2" not in str(raised.value)


def test_pydantic_is_not_imported_until_a_type_needs_it(tmp_path):
    code = """
import asyncio, dataclasses, datetime, pathlib, sys, types, quiesce
@dataclasses.dataclass
class Trip:
    day: datetime.date
    file: pathlib.Path
@quiesce.tool
def plan(trip: Trip, seats: int | None = None) -> list[Trip]: ...
async def main():
    config = {"url": "memory://", "models": {"default": {"backend": "scripted", "function": lambda request: "ok"}}}
    async with quiesce.Kernel(config, plugins=[types.SimpleNamespace(__name__="trips", plan=plan)]) as kernel:
        await kernel.run("agent:default", "hi")
asyncio.run(main())
assert "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("error")
async def test_constrained_types_an_alias_in_annotated_and_any_object_as_a_default():
    @tool
    def pay(
        euros: pydantic.conint(le=100),
        payer: Annotated[pydantic.constr(max_length=3), Field(alias="from")],
        card: Card = Card(number="1"),  # noqa: B008
        folder: Path = Path("receipts"),
    ) -> list:
        card.number += "0"
        return [euros, payer, card.number, folder]

    async with kernel_with(pay) as kernel:
        for _ in range(2):
            assert (await call(kernel, "pay", {"euros": 5, "from": "Bo"})).result == [5, "Bo", "10", "receipts"]
        for wrong in ({"euros": 500, "from": "Bo"}, {"euros": 5, "from": "Bodil"}):
            assert isinstance(await call(kernel, "pay", wrong), Failed)


def test_a_pydantic_dataclass_reads_settings_by_their_aliases():
    @pydantic.dataclasses.dataclass
    class Limits:
        most: int = Field(1, alias="max-euros")

    assert Config({}).parse({"max-euros": 5}, Limits).most == 5
    with pytest.raises(InvalidInput, match="max-euro"):
        Config({}).parse({"max-euro": 5}, Limits)
