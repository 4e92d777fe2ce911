"""A model whose requests are calls of the turn."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from agents import (
    FunctionTool,
    ItemHelpers,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    Usage,
)
from agents.items import TResponseOutputItem
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import Response as SentResponse
from openai.types.responses import ResponseCompletedEvent, ResponseOutputMessage, ResponseOutputText
from openai.types.responses.response_usage import ResponseUsage
from pydantic import TypeAdapter

from quiesce.adapters import Asking, Billed, Response, Run
from quiesce.contracts import outputs
from quiesce.contracts.model import Listener, ToolSpec

from ._endings import finish_reasons, stop_of
from ._items import ITEMS, Item

_OUTPUT: TypeAdapter[TResponseOutputItem] = TypeAdapter(TResponseOutputItem)
_COUNTS = "input_tokens", "input_tokens_details", "output_tokens", "output_tokens_details", "total_tokens"
_DELTAS = {
    "response.output_text.delta": outputs.TEXT,
    "response.refusal.delta": outputs.TEXT,
    "response.reasoning_summary_text.delta": outputs.THINKING,
    "response.reasoning_text.delta": outputs.THINKING,
}


@Model.register
class JournalledModel:
    """No subclass of `Model`, so that all else that the SDK asks of it reaches the real one."""

    def __init__(self, real: Model, *, is_aside: bool = False) -> None:
        self.real = real
        self._is_aside = is_aside  # it is not the hosted agent's own

    def _run(self) -> Run[Any] | None:
        return Run.helped() if self._is_aside else Run.current(ITEMS)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.real, name)

    async def get_response(
        self,
        system_instructions: str | None,
        input: Any,
        model_settings: Any,
        tools: list[Any],
        output_schema: Any,
        handoffs: list[Any],
        *args: Any,
        **kwargs: Any,
    ) -> ModelResponse:
        run = self._run()
        if run is None:
            given = system_instructions, input, model_settings, tools, output_schema, handoffs
            return await self.real.get_response(*given, *args, **kwargs)
        specs = [ToolSpec(t.name, t.description, t.params_json_schema) for t in tools if isinstance(t, FunctionTool)]
        specs += [ToolSpec(each.tool_name, each.tool_description, each.input_json_schema) for each in handoffs]
        items: list[Any] = ItemHelpers.input_to_new_input_list(input) if isinstance(input, str) else input
        asking = Asking("openai", name_of(self.real), items, system_instructions or "", specs)
        asking.billed_in = partial(_billed_in, asking.model)
        streams = run.streams and not self._is_aside

        async def send(final: Asking[Item], listener: Listener) -> Response[Item]:
            kept = {tool.name for tool in final.tools}
            offered = [tool for tool in tools if not isinstance(tool, FunctionTool) or tool.name in kept]
            given: Any = final.instructions or None, final.messages, model_settings, offered, output_schema, handoffs
            response = None
            model = asking.model
            with finish_reasons() as reasons:
                if streams:
                    with_usage = (*given[:2], _with_usage(model_settings), *given[3:])
                    response, model = await _streamed(self.real, listener, *with_usage, *args, **kwargs)
                response = response or await self.real.get_response(*given, *args, **kwargs)
            _make_ids_unique(response.output, items)
            said = [item.model_dump(mode="json", exclude_unset=True) for item in response.output]
            more = {"id": response.response_id, "tokens": [response.usage.input_tokens, response.usage.output_tokens]}
            stop = stop_of(said, reasons)
            return Response(said, _amounts(response.usage), more, stop, response, (asking.provider, model))

        if self._is_aside:
            response = await run.ask_aside(ITEMS, asking, send)
        else:
            response = await run.ask(asking, send)
        return response.live or _as_recorded(response)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        """Only an agent that a tool runs is asked so in a turn. It gets its reply whole, as from the journal."""
        if self._run() is None:
            async for event in self.real.stream_response(*args, **kwargs):
                yield event
            return
        reply = await self.get_response(*args, **kwargs)
        usage = ResponseUsage.model_construct(**{name: getattr(reply.usage, name) for name in _COUNTS})
        whole = SentResponse.model_construct(
            id=reply.response_id or FAKE_RESPONSES_ID, output=reply.output, usage=usage
        )
        yield ResponseCompletedEvent.model_construct(type="response.completed", response=whole, sequence_number=0)


class JournalledProvider(ModelProvider):
    def __init__(self, provider: ModelProvider) -> None:
        self._provider = provider

    def get_model(self, model_name: str | None) -> Any:
        return journalled_model(self._provider.get_model(model_name))


def journalled_model(model: Any) -> Any:
    return model if isinstance(model, JournalledModel) else JournalledModel(model)


def name_of(model: Any) -> str:
    name = model if isinstance(model, str) else getattr(model, "model", None)
    return name if isinstance(name, str) else type(model).__name__


async def _streamed(model: Model, listener: Listener, *args: Any, **kwargs: Any) -> tuple[ModelResponse | None, str]:
    """The response, or None if the model cannot stream, and the name of the model that gave it."""
    done = None
    items = []
    has_begun = False
    async with AsyncExitStack() as stack:
        try:
            events: AsyncIterator[Any] = model.stream_response(*args, **kwargs)
            if hasattr(events, "aclose"):
                stack.push_async_callback(events.aclose)
            async for event in events:
                has_begun = True
                if event.type in _DELTAS:
                    listener.output(_DELTAS[event.type], event.delta)
                elif event.type == "response.output_item.done":
                    items.append(event.item)
                elif event.type == "response.completed":
                    done = event.response
        except NotImplementedError:
            if has_begun:
                raise
            return None, name_of(model)
    if done is None:
        raise ModelBehaviorError("the model's stream ended before its response was complete")
    return ModelResponse(done.output or items, _usage(done.usage), done.id), getattr(done, "model", name_of(model))


def _with_usage(settings: ModelSettings) -> ModelSettings:
    """In a stream, the SDK asks for it only from OpenAI's own host."""
    return replace(settings, include_usage=True) if settings.include_usage is None else settings


