from collections import Counter

import anyio
import pytest

from quiesce import admin, handler, tool
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, resume, running


@pytest.mark.parametrize(("settings", "deaths"), [({}, 5), ({"max_deaths": 2}, 2), ({"max_deaths": 30}, 30)])
async def test_a_turn_that_keeps_killing_its_worker_becomes_a_dead_letter(settings, deaths):
    runs = []

    @handler
    async def work():
        runs.append(1)
        kernel.link.crash()
        await anyio.sleep_forever()

    store, ending = new_store(), None
    while ending is None:
        async with running(work, store=store, **settings) as kernel:
            ending = await resume(kernel)
    assert f"{deaths} workers died" in ending.error and len(runs) == deaths


@pytest.mark.parametrize("dies_after", [0, 3])
@pytest.mark.parametrize("killers", [[0], [17], [3, 11, 29]])
async def test_its_neighbours_are_not_blamed(killers, dies_after):
    runs = Counter()

    @handler
    async def work(event):
        runs[event.data] += 1
        if event.data in killers:
            await anyio.sleep(dies_after)
            kernel.link.crash()
        await anyio.sleep(10)

    store, dead = new_store(), None
    async with running(store=store, role="client") as kernel:
        for number in range(30):
            await kernel.send("test.work", number, session=f"s{number}")
    while dead is None:
        async with running(work, store=store) as kernel:
            for number in range(30):
                while not await kernel.history(f"s{number}"):
                    await anyio.sleep(1)
            dead = await admin.dead_letters(kernel)
    assert sorted(letter.event.data for letter in dead) == killers
    assert all(runs[number] <= 5 for number in killers)


async def test_a_turn_that_gets_further_each_time_goes_on():
    @tool
    async def step(number: int):
        return number

    killed_at = set()

    @handler
    async def work(turn):
        for number in range(12):
            await turn.call(step, number)
            if number not in killed_at:
                await anyio.sleep(1)
                killed_at.add(number)
                kernel.link.crash()
                await anyio.sleep_forever()
        return "done"

    store, ending = new_store(), None
    while ending is None:
        async with running(step, work, store=store) as kernel:
            ending = await resume(kernel)
    assert ending.result == "done"


@pytest.mark.parametrize("gets_further", [False, True])
@pytest.mark.parametrize("lifetime", [2, 20])
async def test_kills_from_outside_make_no_dead_letter(lifetime, gets_further):
    @tool
    async def step(number: int):
        return number

    @handler
    async def work(turn):
        for number in range(kills if gets_further else 0):
            await turn.call(step, number)
        await anyio.sleep(25)
        return "done"

    store = new_store()
    async with running(store=store, role="client") as kernel:
        await kernel.send("test.work", session="s")
    kills = 0
    while kills < 150:
        async with running(step, work, store=store) as kernel:
            await anyio.sleep(lifetime)
            kills += 1
            kernel.link.crash()
            await anyio.sleep_forever()
    async with running(step, work, store=store) as kernel:
        await kernel.idle()
        assert [record.result for record in await kernel.history("s")] == ["done"]


async def test_a_killer_is_found_even_if_no_worker_lives_through_a_calm():
    @handler
    async def work():
        kernel.link.crash()
        await anyio.sleep_forever()

    store, ending = new_store(), None
    while ending is None:
        async with running(work, store=store, lease=100) as kernel:
            with anyio.move_on_after(500):
                ending = await resume(kernel)
    assert "5 workers died" in ending.error


async def test_a_turn_that_stands_aside_says_so_until_it_runs():
    runs = []

    @handler
    async def work():
        runs.append(1)
        if len(runs) <= 3:
            kernel.link.crash()
        await anyio.sleep_forever()

    store = new_store()
    while len(runs) < 3:
        async with running(work, store=store) as kernel:
            await resume(kernel)
    async with running(work, store=store) as kernel:
        await anyio.sleep(25)
        details = await admin.session_details(kernel, "s")
        assert [(wait.kind, wait.about) for wait in details.waits] == [("calm", "workers have died on it 3 times")]
        await anyio.sleep(details.wakes - kernel.clock() + 1)
        assert len(runs) == 4 and not (await admin.session_status(kernel, "s")).waits
        await kernel.cancel("s")
