"""Models: their names, and what their replies used."""

from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from quiesce.adapters import Asking, Billed, Response, estimated, stop_for
from quiesce.contracts.model import Listener

from ._messages import MESSAGES

_REASONS = "normalized_finish_reason", "finish_reason", "stop_reason", "stopReason", "done_reason"


@dataclass(frozen=True)
class Step:
    """A call that `Durability()` makes. Middleware after it may ask other models within it, or this one again."""

    model: Any
    listener: Listener | None  # None within another model, whose text is not shown
    replies: list[Billed] = field(default_factory=list)  # the whole ones
    others: list[Billed] = field(default_factory=list)  # streams and embeddings

    def entering(self, model: Any) -> "Step":
        listener = self.listener if model is self.model else None
        return replace(self, listener=listener)

    def with_all_billed(self, response: Response[BaseMessage]) -> Response[BaseMessage]:
        """By what the models said, and not by what middleware has made of that."""
        if not self.replies:
            return replace(response, discarded=self.others)
        *earlier, last = self.replies
        discarded = [*self.others, *earlier]
        return replace(response, usage=last.usage, answered_by=(last.provider, last.model), discarded=discarded)


sending: ContextVar[Step | None] = ContextVar("quiesce_langchain.sending", default=None)


def billed_for(model: Any, messages: list[BaseMessage], reply: Any) -> Billed:
    provider, name = names_of(model)
    usage = _amounts(reply)
    if not any(usage.values()):
        usage = estimated(MESSAGES, messages, [reply])
    return Billed(provider, _answered_by(reply) or name, usage)


def _answered_by(reply: AIMessage) -> str | None:
    return reply.response_metadata.get("model_name") or reply.response_metadata.get("model")


def response_of(asking: Asking[BaseMessage], said: list[BaseMessage], more: Any, live: Any) -> Response[BaseMessage]:
    reply = next(message for message in said if isinstance(message, AIMessage))
    about = reply.response_metadata
    stop = stop_for(*map(about.get, _REASONS))
    model = _answered_by(reply) or asking.model
    return Response(said, _amounts(reply), more, stop, live, (asking.provider, model))


def names_of(model: Any) -> tuple[str, str]:
    """Its provider, as in `langchain_openai`, and its own name."""
    provider = type(model).__module__.partition(".")[0].removeprefix("langchain_").partition("_")[0]
    return provider, name_of(model) or type(model).__name__


def name_of(model: Any) -> str | None:
    name = getattr(model, "model_name", None) or getattr(model, "model", None) or getattr(model, "model_id", None)
    return name if isinstance(name, str) else None


def with_usage(model: Any) -> Any:
    """In a stream, ChatOpenAI asks for it only from OpenAI's own host. One that was told not to ask is left so."""
    if getattr(model, "stream_usage", False) is None:
        return model.model_copy(update={"stream_usage": True})
    return model


def _amounts(reply: AIMessage) -> dict[str, float]:
    usage: Any = reply.usage_metadata or {}
    details = usage.get("input_token_details", {})

    def total(ending: str) -> int:
        """OpenAI's keys may start with the tier of service, as in "priority_cache_read"."""
        return sum(count or 0 for key, count in details.items() if key.endswith(ending))

    # Anthropic's writes come by how long they are kept, and then "cache_creation" is 0.
    for_an_hour = total("ephemeral_1h_input_tokens")
    written = max(total("cache_creation"), total("ephemeral_5m_input_tokens") + for_an_hour)
    amounts: dict[str, float] = {
        "input_tokens": max(usage.get("input_tokens", 0) - total("cache_read") - written, 0),
        "output_tokens": usage.get("output_tokens", 0),
        "cache_read_tokens": total("cache_read"),
        "cache_write_tokens": written,
    }
    if for_an_hour:
        amounts["cache_write_1h_tokens"] = for_an_hour
    return amounts
