import dataclasses
import enum
from datetime import date
from decimal import Decimal
from typing import Annotated

import anyio
import msgspec
import pytest
from pydantic import BaseModel, BeforeValidator, Field, HttpUrl

from quiesce import Committed, Plugin, json_schema, lifespan, tool
from quiesce.contracts.tools import Schemas
from tests.support import kernel_with


class AsStruct(msgspec.Struct):
    amount: Decimal = Decimal(5)


@dataclasses.dataclass
class AsDataclass:
    amount: Decimal = Decimal(5)


class AsModel(BaseModel):
    amount: Decimal = Decimal(5)


async def runs(function, when, *calls):
    config = {"permissions": {"deny": [{"tool": function.__name__, "when": when}]}}
    async with kernel_with(function, config=config) as kernel:
        endings = [await kernel.run("call", {"tool": function.__name__, "args": args}) for args in calls]
    return [isinstance(ending, Committed) for ending in endings]


@pytest.mark.parametrize("kind", [AsStruct, AsDataclass, AsModel])
async def test_a_rule_judges_the_value_that_the_tool_gets(kind):
    @tool
    async def refund(r: kind) -> None: ...

    amounts = ["5", 5, "100", "5000", "100.000000000000000001", "NaN"]
    calls = [*({"r": {"amount": amount}} for amount in amounts), {"r": {}}]
    assert await runs(refund, "args.r.amount > 100", *calls) == [True] * 3 + [False] * 4


async def test_a_rule_sees_what_validators_made():
    class Speed(enum.Enum):
        FAST = "fast"

    class Parcel(BaseModel):
        to: Annotated[str, BeforeValidator(str.lower), Field(alias="shipTo")]

    @tool
    async def ship(parcel: Parcel, day: date, hook: HttpUrl, speed: Speed) -> None: ...

    when = (
        'args.parcel.shipTo == "mars" && args.day > "2027" && args.speed == "fast" '
        '&& args.hook.startsWith("https://example.com/")'
    )
    calls = [
        {"parcel": {"shipTo": to}, "day": "2027-01-02", "speed": "fast", "hook": "HTTPS://EXAMPLE.com"}
        for to in ("Oslo", "MARS")
    ]
    assert await runs(ship, when, *calls) == [True, False]


@pytest.mark.parametrize("kind", [AsStruct, AsModel])
@pytest.mark.parametrize("when", ["args.rows[0].amount > 100", 'args.rows[0].amount in [5000, "100.5"]'])
async def test_a_rule_reads_a_decimal_from_the_schema_of_a_tool_that_runs_elsewhere(kind, when):
    @lifespan
    def refund(plugin: Plugin, schemas: Schemas) -> None:
        schema = json_schema(dict[str, list[kind]])
        plugin.mount(schemas.tool("refund", lambda turn, args: anyio.sleep(0), schema))

    calls = [{"rows": [{"amount": amount}]} for amount in ("5", "5000", "100.5", "sNaN")]
    assert await runs(refund, when, *calls) == [True, False, False, False]
