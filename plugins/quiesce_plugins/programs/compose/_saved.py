"""Saved programs. The ledger holds them, and every worker mounts what it holds."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
import msgspec

from quiesce import CallError, Kernel, Plugin, Turn, hookimpl, lifespan, provide, tool
from quiesce.contracts.keys import PROGRAMS, PROGRAMS_CHANGED, scope_prefix, segment
from quiesce.contracts.names import SAVE_PROGRAM, SAVED
from quiesce.contracts.programs import Programs, Signature
from quiesce.contracts.tools import Schemas
from quiesce.shared.mirror import Mirror, poll

_FORMAT = 1


class _Saved(msgspec.Struct):
    format: int
    scope: str | None
    code: str
    signature: Signature
    checked: str  # the digest that it passed the check under


@tool(name=SAVE_PROGRAM, effect="none", meta={"local": True, "pinned": True})
async def save_program(code: str, turn: Turn, programs: Programs, mounted: "SavedPrograms") -> str:
    """Save a compose program as a tool for later turns. End it with one `async def` with types and a docstring."""
    signature = programs.signature(code)
    if signature.name in turn.mounts.tools:
        raise CallError(f'"{signature.name}" is already a tool: give the function another name', retry=False)
    saved = _Saved(_FORMAT, turn.scope, code, signature, await programs.check(turn, code))
    turn.state.put(f"{PROGRAMS}/{scope_prefix(turn.scope)}{segment(signature.name)}", saved)
    turn.state.add(PROGRAMS_CHANGED)
    mounted.saving.add(turn.session)
    return f"{signature.name} will be a tool from the next turn on"


class SavedPrograms:
    def __init__(self, plugin: Plugin, kernel: Kernel, programs: Programs, schemas: Schemas) -> None:
        self._plugin = plugin
        self._programs = programs
        self._schemas = schemas
        self.saving: set[str] = set()  # sessions whose next edge may save one
        self._mirror = Mirror(kernel, PROGRAMS, PROGRAMS_CHANGED)
        self._mounted: dict[str, tuple[Any, Callable[[], None]]] = {}
        self._lock = anyio.Lock()

    async def sync(self) -> None:
        async with self._lock:
            await self._mirror.refresh(self._adopt)

    def _adopt(self, stored: dict[str, Any]) -> None:
        for key in [key for key, (value, _) in self._mounted.items() if stored.get(key) != value]:
            self._mounted.pop(key)[1]()
        for key in [key for key in stored if key not in self._mounted]:
            self._mounted[key] = stored[key], self._mount(key, stored[key])

    def _mount(self, key: str, value: Any) -> Callable[[], None]:
        if not isinstance(value, dict) or value.get("format") != _FORMAT:
            logging.getLogger("quiesce").warning('"%s" is not a program in a format that this quiesce reads', key)
            return lambda: None
        saved = msgspec.convert(value, _Saved)
        name, description, inputs, outputs = msgspec.structs.astuple(saved.signature)
        # Mounted under a name of its own, so that what a model saves can never keep a plugin from loading.
        mount = SAVED + segment(name) + ("" if saved.scope is None else f"@{segment(saved.scope)}")
        meta = {"name": name, "scope": saved.scope, "local": True}
        fields = {"description": description, "effect": "none", "output_schema": outputs, "meta": meta}
        return self._plugin.mount(self._schemas.tool(mount, partial(self._run, saved), inputs, **fields))

    async def _run(self, saved: _Saved, turn: Turn, args: dict[str, Any]) -> Any:
        if turn.scope != saved.scope:
            raise CallError("this program belongs to another scope", code="denied", retry=False)
        return await self._programs.call(turn, saved.code, saved.signature.name, args, saved.checked)


@provide
def saved_programs(plugin: Plugin, kernel: Kernel, programs: Programs, schemas: Schemas) -> SavedPrograms:
    return SavedPrograms(plugin, kernel, programs, schemas)


@lifespan
async def follow_saved(plugin: Plugin, saved: SavedPrograms) -> None:
    await saved.sync()
    plugin.spawn(poll, saved.sync, "saved programs")


@hookimpl
def after_edge(session: str, saved: SavedPrograms) -> Awaitable[None] | None:
    """Mounts a program before its session's next turn. It asks for no record, which every turn would pay to copy."""
    if session not in saved.saving:
        return None
    saved.saving.remove(session)
    return saved.sync()
