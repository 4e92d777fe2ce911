"""The SDK makes a plain result of a tool's exception or timeout. This notices, since the tool may have acted first."""

import copy
from contextvars import ContextVar
from typing import Any

from agents import FunctionTool, ModelBehaviorError, function_tool
from agents.tool import default_tool_timeout_error_message, invoke_function_tool
from agents.tool_context import ToolContext

from quiesce import CallError, OutcomeUnknown, Permanent
from quiesce.adapters import require

_handled: ContextVar[list[Exception]] = ContextVar("quiesce_openai_agents.handled")


def check_the_sdk() -> None:
    """A tool that is built by hand has no such callback, so its lack on a given tool would say nothing."""
    require(function_tool(check_the_sdk).on_invoke_tool, "_on_handled_error")


class WatchedTool:
    def __init__(self, tool: FunctionTool) -> None:
        self._tool = copy.copy(tool)  # which has an invoker of its own
        invoker: Any = self._tool.on_invoke_tool
        report = getattr(invoker, "_on_handled_error", None)

        def on_error(failed: FunctionTool, error: Exception, *rest: Any) -> None:
            _handled.get().append(error)
            if report:
                report(failed, error, *rest)

        def on_timeout(context: Any, error: Exception) -> Any:
            _handled.get().append(error)
            if tool.timeout_error_function:
                return tool.timeout_error_function(context, error)
            return default_tool_timeout_error_message(tool_name=tool.name, timeout_seconds=tool.timeout_seconds or 0)

        if report and invoker is not tool.on_invoke_tool:
            invoker._on_handled_error = on_error  # noqa: SLF001  (a failure function of ours would switch off its formatter)
        self._tool.timeout_error_function = on_timeout

    async def invoke(self, context: ToolContext[Any], arguments: str) -> tuple[Any, bool]:
        """The result, and whether it stands for a failure that is not certain."""
        handled: list[Exception] = []
        token = _handled.set(handled)
        try:
            result = await invoke_function_tool(function_tool=self._tool, context=context, arguments=arguments)
        finally:
            _handled.reset(token)
        return result, not all(map(_is_certain, handled))


def _is_certain(error: Exception) -> bool:
    if isinstance(error, CallError):
        return error.code != OutcomeUnknown.code
    return isinstance(error, Permanent | ModelBehaviorError)  # the second says that the arguments do not fit
