"""Listing workers, changing their plugins, and moving data between ledgers."""

import json

import anyio
import pytest

from quiesce import (
    Config,
    Event,
    InvalidInput,
    Kernel,
    LedgerError,
    Permanent,
    QuiesceError,
    Turn,
    Waiting,
    admin,
    handler,
    on,
    tool,
)
from quiesce.drivers import Batch
from quiesce.drivers.memory import MemoryLedger
from tests.kernel.drivers.nats.deployment import Workers, write_config
from tests.nats_servers import bare_client, config_for
from tests.support import kernel_with, quiesce, until

GREETER = "from quiesce import tool\n@tool\ndef greet() -> str:\n    return {!r}\n"


async def test_the_commands_show_and_change_running_workers(tmp_path, on_nats):
    write_config(tmp_path / "worker", on_nats, "greeter.py")
    write_config(tmp_path, on_nats)
    source = tmp_path / "worker" / "greeter.py"
    source.write_text(GREETER.format("one"))

    def run(*args, status=0):
        return quiesce(*args, cwd=tmp_path, status=status)

    async with Kernel(on_nats, role="inspector") as kernel:
        with Workers(kernel) as workers:
            (process,) = await workers.start(source.parent)
            await until(lambda: "greet" in kernel.mounts.tools)
            (worker,) = json.loads(run("workers", "--json").stdout)
            assert worker["pid"] == process.pid
            (mount,) = [row for row in json.loads(run("mounts", "--json").stdout) if row["name"] == "greet"]
            assert mount["workers"] == [worker["name"]]
            source.write_text(GREETER.format("two"))
            assert run("plugins", "reload", "greeter").stdout == f"{worker['name']}: reloaded greeter\n"
            source.write_text("1 / 0")
            assert "previous version stays active" in run("plugins", "reload", "greeter", status=1).stderr
            assert run("call", "greet").stdout == "two\n"
            assert "stop the workers first" in run("export", "all.jsonl", status=2).stderr


@pytest.mark.parametrize("url", ["nats", "sqlite"])
async def test_a_worker_loads_only_what_is_installed_or_in_its_config(tmp_path, on_nats, url):
    config = on_nats if url == "nats" else {**on_nats, "url": f"sqlite:///{tmp_path}/state.db"}
    write_config(tmp_path, config)
    (tmp_path / "greeter.py").write_text(GREETER.format("hello"))
    async with Kernel(config, role="client") as operator:
        with pytest.raises(InvalidInput, match="no worker is running"):
            await admin.tell_workers(operator, "load", "greeter")
        async with Kernel(Config.load(tmp_path / "quiesce.toml")) as worker, Kernel(config) as other:
            only = {"workers": [worker.worker_id]}
            for name in ("greeter", str(tmp_path / "greeter.py"), "json"):
                assert (
                    "is installed or in the config"
                    in (await admin.tell_workers(operator, "load", name, **only))[worker.worker_id]
                )
            write_config(tmp_path, config, "greeter.py")
            outcomes = await admin.tell_workers(operator, "load", "greeter")
            assert (outcomes[worker.worker_id], bool(outcomes[other.worker_id])) == (None, True)
            assert "greet" in worker.mounts.tools
            assert await admin.tell_workers(operator, "unload", "greeter", **only) == {worker.worker_id: None}
            assert "greeter" not in [plugin.name for plugin in worker.plugins]


