"""Warns of a model that nothing here answers to. It is not an error, since another worker may."""

import logging

from quiesce import Config, Kernel, suggest
from quiesce.contracts.agent import Agent
from quiesce.contracts.names import model_of


async def warn_of_unknown_models(kernel: Kernel, config: Config, agents: list[Agent]) -> None:
    models = [model for name in kernel.mounts.tools if (model := model_of(name)) is not None]
    for agent in agents:
        if models and agent.model not in models:  # with none at all, the plugin "models" has failed or is left out
            hint = suggest(agent.model, models) or f" Use one of: {', '.join(models)}."
            problem = f'names the model "{agent.model}", which is not in [models].{hint}'
            logging.getLogger("quiesce").warning("%s", config.error(f"agents.{agent.name}", problem))
