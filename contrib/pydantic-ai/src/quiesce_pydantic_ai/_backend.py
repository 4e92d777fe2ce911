"""Each of Pydantic AI's durable operations as a call of the turn."""

import dataclasses
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from pydantic import BaseModel
from pydantic_ai import RunContext
from pydantic_ai import messages as theirs
from pydantic_ai.durable_exec import (
    CapabilityOperationId,
    DurableOperation,
    DurableOperationBackend,
    JournalOperationNamer,
    ModelRequestId,
    ModelRequestParams,
    ToolsetCallToolId,
    ToolsetCallToolParams,
    durable_unit_scope,
)
from pydantic_ai.exceptions import FallbackExceptionGroup
from pydantic_ai.messages import InstructionPart, ModelMessage, ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.usage import RequestUsage

from quiesce import OutcomeUnknown
from quiesce.adapters import Asking, Billed, Outcome, Response, Run, stop_for
from quiesce.contracts import outputs
from quiesce.contracts.model import Listener, ToolSpec

from ._messages import MESSAGES
from ._toolsets import model_s_call

Operation = DurableOperation[Any, Any, Any]

_listener: ContextVar[Listener] = ContextVar("quiesce_pydantic_ai.listener")
_TIMED_OUT = "Timed out after "  # a tool's `timeout` comes as a plain `ModelRetry`, with these words
_NAMER = JournalOperationNamer("agent")


async def show_text(ctx: RunContext[Any], events: AsyncIterable[theirs.AgentStreamEvent]) -> None:
    listener = _listener.get(None)
    async for event in events:
        if listener is None:
            continue
        if isinstance(event, theirs.PartStartEvent) and isinstance(event.part, theirs.TextPart):
            listener.output(outputs.TEXT, event.part.content)
        elif isinstance(event, theirs.PartStartEvent) and isinstance(event.part, theirs.ThinkingPart):
            listener.output(outputs.THINKING, event.part.content)
        elif isinstance(event, theirs.PartDeltaEvent) and isinstance(event.delta, theirs.TextPartDelta):
            listener.output(outputs.TEXT, event.delta.content_delta)
        elif isinstance(event, theirs.PartDeltaEvent) and isinstance(event.delta, theirs.ThinkingPartDelta):
            listener.output(outputs.THINKING, event.delta.content_delta)


class Backend(DurableOperationBackend[dict[str, Any]]):
    """The base class makes one for each model request, and binds both ways of asking to it."""

    def __init__(self) -> None:
        self.streamed: Operation | None = None

    def bind(self, operation: Operation) -> "_Bound":
        if isinstance(operation.operation_id, ModelRequestId) and operation.operation_id.streaming:
            self.streamed = operation
        return _Bound(operation, self)

    def config_for_tool(self, operation: Operation, *, tool: object | None, tool_name: str) -> dict[str, Any]:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


class _Bound:
    def __init__(self, operation: Operation, backend: Backend) -> None:
        self._operation = operation
        self._backend = backend

    @property
    def operation(self) -> Operation:
        return self._operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        operation = self._operation
        run = Run.current(MESSAGES)
        if run is None:
            return await operation.handler(params)
        if isinstance(operation.operation_id, ModelRequestId):
            streamed = self._backend.streamed if run.streams and _can_stream(params.run_context.model) else None
            return await _ask(run, operation, streamed or operation, params)
        if isinstance(operation.operation_id, ToolsetCallToolId):
            return await _call_tool(run, operation, params)
        return await _step(run, operation, params)


async def _as_unit(operation: Operation, params: Any) -> Any:
    with durable_unit_scope():
        return await operation.handler(params)


async def _ask(run: Run[ModelMessage], operation: Operation, sending: Operation, params: ModelRequestParams) -> Any:
    """The run gets what it expects of `operation`, even if the request is sent as a stream."""
    assert isinstance(operation.operation_id, ModelRequestId)
    given = params.model_request_parameters
    tools = [*given.function_tools, *given.output_tools]
    asking = Asking(
        params.model_id.partition(":")[0] if params.model_id else params.run_context.model.system,
        operation.operation_id.model_name,
        params.messages,
        InstructionPart.join(given.instruction_parts or []) or "",
        [ToolSpec(tool.name, tool.description or "", tool.parameters_json_schema) for tool in tools],
        {tool.name for tool in given.output_tools},
        billed_in,
    )

    async def send(final: Asking[ModelMessage], listener: Listener) -> Response[ModelMessage]:
        token = _listener.set(listener)
        try:
            result = await _as_unit(sending, params if final is asking else _as_changed(params, asking, final))
        finally:
            _listener.reset(token)
        # A streamed response may come wrapped, with what the run must know to read it.
        response = result if isinstance(result, ModelResponse) else result.response
        result = result if sending is operation else response
        more = None if response is result else operation.result_codec.dump(result)
        return response_of(asking, response, more, result)

    if params.attempt > 1 or any(map(_is_correction, params.run_context.messages[-1:])):
        run.retract("the reply was rejected")
    response = await run.ask(asking, send)
    if response.live is not None:
        return response.live
    if response.more is not None:
        return operation.result_codec.load(response.more)
    return response.messages[0] if response.messages else ModelResponse([])


