"""Moves, erasures and deletions, where the driver matters."""

from random import Random

import anyio
import pytest

from quiesce import Event, Kernel, Turn, admin, handler, hookimpl
from quiesce.contracts.control import Children
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.postgres_servers import on_postgres, postgres_server  # noqa: F401
from tests.support import kernel_with, stored_bytes, until


@pytest.fixture
def on_sqlite(tmp_path):
    return {"url": f"sqlite:///{tmp_path}/state.db"}


@pytest.mark.parametrize("target", ["on_sqlite", "on_nats", "on_postgres"])
async def test_a_move_changes_the_order_of_no_turn(tmp_path, request, target):
    ran = []

    @handler
    async def work(event: Event):
        ran.append(event.data)

    async def order_on(config):
        ran.clear()
        async with kernel_with(work, config=config, worker={"concurrency": 1}) as kernel:
            await kernel.idle()
        return [*ran]

    random = Random(0)
    source = {"url": f"sqlite:///{tmp_path}/source.db"}
    async with kernel_with(config=source, role="client") as client:
        for n in range(16):
            await client.send("test.work", n, session=f"s{random.random()}", priority=5 * (n == 15) - (n == 2))
        await admin.export(client, tmp_path / "export")
    config = request.getfixturevalue(target)
    async with kernel_with(config=config, role="client") as client:
        await admin.restore(client, tmp_path / "export")
    moved = await order_on(config)
    assert moved == await order_on(source) and moved[0] == 15


async def test_a_waiting_turn_moves_through_all_three_drivers(tmp_path, on_sqlite, on_nats, on_postgres):  # noqa: F811
    @handler
    async def work(turn: Turn):
        return [await turn.wait(f"key{number}") for number in range(5)]

    back_on_postgres = on_postgres | {"postgres": {"schema": on_postgres["postgres"]["schema"] + "_again"}}
    last = {"url": f"sqlite:///{tmp_path}/last.db"}
    for number, config in enumerate([on_sqlite, on_postgres, on_nats, back_on_postgres, last]):
        async with kernel_with(config=config, role="client") as client:
            if number:
                await admin.restore(client, tmp_path / "export")
            else:
                await client.send("test.work", session="s")
            async with kernel_with(work, config=config) as kernel:
                await kernel.put(f"key{number}", number)
                await kernel.idle()
            await admin.export(client, tmp_path / "export")
            results = [record.result for record in await client.history("s")]
    assert results == [[0, 1, 2, 3, 4]]


async def test_an_erasure_beside_running_workers_leaves_no_byte_in_any_file(tmp_path, on_sqlite):
    @handler
    async def work(turn: Turn, event: Event):
        turn.output("text", event.data)
        return event.data

    async with kernel_with(work, config=on_sqlite), kernel_with(config=on_sqlite, role="client") as client:
        await anyio.sleep(0.15)  # until each has seen the other
        await client.run("test.work", "a private word", scope="eve")
        await until(lambda: b"a private word" in (tmp_path / "state.db-bus-wal").read_bytes())
        await admin.erase(client, "eve")
        assert b"a private word" not in stored_bytes(tmp_path / "state.db")


@pytest.mark.parametrize("ledger", ["on_sqlite", "on_nats", "on_postgres"])
async def test_a_client_deletes_a_session_in_the_middle_of_a_map(request, ledger):
    began = []

    @handler
    async def item(turn: Turn, event: Event):
        began.append(event.data)
        if event.data > 1:
            await turn.wait("never")

    @handler
    async def work(turn: Turn, children: Children):
        await children.map(turn, "test.item", [*range(9)], limit=2)

    config = request.getfixturevalue(ledger)
    async with kernel_with(work, item, config=config) as kernel, kernel_with(config=config, role="client") as client:
        await client.send("test.work", session="s")
        await until(lambda: 3 in began)
        await admin.delete_session(client, "s")
        await kernel.idle()
        assert (await kernel.sessions(), await kernel.scan(), max(began)) == ([], {}, 3)


@pytest.mark.parametrize("ledger", ["on_sqlite", "on_nats", "on_postgres"])
async def test_a_message_that_comes_while_plugins_clean_up_an_expired_session_runs_afterwards(request, ledger):
    steps = []

    @handler
    async def work(turn: Turn):
        steps.append(f"turn {turn.number}")

    @hookimpl
    async def delete_session(kernel: Kernel):
        await kernel.send("test.work", session="s")
        await anyio.sleep(0.1)
        steps.append("cleaned")

    async with kernel_with(work, delete_session, config=request.getfixturevalue(ledger)) as kernel:
        await kernel.run("test.work", session="s")
        await kernel.idle()
        assert await admin.expire_session(kernel, await admin.session_status(kernel, "s"))
        await until(lambda: len(steps) == 3)
    assert steps == ["turn 1", "cleaned", "turn 1"]
