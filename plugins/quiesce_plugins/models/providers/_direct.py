"""One request through `pydantic_ai.direct`. Importing this imports Pydantic AI."""

from contextlib import AsyncExitStack
from functools import partial
from inspect import signature
from typing import Any, cast

from pydantic_ai import direct
from pydantic_ai import messages as theirs
from pydantic_ai.models import ModelRequestParameters, StreamedResponse, infer_model
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from quiesce import CallError
from quiesce.contracts.messages import Message
from quiesce.contracts.model import Listener, Reply, Request
from quiesce.shared.backends import (
    Conversations,
    WireTools,
    estimate_usage,
    reason_for_refusing,
    window_filled,
)

from ._errors import explain
from ._parts import to_blocks, to_request, to_response
from ._settings import Settings

_LONGEST_ID = 40  # the least that any provider allows, of those whose ids Pydantic AI does not shorten itself
_UNEXPLAINED = ("OTHER", "IMAGE_OTHER")  # Gemini's reasons for stopping early, which Pydantic AI takes for an end
_DROP_STALE_THINKING = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}


class Direct:
    def __init__(self, settings: Settings, key: str | None) -> None:
        self._settings = settings
        try:
            self._model = infer_model(settings.model, partial(_provider, settings, key))
        except Exception as error:  # each provider's SDK has its own, for credentials that it cannot find
            problem = f'"{settings.model}" cannot be used: {error}'
            raise CallError(problem, code="credentials", retry=False) from None
        self._conversations = Conversations(
            partial(to_response, settings.mark, self._model.system), to_request, _LONGEST_ID
        )
        options: dict[str, Any] = {
            "timeout": settings.timeout,
            "max_retries": settings.retries,
            "max_tokens": settings.max_tokens,
        }
        binds = self._model.system == "anthropic" and self._model.profile.get("anthropic_binds_thinking_blocks")
        if binds and "thinking" not in settings.extra:  # or a changed prefix would cost each request a refusal first
            options["anthropic_thinking"] = _DROP_STALE_THINKING
        self._options = cast(ModelSettings, {k: v for k, v in options.items() if v is not None} | settings.extra)
        self._stack = AsyncExitStack()

    async def open(self) -> None:
        await self._stack.enter_async_context(self._model)

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def reply(self, request: Request, listener: Listener) -> Reply:
        tools = WireTools(request.tools, alias_keys=True)
        stream: StreamedResponse | None = None
        try:
            async with self._stream(request, tools) as stream:
                async for event in stream:
                    if not request.isolated:
                        _show(event, listener)
        except Exception as error:
            failure = explain(error, self._settings, self._key_variable())
        else:
            return self._finish(stream.get(), tools, None if request.isolated else listener)
        finally:
            listener.record_usage(**_amounts(stream.get(), request) if stream else {"input_tokens": 0})
        raise failure  # outside the handler, so that it does not carry the request and its headers

    def _stream(self, request: Request, tools: WireTools) -> Any:
        parameters = self._parameters(request, tools)
        messages = self._conversations.convert(tools.aliased(request.messages))
        messages = self._model.prepare_messages(messages, parameters)
        return direct.model_request_stream(
            self._model, messages, model_settings=self._options, model_request_parameters=parameters, instrument=False
        )

    def _parameters(self, request: Request, tools: WireTools) -> ModelRequestParameters:
        instructions = request.instructions_with_schema().strip()
        parameters = ModelRequestParameters(
            function_tools=[
                ToolDefinition(name=t.name, description=t.description, parameters_json_schema=t.input_schema)
                for t in tools.specs
            ],
            instruction_parts=[theirs.InstructionPart(instructions)] if instructions else [],
        )
        schema = request.output_schema or {}
        # Not beside tools, which many models then cannot call.
        if (
            schema.get("type") == "object"
            and not tools.specs
            and self._model.profile.get("supports_json_schema_output")
        ):
            parameters.output_mode = "native"
            parameters.output_object = OutputObjectDefinition(schema, name="answer")
        return parameters

    def _key_variable(self) -> str:
        names = getattr(self._model.provider, "credential_env_vars", ())
        return self._settings.api_key_env or next(iter(names), "the provider's usual variable")

    def _finish(self, response: theirs.ModelResponse, tools: WireTools, listener: Listener | None) -> Reply:
        details = response.provider_details or {}
        reason = str(details.get("finish_reason") or response.finish_reason)
        if response.finish_reason == "content_filter":
            blocks = to_blocks(response, tools, self._settings.mark)
            why = details.get("refusal") or details.get("block_reason_message") or details.get("block_reason") or reason
            note = reason_for_refusing(str(why), after_text=bool(response.text))
            if listener:
                listener.output("text", note.text)
            return Reply(Message("assistant", [*blocks, note]), "refusal")
        if reason == "model_context_window_exceeded":
            raise window_filled()
        has_an_end = "finish_reason" in details or response.usage.input_tokens  # it takes a cut chat stream for a whole
        if response.state in ("incomplete", "interrupted") or not has_an_end:
            raise CallError("the model's stream ended before its reply did")
        if response.finish_reason == "error" or reason in _UNEXPLAINED:
            raise CallError(f'the model stopped with the reason "{reason}"')
        message = Message("assistant", to_blocks(response, tools, self._settings.mark))
        if response.state == "suspended":
            return Reply(message, "pause")
        if response.finish_reason == "length":
            return Reply(message, "max_tokens")
        return Reply(message, "tool_calls" if message.calls else "end")


def _provider(settings: Settings, key: str | None, name: str) -> Provider[Any]:
    if not (settings.provider or settings.base_url or key):
        return infer_provider(name)
    kind = infer_provider_class(name)
    options = dict(settings.provider)
    if settings.base_url:
        options["azure_endpoint" if "azure_endpoint" in signature(kind).parameters else "base_url"] = settings.base_url
    if key:
        options["api_key"] = key
    return kind(**options)


def _show(event: theirs.ModelResponseStreamEvent, listener: Listener) -> None:
    match event:
        case theirs.PartStartEvent(part=theirs.TextPart(content=piece)) if piece:
            listener.output("text", piece)
        case theirs.PartStartEvent(part=theirs.ThinkingPart(content=piece)) if piece:
            listener.output("thinking", piece)
        case theirs.PartDeltaEvent(delta=theirs.TextPartDelta(content_delta=more)) if more:
            listener.output("text", more)
        case theirs.PartDeltaEvent(delta=theirs.ThinkingPartDelta(content_delta=thought)) if thought:
            listener.output("thinking", thought)


def _amounts(response: theirs.ModelResponse, request: Request) -> dict[str, float]:
    usage = response.usage
    if response.parts and not usage.input_tokens:  # estimated where the provider gave no count, so that budgets hold
        written = len(response.text or "") + len(response.thinking or "")
        written += sum(len(call.args_as_json_str()) for call in response.tool_calls)
        return estimate_usage(request, written)
    return {
        "input_tokens": max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0),
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": usage.cache_read_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
    }
