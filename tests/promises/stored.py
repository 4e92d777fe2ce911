"""Writes the ledgers of today's format, in `format_N`: `python -m tests.promises.stored`. It needs nats-server on PATH.

They stand for what users have stored. Once a format is released its files never change: a new one gets a new folder.
"""

import argparse
import asyncio
import json
import re
import shutil
import socket
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from quiesce import Committed, Config, Failed, Kernel, Waiting, admin
from quiesce._values._records import FORMAT
from quiesce.drivers import sqlite
from tests.nats_servers import Server
from tests.support import ROOT

RELEASED = 1  # the last format that is in a release. Raise it when releasing, and its files can no longer be written.
DATABASE, EXPORT = "state.db", "nats.jsonl"
WRITTEN_AT = 1_700_000_000.0
PROGRAM = 'async def count_lamps() -> int:\n    """Count the lamps."""\n    return len(await catalogue())'


def fixtures_of(format):
    return Path(__file__).parent / f"format_{format}"


def write_project(folder, url, namespace="shop", format=FORMAT):
    """A copy of the project that the ledgers belong to. Returns its config."""
    folder.mkdir(exist_ok=True)
    shutil.copy(fixtures_of(format) / "shop.py", folder)
    where = f"url = {json.dumps(url)}\nnats.namespace = {json.dumps(namespace)}\n"
    (folder / "quiesce.toml").write_text(where + (fixtures_of(format) / "quiesce.toml").read_text())
    return Config.load(folder / "quiesce.toml")


async def fill(config, driver=None):
    """Store one of everything."""
    async with Kernel(config, driver=driver, clock=lambda: WRITTEN_AT) as kernel:
        await kernel.emit("orders.placed", {"customer": "ann", "total": 30}, id="order-1")
        for ending, handler, data, options in [
            (Committed, "agent:default", "Show the catalogue", {"session": "chat", "scope": "ann", "id": "message-1"}),
            (Committed, "agent:default", "Keep Ann likes brass.", {"session": "chat", "scope": "ann"}),
            (Committed, "compact", None, {"session": "chat", "scope": "ann"}),
            (Committed, "call", {"tool": "save_program", "args": {"code": PROGRAM}}, {"session": "author"}),
            (Committed, "shop.remind", None, {"session": "reminders"}),
            (Waiting, "agent:default", "Refund my order", {"session": "complaint"}),
            (Waiting, "shop.ship", None, {"session": "parcel", "scope": "bob"}),
            (Failed, "shop.wrap", None, {"session": "gift"}),
        ]:
            ended = await kernel.run(handler, data, **options)
            assert isinstance(ended, ending), ended
        await kernel.send("shop.orders", session="parcel", scope="bob")  # queued behind the parked turn
        await kernel.idle()
    async with Kernel(config, driver=driver, clock=lambda: WRITTEN_AT, role="client") as kernel:
        await kernel.emit("orders.placed", {"customer": "ann", "total": 12}, id="order-2")  # no worker routes it


async def write_database(folder, target):
    config = write_project(folder, "sqlite:///state.db")
    async with sqlite.connect(config, clock=lambda: WRITTEN_AT) as driver:
        await fill(config, driver)
        async with Kernel(config, driver=driver, role="client") as kernel:
            await admin.export(kernel, folder / "inflated.jsonl")  # the file's own records are compressed
    refuse_local_details(folder / "inflated.jsonl", folder.parent)
    with closing(sqlite3.connect(folder / "state.db")) as database:
        database.execute("VACUUM INTO ?", [str(target)])  # free pages would hold the worker's host name


async def write_export(folder, target):
    with Server(folder / "server") as server:
        await fill(config := write_project(folder, server.url))
        async with Kernel(config, role="client") as kernel:
            await admin.export(kernel, target)


def refuse_local_details(file, scratch):
    data = file.read_bytes().decode(errors="replace")
    for detail in (str(scratch), str(ROOT), sys.prefix, f"{Path.home()}/", socket.gethostname(), "127.0.0.1"):
        if re.search(rf"(?<!\w){re.escape(detail)}", data):
            sys.exit(f"{file.name} would hold {detail!r}, so nothing was written")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--overwrite", action="store_true", help="replace the files; never after their release")
    overwrite = parser.parse_args().overwrite
    fixtures = fixtures_of(FORMAT)
    if FORMAT <= RELEASED:
        sys.exit(f"format {FORMAT} is released, so not even --overwrite replaces its files.")
    if not overwrite and ((fixtures / DATABASE).exists() or (fixtures / EXPORT).exists()):
        sys.exit(f"the files of format {FORMAT} exist. Until its release, --overwrite replaces them.")
    fixtures.mkdir(exist_ok=True)
    for name in ("shop.py", "quiesce.toml"):  # a new format starts from the project of the one before
        if not (fixtures / name).exists():
            shutil.copy(fixtures_of(FORMAT - 1) / name, fixtures)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for name, write in ((DATABASE, write_database), (EXPORT, write_export)):
            asyncio.run(write(scratch / Path(name).stem, scratch / name))
            refuse_local_details(scratch / name, scratch)
        for name in (DATABASE, EXPORT):
            file = shutil.copyfile(scratch / name, fixtures / name)
            print(f"wrote {file.relative_to(ROOT)}, {file.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