async def test_everything_survives_a_move_from_sqlite_to_nats_and_back(tmp_path, nats_server, on_nats):
    effects = []

    @tool
    async def act(step: str) -> None:
        effects.append(step)

    @on("count", session="counter")
    async def count(turn: Turn, event: Event):
        turn.state.add("total", event.data)
        turn.emit("counted", event.data)

    @handler
    async def two_waits(turn: Turn):
        for step in ("first", "second"):
            await turn.call("act", {"step": step})
            await turn.wait(step)
        return "done"

    @handler
    async def fail():
        raise Permanent("no")

    async def move(source, target):
        async with Kernel(source, role="client") as old, Kernel(target, role="client") as new:
            assert await admin.export(old, tmp_path / "all.jsonl") == await admin.restore(new, tmp_path / "all.jsonl")

    first, last = ({"url": f"sqlite:///{tmp_path}/{name}.db"} for name in ("first", "last"))
    members = act, count, two_waits, fail
    async with kernel_with(*members, config=first) as kernel:
        await kernel.emit("count", 1, id="seen")
        await kernel.run("test.fail", session="waiter")
        assert isinstance(await kernel.run("test.two_waits", session="waiter"), Waiting)
        await kernel.send("test.fail", session="waiter")
        await kernel.idle()
    async with Kernel(first, role="client") as kernel:
        await kernel.emit("count", 10)
        await kernel.put("large", "x" * 2_000_000)

    await move(first, on_nats)
    async with bare_client(on_nats) as client:
        outside = await client.subscribe(f"{on_nats['nats']['namespace']}.counted")
        await client.flush()
        async with kernel_with(*members, config=on_nats) as kernel:
            await kernel.emit("count", 1, id="seen")
            await kernel.put("first", True)
            await kernel.idle()
        assert (await outside.next_msg(20)).data == b"10"  # and not the past

    await move(on_nats, last)
    async with kernel_with(*members, config=last) as kernel:
        await kernel.put("second", True)
        await kernel.idle()
        assert (await kernel.get("total"), effects, len(await kernel.get("large"))) == (
            11,
            ["first", "second"],
            2_000_000,
        )
        history = [(record.number, record.status) for record in await kernel.history("waiter")]
        assert history == [(1, "failed"), (2, "committed"), (3, "failed")]
        assert len(await admin.dead_letters(kernel)) == 2


async def test_the_commands_back_up_and_restore_and_refuse_what_would_lose_data(tmp_path, nats_server, on_nats):
    async with Kernel(on_nats, role="client") as kernel:
        await kernel.put("k", "v")
    write_config(tmp_path, on_nats)
    quiesce("export", "all.jsonl", cwd=tmp_path)
    assert "not empty" in quiesce("import", "all.jsonl", cwd=tmp_path, status=2).stderr
    write_config(tmp_path, empty := config_for(nats_server))
    whole = (tmp_path / "all.jsonl").read_bytes()
    async with Kernel(empty, role="client") as kernel:
        for damaged in (b"", whole.rsplit(b"\n", 2)[0] + b"\n", whole.replace(b"state/k", b"state/j"), b"\xff{"):
            (tmp_path / "damaged").write_bytes(damaged)
            with pytest.raises(InvalidInput, match="damaged"):
                await admin.restore(kernel, tmp_path / "damaged")
        quiesce("import", "all.jsonl", cwd=tmp_path)
        assert await kernel.scan() == {"k": "v"}


async def test_an_export_during_writes_keeps_the_previous_file(tmp_path, monkeypatch):
    logs = MemoryLedger.logs

    async def write_meanwhile(self, prefix):
        await self.commit(Batch(appends=[("ids", b"1")]))
        return await logs(self, prefix)

    async with kernel_with(role="client") as kernel:
        await admin.export(kernel, tmp_path / "all.jsonl")
        previous = (tmp_path / "all.jsonl").read_text()
        monkeypatch.setattr(MemoryLedger, "logs", write_meanwhile)
        with pytest.raises(QuiesceError, match="changed during the export"):
            await admin.export(kernel, tmp_path / "all.jsonl")
    assert [file.read_text() for file in tmp_path.iterdir()] == [previous]


async def test_no_worker_starts_on_half_an_import(tmp_path, on_nats):
    async with kernel_with(role="client") as kernel:
        for number in range(2000):
            await kernel.put(f"k{number}", 1)
        await admin.export(kernel, tmp_path / "all.jsonl")
    async with Kernel(on_nats, role="client") as kernel, anyio.create_task_group() as tasks:
        tasks.start_soon(admin.restore, kernel, tmp_path / "all.jsonl")
        while not await kernel.get("k0"):
            pass
        tasks.cancel_scope.cancel()
    with pytest.raises(LedgerError, match="has not finished"):
        async with Kernel(on_nats):
            pass
