"""With nothing set, a ledger's files keep every commit, and only their owner reads them."""

import os
import sqlite3
import stat
from contextlib import closing

import anyio
import pytest

from quiesce import Config, Kernel, LedgerError
from quiesce.drivers import Batch
from quiesce.drivers.sqlite import _database, _files, _log, connect


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def test_no_checkpoint_runs_while_another_process_could_write(tmp_path, monkeypatch):
    """That overlap is all that the WAL-reset bug needs."""
    file = tmp_path / ".quiesce/state.db"
    could_write = []
    connections = []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            with closing(real_connect(file, timeout=0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                    could_write.append(True)
                except sqlite3.OperationalError:
                    could_write.append(False)

    class Watched(sqlite3.Connection):
        def close(self):
            connections.append(self.execute("PRAGMA wal_autocheckpoint").fetchone()[0])
            super().close()

    def watched(path, **options):
        db = real_connect(path, factory=Watched if path == file else sqlite3.Connection, **options)
        db.set_trace_callback(try_to_write)
        return db

    real_connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", watched)
    async with connect(Config()) as driver:
        for _ in range(40):
            await driver.ledger.commit(Batch(puts={"k": os.urandom(500_000)}))
            assert file.with_name("state.db-wal").stat().st_size < 2 * _log.LONG
        while_writing = len(could_write)
        await driver.ledger.scrub()
        await driver.ledger.shrink(thorough=True)
    assert len(could_write) >= while_writing + 2 > 4
    assert not any(could_write)
    assert set(connections) == {0}  # none checkpoints by itself


async def test_a_scrub_ends_while_others_write_and_loses_nothing_of_theirs(tmp_path):
    written = []

    async def write(driver, name):
        while True:
            key = f"{name}/{len(written)}"
            await driver.ledger.commit(Batch(puts={key: b"1"}))
            written.append(key)

    async with connect(Config()) as one, connect(Config()) as two:
        await one.ledger.commit(Batch(puts={"k": b"private" * 2000}))
        await one.ledger.commit(Batch(puts={"k": None}))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(write, one, "one")
            tasks.start_soon(write, two, "two")
            await one.ledger.scrub()
            tasks.cancel_scope.cancel()
        assert set(written) <= {key for key, _ in await two.ledger.scan("")}
        found = await anyio.run_process(["grep", "-rl", "private", tmp_path], check=False)
        assert found.stdout == b""


async def test_a_scrub_says_so_if_a_reader_keeps_the_old_data(tmp_path, monkeypatch):
    monkeypatch.setattr(_database, "LOCK_PATIENCE", 0.05)
    async with connect(Config()) as driver:
        await driver.ledger.commit(Batch(puts={"k": b"private"}))
        with closing(sqlite3.connect(tmp_path / ".quiesce/state.db")) as reader:
            reader.executescript("BEGIN; SELECT * FROM keys")
            with pytest.raises(LedgerError, match="another process is reading"):
                await driver.ledger.scrub()


async def test_a_new_ledger_is_for_its_owner_alone(tmp_path):
    async with Kernel({}, role="client") as kernel:
        await kernel.put("k", 1)
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes.pop(".quiesce") == 0o700
    assert {"state.db", "state.db-wal", "state.db-bus"} <= modes.keys()
    assert set(modes.values()) == {0o600}


async def test_a_ledger_keeps_the_mode_that_its_owner_gave_it(tmp_path):
    file = tmp_path / "shared.db"
    file.touch()
    file.chmod(0o660)
    async with Kernel({"url": "sqlite:///shared.db"}, role="client"):
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o660}


async def test_a_ledger_on_a_network_file_system_is_refused(tmp_path, monkeypatch):
    mounts = tmp_path / "mounts"
    mounts.write_text(
        f"/dev/vda / ext4 rw 0 0\n"
        f"files:/home {tmp_path}/our\\040share nfs4 rw 0 0\n"
        f"/dev/vdb {tmp_path}/our\\040share/disk xfs rw 0 0\n"
    )
    monkeypatch.setattr(_files, "MOUNTS", mounts)
    (tmp_path / "our share").mkdir()
    (tmp_path / "link").symlink_to("our share")
    for folder in ("our share", "link"):
        with pytest.raises(LedgerError, match=r"network file system \(nfs4\).*local disk"):
            async with Kernel({"url": f"sqlite:///{folder}/state.db"}, role="client"):
                pass
    assert not list((tmp_path / "our share").iterdir())
    async with Kernel({"url": "sqlite:///our share/disk/state.db"}, role="client") as kernel:
        assert await kernel.put("k", 1)
