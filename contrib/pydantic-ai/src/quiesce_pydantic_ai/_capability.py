"""quiesce as one of Pydantic AI's durable engines."""

from collections.abc import Mapping, Sequence
from typing import Any

import anyio
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolDefinition, ToolDenied
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec import JSON_CODEC, BaseDurabilityCapability, DurabilityEngineSpec
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset

from quiesce import Permanent
from quiesce.adapters import Run, current_turn

from ._backend import Backend, show_text
from ._messages import MESSAGES, call_of
from ._toolsets import Carrier, Journalled, Mounted, model_s_call


class Durability(BaseDurabilityCapability[Any]):
    """`durable` adds this to each run. Put it on an agent that a tool runs, and its tools' calls are journalled too.

    Outside a turn it does nothing.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="quiesce",
        durable_unit_noun="call",
        durable_container_noun="turn",
        codec=JSON_CODEC,
        serialization_failure=lambda error: Permanent(f"a result cannot be stored as JSON: {error}"),
    )

    def __init__(self, *, models: Mapping[str, Model] | None = None, name: str = "agent") -> None:
        super().__init__(models=models, event_stream_handler=show_text, name=name)
        self._carrier = Carrier()

    @property
    def in_durable_context(self) -> bool:
        return Run.current(MESSAGES) is not None

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return False  # text is shown from inside the model's call, which spares the run a stream of its own

    def wrap_run_event_stream(self, ctx: RunContext[Any], *, stream: Any) -> Any:
        return stream

    def get_durable_operation_backend(self) -> Backend:
        return Backend()

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        if isinstance(self.agent, _WithOnly) and self.agent.wrapped is agent:  # `durable` binds once, for all runs
            return self
        return super().for_agent(_WithOnly(agent, self._carrier))

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        if not self.in_durable_context or (carrier := super().get_wrapper_toolset(self._carrier)) is None:
            return None
        return toolset.visit_and_replace(lambda leaf: leaf if isinstance(leaf, Mounted) else Journalled(leaf, carrier))

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        token = model_s_call.set(call_of(call))
        try:
            return await super().wrap_tool_execute(ctx, call=call, tool_def=tool_def, args=args, handler=handler)
        finally:
            model_s_call.reset(token)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """The approvals that the agent's own capabilities have left open become ours."""
        run = Run.current(MESSAGES)
        if run is None or not requests.approvals:
            return None
        results = DeferredToolResults()

        async def ask(call: ToolCallPart) -> None:
            denial = await run.approve(call_of(call))
            results.approvals[call.tool_call_id] = ToolDenied(denial) if denial else True

        async with anyio.create_task_group() as tasks:
            for call in requests.approvals:
                tasks.start_soon(ask, call)
        return results

    async def durable_sleep(self, seconds: float) -> None:
        await current_turn().sleep(max(seconds, 0))


class _WithOnly(WrapperAgent[Any, Any]):
    """The agent, as if it had one toolset."""

    def __init__(self, agent: AbstractAgent[Any, Any], toolset: AbstractToolset[Any]) -> None:
        super().__init__(agent)
        self._only = toolset

    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        return [self._only]
