"""Function tools whose calls are calls of the turn, and our mounted tools as function tools."""

import copy
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from agents import FunctionTool, ToolOutputFileContent, ToolOutputImage, ToolOutputText, util
from agents.function_schema import function_schema
from agents.tool_context import ToolContext
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from quiesce import OutcomeUnknown
from quiesce.adapters import Outcome, Run, require
from quiesce.contracts.messages import Image, Text
from quiesce.contracts.model import ToolSpec

from ._doubt import WatchedTool
from ._items import ITEMS, call_of, file_item

_STRUCTURED = ToolOutputText, ToolOutputImage, ToolOutputFileContent
_evaluate_approval = require(require(util, "_approvals"), "evaluate_function_tool_approval")


class JournalledTool:
    def __init__(self, tool: FunctionTool) -> None:
        self._tool = tool
        self._watched = WatchedTool(tool)
        self.in_a_turn = copy.copy(tool)
        self.in_a_turn.on_invoke_tool = self._invoke
        self.in_a_turn.needs_approval = False  # it is asked for below, where the turn can wait
        self.in_a_turn.timeout_seconds = None  # it is applied below, so that no wait is timed

    async def _invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        tool = self._tool
        run = Run.current(ITEMS)
        call = call_of(context.tool_call_id, tool.name, arguments)
        assert run
        if call.error:
            return f"The arguments are {call.error}."
        if await self._needs_approval(context, arguments) and (denial := await run.approve(call)):
            return denial

        async def run_tool(args: dict[str, Any]) -> Outcome:
            final = arguments if args == call.arguments else json.dumps(args)
            result, is_in_doubt = await self._watched.invoke(context, final)
            if is_in_doubt:
                return _outcome(result)._replace(code=OutcomeUnknown.code)
            return _outcome(result)

        read = self._read if hasattr(tool, "__wrapped__") else None
        outcome = await run.call(
            call, run_tool, schema=tool.params_json_schema, read=read, known_as=tool.qualified_name
        )
        return outcome.value if outcome.live is None else outcome.live

    async def _needs_approval(self, context: ToolContext[Any], arguments: str) -> bool:
        """By the SDK's own rule, which asks whenever the tool would get other values than the policy is shown."""
        if isinstance(self._tool.needs_approval, bool):
            return self._tool.needs_approval
        verdict = await _evaluate_approval(self._tool, context, arguments, context.tool_call_id)
        return bool(verdict.outcome == "require_approval")

    def _read(self, args: dict[str, Any]) -> Mapping[str, Any]:
        return dict(self._parameters.model_validate(args))

    @cached_property
    def _parameters(self) -> type[BaseModel]:
        function: Any = self._tool.__wrapped__
        return function_schema(function, use_docstring_info=False, strict_json_schema=False).params_pydantic_model


def _outcome(result: Any) -> Outcome:
    """The SDK gives the model the `str` of anything but its own kinds of content. So must the journal."""
    if isinstance(result, list | tuple) and result and all(isinstance(item, _STRUCTURED) for item in result):
        return Outcome(to_jsonable_python(result, exclude_none=True), live=result)
    if isinstance(result, _STRUCTURED):
        return Outcome(result.model_dump(mode="json", exclude_none=True), live=result)
    try:
        plain = json.loads(json.dumps(result, allow_nan=False))
    except (TypeError, ValueError):
        plain = str(result)
    return Outcome(plain if str(plain) == str(result) else str(result), live=result)


def _as_output(block: Text | Image) -> Any:
    if isinstance(block, Text):
        return ToolOutputText(text=block.text)
    fields = {key: value for key, value in file_item(block).items() if key != "type"}
    return ToolOutputFileContent(**fields) if block.is_document else ToolOutputImage(**fields)


def mounted_tool(run: Run[Any], spec: ToolSpec) -> FunctionTool:
    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        call = call_of(context.tool_call_id, spec.name, arguments)
        if call.error:
            return f"The arguments are {call.error}."
        outcome = await run.call_mounted(call)
        return [*map(_as_output, outcome.live)] if outcome.live else outcome.text

    return FunctionTool(spec.name, spec.description, spec.input_schema, invoke, strict_json_schema=False)
