"""Starts the SDK's runner for a turn, and says at loading what the agents have."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import agents
from agents import Agent, FunctionTool, RunConfig, Runner

from quiesce import InvalidInput, Permanent
from quiesce.adapters import Run, current_turn
from quiesce.contracts.agent import Answer, Hosted

from ._doubt import check_the_sdk
from ._endings import keep_finish_reasons
from ._items import ITEMS, Item
from ._models import JournalledProvider, journalled_model, name_of
from ._team import Team, journalled_guardrail

_OURS = {"context", "session", "previous_response_id", "auto_previous_response_id", "conversation_id"}


class OpenAIAgents:
    dialect = ITEMS

    def __init__(self, agent: Agent[Any], stay: bool, options: Mapping[str, Any]) -> None:
        for key in sorted(_OURS & options.keys()):
            raise InvalidInput(f'run_options cannot have "{key}": the turn and its session give that')
        self._agent = agent
        self._stay = stay
        self._options = options

    def survey(self) -> Hosted:
        given = self._options.get("run_config") or {}
        config = given if isinstance(given, RunConfig) else RunConfig(**given)
        if config.sandbox:
            raise InvalidInput("a sandbox's tools are run by the SDK, so they cannot be journalled")
        check_the_sdk()
        keep_finish_reasons()
        self._team = team = Team(self._agent)
        self._config = replace(
            config,
            model=config.model if isinstance(config.model, str | None) else journalled_model(config.model),
            model_provider=JournalledProvider(config.model_provider),
            input_guardrails=[*map(journalled_guardrail, config.input_guardrails or ())],
            output_guardrails=[*map(journalled_guardrail, config.output_guardrails or ())],
        )
        tools = [tool.name for agent in team.originals for tool in agent.tools if isinstance(tool, FunctionTool)]
        models = [config.model or agent.model for agent in team.originals]
        hooks = ["the hooks in run_options run again after a crash or a wait"] if self._options.get("hooks") else []
        return Hosted(
            tools=frozenset([*tools, *team.transfers]),
            models=frozenset(name_of(model) for model in models if model),
            has_more_tools=any(agent.mcp_servers for agent in team.originals),
            not_durable=(*team.not_durable(), *hooks),
            checks_output=bool(config.output_guardrails) or any(map(_checks_output, team.originals)),
        )

    async def run(self, run: Run[Item]) -> Answer:
        team = self._team
        config = replace(self._config, group_id=self._config.group_id or current_turn().session)
        agent = team.by_name.get(run.state.get("agent", ""), team.first) if self._stay else team.first
        if agent is not team.first:  # the SDK would check the input with this agent's guardrails alone
            config.input_guardrails = [*(config.input_guardrails or ()), *team.first.input_guardrails]
            run.hand_off(agent.name)
        items: list[Any] = [*run.history, *run.translated(run.prompt)]
        try:
            options = {**self._options, "context": run.dependencies, "run_config": config}
            result = await Runner.run(agent, items, **options)
        except (agents.InputGuardrailTripwireTriggered, agents.OutputGuardrailTripwireTriggered) as error:
            tripped = f'the guardrail "{error.guardrail_result.guardrail.get_name()}" has tripped'
            run.retract(tripped)
            if isinstance(error, agents.InputGuardrailTripwireTriggered):
                await run.save(run.history)  # so that the model is not shown the message in a later turn either
            raise Permanent(tripped) from None
        except agents.ModelBehaviorError:
            raise
        except agents.AgentsException as error:
            raise Permanent(f"{type(error).__name__}: {error}") from error
        if result.interruptions:
            raise Permanent(
                "a hosted or a nested tool needs approval: give it on_approval_request, or use journalled()"
            )
        conversation: list[Any] = result.to_input_list()
        await run.save(conversation, {"agent": result.last_agent.name})
        successor = "" if result.last_agent is team.first else result.last_agent.name
        if isinstance(result.final_output, str):
            return Answer(result.final_output, agent=successor)
        return run.typed_answer(result.final_output, agent=successor)


def _checks_output(agent: Agent[Any]) -> bool:
    sources = [*agent.tools, *agent.mcp_servers]
    return bool(agent.output_guardrails) or any(getattr(each, "tool_output_guardrails", None) for each in sources)
