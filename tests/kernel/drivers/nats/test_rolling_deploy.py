"""Three workers go from one version of a plugin to the next, under load."""

import itertools

import anyio

from quiesce import Kernel, Waiting, admin
from tests.kernel.drivers.nats.deployment import Workers, publish, write_config
from tests.nats_servers import bare_client
from tests.support import until

OLD = """
import msgspec
from quiesce import Event, Turn, handler, on, tool

class Account(msgspec.Struct):
    orders: int = 0

@tool
async def ship(order: int) -> str:
    with open("../effects", "a") as effects:
        effects.write(f"{order}\\n")
    return "old"

@on("orders.*", session="{tokens.1}")
async def take_order(turn: Turn, event: Event) -> str:
    account = await turn.state.get(turn.session, Account(), type=Account)
    account.orders += 1
    turn.state.put(turn.session, account)
    turn.state.add("total")
    return await turn.call("ship", {"order": event.data})

@handler(name="refund")
async def refund(turn: Turn) -> list[str]:
    before = await turn.call("ship", {"order": -1})
    await turn.wait("approved")
    return [before, await turn.call("ship", {"order": -2})]
"""
NEW = (
    OLD.replace("orders: int = 0", 'orders: int = 0\n    tier: str = "plain"')
    .replace("ship(order: int)", "ship(order: int, express: bool = False)")
    .replace('return "old"', 'return "new"')
    + """
@on("orders.*")
async def audit(event: Event) -> int:
    return event.data
"""
)


async def test_nothing_is_lost_repeated_or_replayed_from_the_past(tmp_path, on_nats):
    for name, source in (("old", OLD), ("new", NEW)):
        write_config(tmp_path / name, on_nats, "shop.py", group="shop")
        (tmp_path / name / "shop.py").write_text(source)
    prefix, numbers, sent = on_nats["nats"]["namespace"], itertools.count(), []
    async with Kernel(on_nats, role="client") as kernel, bare_client(on_nats) as client:

        async def order():
            number = next(numbers)
            await publish(client, f"{prefix}.orders.s{number % 5}", number, str(number))
            sent.append(number)

        async def caught_up(count):
            return await kernel.get("total", 0) >= count

        async def keep_ordering(stop):
            while not stop.is_set():
                await order()
                await until(lambda: caught_up(len(sent) - 10), 60)

        with Workers(kernel) as workers:
            old = await workers.start(tmp_path / "old", 3)
            assert isinstance(await kernel.run("refund", session="refund"), Waiting)
            for _ in range(20):
                await order()
            await until(lambda: caught_up(20), 60)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_ordering, stop := anyio.Event())
                for process in old:
                    process.terminate()
                    assert await anyio.to_thread.run_sync(process.wait) == 0
                    await workers.start(tmp_path / "new")
                stop.set()
            for _ in range(5):
                await order()
            await kernel.put("approved", True)
            await until(lambda: caught_up(len(sent)), 60)
            (refund,) = await until(lambda: kernel.history("refund"))

            async def audited_all():
                audited = [record.result for record in await kernel.history("shop.audit")]
                return audited if audited[-1:] == sent[-1:] else None

            audited = await until(audited_all, 60)

        assert refund.result == ["old", "new"]
        assert audited[0] >= 20 and audited == sent[audited[0] :]
        assert sorted(map(int, (tmp_path / "effects").read_text().split())) == [-2, -1, *sent]
        for session in range(5):
            history = await kernel.history(f"s{session}")
            assert [record.event.data for record in history] == sent[session::5]
            assert (history[0].result, history[-1].result) == ("old", "new")
            assert await kernel.get(f"s{session}") == {"orders": len(history), "tier": "plain"}
        assert (await kernel.get("total"), await admin.dead_letters(kernel)) == (len(sent), [])