def response_of(asking: Asking[ModelMessage], response: ModelResponse, more: Any, live: Any) -> Response[ModelMessage]:
    as_given = (response.provider_details or {}).get("finish_reason")  # Pydantic AI has no word for some
    stop = stop_for(response.finish_reason, as_given and str(as_given))
    answered_by = response.provider_name or asking.provider, response.model_name or asking.model
    discarded = _billed(response.failed_attempts or ())
    return Response([response], amounts_of(response.usage), more, stop, live, answered_by, discarded)


def _can_stream(model: object) -> bool:
    if isinstance(model, WrapperModel):
        return _can_stream(model.wrapped)
    if isinstance(model, FallbackModel):
        return False  # in a stream it falls back only before the first event, and never on what a reply says
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return not isinstance(model, Model) or type(model).request_stream is not Model.request_stream


def _is_correction(message: ModelMessage) -> bool:
    return any(getattr(part, "part_kind", "") in ("retry-prompt", "retry-feedback") for part in message.parts)


def _as_changed(params: ModelRequestParams, first: Asking[Any], final: Asking[Any]) -> ModelRequestParams:
    given = params.model_request_parameters
    kept = {tool.name for tool in final.tools}
    given = replace(given, function_tools=[tool for tool in given.function_tools if tool.name in kept])
    if final.instructions != first.instructions:
        given = replace(given, instruction_parts=[InstructionPart(final.instructions)])
    return replace(params, messages=final.messages, model_request_parameters=given)


def _billed(attempts: Sequence[theirs.ModelRequestAttempt]) -> list[Billed]:
    return [
        Billed(each.provider_name or "", each.model_name, amounts_of(each.usage)) for each in attempts if each.usage
    ]


def billed_in(error: BaseException) -> list[Billed]:
    """A FallbackModel that fails may have paid for replies that it rejected."""
    return _billed(error.attempts if isinstance(error, FallbackExceptionGroup) else ())


def amounts_of(usage: RequestUsage) -> dict[str, float]:
    cached = {"cache_read_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {"input_tokens": usage.input_tokens - sum(cached.values()), "output_tokens": usage.output_tokens, **cached}


async def _call_tool(run: Run[Any], operation: Operation, params: ToolsetCallToolParams) -> Any:
    call = model_s_call.get()
    tool = params.tool
    assert tool is not None

    def validated(args: dict[str, Any]) -> dict[str, Any]:
        return params.tool_args if args == call.arguments else tool.args_validator.validate_python(args)

    async def run_tool(args: dict[str, Any]) -> Outcome:
        final = params if args == call.arguments else replace(params, tool_args=validated(args))
        result = await _as_unit(operation, final)
        if result.kind == "tool_return" and type(result.result) in (str, int, bool) and not result.side_effects:
            return Outcome(result.result, live=result)  # as most are, so the codec is spared
        outcome = _outcome(operation.result_codec.dump(result))._replace(live=result)
        if outcome.failed and outcome.text.startswith(_TIMED_OUT):
            return outcome._replace(code=OutcomeUnknown.code)
        return outcome

    schema = tool.tool_def.parameters_json_schema
    outcome = await run.call(
        call, run_tool, schema=schema, read=lambda args: _flat(validated(args), args), known_as=params.name
    )
    if outcome.code == OutcomeUnknown.code and _TIMED_OUT not in outcome.text:
        # A crash cut it short. It may have acted, and `tool_calls_limit` counts only the calls that succeed.
        params.ctx.usage.tool_calls += 1
    return outcome.live or operation.result_codec.load(_payload(outcome))


def _flat(validated: dict[str, Any], sent: dict[str, Any]) -> Mapping[str, Any]:
    """A tool whose one parameter is a model shows that model's fields as its parameters."""
    if len(validated) != 1 or validated.keys() <= sent.keys():
        return validated
    [only] = validated.values()
    if isinstance(only, BaseModel) or dataclasses.is_dataclass(only):
        return vars(only)
    return only if isinstance(only, dict) else validated


def _outcome(payload: Any) -> Outcome:
    rest = {key: value for key, value in payload.items() if value is not None and key not in ("result", "message")}
    if "result" in payload:
        return Outcome(payload["result"], native=None if rest == {"kind": "tool_return"} else rest)
    if "message" in payload:
        return Outcome(payload["message"], failed=True, native=rest)
    return Outcome(None, native=rest, is_final=False)  # the framework has yet to say what became of it


def _payload(outcome: Outcome) -> dict[str, Any]:
    rest = outcome.native or {"kind": "tool_failed" if outcome.failed else "tool_return"}
    return {**rest, "message" if outcome.failed else "result": outcome.value} if outcome.is_final else rest


async def _step(run: Run[Any], operation: Operation, params: Any) -> Any:
    """A capability's own operation, a count of tokens, a compaction. Their arguments tell parallel ones apart."""

    async def run_step() -> Outcome:
        result = await _as_unit(operation, params)
        return Outcome(operation.result_codec.dump(result))

    id = operation.operation_id
    args = {}
    if isinstance(id, CapabilityOperationId):
        given = getattr(params, "arguments", {})
        args = {name: value for name, value in given.items() if isinstance(value, str | int | bool)}
    outcome = await run.step(_NAMER.operation_name(id).removeprefix("agent__"), run_step, args)
    return operation.result_codec.load(outcome.value)
