"""Result paging. A long result is stored, and only a handle to it enters the context."""

import hashlib
import re
from itertools import islice
from typing import Annotated, Any

import msgspec

from quiesce import CallError, Kernel, Plugin, Tool, Turn, lifespan, provide, settings, tool
from quiesce.contracts.keys import scope_prefix
from quiesce.contracts.names import LOAD_HANDLE, READ_RESULT
from quiesce.contracts.tools import Pager

_PREVIEW = 400
_AROUND = 80
_MATCHES = 10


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
        await self._kernel.put(_key(turn, handle), value, replace=False)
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
    known = re.fullmatch(r"result_[0-9a-f]{16}", handle)
    if not known or (value := await kernel.get(_key(turn, handle), msgspec.UNSET)) is msgspec.UNSET:
        raise CallError(f'there is no stored result "{handle[:80]}"', code="not_found", retry=False)
    return value


def _key(turn: Turn, handle: str) -> str:
    return f"{scope_prefix(turn.scope)}handles/{handle}"


def _shape(value: Any, depth: int = 3) -> str:
    if isinstance(value, list):
        return f"list[{len(value)}]" + (f" of {_shape(value[0], depth - 1)}" if value and depth else "")
    if isinstance(value, dict) and depth:
        fields = [f"{key[:40]}: {_shape(item, depth - 1)}" for key, item in islice(value.items(), 12)]
        return ("{" + ", ".join([*fields, *["..."] * (len(value) > 12)]))[:600] + "}"
    return "None" if value is None else type(value).__name__
