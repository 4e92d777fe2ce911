"""What models used, read from the HTTP exchanges of a hosted agent's turn.

This sees what no framework reports: the requests of a provider's own SDK, and the part of a reply that came before
it failed. It changes neither the request nor the response.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from quiesce.shared.backends import is_counted

from ._asking import Billed
from ._wire_usage import Api, api_at, billed_in_exchange
from ._wrapping import wrap


@dataclass(eq=False)
class Exchange:
    """A request to a model, and as much of the response as has been read."""

    api: Api
    response: Any
    chunks: list[bytes] = field(default_factory=list)

    def billed(self) -> Billed | None:
        return billed_in_exchange(self.api, self.response.request, b"".join(self.chunks))


class Hearing:
    """Counts the exchanges of one call, or of a turn outside its calls, unless their sender reports them.

    With `keeps_reported` it keeps those too, in case the sender fails before it can.
    """

    def __init__(self, count: Callable[[Billed], None], *, keeps_reported: bool = False) -> None:
        self._count = count
        self._unfinished: list[Exchange] = []
        self._keeps_reported = keeps_reported
        self._reported: list[Exchange] = []

    def reported(self) -> list[Billed]:
        return [billed for exchange in self._reported if (billed := exchange.billed())]

    def add(self, exchange: Exchange) -> None:
        if not is_counted():
            self._unfinished.append(exchange)
        elif self._keeps_reported:
            self._reported.append(exchange)
        else:
            return
        if exchange.response.is_closed:
            exchange.chunks.append(exchange.response.content)
            self.finish(exchange)
        else:
            _copy_as_read(exchange, self.finish)

    def finish(self, exchange: Exchange) -> None:
        if exchange in self._unfinished:
            self._unfinished.remove(exchange)
            billed = exchange.billed()
            if billed:
                self._count(billed)

    def close(self) -> None:
        """Counts the streams that were not read to their end."""
        for exchange in [*self._unfinished]:
            self.finish(exchange)


_hearing: ContextVar[Hearing | None] = ContextVar("quiesce.adapters.hearing", default=None)


@contextmanager
def overhearing(hearing: Hearing | None) -> Iterator[None]:
    token = _hearing.set(hearing)
    try:
        yield
    finally:
        _hearing.reset(token)
        if hearing:
            hearing.close()


@cache
def overhear_http_clients() -> None:
    """The providers' SDKs are built on one of these two."""
    for package in filter(find_spec, ["httpx2", "httpx"]):
        module = import_module(package)
        wrap(module.Client, {"send": _sending})
        wrap(module.AsyncClient, {"send": _sending_async})


def _sending(send: Any) -> Any:
    def send_and_listen(*args: Any, **kwargs: Any) -> Any:
        return _heard(send(*args, **kwargs))

    return send_and_listen


def _sending_async(send: Any) -> Any:
    async def send_and_listen(*args: Any, **kwargs: Any) -> Any:
        return _heard(await send(*args, **kwargs))

    return send_and_listen


def _heard(response: Any) -> Any:
    hearing = _hearing.get()
    if hearing and response.request.method == "POST" and response.is_success:
        api = api_at(response.request.url.path)
        if api:
            hearing.add(Exchange(api, response))
    return response


def _copy_as_read(exchange: Exchange, finish: Callable[[Exchange], None]) -> None:
    """Every way to read a response's decoded body goes through one of these two methods."""
    response = exchange.response
    read = response.iter_bytes
    read_async = response.aiter_bytes

    def iter_bytes(*args: Any, **kwargs: Any) -> Iterator[bytes]:
        for chunk in read(*args, **kwargs):
            exchange.chunks.append(chunk)
            yield chunk
        finish(exchange)

    async def aiter_bytes(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        async with aclosing(read_async(*args, **kwargs)) as chunks:
            async for chunk in chunks:
                exchange.chunks.append(chunk)
                yield chunk
        finish(exchange)

    response.iter_bytes = iter_bytes
    response.aiter_bytes = aiter_bytes
