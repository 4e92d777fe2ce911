"""The check-up of a plugin, with every model scripted and with its tools as a model would be offered them."""

from collections.abc import Sequence
from typing import Any

from quiesce import Config, Event, InvalidInput, Kernel, Tool, Trigger
from quiesce.contracts.agent import FILTERED_OPTION, PROMPT_OPTION
from quiesce.contracts.tools import Catalogue, Schemas, View
from quiesce.shared.sections import model_sections

from ._checkup import Finding, check_up
from ._isolated import refuse_what_cannot_cross


async def check_offline(
    config: Config, target: str, events: Sequence[Event] = (), elsewhere: Sequence[str] = ()
) -> list[Finding]:
    models = {name: {"backend": "scripted"} for name in ["default", *model_sections(config)]}
    offline = Config({**config.data, "models": models}, path=config.path)
    return await check_up(offline, target, events, _schema_problems, elsewhere, _as_written, refuse_what_cannot_cross)


def _as_written(trigger: Trigger) -> tuple[Trigger, list[str]]:
    """A filtered trigger is mounted as its gate, which carries what the config said."""
    entry = trigger.options.get(FILTERED_OPTION)
    if not entry:
        return trigger, [trigger.options.get(PROMPT_OPTION, "")]
    target = entry.get("handler", trigger.handler)
    if entry.get("batch"):  # its handler and its prompt get a list of events
        return Trigger(trigger.name, trigger.subject, target), []
    templates = [entry.get(key, "") for key in ("session", "scope", "reply", "prompt")]
    return Trigger(trigger.name, trigger.subject, target), templates


def _schema_problems(kernel: Kernel, tools: list[Tool]) -> list[str]:
    contracts: list[Any] = [Schemas, Catalogue]
    problems, found = [], {contract: [*kernel.mounts.services(contract).values()] for contract in contracts}
    offers = {o.tool.name: o for each in found[Catalogue] for o in each.offers(View(kernel.mounts)).values()}
    for tool in tools:
        try:
            for schemas in found[Schemas]:
                schemas.validator(tool.input_schema), schemas.validator(tool.output_schema)
            if tool.name in offers:
                compile(offers[tool.name].stub, "its stub", "exec")
        except (InvalidInput, SyntaxError) as error:
            problems.append(f'"{tool.name}": {error}')
    return problems
