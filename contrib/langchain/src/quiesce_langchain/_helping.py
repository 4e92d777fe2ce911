"""The requests that do not pass `Durability()`: those of models that middleware and tools ask by themselves."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import cache, partial
from typing import Any

from anyio.to_thread import run_sync
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel, BaseLLM
from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.prompt_values import PromptValue

from quiesce import Permanent
from quiesce.adapters import Asking, Billed, Response, Run, estimated, wrap, wrap_subclasses
from quiesce.contracts.model import Listener
from quiesce.shared.backends import counted_request

from ._messages import MESSAGES
from ._models import billed_for, name_of, names_of, response_of, sending, with_usage


@cache
def count_every_model() -> None:
    """The two private methods lie inside LangChain's callbacks, which thus also hear of a reply from the journal."""
    whole = {"_agenerate_with_cache": _agenerate, "_generate_with_cache": _generate}
    streams = {"astream": _astream, "stream": _stream, "astream_events": _events, "stream_events": _events}
    wrap(BaseChatModel, whole | streams)
    wrap(BaseLLM, dict.fromkeys(["generate", "agenerate", "stream", "astream"], _completing))
    embedding = {"embed_documents": _embed, "embed_query": _embed}
    wrap_subclasses(Embeddings, embedding | {"aembed_documents": _aembed, "aembed_query": _aembed})


# Whole replies


