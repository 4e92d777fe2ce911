"""What tests share."""

import contextlib
import os
import re
import sqlite3
import subprocess
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from quiesce import Kernel

ROOT = Path(__file__).parent.parent
QUIESCE = [sys.executable, "-m", "quiesce"]
long = pytest.mark.skipif(not os.environ.get("QUIESCE_LONG"), reason="part of `make test-long`")


def plugin(*members, name="test"):
    """A plugin made of marked functions and classes."""
    return SimpleNamespace(__name__=name, **{member.__name__: member for member in members})


def kernel_with(*members, config=None, worker=None, **options):
    """A kernel in memory that retries quickly."""
    config = {"url": "memory://", "worker": {"backoff": 0.001, "drain": 2, **(worker or {})}, **(config or {})}
    return Kernel(config, plugins=[plugin(*members)], **options)


def scripted(function):
    return {"models": {"default": {"backend": "scripted", "function": function}}}


def stored_bytes(database):
    """All that a SQLite ledger's files hold, free pages too, with whatever is deflated in them inflated."""
    raw = b"".join(file.read_bytes() for file in database.parent.glob(database.name + "*"))
    found = [raw]
    for start in re.finditer(rb"(?=[\x18-\x78][\x00-\x1f])", raw):  # may be a zlib header
        with contextlib.suppress(zlib.error):
            found.append(zlib.decompressobj().decompress(raw[start.start() : start.start() + 4096]))
    with contextlib.closing(sqlite3.connect(database)) as db:  # a long record spans pages
        found += [zlib.decompress(value) for (value,) in db.execute("SELECT value FROM records WHERE deflated")]
    return b"".join(found)


async def until(condition, timeout=20):
    """Wait for something that has no event to wait on, such as another process's work."""
    with anyio.fail_after(timeout):
        while not (value := await found if hasattr(found := condition(), "__await__") else found):
            await anyio.sleep(0.01)
    return value


def quiesce(*args, cwd, input=None, env=None, status=0):
    """Run the command line in a process of its own."""
    done = subprocess.run(
        [*QUIESCE, *args],
        cwd=cwd,
        input=input,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def missing(reason):
    """Skip a test that lacks a server, model, browser or public file. In CI that is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        missing(f"the public test files are not at ../shared/data/{name}")
    return path
