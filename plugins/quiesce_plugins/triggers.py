"""Mounts each `[[triggers]]` entry of the config."""

from collections import Counter

import msgspec

from quiesce import Config, InvalidInput, Plugin, Trigger, lifespan, settings
from quiesce.contracts.agent import Agent


class _Entry(msgspec.Struct):
    subject: str
    agent: str | None = None
    handler: str | None = None
    name: str | None = None
    session: str = "event-{id}"
    scope: str | None = None
    prompt: str | None = None
    reply: str | None = None


@settings(top_level=True)
class Settings(msgspec.Struct):
    triggers: list[_Entry] = []


@lifespan
def mount_triggers(plugin: Plugin, config: Config, own: Settings, provided: list[Agent]) -> None:
    agents = list(dict.fromkeys(["default", *config.data.get("agents", ()), *(agent.name for agent in provided)]))
    names: Counter[str] = Counter()
    for index, entry in enumerate(own.triggers):
        section = f"triggers[{index}]"
        if entry.agent and entry.handler:
            raise config.error(section, 'has both "agent" and "handler". Keep one.')
        if entry.agent and entry.agent not in agents:
            raise config.error(section, f'names the agent "{entry.agent}". The agents are: {", ".join(agents)}.')
        handler = entry.handler or f"agent:{entry.agent or 'default'}"
        name = entry.name or f"{handler}:{entry.subject}"
        names[name] += 1
        if names[name] > 1 and not entry.name:
            name += f"#{names[name]}"
        options = {} if entry.prompt is None else {"prompt": entry.prompt}
        try:
            plugin.mount(Trigger(name, entry.subject, handler, entry.session, entry.scope, entry.reply, options))
        except InvalidInput as error:
            raise config.error(section, str(error)) from None
