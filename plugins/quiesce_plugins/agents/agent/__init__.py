"""Agents: a model, instructions and tools, run in a loop."""

from functools import partial
from typing import Annotated

import msgspec

from quiesce import Config, Handler, Kernel, Plugin, PluginError, lifespan, settings
from quiesce.contracts.agent import Agent, Hosted, Interjector
from quiesce.contracts.client_tools import SUGGEST
from quiesce.contracts.compaction import Compactor
from quiesce.contracts.names import COMPACT, agent_handler
from quiesce.contracts.prefetch import Prefetcher
from quiesce.contracts.tools import Catalogue, Curator, Lenience, Pager, Schemas
from quiesce.lowlevel import NO_SECRETS
from quiesce.shared.sections import warn_of_unknown_agents

from ._briefing import preparing, warn_of_unusable_briefings
from ._fitting import compact_session
from ._history import Histories
from ._implied import triggers_of_a_service
from ._loop import run_agent
from ._names import warn_of_unknown_models
from ._output import warn_of_unusable_outputs
from ._past_effects import before_call
from ._services import Services
from ._single_turn import single_turn
from ._suggesting import suggest

__all__ = ["before_call", "single_turn"]


@settings(top_level=True)
class Settings(msgspec.Struct):
    agents: Annotated[dict[str, Agent], NO_SECRETS] = {}


@lifespan
async def mount_agents(
    plugin: Plugin,
    kernel: Kernel,
    config: Config,
    own: Settings,
    provided: list[Agent],
    hosted: list[Hosted],
    catalogue: Catalogue,
    schemas: Schemas,
    lenience: Lenience | None,
    pager: Pager | None,
    interjectors: list[Interjector],
    curator: Curator | None,
    compactor: Compactor | None,
    prefetcher: Prefetcher | None,
) -> None:
    declared = [*provided, *(msgspec.structs.replace(agent, name=name) for name, agent in own.agents.items())]
    # An implied agent has every tool, so beside a restricted one it would be a way round the restriction.
    agents = declared if declared or hosted else [Agent(name="default")]
    by_name = {agent.name: agent for agent in agents}
    services = Services(
        catalogue, schemas, lenience, pager, Histories(), interjectors, curator, compactor, prefetcher, by_name, kernel
    )
    plugin.mount(Handler(SUGGEST, partial(suggest, services)))
    if compactor:
        models = {agent_handler(agent.name): agent.model for agent in agents}
        plugin.mount(Handler(COMPACT, partial(compact_session, compactor, services.histories, models)))
    for agent in agents:
        if not agent.name:
            raise PluginError("an Agent that a plugin provides needs a name")
        handler = Handler(agent_handler(agent.name), partial(run_agent, agent, services))
        if declared:
            plugin.mount(handler)
        elif recorded := await triggers_of_a_service(kernel, config):
            plugin.spawn(_mount_if_they_are_ours, plugin, kernel, handler, recorded)
        else:
            plugin.mount(handler, fallback=True)  # the implied default gives way to another plugin's
        if agent.prepare:
            plugin.mount(preparing(agent))
        if agent.handoffs:
            plugin.spawn(warn_of_unknown_agents, kernel, config, f"agents.{agent.name}", agent.handoffs)
    plugin.spawn(warn_of_unusable_briefings, config, declared)
    plugin.spawn(warn_of_unusable_outputs, config, declared)
    plugin.spawn(warn_of_unknown_models, kernel, config, declared)  # a project need not use the implied default


async def _mount_if_they_are_ours(plugin: Plugin, kernel: Kernel, implied: Handler, triggers: set[str]) -> None:
    """This kernel's own triggers are known only once every plugin has started."""
    if triggers <= kernel.mounts.triggers.keys():
        plugin.mount(implied, fallback=True)
