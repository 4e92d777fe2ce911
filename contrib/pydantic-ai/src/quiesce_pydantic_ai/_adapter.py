"""Starts the agent's run for a turn, and says at loading what the agent has."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from pydantic_ai import DeferredToolRequests, NativeOutput, PromptedOutput, TextOutput, ToolOutput, UserError
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability, ReinjectSystemPrompt
from pydantic_ai.durable_exec import is_non_retryable
from pydantic_ai.messages import ModelMessage, SystemPromptPart
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset, ExternalToolset, FunctionToolset, WrapperToolset

from quiesce import InvalidInput, Permanent
from quiesce.adapters import Run, current_turn
from quiesce.contracts.agent import Answer, Hosted
from quiesce.contracts.messages import ToolResult

from ._capability import Durability
from ._messages import MESSAGES, user_content
from ._toolsets import Mounted

_OURS = {"user_prompt", "message_history", "conversation", "conversation_id", "deps", "deferred_tool_results", "model"}
# The hooks that see a reply, a result or the output before the caller does
_CHECKS = [
    f"{when}_{what}"
    for when in ("after", "wrap")
    for what in ("model_request", "tool_execute", "output_validate", "output_process", "node_run", "run")
]
_CHANGE_NO_TEXT = (
    "Instrumentation",
    "ModelFromCredentials",
    "PendingMessageDrainCapability",
    "ToolSearch",
    "UseThreadExecutor",
)


class PydanticAI:
    dialect = MESSAGES

    def __init__(
        self, agent: AbstractAgent[Any, Any], name: str, models: Mapping[str, Model] | None, options: Mapping[str, Any]
    ) -> None:
        for key in sorted(_OURS & options.keys()):
            raise InvalidInput(f'run_options cannot have "{key}": it comes from the turn, or from the agent')
        self._agent = agent
        self._name = name
        self._models = models
        self._options = options
        self._added: list[AbstractCapability[Any]] = []

    def survey(self) -> Hosted:
        agent = self._agent
        leaves = [*_leaves(*self._agent.toolsets, *self._options.get("toolsets", ()))]
        if any(isinstance(leaf, ExternalToolset) for leaf in leaves):
            raise InvalidInput("the tools of an ExternalToolset run outside the agent, so they cannot be journalled")
        other = next((each for each in _capabilities(agent) if _is_another_engine(each)), None)
        if other:
            raise InvalidInput(f"the agent has {type(other).__name__}, and can run on only one durable engine")
        if Durability.from_agent(agent) is None:
            try:
                self._added = [Durability(models=self._models, name=self._name).for_agent(agent)]
            except UserError as error:
                raise InvalidInput(str(error)) from None
        tools = {
            name: tool for leaf in leaves if isinstance(leaf, FunctionToolset) for name, tool in leaf.tools.items()
        }
        again = [
            f'"{name}" has durable=False, so it runs again after a crash'
            for name in tools
            if tools[name].durable is False
        ]
        models = [model if isinstance(model, str) else model.model_name for model in [agent.model] if model]
        return Hosted(
            tools=frozenset(tools),
            models=frozenset(name.partition(":")[2] or name for name in models),
            has_more_tools=not all(isinstance(each, FunctionToolset) for each in agent.toolsets),
            not_durable=(*again, *_added_by_wrappers(agent)),
            checks_output=_checks_output(agent, self._options),
        )

    async def run(self, run: Run[ModelMessage]) -> Answer | str:
        *earlier, last = run.prompt
        prompt = None if any(isinstance(block, ToolResult) for block in last.content) else user_content(last.content)
        history = [*run.history, *run.translated(earlier if prompt else run.prompt)]
        capabilities = [*self._options.get("capabilities", ()), *self._added]
        if history and not any(isinstance(part, SystemPromptPart) for part in history[0].parts):
            capabilities.append(ReinjectSystemPrompt())  # the first turn may have failed, or been imported
        toolsets = [*self._options.get("toolsets", ()), *([Mounted(run)] if run.mounted else [])]
        options = {**self._options, "capabilities": capabilities, "toolsets": toolsets}
        try:
            result = await self._agent.run(
                prompt,
                message_history=history,
                conversation_id=current_turn().session,
                deps=run.dependencies,
                **options,
            )
        except Exception as error:
            if is_non_retryable(error):
                raise Permanent(f"{type(error).__name__}: {error}") from error
            raise
        if isinstance(result.output, DeferredToolRequests):
            names = ", ".join(call.tool_name for call in result.output.calls)
            raise Permanent(
                f"{names} raised CallDeferred, which nothing handles: wait with current_turn().wait instead"
            )
        await run.save(result.all_messages())
        if isinstance(result.output, str):
            return result.output
        return run.typed_answer(result.output)


def _leaves(*toolsets: AbstractToolset[Any]) -> Iterator[AbstractToolset[Any]]:
    found: list[AbstractToolset[Any]] = []
    for toolset in toolsets:
        toolset.apply(found.append)
    return (leaf for leaf in found if not isinstance(leaf, WrapperToolset))


def _capabilities(agent: AbstractAgent[Any, Any]) -> list[AbstractCapability[Any]]:
    found: list[AbstractCapability[Any]] = []
    agent.root_capability.apply(found.append)
    return found


def _is_another_engine(capability: object) -> bool:
    return hasattr(capability, "engine_spec") and not isinstance(capability, Durability)


def _added_by_wrappers(agent: AbstractAgent[Any, Any]) -> Iterator[str]:
    """These wrap the toolsets after `Durability` has, so what they add is out of its reach."""
    for capability in _capabilities(agent):
        wrapped = capability.get_wrapper_toolset(empty := FunctionToolset[Any]())
        if wrapped is not None and any(leaf is not empty for leaf in _leaves(wrapped)):
            name = type(capability).__name__
            yield f"the tools that {name} adds in get_wrapper_toolset pass no guard, and run again after a crash"


def _checks_output(agent: AbstractAgent[Any, Any], options: Mapping[str, Any]) -> bool:
    capabilities = _capabilities(agent)
    for given in options.get("capabilities", ()):
        given.apply(capabilities.append)
    while isinstance(agent, WrapperAgent):
        agent = agent.wrapped
    has_validators = bool(getattr(agent, "_output_validators", True))  # private: without it, text is held back
    outputs = options.get("output_type", agent.output_type)
    return has_validators or _has_function(outputs) or any(map(_may_change_text, capabilities))


def _has_function(output: Any) -> bool:
    """An output function's result is the answer, and what the model wrote is only its input."""
    if isinstance(output, list | tuple):
        return any(map(_has_function, output))
    if isinstance(output, ToolOutput):
        return _has_function(output.output)
    if isinstance(output, NativeOutput | PromptedOutput):
        return _has_function(output.outputs)
    return isinstance(output, TextOutput | partial) or inspect.isroutine(output)


def _may_change_text(capability: AbstractCapability[Any]) -> bool:
    kind = type(capability)
    if kind is Durability or (kind.__module__.startswith("pydantic_ai.") and kind.__name__ in _CHANGE_NO_TEXT):
        return False
    return any(getattr(kind, hook) is not getattr(AbstractCapability, hook) for hook in _CHECKS)
