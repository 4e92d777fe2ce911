"""Chat models: what their replies used, and the requests that do not pass the middleware."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from anyio.to_thread import run_sync
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from quiesce.adapters import Asking, Response, Run
from quiesce.contracts.model import Listener, Stop

from ._messages import MESSAGES

sending: ContextVar[Listener] = ContextVar("quiesce_langchain.sending")  # set within a request that is counted
_STOPS: dict[str, Stop] = {
    "length": "max_tokens",
    "max_tokens": "max_tokens",
    "content_filter": "refusal",
    "refusal": "refusal",
}


@cache
def count_every_model() -> None:
    """Middleware and tools ask models of their own, often ones that only their code can reach. A callback would see
    such a request, but could not answer it from the journal. So this wraps the two methods that they all go through.
    Outside a turn the wrappers do nothing."""
    models: Any = BaseChatModel
    agenerate = models._agenerate_with_cache  # noqa: SLF001
    generate = models._generate_with_cache  # noqa: SLF001

    @wraps(agenerate)
    async def agenerate_in_a_turn(model: Any, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> Any:
        run = Run.current(MESSAGES)
        if run is None or sending.get(False):
            return await agenerate(model, messages, *args, **kwargs)
        return await _ask_aside(run, model, messages, lambda *final: agenerate(*final, *args, **kwargs))

    @wraps(generate)
    def generate_in_a_turn(model: Any, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> Any:
        run = Run.current(MESSAGES)
        if run is None or sending.get(False) or _is_running(run.loop):
            return generate(model, messages, *args, **kwargs)
        # In one of anyio's threads, since all of asyncio's may be waiting here.
        asking = _ask_aside(run, model, messages, lambda *final: run_sync(partial(generate, *final, *args, **kwargs)))
        return asyncio.run_coroutine_threadsafe(asking, run.loop).result()

    models._agenerate_with_cache = agenerate_in_a_turn  # noqa: SLF001
    models._generate_with_cache = generate_in_a_turn  # noqa: SLF001


def _is_running(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:  # this thread has none
        return False


async def _ask_aside(
    run: Run[BaseMessage], model: Any, messages: list[BaseMessage], generate: Callable[..., Awaitable[ChatResult]]
) -> ChatResult:
    async def send(final: Asking[BaseMessage], listener: Listener) -> Response[BaseMessage]:
        token = sending.set(listener)
        try:
            result = await generate(with_usage(model), final.messages)
        finally:
            sending.reset(token)
        return response_of(final, [each.message for each in result.generations], None, result)

    with run.aside():
        response = await run.ask(Asking(*names_of(model), messages), send)
    return response.live or ChatResult(generations=[ChatGeneration(message=each) for each in response.messages])


def response_of(asking: Asking[BaseMessage], said: list[BaseMessage], more: Any, live: Any) -> Response[BaseMessage]:
    reply = next(message for message in said if isinstance(message, AIMessage))
    about = reply.response_metadata
    stop = _STOPS.get(about.get("finish_reason") or about.get("stop_reason", ""), "end")
    model = about.get("model_name") or about.get("model") or asking.model
    return Response(said, _amounts(reply), more, stop, live, (asking.provider, model))


def names_of(model: Any) -> tuple[str, str]:
    """Its provider, as in `langchain_openai`, and its own name."""
    name = getattr(model, "model_name", None) or getattr(model, "model", None) or getattr(model, "model_id", None)
    provider = type(model).__module__.partition(".")[0].removeprefix("langchain_").partition("_")[0]
    return provider, name if isinstance(name, str) else type(model).__name__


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
