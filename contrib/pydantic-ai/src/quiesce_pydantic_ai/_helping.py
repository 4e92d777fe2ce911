"""The agents and models that a hosted agent's code asks: in a tool, a processor, a validator or a capability."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.embeddings import EmbeddingModel
from pydantic_ai.images import ImageGenerationModel
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.transcription import TranscriptionModel

from quiesce import Permanent
from quiesce.adapters import Asking, Billed, Response, Run, estimated, wrap, wrap_subclasses
from quiesce.contracts.model import Listener
from quiesce.shared.backends import counted_request

from ._backend import amounts_of, billed_in, response_of
from ._capability import Durability
from ._messages import MESSAGES

_begun: ContextVar[Run[Any] | None] = ContextVar("quiesce_pydantic_ai.begun", default=None)


@cache
def count_every_model() -> None:
    """`pydantic_ai.direct` and `Embedder` go through these methods too. All are public."""
    wrap(Agent, {"iter": _starting})
    wrappers = {"request": _journalled, "request_stream": _streamed, "compact_messages": _compacting}
    wrap_subclasses(Model, {**wrappers, "batch_create": _refusing_a_batch})
    wrap_subclasses(EmbeddingModel, {"embed": _counted})
    wrap_subclasses(ImageGenerationModel, {"generate": _counted})
    wrap_subclasses(TranscriptionModel, {"transcribe": _counted})


def _starting(start: Any) -> Any:
    @asynccontextmanager
    async def start_in(run: Run[Any], agent: Any, *args: Any, **options: Any) -> AsyncIterator[Any]:
        if _begun.get() is not run:  # the hosted agent itself
            _begun.set(run)
            async with start(agent, *args, **options) as started:
                yield started
            return
        given = options.get("capabilities") or ()
        if not (Durability.from_agent(agent) or any(isinstance(each, Durability) for each in given)):
            options["capabilities"] = [*given, _Journalled()]
        with run.aside():
            async with start(agent, *args, **options) as started:
                yield started

    def start_anywhere(agent: Any, *args: Any, **options: Any) -> Any:
        run = Run.current(MESSAGES)
        if run is None or Run.is_outlived():
            return start(agent, *args, **options)
        return start_in(run, agent, *args, **options)

    return start_anywhere


class _Journalled(AbstractCapability[Any]):
    """Makes an agent's requests calls of the turn, even streamed ones, and leaves its tools as they are."""

    async def wrap_model_request(self, ctx: RunContext[Any], *, request_context: Any, handler: Any) -> ModelResponse:
        run = Run.current(MESSAGES)
        assert run
        if Run.is_outlived():
            reply: ModelResponse = await handler(request_context)
            return reply

        model = _AlreadyCounted(request_context.model)

        def request(messages: list[ModelMessage]) -> Any:
            return handler(replace(request_context, messages=messages, model=model))

        def billed(error: BaseException) -> list[Billed]:
            if model.stream is None:
                return billed_in(error)
            return [_billed_so_far(model, request_context.messages, model.stream)]

        return await _ask(run, request_context.model, request_context.messages, request, billed)


class _AlreadyCounted(WrapperModel):
    """An agent's stream is opened by the task that reads it, which is outside the call."""

    stream: StreamedResponse | None = None

    @asynccontextmanager
    async def request_stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with _opened(self.wrapped.request_stream(*args, **kwargs)) as self.stream:
            yield self.stream


@asynccontextmanager
async def _opened(request: AbstractAsyncContextManager[Any]) -> AsyncIterator[Any]:
    async with AsyncExitStack() as stack:
        with counted_request():  # not while it is read, since the reader may ask other models
            stream = await stack.enter_async_context(request)
        yield stream


async def _ask(
    run: Run[Any],
    model: Model,
    messages: list[ModelMessage],
    request: Callable[[Any], Awaitable[ModelResponse]],
    billed: Callable[[BaseException], list[Billed]] = billed_in,
) -> ModelResponse:
    async def send(final: Asking[ModelMessage], listener: Listener) -> Response[ModelMessage]:
        reply = await request(final.messages)
        return response_of(final, reply, None, reply)

    asking = Asking(model.system, model.model_name, messages, billed_in=billed)
    response = await run.ask_aside(MESSAGES, asking, send)
    reply = response.live or response.messages[0]
    assert isinstance(reply, ModelResponse)
    return reply


def _helped_by(model: Model) -> Run[Any] | None:
    """A model that only passes a request on is left alone. The hosted agent's own reaches the journal through one."""
    return None if isinstance(model, WrapperModel | FallbackModel) else Run.helped()


def _journalled(request: Any) -> Any:
    async def request_in_a_turn(model: Model, messages: list[ModelMessage], *args: Any, **kwargs: Any) -> Any:
        run = _helped_by(model)
        if run is None:
            return await request(model, messages, *args, **kwargs)
        return await _ask(run, model, messages, lambda final: request(model, final, *args, **kwargs))

    return request_in_a_turn


def _streamed(request_stream: Any) -> Any:
    @asynccontextmanager
    async def stream_in_a_turn(model: Model, messages: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        run = _helped_by(model)
        request = request_stream(model, messages, *args, **kwargs)
        if run is None:
            async with request as stream:
                yield stream
            return
        async with _opened(request) as stream:
            try:
                yield stream
            finally:
                run.count(_billed_so_far(model, messages, stream))

    return stream_in_a_turn


def _billed_so_far(model: Model, messages: list[ModelMessage], stream: StreamedResponse) -> Billed:
    reply = stream.get()
    usage = amounts_of(reply.usage)
    if not reply.usage.output_tokens:
        replies: list[ModelMessage] = [reply]
        usage = estimated(MESSAGES, messages, replies)
    return Billed(model.system, reply.model_name or model.model_name, usage)


def _counted(ask: Any, helped_by: Callable[[Any], Run[Any] | None] = lambda model: Run.helped()) -> Any:
    """For a method whose result has a `usage`."""

    async def ask_in_a_turn(model: Any, *args: Any, **kwargs: Any) -> Any:
        run = helped_by(model)
        if run is None:
            return await ask(model, *args, **kwargs)
        with counted_request():
            result = await ask(model, *args, **kwargs)
        run.count(Billed(model.system, result.model_name or model.model_name, amounts_of(result.usage)))
        return result

    return ask_in_a_turn


def _compacting(compact: Any) -> Any:
    return _counted(compact, _helped_by)


def _refusing_a_batch(create: Any) -> Any:
    async def create_outside_a_turn(*args: Any, **kwargs: Any) -> Any:
        if Run.helped():
            raise Permanent("a batch of Pydantic AI cannot be counted in a turn: use model_request for each request")
        return await create(*args, **kwargs)

    return create_outside_a_turn
