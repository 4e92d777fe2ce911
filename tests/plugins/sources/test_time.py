from datetime import UTC, datetime
from itertools import islice, pairwise

import anyio
import pytest

from quiesce import Event, Turn, handler, on
from quiesce.contracts.control import Timers
from quiesce_plugins.sources.schedules._schedule import Schedule
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store
from tests.plugins.rig import running


@pytest.fixture
def rung():
    return []


@pytest.fixture
def ring(rung):
    @on("ring")
    async def ring(event: Event):
        rung.append(event.data)

    return ring


@handler(retries=0)
async def timer(turn: Turn, event: Event, timers: Timers):
    name, after, *fail = event.data
    await (timers.cancel(turn, name) if after is None else timers.set(turn, name, "ring", [name, after], after=after))
    assert not fail


async def test_a_timer_rings_once_across_a_restart_unless_cancelled_replaced_or_never_committed(ring, rung):
    async with running(ring, timer, store=(store := new_store())) as kernel:
        for order in (["a", 50], ["b", 50], ["b", None], ["c", 50], ["c", 70], ["d", 50, "fail"], ["now", 0]):
            await kernel.run("test.timer", order)
        await kernel.idle()
        assert rung == [["now", 0]]
    async with running(ring, timer, store=store) as kernel, running(ring, timer, store=store):
        await anyio.sleep(100)
        assert rung[1:] == [["a", 50], ["c", 70]] and not await kernel.scan()


def times(rung):
    return [datetime.fromisoformat(data["time"]).timestamp() for data in rung]


@pytest.mark.parametrize(("missed", "caught_up"), [("skip", 0), ("latest", 1), ("all", 3)])
async def test_each_occurrence_fires_once_across_workers_and_missed_ones_follow_the_policy(
    ring, rung, missed, caught_up
):
    options = {"store": new_store(), "schedules": [{"name": "s", "subject": "ring", "every": 100, "missed": missed}]}
    await anyio.sleep(110 - anyio.current_time() % 100)
    async with running(ring, **options), running(ring, **options):
        await anyio.sleep(200)
    first, second = times(rung)
    assert second - first == 100
    await anyio.sleep(370)
    async with running(ring, **options) as kernel:
        await kernel.idle()
    assert times(rung)[2:] == [second + 100, second + 200, second + 300][3 - caught_up :]


def occurrences(cron, start, count):
    schedule = Schedule("s", "s", cron, timezone="Europe/Berlin")
    found = islice(schedule.after(datetime.fromisoformat(start).timestamp()), count)
    return [datetime.fromtimestamp(at, UTC).strftime("%m-%d %H:%M") for at in found]


def test_a_change_of_clocks_neither_adds_nor_loses_an_occurrence():
    assert occurrences("0 0 1 * *", "2027-03-02T00:00+01:00", 1) == ["03-31 22:00"]  # 1 April, 00:00 in Berlin
    assert occurrences("30 2 * * *", "2027-03-27T12:00Z", 2) == ["03-28 01:00", "03-29 00:30"]
    assert occurrences("30 2 * * *", "2027-10-30T12:00Z", 2) == ["10-31 00:30", "11-01 01:30"]
    assert occurrences("30 2 * * *", "2027-10-31T01:10Z", 1) == ["11-01 01:30"]  # from inside the repeated hour


def test_stepping_through_the_repeated_hour_always_moves_on():
    stepped = ["10-30 22:15"]
    for _ in range(5):
        stepped += occurrences("15 * * * *", f"2027-{stepped[-1]}Z", 1)
    assert all(before < after for before, after in pairwise(stepped)) and stepped[-1] == "10-31 03:15"


@pytest.mark.parametrize(("nickname", "cron"), [("@annually", "0 0 1 1 *"), ("@Midnight ", "0 0 * * *")])
def test_a_nickname_is_its_expression(nickname, cron):
    assert next(Schedule("a", "a", nickname).after(1e9)) == next(Schedule("a", "a", cron).after(1e9))
    with pytest.raises(ValueError, match="use one of @hourly"):
        Schedule("a", "a", "@reboot")
