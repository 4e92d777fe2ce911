"""Serving a turn that is itself in another process, as when one worker calls another's isolated tool."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec

from .._edge._turn import Turn
from .._values import _json
from ._far import Code
from ._far_turn import FarTurn
from ._near import NearEnd


def serve_turn(turn: Turn, send: Callable[[bytes], None], part: str = "") -> NearEnd:
    """Serve a turn to code in another process, which has a `FarEnd`. Call it in the tool, handler or hook.

    `send` takes a message for the far end. `part` tells apart several that serve one call, such as a hook and the tool.
    """
    given: object = turn
    if isinstance(given, FarTurn):
        return _Relay(given._code, send, part)  # noqa: SLF001
    return NearEnd(turn, send, part)


class _Relay(NearEnd):
    """The messages pass through as they are, so the true near end keeps the lockstep."""

    def __init__(self, code: Code, send: Callable[[bytes], None], part: str) -> None:
        self.has_acted = True
        self._code = code
        self._send = send
        self._part = part
        self._ended: asyncio.Future[Any] = code.loop.create_future()

    def opening(self) -> bytes:
        opening = self._code.hand_on(self._send)
        return _json.dumps(msgspec.structs.replace(opening, seed=f"{opening.seed} {self._part}"))

    def receive(self, message: bytes | msgspec.Raw) -> None:
        self._code.send(bytes(message))

    def finish(self, result: Any) -> None:
        if not self._ended.done():
            self._ended.set_result(result)

    def fail(self, error: BaseException) -> None:
        if not self._ended.done():
            self._ended.set_exception(error)

    async def run(self) -> Any:
        try:
            return await self._ended
        finally:
            self._code.take_back()
