"""Runs a Pydantic AI agent durably on quiesce."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from pydantic_ai.agent import AbstractAgent
from pydantic_ai.models import Model

from quiesce import InvalidInput
from quiesce.adapters import Options, current_turn, host

from ._adapter import PydanticAI
from ._capability import Durability

__all__ = ["Durability", "current_turn", "durable"]


def durable(
    agent: AbstractAgent[Any, Any],
    *,
    name: str | None = None,
    deps: Any = None,
    models: Mapping[str, Model] | None = None,
    run_options: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Callable[..., Any]:
    """Assign the result in a plugin's module, and it mounts the handler `name`. The agent itself is left as it is.

    `deps` is a value, or a function of the turn. By default its `deps_type` is built from the message's context.
    `models` are any instances, besides the agent's own, that a capability may switch to.
    `run_options` go to `agent.run`, such as `usage_limits`.
    """
    if not isinstance(agent, AbstractAgent):
        raise InvalidInput(f"durable() takes a Pydantic AI Agent, not {type(agent).__name__}")
    if deps is None and agent.deps_type not in (type(None), object, Any):
        deps = agent.deps_type
    name = name or agent.name or ""
    return host(PydanticAI(agent, name, models, run_options or {}), name, options, ("deps", deps))
