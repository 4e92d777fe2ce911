"""A server that falls silent or is cut off, with data on its way to it."""

import os
import signal
import time
from contextlib import AsyncExitStack, ExitStack
from itertools import permutations
from types import SimpleNamespace

import anyio
import pytest

from quiesce import Config, Kernel, LedgerError, Turn, handler, hookimpl
from quiesce.drivers import Batch
from quiesce.drivers.nats import connect
from tests.faulty_proxy import Proxy
from tests.kernel.drivers.nats.deployment import Workers, write_config
from tests.nats_servers import bare_client, cluster, config_for, free_port, frozen
from tests.support import kernel_with, until

long = pytest.mark.skipif(os.environ.get("QUIESCE_LONG") != "1", reason="it waits out timeouts: set QUIESCE_LONG=1")
LARGE = 6 << 20  # more than the sockets hold


@pytest.mark.parametrize(("turns", "size"), [(1, LARGE), (64, LARGE // 64)])
async def test_a_worker_with_unsent_data_fails_over_and_names_the_server(nats_server, caplog, turns, size):
    started, go_on = set(), anyio.Event()

    @handler
    async def write(turn: Turn):
        started.add(turn.session)
        await go_on.wait()
        turn.log("text", "x" * size)

    async with Proxy(nats_server) as one, Proxy(nats_server) as other:
        config = config_for(one, other, timeout=3)
        async with kernel_with(write, config=config, worker={"lease": 60}) as kernel:
            for number in range(turns):
                await kernel.send("test.write", session=f"s{number}")
            await until(lambda: len(started) == turns)
            used = one if one.clients else other
            with used.black_hole():
                go_on.set()
                async with Kernel(
                    {**config, "url": nats_server.url, "nats": {**config["nats"], "timeout": 20}}, role="client"
                ) as observer:
                    for session in started:
                        assert len(await until(lambda session=session: observer.history(session), 60)) == 1
    assert f"127.0.0.1:{used.port} has been silent" in caplog.text


async def test_a_commit_into_a_black_hole_ends_by_its_timeout_or_by_a_cancel(nats_server):
    batch = Batch(appends=[("log", b"x" * 2 * LARGE)])
    async with Proxy(nats_server) as proxy, connect(Config(config_for(proxy, timeout=2))) as driver:
        with proxy.black_hole(), anyio.fail_after(30):
            with anyio.move_on_after(0.2) as scope:
                await driver.ledger.commit(batch)
            assert scope.cancelled_caught
            with pytest.raises(LedgerError, match=str(proxy.port)):
                await driver.ledger.commit(batch)


@long
@pytest.mark.parametrize("role", ["leader", "follower"])
@pytest.mark.parametrize("fault", ["frozen", "cut off from its peers"])
async def test_the_only_worker_leaves_a_server_that_is_lost_to_the_cluster(tmp_path, fault, role):
    started, committed, go_on = set(), set(), anyio.Event()

    @handler
    async def write(turn: Turn):
        started.add(turn.session)
        await go_on.wait()
        turn.state.put(turn.session, "x" * 50_000)

    @hookimpl
    def after_edge(session):
        committed.add(session)

    async with AsyncExitStack() as stack:
        ports = {f"n{number}": free_port() for number in range(3)}
        links = {
            pair: await stack.enter_async_context(Proxy(SimpleNamespace(port=ports[pair[1]])))
            for pair in permutations(ports, 2)
        }
        servers = stack.enter_context(cluster(tmp_path, ports=ports, route=lambda *ends: links[ends[:2]].port))
        config = config_for(*servers.values(), namespace="default", replicas=3, timeout=15)
        async with (
            connect(Config({**config, "nats": {**config["nats"], "timeout": 60}})),
            bare_client(config) as client,
        ):
            leader = (await client.jetstream(timeout=30).stream_info("QUIESCE_default")).cluster.leader
        victim = leader if role == "leader" else next(name for name in servers if name != leader)

        # The worker can reach only the victim at first.
        doors = {name: await stack.enter_async_context(Proxy(server)) for name, server in servers.items()}
        with ExitStack() as shut:
            for name in servers.keys() - {victim}:
                shut.enter_context(doors[name].black_hole())
            worker = kernel_with(write, after_edge, config={**config, "url": config_for(*doors.values())["url"]})
            kernel = await stack.enter_async_context(worker)
        for number in range(64):
            await kernel.send("test.write", session=f"s{number}")
        await until(lambda: len(started) == 64)

        with ExitStack() as faults:
            if fault == "frozen":
                faults.enter_context(frozen(servers[victim].process))
            else:
                for pair in (pair for pair in links if victim in pair):
                    faults.enter_context(links[pair].black_hole())
            struck = time.monotonic()
            go_on.set()
            await until(lambda: committed, 60)
            print(f"\n{role}, {fault}: the first commit took {time.monotonic() - struck:.1f} s", end="")
            await until(lambda: kernel.get("s63"), 60)
            await kernel.idle()
            print(f", and all {time.monotonic() - struck:.1f} s")
            assert [len(await kernel.history(session)) for session in started] == [1] * 64


WRITER = f"""
import anyio
from pathlib import Path
from quiesce import Turn, handler, tool

@tool
async def act() -> str:
    Path("started").touch()
    while not Path("go").exists():
        await anyio.sleep(0.01)
    return "x" * {LARGE}

@handler(name="write")
async def write(turn: Turn):
    await turn.call("act")
"""


@long
async def test_sigterm_ends_a_worker_whose_commit_is_in_a_black_hole(nats_server, tmp_path):
    async with Proxy(nats_server) as proxy:
        config = config_for(proxy, timeout=2)
        write_config(tmp_path, config, "writer.py", drain=0.1)
        (tmp_path / "writer.py").write_text(WRITER)
        async with Kernel({"url": nats_server.url, "nats": {**config["nats"], "timeout": 20}}, role="client") as kernel:
            with Workers(kernel) as workers:
                (worker,) = await workers.start(tmp_path)
                await kernel.send("write")
                await until((tmp_path / "started").exists)
                with proxy.black_hole():
                    (tmp_path / "go").touch()
                    await until(lambda: "silent" in (tmp_path / "workers.log").read_text())
                    worker.send_signal(signal.SIGTERM)
                    await until(lambda: worker.poll() is not None, 60)
    assert worker.returncode == 0 and "Traceback" not in (tmp_path / "workers.log").read_text()