def _agenerate(agenerate: Any) -> Any:
    async def agenerate_in_a_turn(model: Any, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> Any:
        run = _helped()
        if run:
            return await _ask_aside(run, model, messages, lambda *final: agenerate(*final, *args, **kwargs))
        with _within_a_step(model, messages) as note:
            asked = with_usage(model) if sending.get() else model
            return note(await agenerate(asked, messages, *args, **kwargs))

    return agenerate_in_a_turn


def _generate(generate: Any) -> Any:
    def generate_in_a_turn(model: Any, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> Any:
        run = _helped()
        if run is None:
            with _within_a_step(model, messages) as note:
                return note(generate(model, messages, *args, **kwargs))
        if _is_running(run.loop):  # which this blocks, so it can be no call of the turn
            with _counted_here():
                result = generate(with_usage(model), messages, *args, **kwargs)
            run.count(billed_for(model, messages, result.generations[0].message))
            return result
        # In one of anyio's threads, since all of asyncio's may be waiting here.
        asking = _ask_aside(run, model, messages, lambda *final: run_sync(partial(generate, *final, *args, **kwargs)))
        return asyncio.run_coroutine_threadsafe(asking, run.loop).result()

    return generate_in_a_turn


def _helped() -> Run[Any] | None:
    return None if sending.get() else Run.helped()


def _is_running(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:  # this thread has none
        return False


async def _ask_aside(
    run: Run[Any], model: Any, messages: list[BaseMessage], generate: Callable[..., Awaitable[ChatResult]]
) -> ChatResult:
    async def send(final: Asking[BaseMessage], listener: Listener) -> Response[BaseMessage]:
        result = await generate(with_usage(model), final.messages)
        return response_of(final, [each.message for each in result.generations], None, result)

    response = await run.ask_aside(MESSAGES, Asking(*names_of(model), messages), send)
    return response.live or ChatResult(generations=[ChatGeneration(message=each) for each in response.messages])


@contextmanager
def _within_a_step(model: Any, messages: list[BaseMessage]) -> Iterator[Callable[[ChatResult], ChatResult]]:
    """Middleware after `Durability()` may make several requests within one call. Gives a function that notes each."""
    step = sending.get()
    if step is None or Run.helped() is None:
        yield lambda result: result
        return

    def note(result: ChatResult) -> ChatResult:
        step.replies.append(billed_for(model, messages, result.generations[0].message))
        return result

    token = sending.set(step.entering(model))
    try:
        with counted_request():
            yield note
    finally:
        sending.reset(token)


# Streams, which are counted and not journalled


class _Streaming:
    """Notes a stream's chunks, and counts them however it ends."""

    def __init__(self, count: Callable[[Billed], None], model: Any, given: Any) -> None:
        self._count = count
        self._model = model
        self._given = given
        self.chunks: list[Any] = []

    def close(self) -> None:
        if not self.chunks:
            return
        reply = self.chunks[0]  # from a model that cannot stream, a whole message
        if len(self.chunks) > 1:
            reply = add_ai_message_chunks(*self.chunks)
        self._count(billed_for(self._model, _messages_in(self._given), reply))


def _counter() -> Callable[[Billed], None] | None:
    run = Run.helped()
    if run is None:
        return None
    step = sending.get()
    return step.others.append if step else run.count


@contextmanager
def _counted_here() -> Iterator[None]:
    """In a stream it lasts only while a chunk is fetched, since the reader may ask other models."""
    token = sending.set(None)  # so that its text is not shown
    try:
        with counted_request():
            yield
    finally:
        sending.reset(token)


def _messages_in(given: Any) -> list[BaseMessage]:
    if isinstance(given, PromptValue):
        return given.to_messages()
    return convert_to_messages([given] if isinstance(given, str) else given)


def _astream(astream: Any) -> Any:
    async def count(streaming: _Streaming, chunks: Any) -> AsyncIterator[Any]:
        with closing(streaming):
            async with aclosing(chunks):
                while True:
                    with _counted_here():
                        chunk = await anext(chunks, None)
                    if chunk is None:
                        return
                    streaming.chunks.append(chunk)
                    yield chunk

    def astream_in_a_turn(model: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        counter = _counter()
        if counter is None:
            return astream(model, input, *args, **kwargs)
        return count(_Streaming(counter, model, input), astream(with_usage(model), input, *args, **kwargs))

    return astream_in_a_turn


def _stream(stream: Any) -> Any:
    def count(streaming: _Streaming, chunks: Any) -> Iterator[Any]:
        with closing(streaming), closing(chunks):
            while True:
                with _counted_here():
                    chunk = next(chunks, None)
                if chunk is None:
                    return
                streaming.chunks.append(chunk)
                yield chunk

    def stream_in_a_turn(model: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        counter = _counter()
        if counter is None:
            return stream(model, input, *args, **kwargs)
        return count(_Streaming(counter, model, input), stream(with_usage(model), input, *args, **kwargs))

    return stream_in_a_turn


# Embeddings, for which LangChain drops the provider's count


@contextmanager
def _embedding(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """One that names no model, as a cache does, is counted by the one that it asks."""
    counter = _counter()
    if counter is None or name_of(model) is None:
        yield
        return
    with _counted_here():
        yield
    given = args[0] if args else kwargs.get("texts", kwargs.get("text", ""))
    texts = [given] if isinstance(given, str) else given
    sent: list[BaseMessage] = [HumanMessage(text) for text in texts]
    counter(Billed(*names_of(model), estimated(MESSAGES, sent, [])))


def _embed(embed: Any) -> Any:
    def embed_in_a_turn(model: Any, *args: Any, **kwargs: Any) -> Any:
        with _embedding(model, args, kwargs):
            return embed(model, *args, **kwargs)

    return embed_in_a_turn


def _aembed(aembed: Any) -> Any:
    async def aembed_in_a_turn(model: Any, *args: Any, **kwargs: Any) -> Any:
        with _embedding(model, args, kwargs):
            return await aembed(model, *args, **kwargs)

    return aembed_in_a_turn


# What is refused


def _events(stream_events: Any) -> Any:
    def events_in_a_turn(model: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("version") == "v3" and _counter():
            name = f'{type(model).__name__}.{stream_events.__name__}(version="v3")'
            raise Permanent(f"{name} cannot be counted in a turn: use astream or ainvoke")
        return stream_events(model, *args, **kwargs)

    return events_in_a_turn


def _completing(complete: Any) -> Any:
    def complete_outside_a_turn(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _counter():
            raise Permanent(
                f"{type(model).__name__} completes text, which cannot be counted in a turn: use a chat model"
            )
        return complete(model, *args, **kwargs)

    return complete_outside_a_turn
