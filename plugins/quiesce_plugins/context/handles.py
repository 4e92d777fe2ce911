"""Result paging. A long result is stored, and only a handle to it enters the context."""

import hashlib
import re
from itertools import islice
from typing import Annotated, Any

import msgspec

from quiesce import CallError, Kernel, Plugin, Tool, Turn, hookimpl, lifespan, provide, settings, tool
from quiesce.contracts.keys import Cleanup, scope_prefix, segment
from quiesce.contracts.names import LOAD_HANDLE, READ_RESULT
from quiesce.contracts.retention import Expiry
from quiesce.contracts.tools import Pager

_PREVIEW = 400
_AROUND = 80
_MATCHES = 10
_HANDLE = r"result_[0-9a-f]{16}"


@settings
class Settings(msgspec.Struct):
    threshold: Annotated[int, msgspec.Meta(ge=4000)] = 16_000  # characters


class _Pager:
    def __init__(self, kernel: Kernel, threshold: int) -> None:
        self._kernel = kernel
        self._threshold = threshold

    async def store(self, turn: Turn, value: Any, text: str) -> str:
        handle = "result_" + hashlib.sha256(f"{turn.id} {text}".encode()).hexdigest()[:16]
        # Stored now and not at the edge: a turn that fails keeps its log, and so the handle in it must keep working.
        await self._kernel.put(f"{_made_in(turn.session, turn.scope)}/{handle}", self._kernel.clock(), replace=False)
        await self._kernel.put(_key(turn.scope, handle), value, replace=False)
        return handle

    async def page(self, turn: Turn, value: Any, text: str) -> str:
        if len(text) <= self._threshold:
            return text
        handle = await self.store(turn, value, text)
        return (
            f"Stored as {handle}: {_shape(value)}, {len(text):,} characters. Read or search it with read_result; "
            f"in a program, {handle} is a variable that holds it. It starts:\n{text[:_PREVIEW]}"
        )


@provide
def pager(kernel: Kernel, own: Settings) -> Pager:
    return _Pager(kernel, own.threshold)


@tool(name=READ_RESULT, effect="none", meta={"local": True, "pinned": True})
async def read_result(
    turn: Turn,
    kernel: Kernel,
    own: Settings,
    handle: str,
    start: Annotated[int, msgspec.Meta(ge=0)] = 0,
    length: Annotated[int, msgspec.Meta(ge=1)] = 3000,
    search: str = "",
) -> str:
    """Read characters of a stored result, or list where the text `search` occurs in it from `start` on."""
    value = await _load(kernel, turn, handle)
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    room = own.threshold - 100  # so that what is read is never paged again
    if not search:
        start, end = min(start, len(text)), min(start + min(length, room), len(text))
        return f"[characters {start} to {end} of {len(text)}]\n{text[start:end]}"
    starts = [
        match.start() for match in islice(re.compile(re.escape(search), re.I).finditer(text, start), _MATCHES + 1)
    ]
    lines = [f"[{at}] {text[max(at - _AROUND, 0) : at + 2 * _AROUND]}" for at in starts[:_MATCHES]]
    return "\n".join([*lines, *(f"[more from {at} on]" for at in starts[_MATCHES:])]) or "[no match]"


@lifespan
def mount_loader(plugin: Plugin, kernel: Kernel) -> None:
    async def load(turn: Turn, args: dict[str, Any]) -> Any:
        return await _load(kernel, turn, args["handle"])

    plugin.mount(
        Tool(LOAD_HANDLE, load, "Gives a program a stored result.", "none", kind="handle", meta={"local": True})
    )


async def _load(kernel: Kernel, turn: Turn, handle: str) -> Any:
    known = re.fullmatch(_HANDLE, handle)
    if not known or (value := await kernel.get(_key(turn.scope, handle), msgspec.UNSET)) is msgspec.UNSET:
        raise CallError(f'there is no stored result "{handle[:80]}"', code="not_found", retry=False)
    return value


def _key(scope: str | None, handle: str) -> str:
    return f"{scope_prefix(scope)}handles/{handle}"


def _made_in(session: str, scope: str | None) -> str:
    return _key(scope, f"sessions/{segment(session)}")


class _Expiry:
    kind = "handles"

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    async def expire(self, session: str, scope: str | None, before: float) -> int:
        removed = 0
        for key, made in (await self._kernel.scan(_made_in(session, scope))).items():
            if made is True:  # it was stored with no time, so its age counts from now
                await self._kernel.put(key, self._kernel.clock())
            elif made < before:
                await self._kernel.delete(_key(scope, key.rpartition("/")[2]))
                await self._kernel.delete(key)
                removed += 1
        return removed


@provide
def handles_expiry(kernel: Kernel) -> Expiry:
    return _Expiry(kernel)


@hookimpl
async def delete_session(session: str, scope: str | None, cleanup: Cleanup, kernel: Kernel) -> None:
    """A handle goes with the last session that holds it: a fork, or a parent, may hold it too."""
    from quiesce.admin import session_status

    held = await _held_by(kernel, session, scope)
    handles = {handle for handle in held if await kernel.get(_key(scope, handle), type=msgspec.Raw) is not None}
    for other in await kernel.sessions() if handles else ():
        if other != session and (await session_status(kernel, other)).scope == scope:
            handles -= await _held_by(kernel, other, scope)
    await cleanup.delete(*(_key(scope, handle) for handle in handles))
    await cleanup.drop(_made_in(session, scope))


@hookimpl
async def erase_scope(scope: str, cleanup: Cleanup) -> None:
    """All at once, so that its sessions need not be compared with each other."""
    await cleanup.drop(_key(scope, ""))


async def _held_by(kernel: Kernel, session: str, scope: str | None) -> set[str]:
    made = {key.rpartition("/")[2] for key in await kernel.scan(_made_in(session, scope))}
    return made | set(re.findall(_HANDLE, msgspec.json.encode(await kernel.history(session)).decode()))


def _shape(value: Any, depth: int = 3) -> str:
    if isinstance(value, list):
        return f"list[{len(value)}]" + (f" of {_shape(value[0], depth - 1)}" if value and depth else "")
    if isinstance(value, dict) and depth:
        fields = [f"{key[:40]}: {_shape(item, depth - 1)}" for key, item in islice(value.items(), 12)]
        return ("{" + ", ".join([*fields, *["..."] * (len(value) > 12)]))[:600] + "}"
    return "None" if value is None else type(value).__name__
