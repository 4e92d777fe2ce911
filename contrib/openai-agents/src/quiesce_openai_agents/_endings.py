"""Why a reply ended. The SDK drops the `finish_reason` of Chat Completions, so a cut reply would pass for whole."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from agents import OpenAIChatCompletionsModel
from agents.models.chatcmpl_stream_handler import ChatCmplStreamHandler

from quiesce.adapters import stop_for, wrap
from quiesce.contracts.model import Stop

from ._items import Item

_reasons: ContextVar[list[str] | None] = ContextVar("quiesce_openai_agents.reasons", default=None)


@cache
def keep_finish_reasons() -> None:
    wrap(OpenAIChatCompletionsModel, {"_fetch_response": _fetching})
    wrap(ChatCmplStreamHandler, {"handle_stream": _handling})


@contextmanager
def finish_reasons() -> Iterator[list[str]]:
    """Collects those of the requests within it."""
    reasons: list[str] = []
    token = _reasons.set(reasons)
    try:
        yield reasons
    finally:
        _reasons.reset(token)


def stop_of(said: list[Item], reasons: list[str]) -> Stop:
    parts = [part for item in said if item.get("type") == "message" for part in item["content"]]
    if any(part.get("type") == "refusal" for part in parts):
        return "refusal"
    if any(item.get("status") == "incomplete" for item in said):
        return "max_tokens"
    return stop_for(*reasons[-1:])


def _note(completion: Any) -> None:
    reasons = _reasons.get()
    if reasons is not None:
        reasons += [
            choice.finish_reason for choice in getattr(completion, "choices", None) or () if choice.finish_reason
        ]


def _fetching(fetch: Any) -> Any:
    async def fetch_and_note(*args: Any, **kwargs: Any) -> Any:
        fetched = await fetch(*args, **kwargs)
        _note(fetched)
        return fetched

    return fetch_and_note


def _handling(handle: Any) -> Any:
    async def noted(chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
        async for chunk in chunks:
            _note(chunk)
            yield chunk

    def handle_and_note(response: Any, stream: Any, *args: Any, **kwargs: Any) -> Any:
        if _reasons.get() is not None:
            stream = noted(stream)
        return handle(response, stream, *args, **kwargs)

    return handle_and_note
