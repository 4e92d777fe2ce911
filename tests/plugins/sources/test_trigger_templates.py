"""The templates of `[[triggers]]` are checked against their events' type at loading."""

import msgspec
import pydantic
import pytest

from quiesce import Event, InvalidInput, Kernel, Subject, handler, on
from tests.support import plugin


class Order(msgspec.Struct, tag=True):
    customer: str


class Refund(msgspec.Struct, tag=True):
    reason: str


@handler(name="ship")
async def ship(event: Event[Order | Refund]) -> None: ...


@on(Subject("shop.*", Order | Refund))
async def note() -> None: ...


def kernel_with(**entry):
    config = {"url": "memory://", "models": {"default": {"backend": "scripted"}}, "triggers": [entry]}
    return Kernel(config, plugins=[plugin(ship, note)])


@pytest.mark.parametrize(
    ("entry", "key", "template"),
    [
        ({"subject": "other", "handler": "ship", "when": 'data.type == "Refund"'}, "session", "{data.FIELD}"),
        ({"subject": "shop.a"}, "prompt", "Why {data.FIELD}?"),
        ({"subject": "shop.a", "when": 'data.type == "Refund"'}, "prompt", "Why {data.FIELD}?"),
        ({"subject": "shop.*", "debounce": 1}, "scope", "{data.FIELD}"),
        ({"subject": "shop.a", "batch": {"seconds": 1}}, "prompt", "{data.0.subject} {data.0.data.FIELD}"),
        ({"subject": "shop.a", "batch": {"seconds": 1}}, "session", "{data.FIELD}"),
    ],
)
async def test_a_field_that_no_member_of_the_type_has_is_refused(entry, key, template):
    async with kernel_with(**entry, **{key: template.replace("FIELD", "reason")}):
        pass
    with pytest.raises(InvalidInput, match=r'triggers.*has no "raeson" there. Did you mean "reason"'):
        async with kernel_with(**entry, **{key: template.replace("FIELD", "raeson")}):
            pass


async def test_a_pattern_that_also_hears_events_of_no_type_may_read_any_field():
    async with kernel_with(subject="shop.>", name="wide", prompt="{data.other}") as kernel:
        assert "wide" in kernel.mounts.triggers


class Line(pydantic.BaseModel):
    unit_price: int = pydantic.Field(0, serialization_alias="unitPrice")

    @pydantic.computed_field
    def total(self) -> int:
        return 2 * self.unit_price


class Basket(pydantic.BaseModel):
    lines: list[Line]


async def test_a_field_that_pydantic_only_writes_may_be_read():
    @on(Subject("basket", Basket))
    async def weigh() -> None: ...

    def kernel_reading(field):
        entry = {"subject": "basket", "prompt": f"{{data.lines.0.{field}}}"}
        config = {"url": "memory://", "models": {"default": {"backend": "scripted"}}, "triggers": [entry]}
        return Kernel(config, plugins=[plugin(weigh)])

    for field in ("total", "unitPrice", "unit_price"):
        async with kernel_reading(field):
            pass
    with pytest.raises(InvalidInput, match=r'Basket has no "totl" there. Did you mean "total"'):
        async with kernel_reading("totl"):
            pass
