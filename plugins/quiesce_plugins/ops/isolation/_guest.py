"""The child's side: it runs the plugin, and carries out the worker's requests."""

import asyncio
import faulthandler
import logging
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, cast

import anyio
import msgspec

from quiesce import CallError, Config, Event, Handler, Kernel, PluginError, Tool, Trigger, Turn, json_schema
from quiesce.contracts.model import Backend, Model, Request
from quiesce.contracts.secrets import Secrets
from quiesce.lowlevel import FarEnd, LonePlugin, copy_json, data_schema, decode_json, dump_json, write_result
from quiesce.shared.crossing import CROSSING, hook_name, refuse_live_hooks
from quiesce.shared.offers import offer_of, takes_turn
from quiesce.shared.readings import readings

from . import _hooks, _observing, _programs, _stopping
from ._channel import NULL, Channel, Serving
from ._manifest import Declared, GuestBackend, GuestHandler, GuestHook, GuestTool, Manifest
from ._services import GuestCleanup, GuestKernel, GuestSecrets

_LOOK = 0.5  # for a change in the plugin's trouble
_BACKEND = f"{Backend.__module__}.{Backend.__qualname__}"


def main(fd: int) -> None:
    os.set_inheritable(fd, False)
    faulthandler.enable()
    _observing.label_output()
    logging.getLogger("quiesce.threads").disabled = True  # it warns of a thread that runs on, which none does here
    _stopping.stop_when_nudged()
    _programs.follow_programs()
    with suppress(OSError):  # if the machine runs out of memory, Linux takes this process before the worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    asyncio.run(Guest().run(socket.socket(fileno=fd)))


