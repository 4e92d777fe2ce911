"""Warns of names in the config that nothing here answers to. They are not errors, since another worker may."""

import logging
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from quiesce import Config, Generation, Kernel
from quiesce.contracts.agent import Agent

_TABLES_BY_AGENT = ("permissions.agents", "budgets.agents", "plugin.children.agents")


async def warn_of_unknown_names(kernel: Kernel, config: Config, agents: list[Agent]) -> None:
    for section, problem in _unknown(kernel.mounts, config, agents):
        logging.getLogger("quiesce").warning("%s", config.error(section, problem))


def _unknown(mounts: Generation, config: Config, agents: list[Agent]) -> Iterator[tuple[str, str]]:
    known = [name.removeprefix("agent:") for name in mounts.handlers if name.startswith("agent:")]
    for section in _TABLES_BY_AGENT:
        for name in _table(config, section):
            if name not in known:
                yield section, f'names the agent "{name}", which is not defined here. {_hint(name, known)}'
    models = [name.removeprefix("model:") for name in mounts.tools if name.startswith("model:")]
    for agent in agents:
        if models and agent.model not in models:  # with none at all, the plugin "models" has failed or is left out
            problem = f'names the model "{agent.model}", which is not in [models]. {_hint(agent.model, models)}'
            yield f"agents.{agent.name}", problem


def _table(config: Config, section: str) -> dict[str, Any]:
    table: Any = config.data
    for key in section.split("."):
        table = table.get(key)
        if not isinstance(table, dict):
            return {}
    found: dict[str, Any] = table
    return found


def _hint(name: str, known: list[str]) -> str:
    close = get_close_matches(name, known, 1)
    return f'Did you mean "{close[0]}"?' if close else f"Use one of: {', '.join(known)}."
