"""The machine's clock is set while work is queued or running."""

import sqlite3
import time
from contextlib import closing

import anyio
import pytest

from quiesce import Config
from quiesce.drivers import Batch, Wake
from quiesce.drivers.sqlite import connect
from tests.support import until

HOUR = 3600


@pytest.fixture
def set_clock(monkeypatch):
    real, steps = time.time, []
    monkeypatch.setattr(time, "time", lambda: real() + sum(steps))
    return steps.append


@pytest.fixture
def open_driver(tmp_path, set_clock):
    return lambda: connect(Config({"url": f"sqlite:///{tmp_path}/state.db"}), clock=time.time)


async def taken(driver, ttl=60):
    return [lease.session for lease in await driver.ledger.take(["h"], 10, ttl)]


@pytest.mark.parametrize(("step", "by_release_one"), [(-HOUR, False), (-20, False), (HOUR, False), (-HOUR, True)])
async def test_a_backlog_is_taken_in_order_after_a_step(open_driver, set_clock, tmp_path, caplog, step, by_release_one):
    async with open_driver() as driver:
        for session in "ba":
            await driver.ledger.commit(Batch(wakes=[(session, "h")]))
    if by_release_one:  # which made no note of the time
        with closing(sqlite3.connect(tmp_path / "state.db", isolation_level=None)) as db:
            db.execute("DELETE FROM leases")
    set_clock(step)
    async with open_driver() as driver:
        assert await taken(driver) == ["b", "a"]
    assert ("the clock has been set back" in caplog.text) == (step < 0)


async def test_a_step_back_keeps_what_is_left_of_each_lease_and_delay(open_driver, set_clock):
    async with open_driver() as driver:
        await driver.ledger.commit(Batch(wakes=[("held", "h")]))
        await driver.ledger.claim("held", 10)
        await driver.ledger.release(await driver.ledger.claim("later", 10), Wake("h", 30))
    set_clock(-HOUR)
    for passing, due in ((0, []), (11, ["held"]), (20, ["later"])):
        set_clock(passing)
        async with open_driver() as driver:
            assert await taken(driver) == due


async def test_a_step_forward_ends_only_the_leases_that_are_not_renewed(open_driver, set_clock):
    async with open_driver() as holder, open_driver() as rival:
        await holder.ledger.commit(Batch(wakes=[("alive", "h"), ("dead", "h")]))
        alive, _ = await holder.ledger.take(["h"], 2, 60)
        set_clock(HOUR)
        assert await taken(rival) == [] and await rival.ledger.claim("alive", 60) is None
        assert await holder.ledger.renew([alive], 60) == []
        assert await until(lambda: taken(rival, ttl=0.05)) == ["dead"]


async def test_notices_still_pass_and_are_cleared_after_a_step_back(open_driver, set_clock, tmp_path):
    heard = []

    def hears(payload):
        one.bus.publish("topic", payload)
        return payload in heard

    async with open_driver() as one, open_driver() as other, other.bus.subscribe("topic", heard.append):
        await until(lambda: hears(b"before"))
        await anyio.sleep(0.1)  # for the last of them to be written
        set_clock(-HOUR)
        await until(lambda: hears(b"after"))
        with closing(sqlite3.connect(tmp_path / "state.db-bus")) as db:
            await until(lambda: (b"before",) not in db.execute("SELECT payload FROM notices").fetchall(), 5)
