"""Three workers and three servers, as real processes, under kills and stalls. QUIESCE_LONG=1 makes the run long."""

import itertools
import json
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from random import Random

import anyio
import nats.errors
import pytest

from quiesce import Kernel, LedgerError
from tests.kernel.drivers.nats.deployment import Workers, publish, write_config
from tests.nats_servers import bare_client, cluster, config_for
from tests.support import until

LONG = os.environ.get("QUIESCE_LONG") == "1"
EVENTS, SESSIONS, FAULTS = (10_000, 200, 12) if LONG else (300, 20, 3)
WORKER = {} if LONG else {"lease": 2}
STALL = 8 if LONG else 3

SHOP = """
import anyio
from quiesce import Event, OutcomeUnknown, Turn, on, tool

@tool
async def ship(order: int) -> None:
    with open("effects", "a") as effects:
        effects.write(f"{order}\\n")
    await anyio.sleep(0.02)

@on("orders.*", session="{tokens.1}")
async def take_order(turn: Turn, event: Event) -> bool:
    own = await turn.state.get(turn.session, 0)
    turn.state.put(turn.session, own + 1)
    turn.state.add(f"shared-{event.data % 4}")
    turn.emit("taken", event.data)
    try:
        await turn.call("ship", {"order": event.data})
    except OutcomeUnknown:
        return False
    return True
"""


async def count_done(kernel):
    with suppress(LedgerError):
        return sum([await kernel.get(f"shared-{number}", 0) for number in range(4)])
    return 0


async def leader_of(client, stream):
    with suppress(nats.errors.Error, TimeoutError):
        return (await client.jetstream(timeout=2).stream_info(stream)).cluster.leader


async def test_nothing_is_lost_repeated_or_reordered_under_kills_and_stalls(tmp_path):
    with cluster(tmp_path, "sync_interval: always" if LONG else "") as servers:
        config, random = config_for(*servers.values(), namespace="default", replicas=3, timeout=15), Random(0)
        write_config(tmp_path, config, "shop.py", **WORKER)
        (tmp_path / "shop.py").write_text(SHOP)
        patient = {**config, "nats": {**config["nats"], "timeout": 30}}
        async with Kernel(patient, role="client") as kernel, bare_client(config) as client:
            await client.jetstream(timeout=30).add_stream(name="TAKEN", subjects=["taken"], num_replicas=3)
            with Workers(kernel) as workers:
                running, began = await workers.start(tmp_path, 3), time.monotonic()

                async def order(numbers):
                    for number in numbers:
                        await publish(client, f"orders.s{number % SESSIONS}", number, f"order-{number}")

                async def reach(count):
                    with anyio.fail_after(600 if LONG else 120):
                        while await count_done(kernel) < count:
                            await anyio.sleep(0.05)

                async def kill_worker():
                    running.pop(random.randrange(3)).kill()
                    running.append(workers.spawn(tmp_path))

                async def stall_worker():
                    running[0].send_signal(signal.SIGSTOP)
                    await anyio.sleep(STALL)  # the length of the fault, which outlasts a lease
                    running[0].send_signal(signal.SIGCONT)

                async def kill_leader():
                    leader = servers[await until(lambda: leader_of(client, "QUIESCE_default"), 120)]
                    leader.kill()
                    await until(lambda: leader_of(client, "QUIESCE_default"), 120)
                    await anyio.to_thread.run_sync(leader.start)

                # Each fault strikes a third of the way through its own share of the orders, with turns in flight.
                share, faults = EVENTS // FAULTS, itertools.cycle([kill_worker, stall_worker, kill_leader])
                for first in range(0, share * FAULTS, share):
                    async with anyio.create_task_group() as tasks:
                        tasks.start_soon(order, range(first, first + share))
                        await reach(first + share // 3)
                        await next(faults)()
                await order(range(share * FAULTS, EVENTS))
                await reach(EVENTS)
                elapsed = time.monotonic() - began

                async def all_published():
                    with suppress(nats.errors.Error, TimeoutError):
                        return (await client.jetstream().stream_info("TAKEN")).state.messages >= EVENTS

                await until(all_published, 120)

            records = []
            for session in range(SESSIONS):
                history = await kernel.history(f"s{session}")
                assert [record.event.data for record in history] == list(range(session, EVENTS, SESSIONS))
                assert await kernel.get(f"s{session}") == len(history)
                records += history
            assert {record.status for record in records} == {"committed"}
            assert [await kernel.get(f"shared-{number}") for number in range(4)] == [EVENTS // 4] * 4
            effects = Counter(map(int, (tmp_path / "effects").read_text().split()))
            assert max(effects.values()) == 1
            assert {record.event.data for record in records if record.result} <= effects.keys()
            taken = await client.jetstream(timeout=30).subscribe("taken", ordered_consumer=True)
            heard = set()
            while len(heard) < EVENTS:
                heard.add(json.loads((await taken.next_msg(30)).data))
            assert heard == set(range(EVENTS))
            unknown = sum(not record.result for record in records)
            print(f"\n{EVENTS} events, {FAULTS} faults, {elapsed:.0f} s; {unknown} effects ended as outcome unknown")


SLOW = """
import os, anyio
from pathlib import Path
from quiesce import Turn, handler, tool

@tool
async def act() -> int:
    return os.getpid()

@handler(name="slow")
async def slow(turn: Turn) -> list[int]:
    first = await turn.call("act")
    if first == os.getpid():
        Path(f"running-{first}").touch()
        await anyio.sleep_forever()
    return [first, os.getpid()]
"""


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP] if LONG else [signal.SIGSTOP], ids=lambda s: s.name)
async def test_with_default_settings_another_worker_resumes_the_turn_from_its_journal(tmp_path, on_nats, fault):
    write_config(tmp_path, on_nats, "slow.py")
    (tmp_path / "slow.py").write_text(SLOW)
    async with Kernel(on_nats, role="client") as kernel:
        with Workers(kernel) as workers:
            pids = {process.pid for process in await workers.start(tmp_path, 2)}
            async with kernel.stream("slow") as stream:
                (marker,) = await until(lambda: list(tmp_path.glob("running-*")))
                (victim,) = [pid for pid in pids if marker.name == f"running-{pid}"]
                os.kill(victim, fault)
                struck = time.monotonic()
                assert (await stream.ending()).result == [victim, *pids - {victim}]
                print(f"\ntakeover after {fault.name}: {time.monotonic() - struck:.1f} s")
