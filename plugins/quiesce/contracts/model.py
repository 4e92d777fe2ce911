"""A model: one request in, one reply out.

Each `[models.NAME]` is mounted as the call `model:NAME`, which takes `{"request": Request}` and returns a `Reply`, and
as `tokens:NAME`, which takes the same and returns a count. A failure is a `CallError`; its `code` is "rate_limited",
"overloaded", "context_overflow", "credentials", "safety" or "timeout" where one of those applies. The `meta` of
`model:NAME` has its "backend" and "model", and the "host" of any `base_url`.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import msgspec

from quiesce import CallError, Turn

from .messages import Message
from .usage import Rates

__all__ = [
    "FAILOVER",
    "OVERFLOW",
    "SAFETY",
    "Backend",
    "Busy",
    "Failover",
    "Listener",
    "Metered",
    "Meters",
    "Model",
    "Prices",
    "Reply",
    "Request",
    "Stop",
    "ToolSpec",
]

Stop = Literal["end", "tool_calls", "max_tokens", "refusal", "pause"]
FAILOVER = "failover"  # the kind of log entry that holds a Failover
OVERFLOW = "context_overflow"  # the code of a request that is too large
SAFETY = "safety"  # the code of a request that a provider's policy stops. It is neither retried nor failed over.


class Failover(msgspec.Struct, frozen=True):
    """A model failed, and the next of its route was asked."""

    model: str
    error: str
    next: str


class Busy(CallError):
    """A rate limit or an overload. `retry_after` is the seconds that the response's `headers` ask for, or 0."""

    def __init__(self, message: str, *, code: str, retry: bool = True, headers: Mapping[str, str] = {}) -> None:
        from email.utils import parsedate_to_datetime

        super().__init__(message, code=code, retry=retry)
        asked = headers.get("retry-after", "")
        seconds = 0.0
        with suppress(ValueError, OverflowError):
            seconds = parsedate_to_datetime(asked).timestamp() - time.time()
        with suppress(ValueError):
            seconds = float(asked)
        self.retry_after = seconds if seconds > 0 else 0.0


class ToolSpec(msgspec.Struct, frozen=True):
    name: str
    description: str
    input_schema: dict[str, Any]


class Request(msgspec.Struct, frozen=True, omit_defaults=True):
    """An `isolated` request is part of no conversation, so its reply is not streamed and its prompt not cached."""

    messages: list[Message]
    instructions: str = ""
    tools: list[ToolSpec] = []
    output_schema: dict[str, Any] | None = None
    isolated: bool = False

    def instructions_with_schema(self) -> str:
        """The instructions, followed by the output schema in words, for a provider that does not enforce it."""
        if self.output_schema is None:
            return self.instructions
        schema = msgspec.json.encode(self.output_schema).decode()
        asked = f"Give your final answer as JSON alone, which fits this JSON Schema: {schema}"
        return f"{self.instructions}\n\n{asked}".strip()


class Reply(msgspec.Struct, frozen=True):
    """The message's calls are whole only if `stop` is "tool_calls". After "pause", send the conversation again."""

    message: Message
    stop: Stop = "end"


class Listener(Protocol):
    """What a model reports to as it works. A `Turn` is one."""

    def output(self, kind: str, data: Any) -> None:
        """The kinds are "text" and "thinking", each with a piece of text."""

    def record_usage(self, **amounts: float) -> None:
        """Once a request, even one that fails: input_tokens (uncached), output_tokens, cache_read_tokens and
        cache_write_tokens."""


class Model(Protocol):
    async def reply(self, request: Request, listener: Listener) -> Reply: ...

    async def count_tokens(self, request: Request) -> int: ...


@dataclass(frozen=True)
class Backend:
    """Provide one to add a value of `backend`. `open` gets the rest of `[models.NAME]`, checked against `settings`."""

    name: str
    settings: type
    open: Callable[[Any], AbstractAsyncContextManager[Model]]


class Prices(Protocol):
    async def require(self, model: str | None, needed_by: str) -> None:
        """Raise an error in the config if that model, or one that it falls back on, has no price. None means all."""

    async def cost(self, model: str, amounts: Mapping[str, float]) -> float | None:
        """In dollars, of the amounts that `Listener.record_usage` takes. None if the model has no price."""

    async def rates(self, model: str) -> Rates:
        """Those of a request of an ordinary size, less the discount if the model has `batch`."""


class Metered(Listener, Protocol):
    async def record_reply(self, provider: str, model: str, amounts: Mapping[str, float]) -> None:
        """As `record_usage`, at the price of the model that answered, which a fallback or a deployment's name hides."""


class Meters(Protocol):
    def meter(
        self, turn: Turn, request: Request, name: str, provider: str, model: str, price: Mapping[str, Any] | None
    ) -> AbstractAsyncContextManager[Metered]:
        """Put it around a request to a model that is not in `[models]`. It waits for the `[[limits]]` on `name` and on
        `model`, and its listener adds the cost to the usage: by `price`, or else by the listed one."""

    def record(
        self,
        turn: Turn,
        name: str,
        provider: str,
        model: str,
        price: Mapping[str, Any] | None,
        amounts: Mapping[str, float],
    ) -> None:
        """Record what a request outside `meter` has used, with its cost: by the listed price, or else by `price`."""

    def forget(self, name: str) -> None:
        """Forget that the model of `name` had no price, since that agent has been loaded again."""
