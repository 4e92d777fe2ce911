"""A guest's own libraries: a folder that uv fills, which is kept for the next start."""

import fcntl
import importlib.metadata
import os
import re
import secrets
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import IO

import anyio

from quiesce import PluginError
from quiesce.lowlevel import digest, dump_json

from ._extra import imported

_KERNEL_NEEDS = re.compile(r"(anyio|msgspec|pluggy)\b")
_A_LOGIN = re.compile(r"(?<=://)[^/\s@]+@")
_IN_USE = ".in-use"  # each process that may start a guest from the folder has a shared lock on this
_LONGEST_ERROR = 2000


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock: IO[bytes] = (folder / _IN_USE).open("ab")
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def __del__(self) -> None:
        with suppress(AttributeError):  # it was never opened
            self._lock.close()


async def environment_for(requires: list[str], root: Path, *, fresh: bool) -> Environment:
    """A `fresh` one has the latest versions that fit, and whatever has changed in a package of the project's own."""
    own = [each for each in importlib.metadata.requires("quiesce") or () if _KERNEL_NEEDS.match(each)]
    key = digest(dump_json([requires, own, sys.implementation.cache_tag, sysconfig.get_platform()]))
    (root / ".quiesce").mkdir(mode=0o700, exist_ok=True)
    home = root / ".quiesce" / "environments"
    latest = home / key
    if latest.is_dir() and not fresh:
        return Environment(latest.resolve())
    folder = home / f"{key}-{secrets.token_hex(4)}"
    folder.mkdir(parents=True)
    environment = Environment(folder)
    try:
        await _install([*requires, *own], folder, root, fresh=fresh)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    link = folder.with_suffix(".link")
    link.symlink_to(folder.name)
    link.replace(latest)
    await anyio.to_thread.run_sync(_remove_unused, home, key)
    return environment


async def _install(requires: list[str], folder: Path, root: Path, *, fresh: bool) -> None:
    uv = imported("uv", '"requires"').find_uv_bin()
    left_out = folder / ".left-out.txt"
    left_out.write_text("quiesce\n")  # the guest runs the worker's own
    command = [uv, "pip", "install", "--quiet", "--python", sys.executable, "--target", str(folder)]
    command += ["--excludes", str(left_out), *(["--refresh"] if fresh else []), "--", *requires]
    # The pins of the worker's own libraries are the very thing that this is an escape from.
    env = {name: value for name, value in os.environ.items() if name not in ("UV_CONSTRAINT", "UV_OVERRIDE")}
    done = await anyio.run_process(command, cwd=root, env=env, check=False)
    if done.returncode:
        said = " ".join(_A_LOGIN.sub("", done.stderr.decode(errors="replace")).split())
        raise PluginError(f'its "requires" could not be installed: {said[:_LONGEST_ERROR]}')


def _remove_unused(home: Path, key: str) -> None:
    for folder in home.glob(f"{key}-????????"):
        with suppress(OSError), (folder / _IN_USE).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if folder != (home / key).resolve():
                shutil.rmtree(folder)
