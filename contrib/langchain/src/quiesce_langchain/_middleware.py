"""The middleware that makes an agent's model calls and tool calls calls of the turn."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.callbacks import AsyncCallbackHandler
from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt.tool_node import ToolCallRequest
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from quiesce import Permanent
from quiesce.adapters import Asking, Billed, Outcome, Response, Run
from quiesce.contracts import outputs
from quiesce.contracts.messages import Message, ToolResult
from quiesce.contracts.model import Listener, ToolSpec
from quiesce.shared.backends import counted_request

from ._messages import MESSAGES, call_of, thinking_in
from ._models import Step, names_of, response_of, sending, with_usage
from ._values import outcome_of, result_of

MARK = "quiesce"  # a key of the state that is never set. It shows that a compiled agent has the middleware.


class _State(AgentState[Any]):
    quiesce: NotRequired[Annotated[bool, PrivateStateAttr]]


class Durability(AgentMiddleware[Any, Any, Any]):
    """Put it last, so that what other middleware retries, picks or changes is what gets journalled.

    Outside a turn it does nothing.
    """

    state_schema = _State

    def __init__(self) -> None:
        self._specs: dict[str, tuple[BaseTool, ToolSpec]] = {}

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Any]) -> Any:
        _refuse_in_a_turn()
        return handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Any]) -> Any:
        _refuse_in_a_turn()
        return handler(request)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        run = Run.current(MESSAGES)
        if run is None or Run.is_outlived():
            return await handler(request)
        with run.aside() if _is_in_a_subgraph() else nullcontext():
            return await self._ask(run, request, handler)

    async def _ask(
        self, run: Run[BaseMessage], request: ModelRequest[Any], handler: Callable[[Any], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        mounted = [] if run.is_nested else run.mounted
        specs = [*(self._spec_of(tool) for tool in request.tools if isinstance(tool, BaseTool)), *mounted]
        instructions = str(request.system_message.text) if request.system_message else ""
        answers = _AllBut({spec.name for spec in specs}) if request.response_format else ()
        paid_before_failing: list[Billed] = []
        asking: Asking[BaseMessage] = Asking(
            *names_of(request.model), [*request.messages], instructions, specs, answers, lambda _: paid_before_failing
        )

        async def send(final: Asking[BaseMessage], listener: Listener) -> Response[BaseMessage]:
            kept = {spec.name for spec in final.tools}
            tools = [tool for tool in request.tools if not isinstance(tool, BaseTool) or tool.name in kept]
            changes: Any = {"tools": tools + [_as_function(spec) for spec in mounted if spec.name in kept]}
            if final is not asking:
                changes["messages"] = final.messages
            if final.instructions != instructions:
                changes["system_message"] = SystemMessage(final.instructions)
            changes["model"] = with_usage(request.model)
            step = Step(changes["model"], listener)
            token = sending.set(step)
            try:
                with counted_request(False):  # middleware after this one may ask a model of another framework
                    response = await handler(request.override(**changes))
            except BaseException:
                paid_before_failing[:] = [*step.others, *step.replies]
                raise
            finally:
                sending.reset(token)
            output = to_jsonable_python(response.structured_response, fallback=str)
            return step.with_all_billed(response_of(asking, response.result, output, response))

        response = await run.ask(asking, send)
        return response.live or ModelResponse(response.messages, _typed(response.more, request.response_format))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        run = Run.current(MESSAGES)
        call = call_of(request.tool_call)
        tool = request.tool
        if run and tool is None and not run.is_nested and any(spec.name == call.name for spec in run.mounted):
            outcome = await run.call_mounted(call)
            result = ToolResult(call.id, outcome.live or outcome.text, outcome.failed)
            return MESSAGES.from_ours(Message("user", [result]), {call.id: call.name})[0]
        if run is None or tool is None:
            return await handler(request)

        async def run_tool(args: dict[str, Any]) -> Outcome:
            try:
                return outcome_of(await handler(request.override(tool_call={**request.tool_call, "args": args})), call)
            except GraphInterrupt:
                problem = "to resume, it would run again from its start. Use HumanInTheLoopMiddleware or [permissions]"
                raise Permanent(f'"{call.name}" calls interrupt(), which is not durable: {problem}') from None

        def read(args: dict[str, Any]) -> Mapping[str, Any]:
            model = tool.tool_call_schema
            return (
                dict(model.model_validate(args)) if isinstance(model, type) and issubclass(model, BaseModel) else args
            )

        return result_of(await run.call(call, run_tool, schema=self._spec_of(tool).input_schema, read=read), call)

    def _spec_of(self, tool: BaseTool) -> ToolSpec:
        if tool.name not in self._specs or self._specs[tool.name][0] is not tool:
            function = convert_to_openai_tool(tool).get("function", {})
            self._specs[tool.name] = tool, ToolSpec(tool.name, tool.description, function.get("parameters", {}))
        return self._specs[tool.name][1]


class ShowText(AsyncCallbackHandler):
    """A chat model streams if it has a handler with these two methods."""

    run_inline = True
    ignore_chain = ignore_agent = True

    def tap_output_aiter(self, run_id: Any, output: Any) -> Any:
        return output

    tap_output_iter = tap_output_aiter

    async def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        pass  # or LangChain renders the whole conversation as text, for `on_llm_start`

    async def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        step = sending.get()
        message = getattr(chunk, "message", None)
        if step and step.listener and message:
            step.listener.output(outputs.THINKING, thinking_in(message))
            step.listener.output(outputs.TEXT, str(message.text))


class _AllBut:
    def __init__(self, names: set[str]) -> None:
        self._names = names

    def __contains__(self, name: object) -> bool:
        return name not in self._names


def _is_in_a_subgraph() -> bool:
    """As an agent that middleware runs is."""
    return "|" in get_config()["configurable"].get("checkpoint_ns", "")


def _refuse_in_a_turn() -> None:
    if Run.current(MESSAGES):
        raise Permanent("in a turn, an agent that has Durability() must be run with ainvoke, and not with invoke")


def _as_function(spec: ToolSpec) -> dict[str, Any]:
    function = {"name": spec.name, "description": spec.description, "parameters": spec.input_schema}
    return {"type": "function", "function": function}


def _typed(output: Any, response_format: Any) -> Any:
    schema = getattr(response_format, "schema", None)
    return output if output is None or isinstance(schema, dict | None) else TypeAdapter(schema).validate_python(output)
