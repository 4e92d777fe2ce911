"""`check_plugin` on a workflow with a limit, a sleep and undo calls."""

from collections import Counter

import pytest

from quiesce import Event, Permanent, Turn, on, tool
from quiesce.testing import Violation, check_plugin
from tests.kernel.rig import INSTALLED
from tests.support import plugin

pytestmark = pytest.mark.filterwarnings("ignore::quiesce.testing.Unreached")
EVENTS = [Event("order", {"stock": stock}) for stock in (True, False)]


class Hotel(Counter):
    """Rooms that are booked, by order."""


@tool(effect="idempotent")
async def book(order: str, hotel: Hotel) -> None:
    hotel[order] = 1


@tool(effect="idempotent")
async def release(order: str, hotel: Hotel) -> None:
    hotel[order] = 0


async def rest_of(turn, event):
    await turn.sleep(3 * 86400)
    if not event.data["stock"]:
        raise Permanent("no stock")
    turn.state.put(f"shipped/{event.id}", True)


@on("order", session="{id}")
async def with_undo(turn: Turn, event: Event):
    turn.undo("release", {"order": event.id})
    await turn.call("book", {"order": event.id})
    await rest_of(turn, event)


@on("order", session="{id}")
async def with_except(turn: Turn, event: Event):
    await turn.call("book", {"order": event.id})
    try:
        await rest_of(turn, event)
    except Permanent:
        await turn.call("release", {"order": event.id})
        raise


async def sound(world):
    assert world.peaks["book"] <= 1, "two bookings ran at once"
    if world.finished:
        assert {f"shipped/{order}" for order in +world[Hotel]} == {*await world.kernel.scan("shipped")}, (
            "a room is lost"
        )


def search(handler, limited, examples=40):
    limits = [{"tool": limited, "concurrency": 1}]
    config = {
        "limits": limits,
        "disabled": [name for name in INSTALLED if name not in ("shared-limits", "models", "scripted")],
    }
    options = {"fakes": {Hotel: Hotel}, "allow": ["no stock"], "config": config, "examples": examples}
    check_plugin(plugin(book, release, handler), EVENTS, sound, **options)


def test_a_limit_and_undo_calls_hold_in_every_story():
    search(with_undo, "book", examples=20)


@pytest.mark.parametrize(
    ("handler", "limited", "said"),
    [(with_except, "book", "(?s)a room is lost.*is cancelled"), (with_undo, "release", "two bookings ran at once")],
)
def test_a_story_shows_a_missing_undo_or_limit(handler, limited, said):
    with pytest.raises(Violation, match=said):
        search(handler, limited)
