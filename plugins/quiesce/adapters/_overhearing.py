"""What models used, read from the HTTP exchanges of a hosted agent's turn.

This sees what no framework reports: the requests of a provider's own SDK, and the part of a reply that came before
it failed. It changes neither the request nor the response.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from quiesce.shared.backends import is_counted

from ._asking import Billed
from ._exchange import Exchange
from ._wire_usage import RESPONSES, Api, api_at, background_id, billed_in_exchange, prompt_in
from ._wrapping import wrap


class Hearing:
    """Counts the exchanges of one call, or of a turn outside its calls, unless their sender reports them.

    With `keeps_reported` it keeps those too, in case the sender fails before it can.
    """

    def __init__(self, count: Callable[[Billed], None], *, keeps_reported: bool = False) -> None:
        self._count = count
        self._unfinished: list[Exchange] = []
        self._keeps_reported = keeps_reported
        self._reported: list[Exchange] = []
        self.is_open = True
        self.outer = _hearing.get()
        # The ids of the responses that the turn has started in the background, and has not yet fetched whole
        self.in_background: set[str] = self.outer.in_background if self.outer else set()

    @staticmethod
    def current() -> "Hearing | None":
        """A task that a call has left running is heard by the turn, until that ends too."""
        hearing = _hearing.get()
        while hearing and not hearing.is_open:
            hearing = hearing.outer
        return hearing

    def take_reported(self) -> list[Billed]:
        exchanges = self._reported
        self._reported = []
        bills = [billed_in_exchange(each.api, each.address, each.asked, each.take_events()) for each in exchanges]
        return [billed for billed in bills if billed]

    def api_of(self, request: Any) -> Api | None:
        path = request.url.path
        if path.rpartition("/responses/")[2].removesuffix("/cancel") in self.in_background:
            return RESPONSES
        return api_at(path) if request.method == "POST" else None

    def add(self, exchange: Exchange) -> None:
        if not is_counted():
            self._unfinished.append(exchange)
        elif self._keeps_reported:
            self._reported.append(exchange)
        else:
            return
        exchange.follow(self._finish)

    def _finish(self, exchange: Exchange) -> None:
        try:
            self._unfinished.remove(exchange)  # in one step, since the reader may be another thread
        except ValueError:
            return
        events = exchange.take_events()
        pending = background_id(events) if exchange.api is RESPONSES else None
        if pending:
            self.in_background.add(pending)
        billed = billed_in_exchange(exchange.api, exchange.address, exchange.asked, events)
        if billed:
            self.in_background.difference_update(exchange.address.split("/"))
            self._count(billed)

    def close(self) -> None:
        """Counts the streams that were not read to their end."""
        self.is_open = False
        for exchange in [*self._unfinished]:
            self._finish(exchange)


_hearing: ContextVar[Hearing | None] = ContextVar("quiesce.adapters.hearing", default=None)
# The exchanges that were heard within the `send` that is under way
_within: ContextVar[list[Exchange] | None] = ContextVar("quiesce.adapters.within", default=None)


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
    """The providers' SDKs are built on one of these two. After `httpx2.alias_httpx()` they are the same."""
    for package in {import_module(name) for name in ("httpx2", "httpx") if find_spec(name)}:
        wrap(package.Client, {"send": partial(_sending, package)})
        wrap(package.AsyncClient, {"send": partial(_sending_async, package)})


def _sending(package: Any, send: Any) -> Any:
    def send_and_listen(*args: Any, **kwargs: Any) -> Any:
        if Hearing.current() is None:
            return send(*args, **kwargs)
        with _noting_inner_exchanges() as inner:
            response = send(*args, **kwargs)
        _hear(package, response, inner)
        return response

    return send_and_listen


def _sending_async(package: Any, send: Any) -> Any:
    async def send_and_listen(*args: Any, **kwargs: Any) -> Any:
        if Hearing.current() is None:
            return await send(*args, **kwargs)
        with _noting_inner_exchanges() as inner:
            response = await send(*args, **kwargs)
        _hear(package, response, inner)
        return response

    return send_and_listen


@contextmanager
def _noting_inner_exchanges() -> Iterator[list[Exchange]]:
    inner: list[Exchange] = []
    token = _within.set(inner)
    try:
        yield inner
    finally:
        _within.reset(token)


def _hear(package: Any, response: Any, inner: list[Exchange]) -> None:
    hearing = Hearing.current()
    if hearing is None or not response.is_success:
        return
    api = hearing.api_of(response.request)
    if api is None:
        return
    exchange = Exchange(api, package, response)
    around = _within.get()
    if around is not None:
        around.append(exchange)
    # A transport may pass the request on through another client. An event hook may make one of its own.
    if not any(prompt_in(each.asked) == prompt_in(exchange.asked) for each in inner):
        hearing.add(exchange)
