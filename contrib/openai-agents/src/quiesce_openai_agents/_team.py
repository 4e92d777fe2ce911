"""Copies of an agent and of all that it hands off to, with their models, tools and guardrails journalled."""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import agents
from agents import Agent, FunctionTool, GuardrailFunctionOutput, Handoff, RunContextWrapper, handoff
from pydantic_core import to_jsonable_python

from quiesce import Denied, InvalidInput, OutcomeUnknown
from quiesce.adapters import Outcome, Run, require

from ._items import ITEMS, call_of
from ._models import journalled_model
from ._tools import JournalledTool, mounted_tool

_RUN_BY_THE_SDK = agents.ComputerTool, agents.LocalShellTool, agents.ApplyPatchTool, agents.CustomTool


class Team:
    """The models of one that `is_hosted` give the conversation's replies. Any other is counted when it is asked."""

    def __init__(self, agent: Agent[Any], *, is_hosted: bool = True) -> None:
        self.originals: list[Agent[Any]] = []
        self.by_name: dict[str, Agent[Any]] = {}
        self.transfers: list[str] = []  # the names of the hand-offs
        self._copies: dict[int, Agent[Any]] = {}
        self._is_hosted = is_hosted
        self.first = self._copy_of(agent)

    def _copy_of(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) in self._copies:
            return self._copies[id(agent)]
        for tool in agent.tools:
            if isinstance(tool, _RUN_BY_THE_SDK) or (isinstance(tool, agents.ShellTool) and tool.executor):
                kind = type(tool).__name__
                raise InvalidInput(f'agent "{agent.name}" has a {kind}, which cannot be journalled: use function tools')
        twin = self._copies[id(agent)] = agent.clone(**self._model_of(agent))
        self.originals.append(agent)
        self.by_name.setdefault(agent.name, twin)
        twin.input_guardrails = [*map(journalled_guardrail, agent.input_guardrails)]
        twin.output_guardrails = [*map(journalled_guardrail, agent.output_guardrails)]
        twin.handoffs = [*map(self._handoff, agent.handoffs)]
        known = {id(tool): JournalledTool(tool) for tool in agent.tools if isinstance(tool, FunctionTool)}
        twin.get_all_tools = partial(_all_tools, twin.get_all_tools, known)  # type: ignore[method-assign]
        return twin

    def _model_of(self, agent: Agent[Any]) -> dict[str, Any]:
        if self._is_hosted and not isinstance(agent.model, str | None):  # a name is left to the run's provider
            return {"model": journalled_model(agent.model)}
        return {}

    def _handoff(self, given: Agent[Any] | Handoff[Any, Any]) -> Handoff[Any, Any]:
        original = handoff(given) if isinstance(given, Agent) else given
        target = _target_of(original)
        if target is not None:
            self._copy_of(target)
        self.transfers.append(original.tool_name)

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            run = Run.current(ITEMS)
            if run:
                await _transfer(run, original, context, arguments)
            if run and target:
                successor = target
            else:
                successor = await original.on_invoke_handoff(context, arguments)
            if run and self._is_hosted and not run.is_nested:
                run.hand_off(successor.name)
            return self._copy_of(successor)

        twin = copy.copy(original)
        twin.on_invoke_handoff = invoke
        return twin

    def not_durable(self) -> Iterator[str]:
        for agent in self.originals:
            if agent.hooks:
                yield f'the hooks of "{agent.name}" run again after a crash or a wait'
            for tool in agent.tools:
                if isinstance(tool, agents.HostedMCPTool):
                    yield f'the HostedMCPTool of "{agent.name}" acts inside a model call, which a crash can repeat'
            for each in agent.handoffs:
                if isinstance(each, Handoff) and _target_of(each) is None:
                    yield f'"{each.tool_name}" was not made by handoff(), so its function runs again after a crash'


def _target_of(given: Handoff[Any, Any]) -> Agent[Any] | None:
    """The SDK has no public way to it but to run the hand-off, callback and all."""
    reference = require(given, "_agent_ref")
    return reference() if reference else None


async def _transfer(run: Run[Any], given: Handoff[Any, Any], context: RunContextWrapper[Any], arguments: str) -> None:
    """It passes permissions, and its `on_handoff` may do anything, so it is a call. An interrupted one still counts."""

    async def call_back(args: dict[str, Any]) -> Outcome:
        if _target_of(given):  # or else only running it tells the target, so each attempt does that
            await given.on_invoke_handoff(context, arguments)
        return Outcome(None)

    outcome = await run.call(call_of("hand-off", given.tool_name, arguments), call_back, schema=given.input_json_schema)
    if outcome.failed and outcome.code != OutcomeUnknown.code:
        raise Denied(outcome.text)


async def _all_tools(
    get_all_tools: Any, known: dict[int, JournalledTool], context: RunContextWrapper[Any]
) -> list[Any]:
    """Those of its MCP servers too, which are new objects at each step."""
    tools: list[Any] = await get_all_tools(context)
    run = Run.current(ITEMS)
    if run is None:
        return tools
    own = [(known.get(id(t)) or JournalledTool(t)).in_a_turn if isinstance(t, FunctionTool) else t for t in tools]
    taken = {tool.name for tool in tools}
    return own + [mounted_tool(run, spec) for spec in run.mounted if spec.name not in taken and not run.is_nested]


def journalled_guardrail(guardrail: Any) -> Any:
    """One that ran beside the model could trip after a tool had acted, so each runs before it."""
    name = guardrail.get_name()
    is_input = isinstance(guardrail, agents.InputGuardrail)

    async def judge(context: RunContextWrapper[Any], agent: Agent[Any], judged: Any) -> GuardrailFunctionOutput:
        async def run_guardrail() -> Outcome:
            verdict = guardrail.guardrail_function(context, agent, judged)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
            info = to_jsonable_python(verdict.output_info, fallback=str)
            return Outcome({"output_info": info, "tripwire_triggered": bool(verdict.tripwire_triggered)}, live=verdict)

        run = Run.current(ITEMS)
        args = {} if is_input else {"output": str(judged)}
        outcome = await (run.step(f"guardrail:{name}", run_guardrail, args) if run else run_guardrail())
        return outcome.live or GuardrailFunctionOutput(**outcome.value)

    return replace(guardrail, guardrail_function=judge, name=name, **({"run_in_parallel": False} if is_input else {}))
