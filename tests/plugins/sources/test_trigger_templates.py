"""The templates of `[[triggers]]` are checked against their events' type at loading."""

import msgspec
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
