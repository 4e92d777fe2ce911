import anyio
import pytest

from quiesce import Event, Turn, admin, on
from quiesce.contracts.control import Timers
from tests.kernel.rig import anyio_backend  # noqa: F401
from tests.plugins.rig import running


@pytest.mark.parametrize(("after", "rings", "dead"), [(60, 50, 0), (0, 16, 1)])
async def test_a_reminder_that_sets_itself_again_is_stopped_only_if_it_never_waits(after, rings, dead):
    @on("remind", session="s")
    async def remind(turn: Turn, event: Event, timers: Timers):
        if event.data < 50:
            await timers.set(turn, "reminder", "remind", event.data + 1, after=after)

    async with running(remind) as kernel:
        await kernel.emit("remind", 0)
        await anyio.sleep(4000)
        assert (await kernel.history("s"))[-1].event.data == rings
        assert len(await admin.dead_letters(kernel)) == dead


@pytest.mark.parametrize(("seconds", "last", "dead"), [(60, 50, 0), (0, 33, 1)])
async def test_a_handler_that_sleeps_before_it_emits_starts_a_new_chain(seconds, last, dead):
    @on("poll", session="s")
    async def poll(turn: Turn, event: Event):
        await turn.sleep(seconds)
        if event.data < 50:
            turn.emit("poll", event.data + 1)

    async with running(poll) as kernel:
        await kernel.emit("poll", 0)
        await anyio.sleep(4000)
        assert (await kernel.history("s"))[-1].event.data == last
        assert len(await admin.dead_letters(kernel)) == dead
