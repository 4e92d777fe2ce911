"""From the last release of format 1, which is run from git's history, to today's code."""

import asyncio
import json
import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from quiesce import Kernel, LedgerError, admin
from quiesce._values._records import FORMAT
from quiesce.drivers import Batch
from tests.kernel.rig import new_store
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.support import ROOT, until

RELEASE = "5b1f8b0"
PLUGIN = """
from quiesce import Turn, handler, tool

@tool
async def charge() -> str:
    with open("effects", "a") as effects:
        effects.write("charged\\n")
    return "receipt"

@handler
async def order(turn: Turn) -> list[str]:
    return [await turn.call("charge"), await turn.wait("signature")]
"""
EARLIER = """
import asyncio, json, sys, quiesce, quiesce.admin
assert quiesce._values._records.FORMAT == 1
async def main(config, export=None):
    async with quiesce.Kernel(json.loads(config), role="client" if export else "worker") as kernel:
        print("open")
        await (quiesce.admin.restore(kernel, export) if export else asyncio.Event().wait())
asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(params=["SQLite", "NATS"])
def config(request, tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    where = request.getfixturevalue("on_nats") if request.param == "NATS" else {"url": "sqlite:///state.db"}
    bundled = [point.name for point in entry_points(group="quiesce")]
    return {**where, "plugins": ["./shop.py"], "disabled": bundled, "worker": {"lease": 1}}


@pytest.fixture
def start_earlier(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "kernel"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE}, which this clone lacks")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    started = []

    def start(config, *export):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path / "kernel")}
        command = [sys.executable, "-u", "-c", EARLIER, json.dumps(config), *export]
        started.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        started[-1].stdout.readline()  # it has opened the ledger, or has failed to
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def complaint(process):
    return process.communicate(timeout=30)[1].decode()


async def test_a_waiting_turn_crosses_the_upgrade_and_the_earlier_release_is_shut_out(config, start_earlier, tmp_path):
    earlier = start_earlier(config)
    async with Kernel(config, role="client") as client:
        await client.run("shop.order", session="s")
        with pytest.raises(LedgerError, match=f"Stop them first: .* pid {earlier.pid}"):
            async with Kernel(config):
                pass

    earlier.kill()  # its heartbeat is still in the ledger
    async with Kernel(config) as kernel:
        await kernel.put("signature", "Ann")
        [turn] = await until(lambda: kernel.history("s"))
    assert turn.result == ["receipt", "Ann"] and (tmp_path / "effects").read_text() == "charged\n"
    assert f"the ledger holds format {FORMAT}" in complaint(start_earlier(config))

    async with Kernel(config, role="client") as client:
        await admin.export(client, "after.jsonl")
    refused = start_earlier({**config, "url": "sqlite:///other.db"}, "after.jsonl")
    assert f"holds format {FORMAT}, which is too new" in complaint(refused)


async def test_a_backup_from_before_the_upgrade_serves_to_go_back(start_earlier, tmp_path):
    async with Kernel(driver=await earlier_store(), role="client") as client:
        await client.put("kept", 1)
        await admin.export(client, tmp_path / "before.jsonl")
    back = {"url": f"sqlite:///{tmp_path}/back.db"}
    assert complaint(start_earlier(back, tmp_path / "before.jsonl")) == ""
    async with Kernel(back, role="client") as client:
        assert await client.get("kept") == 1


async def earlier_store():
    store = new_store()
    await store.ledger.commit(Batch(puts={"format": b"1"}))
    return store


@pytest.mark.parametrize(("role", "left"), [("client", 1), ("inspector", 1), ("caller", FORMAT), ("worker", FORMAT)])
async def test_only_a_kernel_that_runs_turns_upgrades(role, left):
    store = await earlier_store()
    async with Kernel(driver=store, role=role):
        assert int((await store.ledger.get("format")).value) == left


async def test_workers_that_start_together_do_not_take_each_other_for_earlier_ones():
    store = await earlier_store()
    all_started = asyncio.Barrier(3)

    async def work():
        async with Kernel(driver=store):
            await all_started.wait()

    await asyncio.gather(work(), work(), work())
    assert int((await store.ledger.get("format")).value) == FORMAT


async def test_an_import_upgrades_an_empty_ledger_that_an_earlier_release_made(tmp_path):
    async with Kernel(driver=new_store(), role="client") as client:
        await admin.export(client, tmp_path / "all.jsonl")
    store = await earlier_store()
    async with Kernel(driver=store, role="client") as client:
        await admin.restore(client, tmp_path / "all.jsonl")
    assert int((await store.ledger.get("format")).value) == FORMAT
