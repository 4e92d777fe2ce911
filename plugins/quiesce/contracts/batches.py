"""Asking a model through its provider's batches: what a backend offers, and what the plugin `batches` makes of it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any, NamedTuple, Protocol, runtime_checkable

import msgspec

from quiesce import CallError, Transaction, Turn

from .model import Listener, Reply, Request
from .usage import Rates

__all__ = [
    "BATCH",
    "KEYS",
    "BatchApi",
    "BatchFailed",
    "BatchSettings",
    "Batched",
    "Batcher",
    "BatchingModel",
    "Declined",
    "Line",
    "NoSuchBatch",
    "Quote",
    "Result",
    "Undecided",
]

BATCH = "batch"  # the kind of a turn's wait for a batch, and the key in the `meta` of a model that may wait for one
KEYS = "batches/"  # begins the keys of all that is gathered. A scope's requests and replies are under its own prefix.

_Seconds = Annotated[float, msgspec.Meta(gt=0, le=30 * 86400)]


class BatchSettings(msgspec.Struct, frozen=True):
    """`batch` in `[models.NAME]`. The times are in seconds, and `discount` is the share that is taken off the price."""

    gather: Annotated[float, msgspec.Meta(ge=0, le=86400)] = 10.0
    poll: _Seconds = 30.0
    deadline: _Seconds = 2 * 86400.0
    discount: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.5


class Quote(msgspec.Struct, frozen=True):
    """A model's present rates, and the usage that is expected of a request."""

    rates: Rates = {}
    expected: dict[str, float] = {}


class Line(NamedTuple):
    """One request as its provider takes it in a batch, and the headers that the batch then needs."""

    data: bytes
    headers: Mapping[str, str] = {}


class Result(NamedTuple):
    """`body` is the provider's reply, as JSON. With neither it nor an `error`, the request expired or was cancelled."""

    id: str
    body: Any = None
    error: CallError | None = None


class Declined(Exception):
    """The provider has certainly not done what it was asked."""

    def __init__(self, error: CallError) -> None:
        super().__init__(str(error))
        self.error = error


class NoSuchBatch(Declined):
    """The provider does not know what was asked for."""


class BatchFailed(Declined):
    """The provider took a batch, and then refused it whole."""


class Undecided(Exception):
    """A batch at the provider may be the one that is looked for, and does not show that yet."""


class BatchApi(Protocol):
    """A provider's batches. Ours has a `name`, which begins the id of each of its requests, and theirs an `id`.

    Each method that asks the provider may raise `Declined`, or a `CallError` if the outcome is not known.
    """

    most_requests: int
    most_bytes: int

    def line(self, id: str, request: Request) -> Line: ...

    async def prepare(self, name: str, lines: Sequence[Line]) -> str:
        """Do all that costs nothing, such as an upload. The result is stored, and comes back as `prepared`."""

    async def submit(self, name: str, prepared: str, lines: Sequence[Line]) -> str:
        """Start the batch, and return its id. It must never send its request twice."""

    async def find(self, name: str, prepared: str, size: int, others: Collection[str]) -> str | None:
        """The id that a `submit` of `size` requests got, if any, which is none of `others`; or `Undecided`."""

    async def has_ended(self, id: str) -> bool: ...

    def results(self, id: str) -> AsyncIterator[Result]:
        """Of a batch that has ended, in any order. It may raise `BatchFailed`."""

    async def cancel(self, id: str) -> None: ...

    async def discard(self, id: str | None, prepared: str) -> None:
        """Delete what the provider keeps of a batch that has ended, or was never started."""

    def read(self, request: Request, body: Any, listener: Listener) -> Reply:
        """As `Model.reply`, from a result's `body`."""


@runtime_checkable
class BatchingModel(Protocol):
    """A `Model` that can have `batch` in its section."""

    def batches(self) -> BatchApi: ...


class Batched(Protocol):
    def is_awaited(self, turn: Turn) -> bool:
        """Whether an earlier attempt at this call has begun to wait for this model."""

    async def reply(
        self,
        turn: Turn,
        request: Request,
        listener: Listener,
        quote: Quote,
        permit: Callable[[], AbstractAsyncContextManager[object]],
        live: Callable[[], Awaitable[Reply]],
    ) -> Reply:
        """Park the turn until a batch has the reply, or else ask `live`. The request is stored within the `permit`."""


class Batcher(Protocol):
    """With no `settings`, a model has no `batch`. It then only finishes what was begun while it had."""

    def batched(self, model: str, api: BatchApi, settings: BatchSettings | None) -> Batched: ...

    async def gather(
        self, model: str, api: BatchApi, settings: BatchSettings | None, rates: Callable[[], Awaitable[Rates]]
    ) -> None:
        """Submit that model's requests and collect their results, beside every other worker, until it is cancelled."""

    async def has_leftovers(self) -> bool:
        """Whether any model has something to gather. It looks after a moment, which a short command never sees."""

    async def has_call(self, keys: Transaction, call: str) -> bool:
        """True from when the call's request is stored until its turn ends."""

    async def committed(self, call: str) -> Mapping[str, float]:
        """The usage that is expected of a call whose request may be billed, even if nobody reads its reply."""
