"""Reaching the models that a hosted agent's own code asks, in a tool, a guardrail or middleware.

No framework has a hook that sees each such request and can answer it from the journal, so its methods are wrapped,
once for the process. Outside a turn a wrapper does nothing.
"""

import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from quiesce import InvalidInput, PluginError

Wrapper = Callable[[Any], Any]  # from a method to the one that takes its place

# A framework's module, and that of its adapter
_ADAPTERS = {
    "pydantic_ai.agent": "quiesce_pydantic_ai",
    "agents.run_config": "quiesce_openai_agents",
    "langchain_core.language_models": "quiesce_langchain",
    "langchain_core.embeddings": "quiesce_langchain",
}


def require(owner: Any, name: str) -> Any:
    """A part of a framework that another version may lack. Ask for it at loading."""
    if not hasattr(owner, name):
        where = owner.__name__ if inspect.ismodule(owner) else owner.__module__
        package = where.partition(".")[0]
        kind = getattr(owner, "__name__", type(owner).__name__)
        fix = f"upgrade quiesce's adapter, or go back to an earlier {package}"
        raise InvalidInput(f"this version of {package} has no {kind}.{name}, which quiesce needs: {fix}")
    return getattr(owner, name)


def wrap(kind: type, wrappers: Mapping[str, Wrapper]) -> None:
    """Wraps methods of a class: all, or none if one is missing."""
    methods = {name: require(kind, name) for name in wrappers}
    for name, method in methods.items():
        setattr(kind, name, wraps(method)(wrappers[name](method)))


def wrap_subclasses(base: type[Any], wrappers: Mapping[str, Wrapper]) -> None:
    """Wraps methods in each subclass that defines them, now or later."""
    for name in wrappers:
        require(base, name)

    def wrap_own(kind: type) -> None:
        wrap(kind, {name: wrappers[name] for name in wrappers if inspect.isfunction(vars(kind).get(name))})

    earlier = vars(base).get("__init_subclass__")

    def on_subclass(kind: type, /, **options: Any) -> None:
        if earlier:
            earlier.__func__(kind, **options)
        else:
            super(base, kind).__init_subclass__(**options)
        wrap_own(kind)

    for kind in _subclasses(base):
        wrap_own(kind)
    base.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment]


def _subclasses(base: type) -> set[type]:
    children: list[type] = base.__subclasses__()
    return {each for child in children for each in (child, *_subclasses(child))}


def count_imported_frameworks() -> None:
    """An agent of one framework may ask a model of another."""
    for module, adapter in _ADAPTERS.items():
        if module in sys.modules:
            _count(module.partition(".")[0], adapter)


@cache
def _count(framework: str, adapter: str) -> None:
    if find_spec(adapter):
        if not find_spec(f"{adapter}._helping"):
            package = adapter.replace("_", "-")
            raise PluginError(f"{package} does not fit this quiesce: install it again, from the same version")
        import_module(f"{adapter}._helping").count_every_model()
        return
    warning = "a model of %s that a hosted agent's own code asks is not counted: install %s"
    logging.getLogger("quiesce").warning(warning, framework, adapter.replace("_", "-"))
