"""A request to a hosted agent's model, its response, and the counting of what it used."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

import msgspec

from quiesce import Turn
from quiesce.contracts.messages import Message, Thinking
from quiesce.contracts.model import Metered, Request, Stop, ToolSpec
from quiesce.shared.backends import SAFETY_STOPS, estimate_usage

from ._dialect import Dialect, M, Translator

_CUT_SHORT = (
    "length",
    "max_tokens",
    "incomplete",
    "error",
    "context_exceeded",
    "model_length",  # Mistral
    # Anthropic
    "model_context_window_exceeded",
    "schema_enforcement_failed",
    "server_timeout",
    # Gemini
    "continuation",
    "image_other",
    "language",
    "malformed_function_call",
    "malformed_response",
    "missing_thought_signature",
    "no_image",
    "other",
    "too_many_tool_calls",
    "unexpected_tool_call",
)


class Billed(NamedTuple):
    """What one model used."""

    provider: str
    model: str
    usage: Mapping[str, float]


@dataclass
class Asking(Generic[M]):
    """A request to a model. A call to one of the `output_tools` is a typed answer, and is not shown as a call."""

    provider: str
    model: str
    messages: list[M]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    output_tools: Container[str] = ()
    billed_in: Callable[[BaseException], Sequence[Billed]] = lambda error: ()  # for a request that fails


@dataclass
class Response(Generic[M]):
    """`usage` is as `Listener.record_usage` takes it. `more` is JSON that the adapter needs back from the journal."""

    messages: list[M]
    usage: Mapping[str, float] = field(default_factory=dict)
    more: Any = None
    stop: Stop = "end"
    live: Any = None  # the framework's own object, which is None when the journal or a hook answers
    answered_by: tuple[str, str] | None = None  # the provider and the model, if the reply names them
    discarded: Sequence[Billed] = ()  # replies that were paid for on the way to this one


class CountingListener:
    def __init__(self, meter: Turn | Metered) -> None:
        self.meter = meter
        self.has_shown = False
        self.is_muted = False
        self.written = 0  # characters, for an estimate if the reply breaks off

    def output(self, kind: str, data: Any) -> None:
        self.written += len(data or "")
        if data and not self.is_muted:
            self.has_shown = True
            self.meter.output(kind, data)

    def record_usage(self, **amounts: float) -> None:
        self.meter.record_usage(**amounts)

    async def record(self, replies: Sequence[Billed]) -> None:
        for provider, model, usage in replies:
            if isinstance(self.meter, Turn):  # the plugin "models" is left out, so nothing has a price
                self.meter.record_usage(**usage)
            else:
                await self.meter.record_reply(provider, model, usage)


def stop_for(*reasons: str | None) -> Stop:
    """What the reasons that a provider or a framework gives for the end of one reply stand for."""
    given = {reason.lower().partition(":")[0] for reason in reasons if reason}
    if given.intersection(SAFETY_STOPS):
        return "refusal"
    return "max_tokens" if given.intersection(_CUT_SHORT) else "end"


def estimated(dialect: Dialect[M], sent: list[M], said: list[M]) -> dict[str, float]:
    """The usage of a request for which the provider gave none."""
    return estimate_usage(Request(Translator(dialect).to_ours(sent)), characters_in(reply_in(dialect, said)))


def reply_in(dialect: Dialect[M], messages: list[M]) -> Message:
    ours = [message for message in map(dialect.to_ours, messages) if message and message.role == "assistant"]
    return Message("assistant", [block for message in ours for block in message.content])


def characters_in(message: Message) -> int:
    thinking = [block.text for block in message.content if isinstance(block, Thinking)]
    return sum(map(len, [message.text, *thinking, *(msgspec.json.encode(call.arguments) for call in message.calls)]))
