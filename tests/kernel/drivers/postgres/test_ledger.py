"""What is particular to this driver: groups, lost answers, lanes, the bus and space."""

import asyncio
from contextlib import suppress

import psycopg
import pytest

from quiesce import Config, Event, LedgerError, Turn, admin, handler, on
from quiesce._storage._ledger import Lane
from quiesce.drivers import Batch, Claim, Conflict
from quiesce.drivers.postgres import connect
from quiesce.drivers.postgres._link import Link
from tests.faulty_proxy import Proxy
from tests.postgres_servers import config_for, query
from tests.support import kernel_with, until


def rows(config, sql):
    return query(config["url"], sql.replace("@", config["postgres"]["schema"]))


async def test_commits_that_are_ready_share_a_transaction_and_fail_alone(on_postgres):
    async with connect(Config(on_postgres)) as driver:
        batches = [Batch(expect_keys={f"k{n}": int(n == 3)}, puts={f"k{n}": b"1"}) for n in range(50)]
        outcomes = await asyncio.gather(*map(driver.ledger.commit, batches), return_exceptions=True)
        assert [n for n, each in enumerate(outcomes) if isinstance(each, Conflict)] == [3]
        assert rows(on_postgres, "SELECT count(*), count(DISTINCT xmin::text) FROM @.keys") == [(49, 1)]

        batches = [Batch(appends=[(log, b"1")]) for log in ("a", "no\0name", "b", "\ud800")]
        outcomes = await asyncio.gather(*map(driver.ledger.commit, batches), return_exceptions=True)
        assert [isinstance(each, LedgerError) for each in outcomes] == [False, True, False, True]
        assert await driver.ledger.logs("") == ["a", "b"]


async def test_a_commit_whose_answer_is_lost_lands_once_and_keeps_its_lease(on_postgres, monkeypatch):
    real = Link._run_once
    lost = []

    async def lose_first_answer(link, sql, parameters):
        result = await real(link, sql, parameters)
        if "_write" in sql and parameters not in lost:
            lost.append(parameters)
            raise psycopg.OperationalError("the connection was reset")
        return result

    monkeypatch.setattr(Link, "_run_once", lose_first_answer)
    granted = []
    async with connect(Config(on_postgres)) as driver:
        ledger = driver.ledger
        batch = Batch({"k": 0}, {}, {"k": b"1"}, [("log", b"1")], [], [("s", "h"), ("t", "h")])
        batch.claim = Claim(["s"], 60, granted.append)
        landed, stale = await asyncio.gather(
            ledger.commit(batch), ledger.commit(Batch({"x": 1})), return_exceptions=True
        )
        assert isinstance(stale, Conflict) and [record.position for record in await ledger.read("log")] == [
            landed["log"]
        ]
        granted += await ledger.take(["h"], 5, 60)
        assert [lease.session for lease in granted] == ["s", "t"] and not await ledger.renew(granted, 60)
    assert len(lost) == 3


async def test_a_commit_that_was_given_up_cannot_land_after_a_later_one(on_postgres, monkeypatch):
    sent = []

    async def hold_back(link, sql, parameters):
        sent.append((link, sql, parameters))
        raise LedgerError("no answer")

    async with connect(Config(on_postgres)) as driver:
        with monkeypatch.context() as patch, pytest.raises(LedgerError):
            patch.setattr(Link, "_run_once", hold_back)
            await driver.ledger.commit(Batch(puts={"k": b"old"}))
        await driver.ledger.commit(Batch(puts={"k": b"new"}))
        with pytest.raises(LedgerError, match="given up"):
            await Link._run_once(*next(each for each in sent if "_write" in each[1]))
        assert (await driver.ledger.get("k")).value == b"new"


async def test_a_silent_server_is_an_error_in_time_and_then_work_goes_on(postgres_server):
    async with Proxy(postgres_server) as proxy:
        config = config_for(postgres_server)
        async with connect(Config(config)):
            config["url"] = config["url"].replace(str(postgres_server.port), str(proxy.port))
            config["postgres"]["timeout"] = 1
        async with connect(Config(config)) as driver:
            await driver.ledger.commit(Batch(puts={"k": b"1"}))
            with proxy.black_hole(), pytest.raises(LedgerError, match=r"cannot reach PostgreSQL at 127.*not answered"):
                await driver.ledger.get("k")
            assert (await driver.ledger.get("k")).value == b"1"


async def test_guards_hold_where_transactions_are_serializable_by_default(on_postgres):
    async def increment(ledger):
        for _ in range(20):
            stored = await ledger.get("n")
            with suppress(Conflict):
                await ledger.commit(Batch({"n": stored.version}, puts={"n": b"%d" % (int(stored.value or 0) + 1)}))
                landed.append(1)

    landed = []
    on_postgres["url"] += "?options=-c%20default_transaction_isolation%3Dserializable"
    async with connect(Config(on_postgres)) as one, connect(Config(on_postgres)) as other:
        await asyncio.gather(increment(one.ledger), increment(other.ledger))
        assert int((await one.ledger.get("n")).value) == len(landed)


