"""Requests in both directions over one socket.

A frame is two lengths, a head and a body. Both are JSON, but only the head is read here, since the body may be large.
"""

import asyncio
import struct
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from itertools import count
from typing import Any, Protocol, cast

import anyio
import msgspec

from quiesce import QuiesceError
from quiesce.lowlevel import dump_json, pack_error, unpack_error

_LENGTHS = struct.Struct("!II")
_ROOM = 256 << 10  # bytes, to read into
_LARGEST_FRAME = 1 << 30  # one message may hold many writes, or a whole scan
_BRIEF = 0.002
NULL = msgspec.Raw(b"null")


class Request(msgspec.Struct, tag=True, array_like=True):
    id: int
    target: str
    opening: msgspec.Raw  # of its turn, or null
    labels: dict[str, str] = {}  # for the lines that it prints
    traceparent: str = ""


class Reply(msgspec.Struct, tag=True, array_like=True):
    id: int
    error: list[Any]


class Cancel(msgspec.Struct, tag=True, array_like=True):
    id: int


class Aside(msgspec.Struct, tag=True, array_like=True):
    """A message about a request that is under way, from either side of it."""

    id: int
    is_from_asker: bool


Head = Request | Reply | Cancel | Aside
_decode = msgspec.json.Decoder(Head).decode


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

    def __init__(self, channel: "Channel", request: Request, args: msgspec.Raw) -> None:
        self.request = request
        self.args = args
        self.is_cancelled = False
        self.cancel_scope: anyio.CancelScope | None = None  # once its task runs
        self.on_aside: Callable[[msgspec.Raw], None] = lambda message: None
        self._channel = channel

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.cancel_scope:
            self.cancel_scope.cancel()

    def tell(self, message: bytes) -> None:
        self._channel.send(Aside(self.request.id, False), message)


class Channel(asyncio.BufferedProtocol):
    """`serve` carries out the other side's requests, and returns JSON."""

    def __init__(self, serve: Callable[[Serving], Awaitable[bytes]]) -> None:
        self.loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[str | None] = self.loop.create_future()  # with what was wrong, if anything
        self.asked: dict[int, Asker] = {}  # until the reply, even if the request is cancelled
        self.on_reply: Callable[[int], None] = lambda id: None
        self.ids = count(1)
        self._serve = serve
        self._serving: dict[int, tuple[Serving, asyncio.Task[None]]] = {}
        self._room = memoryview(bytearray(_ROOM))
        self._unfinished = bytearray()  # the start of a frame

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

    def send(self, head: Head, body: bytes = b"") -> None:
        data = dump_json(head)
        if not self._transport.is_closing():
            self._transport.write(_LENGTHS.pack(len(data), len(body)) + data + body)

    def begin(self, request: Request, asker: Asker, args: Any) -> None:
        self.send(request, dump_json(args))
        self.asked[request.id] = asker

    async def request(self, target: str, args: Any = None) -> msgspec.Raw:
        if self.closed.done():
            raise Gone("the other process has ended")
        id = next(self.ids)
        asker = PlainAsker()
        self.begin(Request(id, target, NULL), asker, args)
        try:
            value: msgspec.Raw = await asker.run()
        finally:
            if self.asked.pop(id, None):
                self.send(Cancel(id))
        return value

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._room

    def buffer_updated(self, nbytes: int) -> None:
        began = time.perf_counter()
        try:
            self._take_bytes(self._room[:nbytes])
        except (ValueError, RecursionError) as error:
            return self.close(f"sent something that cannot be read ({error})")
        spent = time.perf_counter() - began
        if spent > _BRIEF:  # so that a flood takes at most a third of this side's time
            self._transport.pause_reading()
            self.loop.call_later(2 * spent, self._transport.resume_reading)
        return None

    def _take_bytes(self, data: memoryview) -> None:
        if self._unfinished:
            self._unfinished += data
            data = memoryview(self._unfinished)
        taken = self._take_frames(data)
        if taken or not self._unfinished:
            self._unfinished = bytearray(data[taken:])

    def _take_frames(self, data: memoryview) -> int:
        """Returns how many bytes the whole ones took."""
        start = 0
        while len(data) - start >= _LENGTHS.size:
            head_size, body_size = _LENGTHS.unpack_from(data, start)
            if head_size + body_size > _LARGEST_FRAME:
                raise ValueError(f"a message of over {_LARGEST_FRAME >> 20} MiB")
            head = start + _LENGTHS.size
            body = head + head_size
            end = body + body_size
            if len(data) < end:
                break
            self._take(_decode(bytes(data[head:body])), msgspec.Raw(bytes(data[body:end])))
            start = end
        return start

    def _take(self, frame: Head, body: msgspec.Raw) -> None:
        if isinstance(frame, Request):
            serving = Serving(self, frame, body)
            self._serving[frame.id] = serving, asyncio.Task(self._reply_to(serving), context=Context())
        elif isinstance(frame, Reply):
            self._take_reply(frame, body)
        elif isinstance(frame, Aside) and not frame.is_from_asker:
            if frame.id in self.asked:
                self.asked[frame.id].receive(body)
        elif frame.id in self._serving:
            serving, _ = self._serving[frame.id]
            if isinstance(frame, Cancel):
                serving.cancel()
            else:
                serving.on_aside(body)

    def _take_reply(self, reply: Reply, value: msgspec.Raw) -> None:
        asker = self.asked.pop(reply.id, None)
        if asker and reply.error:
            asker.fail(unpack_error(reply.error))
        elif asker:
            asker.finish(value)
        self.on_reply(reply.id)

    async def _reply_to(self, serving: Serving) -> None:
        reply = Reply(serving.request.id, [])
        value = b"null"
        try:
            with anyio.CancelScope() as serving.cancel_scope:
                if not serving.is_cancelled:
                    value = await self._serve(serving)
        except asyncio.CancelledError:
            reply.error = pack_error(QuiesceError("it let a CancelledError escape, though nothing had cancelled it"))
        except GeneratorExit:
            raise
        except BaseException as error:
            reply.error = pack_error(error)
        finally:
            del self._serving[reply.id]
        self.send(reply, value)
