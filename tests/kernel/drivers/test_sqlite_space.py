import os
import sqlite3
from contextlib import closing

import pytest

from quiesce import Kernel, admin
from tests.support import until


def size_of(file):
    return sum(each.stat().st_size for each in (file, file.with_name(file.name + "-wal")) if each.exists())


@pytest.fixture(params=["new", "of release one"])
async def emptied(request, tmp_path):
    """A file of 6 MB, nearly all of it free."""
    file = tmp_path / "state.db"
    async with Kernel(config := {"url": f"sqlite:///{file}"}, role="client") as kernel:
        await kernel.put("kept", "value")
    if request.param != "new":
        with closing(sqlite3.connect(file)) as db:
            db.executescript("PRAGMA auto_vacuum = NONE; VACUUM")
    async with Kernel(config, role="client") as kernel:
        await kernel.put("large", os.urandom(3_000_000).hex())
        await kernel.delete("large")
    assert size_of(file) > 6_000_000
    return file, config


async def test_a_worker_gives_free_pages_back_while_another_process_has_the_file_open(emptied):
    file, config = emptied
    async with Kernel(config, role="client") as other, Kernel(config):
        await until(lambda: size_of(file) < 500_000)
        await other.put("more", 1)
        assert await other.scan() == {"kept": "value", "more": 1}
    with closing(sqlite3.connect(file)) as db:
        assert db.execute("SELECT * FROM pragma_integrity_check, pragma_auto_vacuum").fetchall() == [("ok", 2)]


async def test_a_long_rewrite_waits_to_be_asked_for(emptied, monkeypatch, caplog, request):
    monkeypatch.setattr("quiesce.drivers.sqlite._database.QUICK_REWRITE", 0)
    file, config = emptied
    async with Kernel(config, role="client") as kernel:
        if "release" in request.node.name:
            assert await admin.reclaim(kernel) == 0 and "quiesce prune --vacuum" in caplog.text
        assert await admin.reclaim(kernel, thorough="release" in request.node.name) > 5_900_000
        assert size_of(file) < 500_000
