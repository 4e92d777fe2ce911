"""Runs an agent of the OpenAI Agents SDK durably on quiesce."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack

from agents import Agent

from quiesce import InvalidInput
from quiesce.adapters import Options, current_turn, host

from ._adapter import OpenAIAgents
from ._team import Team

__all__ = ["current_turn", "durable", "journalled"]

C = TypeVar("C")


def durable(
    agent: Agent[Any],
    *,
    name: str | None = None,
    context: Any = None,
    stay: bool = True,
    run_options: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Callable[..., Any]:
    """Assign the result in a plugin's module, and it mounts the handler `name`. The agent itself is left as it is.

    `context` is a type to build from the message's context, a function of the turn, or a value.
    With `stay`, an agent that was handed the conversation answers its later messages too.
    `run_options` go to `Runner.run`, such as `max_turns` and `run_config`.
    """
    if not isinstance(agent, Agent):
        raise InvalidInput(f"durable() takes an Agent of the OpenAI Agents SDK, not {type(agent).__name__}")
    return host(OpenAIAgents(agent, stay, run_options or {}), name or agent.name, options, ("context", context))


def journalled(agent: Agent[C]) -> Agent[C]:
    """A copy of an agent that a tool or a guardrail runs. In a turn, its tools' calls are journalled too."""
    return Team(agent, is_hosted=False).first
