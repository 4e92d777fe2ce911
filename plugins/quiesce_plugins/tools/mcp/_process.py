"""A server as a child process. The SDK's own transport does not tell how a server ended, which is what a user needs."""

import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from ._halves import without_halves

_LONGEST_MESSAGE = 64 * 2**20
_KEPT_STDERR = 8192
_GRACE = 1.0
_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, OSError)


class Child:
    def __init__(self, command: list[str], env: dict[str, str], cwd: Path, on_end: Callable[[], None]) -> None:
        self._command = command
        self._env = env
        self._cwd = cwd
        self._on_end = on_end
        self.ending = ""
        self.stderr = b""

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        received, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, to_send = anyio.create_memory_object_stream[SessionMessage]()
        with received, incoming, outgoing, to_send:
            process = await anyio.open_process(
                self._command, env=get_default_environment() | self._env, cwd=self._cwd, start_new_session=True
            )
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._read, process, received)
                    tasks.start_soon(self._write, process, to_send)
                    tasks.start_soon(self._keep_stderr, process)
                    yield incoming, outgoing
                    tasks.cancel_scope.cancel()
            finally:
                with anyio.CancelScope(shield=True):
                    await _stop(process)

    async def _read(self, process: Process, received: MemoryObjectSendStream[SessionMessage | Exception]) -> None:
        assert process.stdout
        lines = BufferedByteReceiveStream(process.stdout)
        try:
            while True:
                line = await lines.receive_until(b"\n", _LONGEST_MESSAGE)
                with suppress(ValueError):  # many servers print a banner
                    await received.send(SessionMessage(jsonrpc_message_adapter.validate_json(without_halves(line))))
        except anyio.DelimiterNotFound:
            self.ending = f"it sent a message of more than {_LONGEST_MESSAGE // 2**20} MB"
        except _CLOSED:
            with anyio.move_on_after(_GRACE):
                await process.wait()
            status = process.returncode
            self.ending = "it closed its output" if status is None else f"it exited with status {status}"
        self._on_end()
        received.close()

    async def _write(self, process: Process, to_send: MemoryObjectReceiveStream[SessionMessage]) -> None:
        assert process.stdin
        async for each in to_send:
            with suppress(*_CLOSED):  # the reader reports the end
                line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                await process.stdin.send(line.encode() + b"\n")

    async def _keep_stderr(self, process: Process) -> None:
        assert process.stderr
        async for chunk in process.stderr:
            self.stderr = (self.stderr + chunk)[-_KEPT_STDERR:]


async def _stop(process: Process) -> None:
    """The whole group, since a launcher such as npx is not the server itself."""
    assert process.stdin
    with anyio.move_on_after(_GRACE), suppress(*_CLOSED):
        await process.stdin.aclose()
    for ending in (signal.SIGTERM, signal.SIGKILL):
        with anyio.move_on_after(_GRACE):
            await process.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, ending)
    with anyio.move_on_after(_GRACE):
        await process.aclose()
