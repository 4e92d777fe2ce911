"""Requests in both directions over one socket. Each frame is JSON, after its length."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from itertools import count
from typing import Any, Protocol, cast

import anyio
import msgspec

from quiesce import QuiesceError
from quiesce.lowlevel import dump_json, pack_error, unpack_error

_LENGTH = 4  # bytes
_LARGEST_FRAME = 64 << 20
_BRIEF = 0.002
NULL = msgspec.Raw(b"null")


class Request(msgspec.Struct, tag=True, array_like=True):
    id: int
    target: str
    args: msgspec.Raw
    opening: msgspec.Raw  # of its turn, or null


class Reply(msgspec.Struct, tag=True, array_like=True):
    id: int
    value: msgspec.Raw
    error: list[Any]


class Cancel(msgspec.Struct, tag=True, array_like=True):
    id: int


class Aside(msgspec.Struct, tag=True, array_like=True):
    """A message about a request that is under way, from either side of it."""

    id: int
    is_from_asker: bool
    message: msgspec.Raw


Frame = Request | Reply | Cancel | Aside
_decode = msgspec.json.Decoder(Frame).decode


class Gone(QuiesceError):
    """The other process has ended."""


class Asker(Protocol):
    def receive(self, message: msgspec.Raw) -> None: ...
    def finish(self, result: Any) -> None: ...
    def fail(self, error: BaseException) -> None: ...
    async def run(self) -> Any: ...


class PlainAsker:
    """For a request that has no turn."""

    def __init__(self, receive: Callable[[msgspec.Raw], None] = lambda message: None) -> None:
        self._receive = receive
        self._ended: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def receive(self, message: msgspec.Raw) -> None:
        self._receive(message)

    def finish(self, result: Any) -> None:
        if not self._ended.done():
            self._ended.set_result(result)

    def fail(self, error: BaseException) -> None:
        if not self._ended.done():
            self._ended.set_exception(error)

    async def run(self) -> Any:
        return await self._ended


class Serving:
    """A request of the other side's, while it is carried out."""

    def __init__(self, channel: "Channel", request: Request) -> None:
        self.request = request
        self.is_cancelled = False
        self.cancel_scope: anyio.CancelScope | None = None  # once its task runs
        self.on_aside: Callable[[msgspec.Raw], None] = lambda message: None
        self._channel = channel

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.cancel_scope:
            self.cancel_scope.cancel()

    def tell(self, message: bytes) -> None:
        self._channel.send(Aside(self.request.id, False, msgspec.Raw(message)))


class Channel(asyncio.Protocol):
    """`serve` carries out the other side's requests, and returns JSON."""

    def __init__(self, serve: Callable[[Serving], Awaitable[bytes]]) -> None:
        self.loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[str | None] = self.loop.create_future()  # with what was wrong, if anything
        self.asked: dict[int, Asker] = {}  # until the reply, even if the request is cancelled
        self.on_reply: Callable[[int], None] = lambda id: None
        self.ids = count(1)
        self._serve = serve
        self._serving: dict[int, tuple[Serving, asyncio.Task[None]]] = {}
        self._buffer = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.close(None)

    def close(self, problem: str | None) -> None:
        self._transport.abort()
        for serving, _ in self._serving.values():
            serving.cancel()
        if not self.closed.done():
            self.closed.set_result(problem)

    def fail_all(self, error: Callable[[], Exception]) -> None:
        asked = self.asked
        self.asked = {}
        for id, asker in asked.items():
            asker.fail(error())
            self.on_reply(id)

    def send(self, frame: Frame) -> None:
        data = dump_json(frame)
        if not self._transport.is_closing():
            self._transport.write(len(data).to_bytes(_LENGTH) + data)

    def begin(self, id: int, asker: Asker, target: str, args: Any, opening: bytes = b"null") -> None:
        self.send(Request(id, target, msgspec.Raw(dump_json(args)), msgspec.Raw(opening)))
        self.asked[id] = asker

    async def request(self, target: str, args: Any = None) -> msgspec.Raw:
        if self.closed.done():
            raise Gone("the other process has ended")
        id = next(self.ids)
        asker = PlainAsker()
        self.begin(id, asker, target, args)
        try:
            value: msgspec.Raw = await asker.run()
        finally:
            if self.asked.pop(id, None):
                self.send(Cancel(id))
        return value

    def data_received(self, data: bytes) -> None:
        began = time.perf_counter()
        self._buffer += data
        try:
            self._take_frames()
        except (ValueError, RecursionError) as error:
            return self.close(f"sent something that cannot be read ({error})")
        spent = time.perf_counter() - began
        if spent > _BRIEF:  # so that a flood takes at most a third of this side's time
            self._transport.pause_reading()
            self.loop.call_later(2 * spent, self._transport.resume_reading)
        return None

    def _take_frames(self) -> None:
        buffer = self._buffer
        while len(buffer) >= _LENGTH:
            end = _LENGTH + int.from_bytes(buffer[:_LENGTH])
            if end > _LARGEST_FRAME:
                raise ValueError(f"a message of over {_LARGEST_FRAME >> 20} MiB")
            if len(buffer) < end:
                return
            frame = _decode(bytes(buffer[_LENGTH:end]))
            del buffer[:end]
            self._take(frame)

    def _take(self, frame: Frame) -> None:
        if isinstance(frame, Request):
            serving = Serving(self, frame)
            self._serving[frame.id] = serving, asyncio.Task(self._reply_to(serving), context=Context())
        elif isinstance(frame, Reply):
            self._take_reply(frame)
        elif isinstance(frame, Aside) and not frame.is_from_asker:
            if frame.id in self.asked:
                self.asked[frame.id].receive(frame.message)
        elif frame.id in self._serving:
            serving, _ = self._serving[frame.id]
            if isinstance(frame, Cancel):
                serving.cancel()
            else:
                serving.on_aside(frame.message)

    def _take_reply(self, reply: Reply) -> None:
        asker = self.asked.pop(reply.id, None)
        if asker and reply.error:
            asker.fail(unpack_error(reply.error))
        elif asker:
            asker.finish(reply.value)
        self.on_reply(reply.id)

    async def _reply_to(self, serving: Serving) -> None:
        reply = Reply(serving.request.id, NULL, [])
        try:
            with anyio.CancelScope() as serving.cancel_scope:
                if not serving.is_cancelled:
                    reply.value = msgspec.Raw(await self._serve(serving))
        except asyncio.CancelledError:
            reply.error = pack_error(QuiesceError("it let a CancelledError escape, though nothing had cancelled it"))
        except GeneratorExit:
            raise
        except BaseException as error:
            reply.error = pack_error(error)
        finally:
            del self._serving[reply.id]
        self.send(reply)