class Guest:
    def __init__(self) -> None:
        self._changed = asyncio.Event()
        self._closing = asyncio.Event()
        self._services: dict[tuple[type, str], Any] = {}
        self._models: dict[str, asyncio.Task[None]] = {}
        self._opened: dict[str, asyncio.Future[Model]] = {}
        self._life: asyncio.Task[None] | None = None

    async def run(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(_stopping.Executor())
        _, self._channel = await loop.create_unix_connection(lambda: Channel(self._serve), sock=connection)
        await self._channel.closed
        sys.stdout.flush()
        os._exit(0)  # the plugin has been closed, or its worker is dead. No thread of it may linger.

    async def _serve(self, serving: Serving) -> bytes:
        call = _stopping.Call(serving.request.id)
        _stopping.in_flight[call.id] = call
        _stopping.work_for(call)
        verb, _, name = serving.request.target.partition(" ")
        try:
            with _observing.observed(serving.request, self._channel):
                value: bytes = await getattr(self, f"_on_{verb}")(serving, name)
            return value
        finally:
            try:
                if serving.is_cancelled:
                    await call.stop()
                elif call.threads:
                    call.interrupt_threads()
                    await call.until_threads_end()
            finally:
                del _stopping.in_flight[call.id]

    # The plugin's life

    async def _on_declare(self, serving: Serving, name: str) -> bytes:
        target, root, others = decode_json(serving.args)
        config = Config()
        config.root = Path(root)
        self._plugin = LonePlugin(name, target, config, [Kernel, Secrets], others)
        provides = [contract for contract in self._plugin.provides if contract != _BACKEND]
        backends = self._plugin.provides.count(_BACKEND)
        return dump_json(Declared(self._plugin.sections, provides, self._plugin.needs, backends))

    async def _on_start(self, serving: Serving, role: str) -> bytes:
        data, path, root, secret, referred = decode_json(serving.args)
        os.environ.update(referred)
        self._config = Config(data, path=Path(path) if path else None)
        self._config.root = Path(root)
        services = {Kernel: GuestKernel(self._channel, self._config, role), Secrets: GuestSecrets(secret)}
        started: asyncio.Future[Manifest] = asyncio.get_running_loop().create_future()
        self._life = asyncio.create_task(self._live(services, started))
        return dump_json(await started)

    async def _live(self, services: dict[type, Any], started: asyncio.Future[Manifest]) -> None:
        _stopping.work_for(None)
        try:
            async with self._plugin.running(self._config, services, self._changed.set, _stopping.around_thread):
                self._refuse_what_cannot_cross()
                manifest = self._manifest()
                started.set_result(manifest)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._report_changes, manifest)
                    await self._closing.wait()
                    tasks.cancel_scope.cancel()
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    async def _on_live(self, serving: Serving, _: str) -> bytes:
        self._plugin.go_live()
        return b"null"

    async def _on_retire(self, serving: Serving, _: str) -> bytes:
        await self._plugin.retire()
        return b"null"

    async def _on_close(self, serving: Serving, _: str) -> bytes:
        await self._plugin.retire()
        for key in [*self._models]:
            await self._on_close_model(serving, key)
        self._closing.set()
        if self._life:
            await self._life
        return b"null"

    # What it mounts

    def _refuse_what_cannot_cross(self) -> None:
        instead = "Load it under `plugins` instead."
        refuse_live_hooks(self._plugin.hooks)
        for mount in self._plugin.mounts:
            is_shared = mount.contract.startswith("quiesce.") and mount.contract not in self._plugin.provides
            is_backend = mount.contract == _BACKEND
            if (is_shared and not isinstance(mount.service, (Tool, Handler, Trigger))) or (
                is_backend and mount.contract not in self._plugin.provides
            ):
                problem = f'it mounts "{mount.name}", a {mount.contract}, which cannot pass between processes'
                raise PluginError(f"{problem}. {instead}")

    def _manifest(self) -> Manifest:
        self._changed.clear()
        manifest = Manifest([], [], [], [], [], self._plugin.trouble)
        for mount in self._plugin.mounts:
            service = mount.service
            if isinstance(service, Tool):
                offer = msgspec.structs.replace(offer_of(service), name=mount.name)
                manifest.tools.append(GuestTool(offer, takes_turn(service), mount.fallback))
                self._services[Tool, mount.name] = service  # a turn may still call one that has been unmounted
            elif isinstance(service, Handler):
                schema = _schema_of(service.data_type)
                subjects = {pattern: _schema_of(kind) for pattern, kind in service.subjects.items()}
                manifest.handlers.append(GuestHandler(mount.name, service.deadline, service.retries, schema, subjects))
                self._services[Handler, mount.name] = service
            elif isinstance(service, Trigger):
                manifest.triggers.append(service)
            elif isinstance(service, Backend):
                keys = json_schema(service.settings).get("properties", {})
                manifest.backends.append(GuestBackend(service.name, keys, keys.get("model", {}).get("default")))
                self._services[Backend, service.name] = service
        for hook in self._crossing_hooks():
            order = {name: bool(hook.options.get(name)) for name in ("tryfirst", "trylast")}
            manifest.hooks.append(GuestHook(hook_name(hook), [*hook.parameters], **order))
        return manifest

    def _crossing_hooks(self) -> list[Any]:
        return [hook for hook in self._plugin.hooks if hook_name(hook) in CROSSING]

    async def _report_changes(self, reported: Manifest) -> None:
        while True:
            with anyio.move_on_after(_LOOK):
                await self._changed.wait()
            if self._changed.is_set() or self._plugin.trouble != reported.trouble:
                reported = self._manifest()
                await self._channel.request("changed", reported)

    def _service(self, kind: type, name: str) -> Any:
        if (kind, name) not in self._services:
            raise CallError(f'the plugin has started again without "{name}"', code="not_found")
        return self._services[kind, name]

    # Calls

    async def _with_turn(self, serving: Serving, code: Callable[[Turn], Awaitable[bytes]]) -> bytes:
        if serving.request.opening == NULL:
            return await code(cast(Turn, None))
        far = FarEnd(serving.request.opening, serving.tell)
        serving.on_aside = far.receive
        value: bytes = await far.run(code)
        return value

    async def _on_tool(self, serving: Serving, name: str) -> bytes:
        tool: Tool = self._service(Tool, name)
        try:
            args = tool.validate(decode_json(serving.args))
        except ValueError as error:
            raise CallError(f'invalid arguments for "{name}": {error}', code="invalid", retry=False) from None

        async def run(turn: Turn) -> bytes:
            return write_result(await tool.run(turn, args), f'the result of "{name}"')

        return await self._with_turn(serving, run)

    async def _on_readings(self, serving: Serving, name: str) -> bytes:
        return dump_json(readings(self._service(Tool, name), decode_json(serving.args)))

    async def _on_handler(self, serving: Serving, name: str) -> bytes:
        handler: Handler = self._service(Handler, name)
        event = decode_json(serving.args, Event)

        async def run(turn: Turn) -> bytes:
            return dump_json(copy_json(await handler.run(turn, event), "the turn's result"))

        return await self._with_turn(serving, run)

    async def _on_hook(self, serving: Serving, number: str) -> bytes:
        hook = self._crossing_hooks()[int(number)]
        packed, cleanup_number = decode_json(serving.args, tuple[dict[str, msgspec.Raw], int])
        cleanup = GuestCleanup(self._channel, cleanup_number) if cleanup_number else None
        return await self._with_turn(
            serving, lambda turn: _hooks.run_hook(hook_name(hook), hook.run, packed, turn, cleanup)
        )

    # Models. Each request says how to open its model, which a new process has yet to do.

    async def _model(self, serving: Serving, key: str) -> tuple[Model, Request | None]:
        backend, options, request = decode_json(serving.args, tuple[str, dict[str, Any], Request | None])
        if key not in self._opened:
            opened = self._opened[key] = asyncio.get_running_loop().create_future()
            self._models[key] = asyncio.create_task(self._keep_open(key, backend, options, opened))
        return await asyncio.shield(self._opened[key]), request

    async def _keep_open(self, key: str, name: str, options: dict[str, Any], opened: asyncio.Future[Model]) -> None:
        _stopping.work_for(None)
        async with AsyncExitStack() as stack:
            try:
                backend: Backend = self._service(Backend, name)
                settings: Any = self._config.parse(options, backend.settings, "models.*")
                opened.set_result(await stack.enter_async_context(backend.open(settings)))
            except Exception as error:
                del self._opened[key]
                return opened.set_exception(error)
            with suppress(asyncio.CancelledError):  # so that code after its yield runs
                await asyncio.Future()
        return None

    async def _on_open_model(self, serving: Serving, key: str) -> bytes:
        await self._model(serving, key)
        return b"null"

    async def _on_close_model(self, serving: Serving, key: str) -> bytes:
        self._opened.pop(key, None)
        if task := self._models.pop(key, None):
            task.cancel()
            await asyncio.wait([task])
        return b"null"

    async def _on_reply(self, serving: Serving, key: str) -> bytes:
        model, request = await self._model(serving, key)
        assert request
        return dump_json(await model.reply(request, _Listener(serving)))

    async def _on_count(self, serving: Serving, key: str) -> bytes:
        model, request = await self._model(serving, key)
        assert request
        return dump_json(await model.count_tokens(request))


class _Listener:
    def __init__(self, serving: Serving) -> None:
        self._serving = serving

    def output(self, kind: str, data: Any) -> None:
        self._serving.tell(dump_json([kind, data]))

    def record_usage(self, **amounts: float) -> None:
        self._serving.tell(dump_json([None, amounts]))


def _schema_of(kind: Any) -> dict[str, Any]:
    return kind if isinstance(kind, dict) else data_schema(kind)