def _billed_in(model: str, error: BaseException) -> list[Billed]:
    """The SDK raises for a reply that is incomplete. Without this private name, a streamed one is estimated."""
    usage = getattr(error, "_terminal_usage", None)
    return [Billed("openai", model, _amounts(usage))] if usage else []


def _make_ids_unique(output: list[TResponseOutputItem], earlier: list[Item]) -> None:
    """A model may use a call's id again. The SDK would then drop the earlier call and its result from requests."""
    taken = {item.get("call_id") for item in earlier}
    for at, item in enumerate(output):
        if item.type == "function_call" and item.call_id in taken:
            output[at] = item.model_copy(update={"call_id": f"{item.call_id[:30]}_{len(earlier) + at}"})


def _usage(usage: ResponseUsage | None) -> Usage:
    if usage is None:
        return Usage(requests=1)
    return Usage(requests=1, **{name: getattr(usage, name) for name in _COUNTS})


def _amounts(usage: Usage) -> dict[str, float]:
    cached = usage.input_tokens_details.cached_tokens or 0
    written = getattr(usage.input_tokens_details, "cache_write_tokens", 0) or 0
    return {
        "input_tokens": max(usage.input_tokens - cached - written, 0),
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": cached,
        "cache_write_tokens": written,
    }


def _as_recorded(response: Response[Item]) -> ModelResponse:
    more = response.more or {"id": None, "tokens": [0, 0]}
    read, written = more["tokens"]
    usage = Usage(requests=1, input_tokens=read, output_tokens=written, total_tokens=read + written)
    return ModelResponse([*map(_output_item, response.messages)], usage, more["id"])


def _output_item(item: Item) -> TResponseOutputItem:
    text = item.get("content")
    if not isinstance(text, str):
        return _OUTPUT.validate_python(item)
    content: list[Any] = [ResponseOutputText(type="output_text", text=text, annotations=[])]  # a hook wrote it
    return ResponseOutputMessage(
        id=FAKE_RESPONSES_ID, type="message", role="assistant", status="completed", content=content
    )