async def test_workers_take_by_priority_and_then_share_among_scopes(on_postgres):
    lanes = {f"flood{n}": Lane(0, "flood") for n in range(100)} | {"quiet": Lane(0, "quiet"), "urgent": Lane(5)}
    async with connect(Config(on_postgres)) as one, connect(Config(on_postgres)) as other:
        await one.ledger.commit(Batch(wakes=[(session, "h") for session in lanes], lanes=lanes))
        first = await one.ledger.take(["h"], 3, 60)
        assert [lease.session for lease in first] == ["urgent", "flood0", "quiet"]
        assert [lease.session for lease in await other.ledger.take(["h"], 2, 60)] == ["flood1", "flood2"]
        assert [lease.session for lease in await one.ledger.take(["h"], 1, 60)] == ["flood3"]
        await other.ledger.commit(Batch(wakes=[("urgent", "h")]))  # while it is held
        assert [lease.session for lease in await one.ledger.take(["h"], 1, 60)] == ["flood4"]
        await one.ledger.release(first[0])
        assert [lease.session for lease in await one.ledger.take(["h"], 1, 60)] == ["urgent"]


@pytest.mark.parametrize("route", ["direct", "pooler", "pooler and listen_url"])
async def test_a_notice_of_any_size_crosses_and_only_a_direct_connection_listens(postgres_server, pooler, route):
    config = config_for(postgres_server if route == "direct" else pooler)
    if "listen_url" in route:
        config["postgres"]["listen_url"] = postgres_server.url
    heard = []
    large = bytes(range(256)) * 4096
    async with connect(Config(config)) as one, connect(Config(config)) as other, other.bus.subscribe("t", heard.append):
        one.bus.publish("t", large)
        await until(lambda: heard == [large])
        assert other.bus._is_listening == (route != "pooler")


async def test_an_idle_worker_is_told_of_work_even_after_its_connections_were_cut(
    postgres_server, on_postgres, monkeypatch
):
    @on("ping")
    async def pong(event: Event):
        seen.append(event.data)

    for module in ("_storage._runtime", "drivers.postgres._bus"):
        monkeypatch.setattr(f"quiesce.{module}.POLL", 600)
    seen = []
    on_postgres["url"] += f"?application_name={on_postgres['postgres']['schema']}"
    async with kernel_with(pong, config=on_postgres), kernel_with(config=on_postgres, role="client") as client:
        await client.emit("ping", 1)
        await until(lambda: seen == [1])
        rows(config_for(postgres_server) | {"postgres": on_postgres["postgres"]}, _CUT)
        await until(lambda: len(rows(on_postgres, _LISTENING)) == 2)
        await client.emit("ping", 2)
        await until(lambda: seen == [1, 2])


_CUT = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = '@'"
_LISTENING = "SELECT FROM pg_stat_activity WHERE application_name = '@' AND state = 'idle' AND query LIKE 'CALL%_exch%'"


async def test_an_erasure_leaves_no_row_and_no_notice(on_postgres):
    @handler
    async def work(turn: Turn, event: Event):
        turn.output("text", event.data)
        return event.data

    def holding():
        dump = {
            table: rows(on_postgres, f"SELECT * FROM @.{table}") for table in ("keys", "records", "notices", "writers")
        }
        return [table for table, found in dump.items() if "private" in str(found)]

    async with kernel_with(work, config=on_postgres), kernel_with(config=on_postgres, role="client") as client:
        await client.run("test.work", "a private word", scope="eve")
        await until(lambda: holding() == ["records", "notices"])
        await admin.erase(client, "eve")
        assert holding() == []


async def test_the_tables_level_off_under_retention(on_postgres):
    @on("job", session="s{data}", scope="{data}")
    async def work(turn: Turn):
        turn.state.add("done")

    def counts():
        tables = ("keys", "records", "wakes", "lanes", "leases", "writers")
        return rows(on_postgres, f"SELECT {', '.join(f'(SELECT count(*) FROM @.{table})' for table in tables)}")[0]

    async with kernel_with(work, config=on_postgres, worker={"retention": 0.1}) as kernel:
        for round in range(2):
            await asyncio.gather(*(kernel.emit("job", n % 5, id=f"{round}-{n}") for n in range(100)))
            await kernel.idle()
            turns = 100 * (round + 1)  # which stay until their sessions expire
            await until(lambda turns=turns: counts()[1:] == (turns, 0, 0, 0, 1) and counts()[0] < 10)
