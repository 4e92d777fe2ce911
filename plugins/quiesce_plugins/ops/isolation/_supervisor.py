"""Keeps one version of an isolated plugin running, through the crashes of its processes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import msgspec

from quiesce import CallError, Config, InvalidInput, Kernel, Plugin, PluginError, QuiesceError, Turn
from quiesce.contracts.secrets import Secrets
from quiesce.contracts.tracing import EndedSpan, SpanSink
from quiesce.lowlevel import REFERENCE, decode_json, dump_json, is_encrypted

from ._channel import Gone, Serving
from ._manifest import Declared, Manifest
from ._process import Launch, Process, apart
from ._services import CLEANUP_METHODS, KERNEL_METHODS
from ._suspects import Suspects, TurnKey

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 10.0
_STEADY = 10.0
_CLOSE_DEADLINE = 9.0
_STUCK_DRAIN = 10.0  # for the other calls of a process in which one will not stop
_LOOK = 0.02
_PROCESS = "its process"
_logger = logging.getLogger("quiesce")


class Supervisor:
    def __init__(self, launch: Launch, plugin: Plugin, kernel: Kernel, config: Config, secrets: Secrets | None) -> None:
        self.name = launch.name
        self.cleanups: dict[int, Any] = {}  # of the hooks that are running
        self.on_change: Callable[[Manifest], None] = lambda manifest: None
        self._launch = launch
        self._plugin = plugin
        self._kernel = kernel
        self._config = config
        self._secrets = secrets
        self._is_live = False  # its background tasks should run
        self._start_error: str | None = None
        self._replaced = asyncio.Event()
        self._suspects = Suspects()
        self._draining: dict[Process, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def running(self, imported: tuple[Process, Declared] | None) -> AsyncIterator[None]:
        self._process, self.manifest = await self._start(imported)
        keeping = apart(self._keep_running())
        self._plugin.spawn(self._run_its_tasks)
        try:
            yield
        finally:
            self._start_error = "it has been unloaded"
            self._replaced.set()
            keeping.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([keeping])
                await self._close()

    async def _close(self) -> None:
        for process in [*self._draining]:
            await process.stop()
        if self._process.is_usable:
            with anyio.move_on_after(_CLOSE_DEADLINE), suppress(QuiesceError):
                await self._process.request("close")
        self._process.channel.close(None)  # so that it exits by itself, with its output written
        await asyncio.wait([self._process.ended], timeout=1)
        await self._process.stop()

    # Starting

    async def _start(self, imported: tuple[Process, Declared] | None) -> tuple[Process, Manifest]:
        variables = variables_for(self._launch, self._config)
        process, declared = imported or await import_in_a_process(self._launch, variables)
        try:
            process.serve = lambda serving: self._serve(process, serving)
            config = self._config
            data = {name: config.data[name] for name in declared.sections if name in config.data}
            data["plugin"] = {self.name: config.data.get("plugin", {}).get(self.name, {})}
            if is_encrypted(self._kernel):  # so that the plugin can tell
                data["encryption"] = {"key": "withheld"}
            referred = _referred_to(config, data)
            args = [data, config.path, config.root, self._secret_among(variables | referred), referred]
            return process, decode_json(await process.request(f"start {self._kernel.role}", args), Manifest)
        except BaseException:
            await process.stop()
            raise

    def _secret_among(self, variables: Mapping[str, str]) -> list[str]:
        """To read a variable through the service is also what makes it known as a secret."""
        secrets = self._secrets
        if secrets is None:
            return []
        values = {name: secrets.expand(f"${{{name}}}") for name in variables}
        return [name for name, value in values.items() if secrets.redact(value) != value]

    async def _run_its_tasks(self) -> None:
        self._is_live = True
        try:
            with suppress(QuiesceError):  # then the next process is told
                await self._process.request("live")
            await anyio.sleep_forever()
        finally:
            self._is_live = False
            with anyio.move_on_after(_CLOSE_DEADLINE / 2, shield=True), suppress(QuiesceError):
                await self._process.request("retire")

    # Starting again

    async def _keep_running(self) -> None:
        pause = 0.0
        while True:
            process = self._process
            began = process.loop.time()
            signs: list[asyncio.Future[Any]] = [process.ended, process.stuck]
            await asyncio.wait(signs, return_when=asyncio.FIRST_COMPLETED)
            if process.ended.done():
                await self._plugin.report(_PROCESS, f"it {process.ended.result()}, and starts again")
            else:
                _logger.warning('plugin "%s" gets a new process, since a cancelled call has not stopped', self.name)
                self._draining[process] = apart(self._drain(process))
            # One bad call must not keep the others waiting, so only a process that dies by itself is held back.
            died_early = process.ended.done() and not process.ended_in_a_call and process.loop.time() - began < _STEADY
            pause = await self._replace(pause if died_early else 0)

    async def _replace(self, pause: float) -> float:
        while True:
            await asyncio.sleep(pause)
            pause = min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE)
            try:
                await self._start_again()
            except (QuiesceError, OSError) as error:
                self._start_error = str(error)
                await self._plugin.report(_PROCESS, f"it cannot start again: {error}")
            else:
                self._start_error = None
                await self._plugin.report(_PROCESS, None)
                return pause
            finally:
                self._replaced.set()
                self._replaced = asyncio.Event()

    async def _start_again(self) -> None:
        process, manifest = await self._start(None)
        try:
            if (manifest.hooks, manifest.backends) != (self.manifest.hooks, self.manifest.backends):
                raise PluginError(f"its hooks or backends have changed. Run `quiesce plugins reload {self.name}`.")
            await self._note(manifest)
        except BaseException:
            await process.stop()
            raise
        self._process = process
        if self._is_live:
            with suppress(QuiesceError):  # it has ended, which the next round finds
                await process.request("live")

    async def _drain(self, process: Process) -> None:
        try:
            with anyio.move_on_after(_STUCK_DRAIN):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._retire, process)
                    while process.calls:
                        await anyio.sleep(_LOOK)
                    tasks.cancel_scope.cancel()
            await process.stop()
        finally:
            del self._draining[process]

    async def _retire(self, process: Process) -> None:
        with suppress(QuiesceError):
            await process.request("retire")

    async def _note(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.on_change(manifest)
        await self._plugin.report("in its process", manifest.trouble)

    # Requests

    async def call(self, target: str, args: Any, turn: Turn | None, *, takes_turn: bool = True) -> msgspec.Raw:
        """Raises `Gone` if the process ends in mid-call."""
        if turn is None:
            return await self.ask(target, args)
        key = turn.session, turn.id
        served = turn if takes_turn else None
        if not self._suspects.includes(key):
            return await self._call_for(key, target, args, served)
        async with self._suspects.one_at_a_time(key):
            return await self._call_for(key, target, args, served)

    async def _call_for(self, key: TurnKey, target: str, args: Any, turn: Turn | None) -> msgspec.Raw:
        process = await self._usable_process()
        try:
            return await process.call(target, args, turn, None)
        except Gone:
            self._suspects.note_crash(key, process.victims)
            raise

    async def ask(self, target: str, args: Any, receive: Callable[[msgspec.Raw], None] | None = None) -> msgspec.Raw:
        """A call that has no turn."""
        process = await self._usable_process()
        return await process.call(target, args, None, receive)

    async def _usable_process(self) -> Process:
        while not self._process.is_usable:
            if self._start_error:
                raise CallError(f'plugin "{self.name}" is not running: {self._start_error}', code="unavailable")
            await self._replaced.wait()
        return self._process

    async def _serve(self, process: Process, serving: Serving) -> bytes:
        service, _, rest = serving.request.target.partition(" ")
        if service == "changed":
            if process is getattr(self, "_process", None):
                try:
                    await self._note(decode_json(serving.args, Manifest))
                except QuiesceError as error:
                    await self._plugin.report("in its process", str(error))
            return b"null"
        if service == "span":
            for sink in self._kernel.mounts.services(SpanSink).values():
                sink.send(decode_json(serving.args, EndedSpan))
            return b"null"
        args, options = decode_json(serving.args)
        method, _, number = rest.partition(" ")
        if service == "cleanup" and method in CLEANUP_METHODS:
            return dump_json(await getattr(self.cleanups[int(number)], method)(*args, **options))
        if method == "get":
            found = await self._kernel.get(args[0], type=msgspec.Raw)
            return dump_json([] if found is None else [found])
        if method in KERNEL_METHODS:
            return dump_json(await getattr(self._kernel, method)(*args, **options))
        raise PluginError(f'there is no request "{serving.request.target}"')


async def import_in_a_process(launch: Launch, variables: Mapping[str, str]) -> tuple[Process, Declared]:
    process = Process(launch)
    return process, await process.start(variables)


def _referred_to(config: Config, data: Mapping[str, Any]) -> dict[str, str]:
    """The variables that the plugin's own sections name. Its process says which of them lack a value."""
    values = {}
    for name, _ in REFERENCE.findall(repr(data)):
        with suppress(InvalidInput):
            values[name] = config.expand(f"${{{name}}}")
    return values


def variables_for(launch: Launch, config: Config) -> dict[str, str]:
    """They are read at each start, so a new process has a key that has been rotated."""
    return {name: config.expand(f"${{{name}}}") for name in launch.settings.env}
