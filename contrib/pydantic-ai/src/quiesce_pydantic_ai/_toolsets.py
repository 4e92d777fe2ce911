"""The agent's toolsets on their way to the journal, and our mounted tools as one more.

Pydantic AI's base class journals only the toolsets that have an id and that an agent was built with. So it is given
one, the `Carrier`, and each toolset of a run passes its calls through that.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext, ToolDefinition, ToolFailed
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator, core_schema

from quiesce.adapters import Outcome, Run
from quiesce.contracts.messages import ToolCall

from ._messages import MESSAGES, user_content

# The call as the model made it. By the time that a toolset gets it, a wrapper may have renamed it.
model_s_call: ContextVar[ToolCall] = ContextVar("quiesce_pydantic_ai.call")
_ANY_OBJECT = SchemaValidator(core_schema.dict_schema())  # the call path checks the arguments


@dataclass(kw_only=True)
class Carried(ToolsetTool[Any]):
    tool: ToolsetTool[Any]


class Carrier(FunctionToolset[Any]):
    def __init__(self) -> None:
        super().__init__(id="quiesce")

    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any) -> Any:
        return await tool.toolset.call_tool(name, tool_args, ctx, tool.tool)


@dataclass
class Journalled(WrapperToolset[Any]):
    carrier: AbstractToolset[Any]  # as the base class has wrapped it

    @property
    def id(self) -> str | None:
        return self.wrapped.id

    def visit_and_replace(self, visitor: Callable[[AbstractToolset[Any]], AbstractToolset[Any]]) -> "Journalled":
        return self

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if tool.tool_def.durable is False:
            await _pass_the_guards(name, tool)
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        rest: dict[str, Any] = {"tool_def": tool.tool_def, "max_retries": tool.max_retries}
        carried = Carried(toolset=self.wrapped, tool=tool, args_validator=tool.args_validator, **rest)
        return await self.carrier.call_tool(name, tool_args, ctx, carried)


async def _pass_the_guards(name: str, tool: ToolsetTool[Any]) -> None:
    """A tool with `durable=False` is to run in every attempt. Permissions still apply to it."""

    async def nothing(args: dict[str, Any]) -> Outcome:
        return Outcome(None, is_final=False)

    run = Run.current(MESSAGES)
    if run:
        schema = tool.tool_def.parameters_json_schema
        outcome = await run.call(model_s_call.get(), nothing, schema=schema, known_as=name)
        if outcome.failed:
            raise ToolFailed(outcome.text)


class Mounted(AbstractToolset[Any]):
    def __init__(self, run: Run[Any]) -> None:
        self._run = run

    @property
    def id(self) -> str:
        return "quiesce-mounted"

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            spec.name: ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=spec.name, description=spec.description, parameters_json_schema=spec.input_schema
                ),
                max_retries=1,
                args_validator=_ANY_OBJECT,
            )
            for spec in self._run.mounted
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        outcome = await self._run.call_mounted(ToolCall(ctx.tool_call_id or "", name, tool_args))
        if outcome.failed:
            raise ToolFailed(outcome.text)
        return user_content(outcome.live) if outcome.live else outcome.value
