"""Which middleware a compiled agent has, and what that means for a turn."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware

from ._middleware import Durability

Middleware = AgentMiddleware[Any, Any, Any]

# LangChain's own, by the start of their names.
_CHANGE_NO_TEXT = (
    *("ContextEditing", "FilesystemFileSearch", "HumanInTheLoop", "LLMToolSelector", "ModelCallLimit", "ModelFallback"),
    *("ModelRetry", "ProviderToolSearch", "Summarization", "TodoList", "ToolCallLimit", "ToolError"),
    *("ToolRetry", "ToolSearch"),
)
_ASK_A_DECISION_MODEL = ("AutoMode", "ModelRouter")


def middleware_of(graph: Any) -> list[Middleware]:
    """A graph keeps no list of it. Its nodes hold the methods, directly or in the closures that chain them."""
    found: dict[int, Middleware] = {}
    seen: set[int] = set()
    queue = [value for node in graph.nodes.values() for value in getattr(node.bound, "__dict__", {}).values()]
    for value in queue:  # grows while it is read
        if id(value) in seen:
            continue
        seen.add(id(value))
        owner = getattr(value, "__self__", None)
        if isinstance(owner, AgentMiddleware):
            found[id(owner)] = owner
        else:
            queue += _held_by(value)
    return [*found.values()]


def may_change_text(middleware: list[Middleware]) -> bool:
    """Whether any of it may block or redact a reply or a result. If ours was not found, then others may not be."""
    return not any(isinstance(each, Durability) for each in middleware) or not all(map(_changes_no_text, middleware))


def asking_a_decision_model(middleware: list[Middleware]) -> list[str]:
    return [each.name for each in middleware if _is_langchain_s(each, _ASK_A_DECISION_MODEL)]


def _changes_no_text(middleware: Middleware) -> bool:
    is_a_prompt = type(middleware).awrap_model_call.__qualname__.startswith("dynamic_prompt.")
    return is_a_prompt or isinstance(middleware, Durability) or _is_langchain_s(middleware, _CHANGE_NO_TEXT)


def _is_langchain_s(middleware: Middleware, names: tuple[str, ...]) -> bool:
    """A decorator makes its class in LangChain's module `types`, under the name of the user's function."""
    module = type(middleware).__module__
    return (
        module.startswith("langchain.")
        and not module.endswith(".types")
        and type(middleware).__name__.startswith(names)
    )


def _held_by(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, partial):
        yield from (value.func, *value.args)
    elif inspect.isfunction(value):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that was never set
                yield cell.cell_contents
