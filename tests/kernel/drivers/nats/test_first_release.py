"""A worker of the first release and one of today share a stream, as they do in a rolling deploy."""

import asyncio
import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from quiesce import Kernel, admin
from tests.support import ROOT, until

RELEASE = "65e2c91"
PLUGIN = """
import asyncio, os
from quiesce import Turn, on, tool

@tool
async def ship(order: int) -> None:
    with open("effects", "a") as effects:
        effects.write(f"{order}\\n")

@on("orders.*", session="{tokens.1}", scope="{tokens.1}")
async def take_order(turn: Turn) -> int:
    await turn.call("ship", {"order": turn.event.data})
    turn.state.put(turn.session, await turn.state.get(turn.session, 0) + 1)
    turn.state.add("total")
    return os.getpid()
"""
WORKER = """
import asyncio, quiesce
assert not hasattr(quiesce.Kernel, "follow")
async def main():
    async with quiesce.Kernel(%r):
        await asyncio.Event().wait()
asyncio.run(main())
"""


async def test_nothing_is_lost_repeated_or_reordered(tmp_path, on_nats, monkeypatch):
    archive = subprocess.run(["git", "archive", RELEASE, "kernel"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE}, which this clone lacks")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    (tmp_path / "shop.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    bundled = [point.name for point in entry_points(group="quiesce")]
    config = {**on_nats, "plugins": [str(tmp_path / "shop.py")], "disabled": bundled, "worker": {"concurrency": 2}}
    sessions, sent = [f"s{number}" for number in range(8)], []

    async def order(kernel, count):
        for _ in range(count):
            await kernel.emit(f"orders.s{len(sent) % 8}", len(sent))
            sent.append(len(sent))

        async def caught_up():
            return await kernel.get("total") == len(sent)

        await until(caught_up, 60)
        histories = await asyncio.gather(*map(kernel.history, sessions))
        assert [[turn.event.data for turn in turns] for turns in histories] == [sent[at::8] for at in range(8)]
        return {turn.result for turns in histories for turn in turns if turn.event.data >= len(sent) - count}

    old = subprocess.Popen(
        [sys.executable, "-c", WORKER % config], env={**os.environ, "PYTHONPATH": str(tmp_path / "kernel")}
    )
    try:
        async with Kernel(on_nats, role="client") as client:
            await until(lambda: admin.workers(client), 60)
            assert await order(client, 8) == {old.pid}
            async with Kernel(config):
                assert await order(client, 64) == {old.pid, os.getpid()}
            assert await order(client, 8) == {old.pid}  # a roll back
            assert [*(await client.scan()).values()] == [10] * 8 + [80]
    finally:
        old.kill()
        old.wait()
    assert sorted(map(int, (tmp_path / "effects").read_text().split())) == sent
