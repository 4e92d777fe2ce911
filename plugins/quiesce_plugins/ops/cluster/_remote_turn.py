"""What a tool gets as its `Turn` when the turn itself is in another process."""

import asyncio
import hashlib
import itertools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, NoReturn

import anyio
import msgspec

from quiesce import CallError, Event, Generation, Kernel, State, convert

from . import _wire
from ._wire import HEARTBEAT, Answer, Ask, Call, encode


class Line:
    """The provider's end of one call: the frames that wait to go to the caller, and the questions it has to answer."""

    def __init__(self, tool: str) -> None:
        self._tool = tool
        self._loop = asyncio.get_running_loop()
        self._frames: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._asks: dict[int, asyncio.Future[Answer]] = {}
        self._numbers = itertools.count()

    def refuse(self, what: str) -> NoReturn:
        raise CallError(
            f'"{self._tool}" runs in another process than its caller, so it cannot {what}. '
            "Return the value for the caller to use, or load the tool's plugin in the caller's worker.",
            code="remote",
            retry=False,
        )

    def say(self, frame: _wire.ToCaller) -> None:
        self._loop.call_soon_threadsafe(self._frames.put_nowait, encode(frame))  # a plain `def` tool is in a thread

    def close(self) -> None:
        self._loop.call_soon(self._frames.put_nowait, None)

    async def forward(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            frame: bytes | None = encode(_wire.Alive())
            with anyio.move_on_after(HEARTBEAT):
                frame = await self._frames.get()
            if frame is None:
                return
            await send(frame)

    async def ask(
        self, verb: Literal["get", "scan", "call"], name: str, args: dict[str, Any], key: str | None = None
    ) -> Any:
        number = next(self._numbers)
        self._asks[number] = self._loop.create_future()
        try:
            self.say(Ask(number, verb, name, args, key))
            answer = await self._asks[number]
        finally:
            del self._asks[number]
        error = answer.error
        if error:
            raise CallError(error.message, code=error.code, retry=error.retry)
        return answer.value

    def answered(self, answer: Answer) -> None:
        future = self._asks.get(answer.number)
        if future and not future.done():
            future.set_result(answer)


class RemoteTurn:
    """It reads state, calls and shows output through its caller. Nothing that it would stage could join the edge."""

    paused = None

    def __init__(self, call: Call, kernel: Kernel, line: Line) -> None:
        turn = call.turn
        self.id = turn.id
        self.session = turn.session
        self.scope = turn.scope
        self.number = turn.number
        self.handler = turn.handler
        self.context = turn.context
        self.options = turn.options
        self.idempotency_key = call.idempotency_key
        self.state = _RemoteState(line)
        self._call = call
        self._kernel = kernel
        self._line = line
        self._ids = itertools.count()

    @property
    def event(self) -> Event:
        return msgspec.json.decode(self._call.turn.event, type=Event)

    @property
    def mounts(self) -> Generation:
        return self._kernel.mounts

    def now(self) -> float:
        return self._kernel.clock()

    def new_id(self) -> str:
        return hashlib.blake2b(f"{self.idempotency_key} {next(self._ids)}".encode(), digest_size=10).hexdigest()

    def output(self, kind: str, data: Any) -> None:
        self._line.say(_wire.Output(kind, data))

    def record_usage(self, **amounts: float) -> None:
        self._line.say(_wire.Usage(convert(amounts, dict[str, int | float])))

    async def call(
        self, name: str, args: Mapping[str, Any] | None = None, *, key: str | None = None, type: Any = Any
    ) -> Any:
        return convert(await self._line.ask("call", name, dict(args or {}), key), type)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._line.refuse(f"use turn.{name}")


class _RemoteState(State):
    def __init__(self, line: Line) -> None:
        self._line = line

    async def get(self, key: str, default: Any = None, *, type: Any = Any) -> Any:
        found = await self._line.ask("get", key, {})
        return convert(found[0], type) if found else default

    async def scan(self, collection: str, *, type: Any = Any, **part: Any) -> dict[str, Any]:
        found = await self._line.ask("scan", collection, part)
        return {key: convert(value, type) for key, value in found.items()}

    def put(self, key: str, *_: Any, **__: Any) -> NoReturn:
        self._line.refuse(f'write "{key}" or any other of the caller\'s state')

    delete = add = append = put
