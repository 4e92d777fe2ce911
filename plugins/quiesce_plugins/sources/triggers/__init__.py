"""`[[triggers]]` with their filters, and `[[rules]]` that watch a conversation."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import msgspec

from quiesce import Config, InvalidInput, Kernel, Plugin, hookimpl, lifespan, provide, settings, suggest
from quiesce.contracts.agent import Agent, Hosted, Interjector
from quiesce.contracts.control import Expressions, Timers
from quiesce.contracts.keys import Cleanup
from quiesce.contracts.names import is_child_session
from quiesce.lowlevel import NO_SECRETS
from quiesce.shared.sections import agent_sections, model_sections

from ._entry import Entry
from ._erasure import drop_docket, erase_filtered, has_a_queued_decision
from ._gate import GATE, Gate
from ._judging import giving_up_hook
from ._order import ordered_with_rules
from ._rules import Rule, Watcher


@settings(top_level=True)
class Settings(msgspec.Struct):
    triggers: Annotated[list[Entry], NO_SECRETS] = []
    rules: Annotated[list[Rule], NO_SECRETS] = []


@provide
def rules(own: Settings, config: Config) -> Interjector:
    return Watcher(own.rules, _classifier(config))


def _check_agents(config: Config, section: str, entries: Sequence[Entry | Rule], agents: list[str]) -> None:
    for index, entry in enumerate(entries):
        known = ", ".join(agents) or "none"
        if isinstance(entry, Entry) and not (entry.agent or entry.handler or "default" in agents):
            raise config.error(f"{section}[{index}]", f'needs an "agent" or a "handler". The agents are: {known}.')
        if entry.agent and entry.agent not in agents:
            raise config.error(f"{section}[{index}]", f'names the agent "{entry.agent}". The agents are: {known}.')


@lifespan
def mount_triggers(
    plugin: Plugin,
    kernel: Kernel,
    config: Config,
    own: Settings,
    provided: list[Agent],
    hosted: list[Hosted],
    expressions: Expressions,
    timers: Timers,
) -> None:
    agents = list(dict.fromkeys([*agent_sections(config), *(agent.name for agent in provided)]))
    if not agents and not hosted:
        agents = ["default"]
    _check_agents(config, "triggers", own.triggers, [*agents, *(agent.name for agent in hosted)])
    _check_agents(config, "rules", own.rules, agents)  # a rule cannot speak into another framework's loop
    gate = Gate(kernel, expressions, timers, _classifier(config))
    names = Counter[str]()
    ordered = ordered_with_rules(own.triggers)
    for index, entry in enumerate(own.triggers):
        name = entry.name or f"{entry.target}:{entry.subject}"
        names[name] += 1
        if names[name] > 1 and not entry.name:
            name += f"#{names[name]}"
        named = msgspec.structs.replace(entry, name=name)
        try:
            plugin.mount(gate.add(named, meets_rules=entry in ordered))
            plugin.mount(named.templates(where=str(config.error(f"triggers[{index}]", "")).strip()))
        except InvalidInput as error:
            raise config.error(f"triggers[{index}]", str(error)) from None
    for part in gate.mounts():
        plugin.mount(part)
    if any(entry.rule for entry in own.triggers):
        plugin.mount(giving_up_hook(kernel))
    if any(entry.debounce or entry.batch for entry in own.triggers):
        plugin.mount(gate.settled_trigger())


@lifespan
def warn_of_unknown_handlers(plugin: Plugin, kernel: Kernel, config: Config, own: Settings) -> None:
    """It is not an error, since another worker may have the handler."""

    async def warn() -> None:
        known = kernel.mounts.handlers
        for index, entry in enumerate(own.triggers):
            if entry.handler and entry.handler not in known:
                hint = suggest(entry.handler, known)
                problem = f'names the handler "{entry.handler}", which is not defined here.{hint}'
                logging.getLogger("quiesce").warning("%s", config.error(f"triggers[{index}]", problem))
            for other in kernel.mounts.triggers.values() if entry.rule and entry.session else ():
                if other.handler != GATE and other.session == entry.session:
                    problem = f'has a rule, so events of the trigger "{other.name}" may reach a session before its own.'
                    fix = f'To keep them in order, move that trigger to [[triggers]], with handler = "{other.handler}".'
                    logging.getLogger("quiesce").warning("%s", config.error(f"triggers[{index}]", f"{problem} {fix}"))

    plugin.spawn(warn)


@hookimpl
async def erase_scope(scope: str, cleanup: Cleanup, kernel: Kernel) -> None:
    await erase_filtered(kernel, scope, cleanup)


@hookimpl
async def delete_session(session: str, scope: str | None, cleanup: Cleanup, kernel: Kernel) -> None:
    if is_child_session(session) and not await has_a_queued_decision(kernel, session):
        await drop_docket(kernel, session, scope, cleanup)


def _classifier(config: Config) -> str:
    """The cheapest model that the config has a role for."""
    models = model_sections(config)
    return next((name for name in ("classifier", "cheap") if name in models), "default")
