"""A server that falls silent, with data on its way to it."""

import os
import signal

import anyio
import pytest

from quiesce import Config, Kernel, LedgerError, Turn, handler
from quiesce.drivers import Batch
from quiesce.drivers.nats import connect
from tests.faulty_proxy import Proxy
from tests.kernel.drivers.nats.deployment import Workers, write_config
from tests.nats_servers import config_for
from tests.support import kernel_with, until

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


@pytest.mark.skipif(os.environ.get("QUIESCE_LONG") != "1", reason="it waits out the timeouts: set QUIESCE_LONG=1")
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
