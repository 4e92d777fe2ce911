"""What the worker mounts in place of a guest's tools, handlers, hooks and backends."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import anyio
import msgspec

from quiesce import CallError, Event, Handler, Plugin, QuiesceError, Trigger, Turn, hookimpl
from quiesce.contracts.effects import failure
from quiesce.contracts.model import Backend, Listener, Reply, Request
from quiesce.lowlevel import decode_json, dump_json
from quiesce.shared.readings import Readings

from ._channel import Gone
from ._hooks import pack_arguments, unpack_answer
from ._manifest import GuestBackend, GuestHandler, GuestHook, GuestTool, Manifest
from ._supervisor import Supervisor

_numbers = count(1)


class Mounts:
    """Keeps the worker's mounts equal to the guest's."""

    def __init__(self, plugin: Plugin, supervisor: Supervisor) -> None:
        self._plugin = plugin
        self._supervisor = supervisor
        self._undo: dict[bytes, Callable[[], None]] = {}

    def follow(self, manifest: Manifest) -> None:
        described: list[GuestTool | GuestHandler | Trigger] = [*manifest.tools, *manifest.handlers, *manifest.triggers]
        wanted = {dump_json(each): each for each in described}
        for key in self._undo.keys() - wanted.keys():
            self._undo.pop(key)()
        for key, each in wanted.items():
            if key not in self._undo:
                self._undo[key] = self._mount(each)

    def _mount(self, each: GuestTool | GuestHandler | Trigger) -> Callable[[], None]:
        if isinstance(each, GuestTool):
            run = partial(self._run_tool, each)
            vars(run)["takes_turn"] = each.takes_turn
            vars(run)["far_reader"] = partial(self._read, each.offer.name)
            return self._plugin.mount(each.offer.as_tool(run), fallback=each.fallback)
        if isinstance(each, GuestHandler):
            handle = partial(self._handle, each.name)
            data_type = each.data_schema or Any
            handler = Handler(
                each.name,
                handle,
                deadline=each.deadline,
                retries=each.retries,
                data_type=data_type,
                subjects=each.subjects,
            )
            return self._plugin.mount(handler)
        return self._plugin.mount(each)

    async def _run_tool(self, tool: GuestTool, turn: Turn, args: dict[str, Any]) -> Any:
        offer = tool.offer
        try:
            return await self._supervisor.call(f"tool {offer.name}", args, turn, takes_turn=tool.takes_turn)
        except Gone as gone:
            code = "transient"  # so that a tool with no effect is tried again, as after a lost connection
            raise failure(f'{gone} in a call to "{offer.name}"', offer.effect, in_doubt=True, code=code) from None

    async def _read(self, name: str, args: dict[str, Any]) -> Readings:
        try:
            read: Readings = decode_json(await self._supervisor.ask(f"readings {name}", args))
        except Gone as gone:  # unlike a denial, this is worth another attempt
            raise CallError(f'{gone} as it read the arguments of "{name}"', code="unavailable") from None
        return read

    async def _handle(self, name: str, turn: Turn, event: Event) -> Any:
        return await self._supervisor.call(f"handler {name}", event, turn)


def hook_for(supervisor: Supervisor, number: int, described: GuestHook) -> Callable[..., Any]:
    async def hook(**given: Any) -> Any:
        cleanup = next(_numbers) if "cleanup" in given else 0
        if cleanup:
            supervisor.cleanups[cleanup] = given["cleanup"]
        try:
            answer = await supervisor.call(f"hook {number}", [pack_arguments(given), cleanup], given.get("turn"))
        except Gone as gone:  # unlike a denial, this is worth another attempt
            raise CallError(f'{gone} in its hook "{described.name}"', code="unavailable") from None
        finally:
            supervisor.cleanups.pop(cleanup, None)
        return unpack_answer(described.name, answer)

    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in described.parameters]
    vars(hook)["__signature__"] = inspect.Signature(parameters)
    hook.__name__ = described.name
    hook.__annotations__ = {}
    return hookimpl(tryfirst=described.tryfirst, trylast=described.trylast)(hook)


def backend_for(supervisor: Supervisor, described: GuestBackend) -> Backend:
    """Its settings are checked in the guest. Here they are only keys, of which `model` gives the listed price."""
    keys = {key if key.isidentifier() else f"key_{at}": key for at, key in enumerate(described.keys)}
    fields = [
        (name, _type_for(described.keys[key]), described.model if name == "model" else msgspec.UNSET)
        for name, key in keys.items()
    ]
    settings = msgspec.defstruct("Settings", fields, rename=keys, omit_defaults=True)

    @asynccontextmanager
    async def open_model(options: Any) -> AsyncIterator[_Model]:
        model = _Model(supervisor, described.name, options)
        await model.ask("open_model", None)
        try:
            yield model
        finally:
            with anyio.move_on_after(5, shield=True), suppress(QuiesceError):
                await model.ask("close_model", None)

    return Backend(described.name, settings, open_model)


def _type_for(schema: Any) -> Any:
    """Only so that a reference becomes a number or a boolean here, where its variable is. The guest checks the rest."""
    kinds = {option.get("type") for option in schema.get("anyOf", [schema])} - {"null"}
    for kind, own in [("integer", int), ("number", float), ("boolean", bool)]:
        if kinds == {kind}:
            return own | None
    return Any


class _Model:
    def __init__(self, supervisor: Supervisor, backend: str, options: Any) -> None:
        self._supervisor = supervisor
        self._backend = backend
        self._options = options
        self._key = next(_numbers)

    async def ask(
        self, verb: str, request: Request | None, receive: Callable[[msgspec.Raw], None] | None = None
    ) -> msgspec.Raw:
        try:
            args = [self._backend, self._options, request]
            return await self._supervisor.ask(f"{verb} {self._key}", args, receive)
        except Gone as gone:
            raise CallError(str(gone), code="unavailable") from None

    async def reply(self, request: Request, listener: Listener) -> Reply:
        def receive(message: msgspec.Raw) -> None:
            kind, data = decode_json(message)
            if kind is None:
                listener.record_usage(**data)
            else:
                listener.output(kind, data)

        reply: Reply = decode_json(await self.ask("reply", request, receive), Reply, "the model's reply")
        return reply

    async def count_tokens(self, request: Request) -> int:
        tokens: int = decode_json(await self.ask("count", request), int, "the count of tokens")
        return tokens
