"""A shell. It is not confined, so it asks first."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import msgspec
from anyio.abc import Process

from quiesce import OutcomeUnknown, tool
from quiesce.contracts.secrets import Secrets

from ._settings import Shell

_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "TMPDIR", "TZ", "USER")
_KEPT = 100_000  # bytes, at each end of the output
_GRACE = 1.0


class Finished(msgspec.Struct):
    status: int
    output: str


class _Output:
    def __init__(self) -> None:
        self._kept = bytearray()
        self._dropped = 0
        self.ended = anyio.Event()

    async def read(self, process: Process) -> None:
        assert process.stdout
        async for chunk in process.stdout:
            self._kept += chunk
            excess = len(self._kept) - 2 * _KEPT
            if excess > 0:
                del self._kept[_KEPT : _KEPT + excess]
                self._dropped += excess
        self.ended.set()

    def __str__(self) -> str:
        gap = f"\n[{self._dropped} bytes left out]\n".encode() if self._dropped else b""
        return (self._kept[:_KEPT] + gap + self._kept[_KEPT:]).decode(errors="replace")


def shell_tool(settings: Shell, root: Path, secrets: Secrets) -> Any:
    def given() -> dict[str, str]:
        return {name: secrets.expand(value) for name, value in settings.env.items()}

    given()  # a missing one fails the start

    @tool(effect="once", meta={"ask": True, "local": True})
    async def shell(command: str) -> Finished:
        """Run a command with sh, and get its exit status and output. Nothing that it starts outlives it."""
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | given()
        process = await anyio.open_process(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, cwd=root, env=env, start_new_session=True
        )
        output = _Output()
        status = None
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(output.read, process)
                with anyio.move_on_after(settings.timeout):
                    status = await _exit_status(process)
                _kill_group(process)
                with anyio.move_on_after(_GRACE):  # a process that left the group may hold the pipe open
                    await output.ended.wait()
                tasks.cancel_scope.cancel()
        finally:
            _kill_group(process)
            with anyio.move_on_after(_GRACE, shield=True):
                await process.aclose()
        if status is None:
            said = secrets.redact(str(output))[-4000:]
            problem = f"the command was killed after {settings.timeout:g} s, outcome unknown: it may have done its work"
            raise OutcomeUnknown(f"{problem}, or part of it. It had said: {said}")
        return Finished(status, str(output))

    return shell


async def _exit_status(process: Process) -> int:
    while process.returncode is None:  # `wait` may also wait for the pipe, which a background job can hold
        with anyio.move_on_after(0.1):
            await process.wait()
    return process.returncode


def _kill_group(process: Process) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
