"""One HTTP request to a model, and a copy of its response that is taken as its owner reads it."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from ._wire_usage import Api, Json, objects_in


class Exchange:
    """`package` is `httpx` or `httpx2`."""

    def __init__(self, api: Api, package: Any, response: Any) -> None:
        self.api = api
        self._package = package
        self._response = response
        self._chunks: list[bytes] | None = None  # as they came over the wire, while a stream is being copied

    @property
    def address(self) -> str:
        """Without the query and the user, which may hold a key."""
        url = self._response.request.url
        return f"{url.scheme}://{url.host}{url.path}"

    @cached_property
    def asked(self) -> Json:
        first = [*self._response.history, self._response][0]  # a redirected request keeps no body
        with suppress(self._package.StreamError):  # nor does one that was streamed
            return next(iter(objects_in(first.request.content)), {})
        return {}

    def follow(self, on_end: Callable[["Exchange"], None]) -> None:
        """Calls `on_end` when the response is closed, which reading it to its end also does."""
        response = self._response
        if response.is_closed:
            on_end(self)
            return
        self._chunks = []
        response.stream = _copying_stream(self._package)(response.stream, self._keep, lambda: on_end(self))

    def _keep(self, chunk: bytes) -> None:
        if self._chunks is not None:
            self._chunks.append(chunk)

    def take_events(self) -> list[Json]:
        """Those that have been read. It ends the copying."""
        chunks = self._chunks
        self._chunks = None
        decoded: list[bytes] = []
        with suppress(self._package.StreamError, self._package.DecodingError):  # it was closed unread, or cut short
            if chunks is None:
                decoded.append(self._response.content)
            else:
                headers = {"content-encoding": self._response.headers.get("content-encoding", "identity")}
                decoded.extend(self._package.Response(200, headers=headers, content=chunks).iter_bytes())
        return objects_in(b"".join(decoded))


class _CopyingStream:
    def __init__(self, stream: Any, keep: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        self._stream = stream
        self._keep = keep
        self._on_close = on_close

    def __getattr__(self, name: str) -> Any:
        """As the response reads its `elapsed` from its stream."""
        return getattr(self._stream, name)


class _CopyingSyncStream(_CopyingStream):
    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            self._keep(chunk)
            yield chunk

    def close(self) -> None:
        self._on_close()
        self._stream.close()


class _CopyingAsyncStream(_CopyingStream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                self._keep(chunk)
                yield chunk
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    async def aclose(self) -> None:
        self._on_close()
        await self._stream.aclose()


@cache
def _copying_stream(package: Any) -> Callable[..., Any]:
    """A response checks that its stream is of its own package's kind, sync or async."""
    sync = type("CopyingSyncStream", (_CopyingSyncStream, package.SyncByteStream), {})
    not_sync = type("CopyingAsyncStream", (_CopyingAsyncStream, package.AsyncByteStream), {})

    def copying(stream: Any, *args: Any) -> Any:
        kind = sync if isinstance(stream, package.SyncByteStream) else not_sync
        return kind(stream, *args)

    return copying
