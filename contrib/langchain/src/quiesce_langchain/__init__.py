"""Runs a LangChain agent durably on quiesce."""

from collections.abc import Callable
from typing import Any, Unpack

from langchain_core.runnables import RunnableConfig
from langgraph.graph.state import CompiledStateGraph

from quiesce import InvalidInput
from quiesce.adapters import Options, current_turn, host

from ._adapter import LangChain
from ._middleware import MARK, Durability

__all__ = ["Durability", "current_turn", "durable"]


def durable(
    agent: CompiledStateGraph[Any, Any, Any, Any],
    *,
    name: str,
    context: Any = None,
    config: RunnableConfig | None = None,
    **options: Unpack[Options],
) -> Callable[..., Any]:
    """Assign the result in a plugin's module, and it mounts the handler `name`.

    `agent` comes from `create_agent`, with `Durability()` as its last middleware.
    `context` is a value, or a function of the turn. By default its `context_schema` is built from the message's.
    `config` goes to each run, with `recursion_limit` or `callbacks`, say.
    """
    if not isinstance(agent, CompiledStateGraph):
        raise InvalidInput(f"durable() takes what create_agent returns, not {type(agent).__name__}")
    if MARK not in agent.channels:
        raise InvalidInput("the agent lacks its middleware: build it with create_agent(..., middleware=[Durability()])")
    source = agent.context_schema if context is None else context
    return host(LangChain(agent, config or {}), name, options, ("context", source))
