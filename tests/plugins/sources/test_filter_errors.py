"""Only a missing field means that an event does not match. No other error in a filter drops it."""

import pytest

from quiesce import Event, admin, handler
from tests.kernel.rig import anyio_backend, new_store  # noqa: F401
from tests.plugins.rig import running


@handler(name="take")
async def take(event: Event):
    return event.data


def filtered(when, **options):
    return running(take, triggers=[{"subject": "order", "handler": "take", "session": "s", "when": when}], **options)


@pytest.mark.parametrize(
    ("when", "data"),
    [
        ("data.total > 100", {"total": "250.00"}),
        ("data.total * 10 > 100", {"total": 25.5}),
        ("data.name.startswith('A')", {"name": "Ann"}),
        ("dat.total > 100", {"total": 250}),
        ("data.total", {"total": 250}),
        ("data.items.exists(i, i.price > 100)", {"items": [{}, {"price": 250}]}),
        ("data.total > 100 || data.vip", {"total": "250.00"}),
        ("data.vip || data.total > 100", {"total": "250.00"}),
        ("subject != ')' && !(data.total > 100 || data.a.b == '||')", {"total": "250.00", "a": None}),
    ],
)
async def test_an_error_is_a_dead_letter(when, data):
    async with filtered(when) as kernel:
        await kernel.emit("order", data)
        await kernel.idle()
        (letter,) = await admin.dead_letters(kernel)
        assert when in letter.error
        assert letter.event.data == data


@pytest.mark.parametrize(
    ("when", "data"),
    [
        ("data.total > 100", {}),
        ("data.total > 100", None),
        ("data.total > 100", "text"),
        ("data.assignee.login.startsWith('a')", {"assignee": None}),
        ("data.assignee.login == 'ann' || data.vip", {"assignee": None}),
        ("data.items.exists(i, i.price > 100)", {}),
        ("data.items.exists(i, has(i.price) && i.price > 100)", {"items": [{}, {"price": 50}]}),
        ("data.items[0] == 1", {"items": []}),
        ("data.vip || (type(data.total) == int && data.total > 100)", {"total": "250"}),
    ],
)
async def test_a_missing_field_is_no_match(when, data):
    async with filtered(when) as kernel:
        await kernel.emit("order", data)
        await kernel.idle()
        assert await admin.dead_letters(kernel) == []
        assert await kernel.history("s") == []


async def test_the_event_is_handled_once_the_filter_is_mended():
    store = new_store()
    async with filtered("data.total > 100", store=store) as kernel:
        await kernel.emit("order", {"total": "250.00"})
        await kernel.idle()
    async with filtered("double(data.total) > 100.0", store=store) as kernel:
        (letter,) = await admin.dead_letters(kernel)
        await admin.retry_dead_letter(kernel, letter.id)
        await kernel.idle()
        assert [turn.result for turn in await kernel.history("s")] == [{"total": "250.00"}]
