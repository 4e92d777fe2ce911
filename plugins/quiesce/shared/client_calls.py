"""The calls that wait for a client, as keys of the ledger.

A call has either its open key or its result key, and one commit swaps the first for the second. So the first result
stands, whether it comes from one of several tabs or from the time-out. The turn's own commit removes the result.
A call's id begins with its turn's.
"""

import re
from contextlib import suppress
from typing import Any

import msgspec

from quiesce import InvalidInput, Kernel, Transaction, Turn, convert
from quiesce.contracts.client_tools import ClientCall, ClientTool
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.contracts.messages import ToolResult
from quiesce.contracts.model import ToolSpec
from quiesce.lowlevel import dump_json

__all__ = ["ClientCalls", "read_client_tools", "spec_of"]

_MOST_TOOLS = 64
_LARGEST_TOOLS = 48 << 10  # all together. They travel in the context, which has a limit of its own.
_LARGEST_RESULT = 256 << 10
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what every provider takes


def read_client_tools(declared: Any) -> list[ClientTool]:
    """Checked and sorted, so that the same tools in another order keep the cached prompt."""
    try:
        tools: list[ClientTool] = convert(msgspec.to_builtins(declared), list[ClientTool])
    except InvalidInput as error:
        raise InvalidInput(f"the client's tools do not fit: {error}") from None
    if len(tools) > _MOST_TOOLS:
        raise InvalidInput(f"a client may have at most {_MOST_TOOLS} tools, and this one has {len(tools):,}")
    if len(dump_json(tools)) > _LARGEST_TOOLS:
        raise InvalidInput(f"a client's tools may take at most {_LARGEST_TOOLS >> 10} KiB in all")
    by_name: dict[str, ClientTool] = {}
    for tool in tools:
        if not _NAME.fullmatch(tool.name):
            raise InvalidInput(f"a client's tool needs a name of 1 to 64 letters, digits, _ or -: {tool.name!r:.80}")
        if tool.name in by_name:
            raise InvalidInput(f'the client has two tools named "{tool.name}"')
        if (tool.parameters or {}).get("type", "object") != "object":
            raise InvalidInput(f'the parameters of the client\'s tool "{tool.name}" must be the schema of an object')
        by_name[tool.name] = tool
    return [by_name[name] for name in sorted(by_name)]


def spec_of(tool: ClientTool) -> ToolSpec:
    return ToolSpec(tool.name, tool.description, {"type": "object", "properties": {}, **(tool.parameters or {})})


class ClientCalls:
    """Those of one session."""

    def __init__(self, kernel: Kernel, scope: str | None, session: str) -> None:
        self._kernel = kernel
        self.collection = f"{scope_prefix(scope)}client-calls/{segment(session)}"

    async def list_open(self) -> list[ClientCall]:
        """Those without a result. One whose turn was cancelled may be among them."""
        return [*(await self._kernel.scan(f"{self.collection}/open", type=ClientCall)).values()]

    async def give_result(self, waiting: ClientCall, content: str, *, is_error: bool) -> bool:
        """False if it has one already. One that is too large becomes an error, since the turn must go on."""
        size = len(content.encode(errors="replace"))
        if size > _LARGEST_RESULT:
            content = f"the client's result has {size:,} bytes, and the limit is {_LARGEST_RESULT >> 10} KiB"
            is_error = True

        async def close(keys: Transaction) -> bool:
            if await keys.get(self._open_key(waiting)) is None:
                return False
            keys.delete(self._open_key(waiting))
            keys.put(self._result_key(waiting), ToolResult(waiting.call.id, content, is_error))
            return True

        return await self._kernel.transact(close)

    async def wait(self, turn: Turn, waiting: ClientCall, timeout: float) -> ToolResult:
        """Open the call, and park the turn until it has a result."""
        result_key = self._result_key(waiting)

        async def open_once(keys: Transaction) -> None:
            if await keys.get(result_key) is None and await keys.get(self._open_key(waiting)) is None:
                keys.put(self._open_key(waiting), waiting)

        await self._kernel.transact(open_once)
        with suppress(TimeoutError):
            reason = ("client", f'for the result of "{waiting.call.name}"')
            given: ToolResult = await turn.wait(result_key, timeout=timeout, type=ToolResult, reason=reason)
            return given
        late = ToolResult(waiting.call.id, "the client gave no result in time, so it may or may not have run", True)
        await self.give_result(waiting, str(late.content), is_error=True)
        first: ToolResult = await self._kernel.get(result_key, late, type=ToolResult)
        return first

    def forget_at_commit(self, turn: Turn, waiting: ClientCall) -> None:
        turn.state.delete(self._result_key(waiting))

    async def forget_turn(self, turn: str) -> None:
        """A cancelled turn commits nothing, so it has removed none of its own."""
        for part in ("open", "results"):  # in this order, since a result may still arrive
            for key in await self._kernel.scan(f"{self.collection}/{part}"):
                if key.rpartition("/")[2].startswith(segment(turn)):
                    await self._kernel.delete(key)

    def _open_key(self, waiting: ClientCall) -> str:
        return f"{self.collection}/open/{segment(waiting.id)}"

    def _result_key(self, waiting: ClientCall) -> str:
        return f"{self.collection}/results/{segment(waiting.id)}"
