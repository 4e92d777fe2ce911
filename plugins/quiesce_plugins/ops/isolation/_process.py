"""One child process of an isolated plugin, from its start to its end."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from contextvars import Context
from pathlib import Path
from typing import Any, NamedTuple, cast

import anyio
import msgspec

import quiesce
import quiesce_plugins
from quiesce import PluginError, Turn
from quiesce.lowlevel import decode_json, running_turn, serve_turn
from quiesce.shared.tracing import current_traceparent

from . import _caps, _programs
from ._channel import NULL, Aside, Asker, Cancel, Channel, Gone, PlainAsker, Request, Serving
from ._environment import Environment
from ._manifest import Declared
from ._output import Printed
from ._settings import Settings
from ._stopping import NUDGE
from ._suspects import TurnKey

_ALWAYS_GIVEN = ("PATH", "HOME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR", "SSL_CERT_FILE", "SSL_CERT_DIR")
# It leads the guest's process group, and kills the group when its pipe from the worker closes, however that ends.
# On Linux it first kills whatever has the guest's mark, since a process may have left the group for one of its own.
_LIFELINE = """
read line
for pid in $(grep -las "$0" /proc/[0-9]*/environ | cut -d / -f 3); do kill -KILL "-$pid" "$pid"; done 2>/dev/null
kill -KILL 0
"""
_IMPORT_DEADLINE = 120.0
_NUDGE_AFTER = 0.2  # seconds after a cancel
_STUCK_AFTER = 1.0
_LAST_WORDS = 0.5


class Launch(NamedTuple):
    name: str
    settings: Settings
    root: Path
    environment: Environment | None
    others: dict[str, str]  # the `plugin` of each other isolated plugin, by its name


class Process(asyncio.SubprocessProtocol):
    def __init__(self, launch: Launch) -> None:
        self.loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self.loop.create_future()  # with how, as in "exited with the code 3"
        self.stuck: asyncio.Future[None] = self.loop.create_future()  # a call has not stopped when it was cancelled
        self.calls = 0  # that someone waits for
        self.ended_in_a_call = False
        self.victims: set[TurnKey] = set()  # of its end
        self.serve: Callable[[Serving], Awaitable[bytes]] = _serve_nothing
        self.channel = Channel(lambda serving: self.serve(serving))
        self.channel.on_reply = self._note_reply
        self._launch = launch
        self._mark = f"{os.urandom(8).hex()}-"
        self._exited: asyncio.Future[str | None] = self.loop.create_future()
        self._printed = {1: Printed(launch.name, logging.INFO), 2: Printed(launch.name, logging.WARNING)}
        self._stopping: dict[int, asyncio.Future[None]] = {}

    async def start(self, variables: Mapping[str, str]) -> Declared:
        """Returns once the plugin is imported."""
        launch = self._launch
        psutil = _caps.library_for(launch.settings)
        ours, theirs = socket.socketpair()
        with theirs, anyio.CancelScope(shield=True):
            await self.loop.create_unix_connection(lambda: self.channel, sock=ours)
            lifeline = ["/bin/sh", "-c", _LIFELINE, f"{_programs.VARIABLE}={self._mark}"]
            self._lifeline = subprocess.Popen(lifeline, stdin=subprocess.PIPE, process_group=0, env={})
            env = {name: os.environ[name] for name in _ALWAYS_GIVEN if name in os.environ}
            self._transport, _ = await self.loop.subprocess_exec(
                lambda: self,
                *_command(theirs.fileno(), launch.environment),
                env={**env, **variables, _programs.VARIABLE: self._mark},
                pass_fds=[theirs.fileno()],
                process_group=self._lifeline.pid,
            )
        self._watching = apart(self._watch(psutil))
        try:
            with anyio.move_on_after(_IMPORT_DEADLINE):
                args = [launch.settings.plugin, launch.root, launch.others]
                declared = await self.request(f"declare {launch.name}", args)
                return cast(Declared, decode_json(declared, Declared))
            raise PluginError(f"it was not imported within {_IMPORT_DEADLINE:g} s")
        except BaseException:
            await self.stop()
            raise

    async def request(self, target: str, args: Any = None) -> msgspec.Raw:
        try:
            return await self.channel.request(target, args)
        except Gone:
            raise PluginError(f"its process {await asyncio.shield(self.ended)}") from None

    def kill(self) -> None:
        if not self._exited.done():
            self._exited.set_result("was stopped")
            self._kill_group()

    def _kill_group(self) -> None:
        if self._lifeline.returncode is None:  # until it is reaped, no other group can have its id
            with suppress(OSError):
                os.killpg(self._lifeline.pid, signal.SIGKILL)
            self._lifeline.communicate()
            _programs.kill_all_of(self._mark)

    async def stop(self) -> None:
        self.kill()
        with anyio.CancelScope(shield=True):
            await asyncio.shield(self.ended)

    # Its end

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._printed[fd].take(data, cast(asyncio.ReadTransport, self._transport.get_pipe_transport(fd)))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._pipes_closed: asyncio.Future[None] = self.loop.create_future()

    def connection_lost(self, error: Exception | None) -> None:
        self._pipes_closed.set_result(None)

    def process_exited(self) -> None:
        if not self._exited.done():
            self._exited.set_result(None)

    async def _watch(self, psutil: Any) -> None:
        signs: list[asyncio.Future[str | None]] = [self._exited, self.channel.closed]
        if psutil:
            signs.append(apart(_caps.watch(psutil, self._transport.get_pid(), self._launch.settings)))
        try:
            await asyncio.wait(signs, return_when=asyncio.FIRST_COMPLETED)
            reason = next((sign.result() for sign in signs if sign.done() and sign.result()), None)
            if reason is None:  # its socket closes a moment before its status is known
                await asyncio.wait([self._exited], timeout=_LAST_WORDS)
        finally:
            for sign in signs[2:]:
                sign.cancel()
            self._kill_group()
        last_words: list[asyncio.Future[Any]] = [self.channel.closed, self._pipes_closed]
        await asyncio.wait(last_words, timeout=_LAST_WORDS)
        reason = reason or _described(self._transport.get_returncode())
        self.channel.close(None)
        self._transport.close()
        for printed in self._printed.values():
            printed.end()
        self.ended_in_a_call = bool(self.channel.asked)
        self.ended.set_result(reason)
        self.channel.fail_all(lambda: Gone(f'the process of plugin "{self._launch.name}" {reason}'))

    @property
    def is_usable(self) -> bool:
        return not (self._exited.done() or self.channel.closed.done() or self.stuck.done())

    # Calls

    async def call(
        self, target: str, args: Any, turn: Turn | None, receive: Callable[[msgspec.Raw], None] | None
    ) -> msgspec.Raw:
        """Raises `Gone` if the process ends first."""
        channel = self.channel
        id = next(channel.ids)
        request = Request(id, target, NULL, running_turn(), current_traceparent())
        asker: Asker
        if turn is None:
            asker = PlainAsker(receive) if receive else PlainAsker()
        else:
            part = f"{self._launch.name} {target}" if target.startswith("hook") else ""
            asker = serve_turn(turn, lambda message: channel.send(Aside(id, True), message), part)
            request.opening = msgspec.Raw(asker.opening())
        channel.begin(request, asker, args)
        self.calls += 1
        try:
            value: msgspec.Raw = await asker.run()
        finally:
            self.calls -= 1
            if id in channel.asked:
                await self._cancel(id)
        return value

    async def _cancel(self, id: int) -> None:
        stopped = self._stopping[id] = self.loop.create_future()
        self.channel.send(Cancel(id))
        self.loop.call_later(_NUDGE_AFTER, self._nudge, id, context=Context())
        self.loop.call_later(_STUCK_AFTER, self._give_up_on, id, context=Context())
        with anyio.CancelScope(shield=True):
            await asyncio.shield(stopped)

    def _note_reply(self, id: int) -> None:
        if stopped := self._stopping.pop(id, None):
            stopped.set_result(None)

    def _nudge(self, id: int) -> None:
        if id in self._stopping and not self._exited.done():
            cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0)).write(b"%d\n" % id)
            with suppress(OSError):
                os.kill(self._transport.get_pid(), NUDGE)

    def _give_up_on(self, id: int) -> None:
        if id in self._stopping and not self.stuck.done():
            self.stuck.set_result(None)
        self._note_reply(id)


def apart(coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """A task that belongs to no turn."""
    return asyncio.Task(coroutine, context=Context())


async def _serve_nothing(serving: Serving) -> bytes:
    raise PluginError("the plugin has not started")


def _command(fd: int, environment: Environment | None) -> list[str]:
    boot = {
        "fd": fd,
        "paths": [] if environment else sys.path,
        "environment": str(environment.folder) if environment else None,
        "packages": {package.__name__: _folders_of(package) for package in (quiesce, quiesce_plugins)},
    }
    options = ["-I", "-u", *(["-S"] if environment else [])]
    return [sys.executable, *options, str(Path(__file__).with_name("_boot.py")), json.dumps(boot)]


def _folders_of(package: Any) -> list[str]:
    return [*dict.fromkeys([str(Path(package.__file__).parent), *package.__path__])]


def _described(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    if code >= 0:
        return f"exited with the code {code}"
    return f"was killed by {signal.Signals(-code).name if -code in signal.Signals.__members__.values() else -code}"
