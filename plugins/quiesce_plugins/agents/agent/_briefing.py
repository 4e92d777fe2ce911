"""The instructions, tools and model that an agent has for one user, from a template or a function."""

import glob
import inspect
import logging
import pkgutil
import re
from typing import Any

import anyio.to_thread
import msgspec

from quiesce import Config, InvalidInput, Tool, Turn, suggest
from quiesce.contracts.agent import Agent, Briefing

_FIELD = re.compile(r"\{(scope|context(?:\.[\w-]+)+)(?:\|([^{}]*))?\}")


def is_briefed(agent: Agent) -> bool:
    return bool(agent.briefing or agent.prepare or any(map(_FIELD.search, agent.tools or ())))


async def briefing_for(agent: Agent, turn: Turn) -> Briefing:
    own = await turn.call(_call(agent), type=Briefing) if agent.prepare else Briefing()
    text = _FIELD.sub(lambda field: _text(_value(turn, field)), agent.briefing)
    tools = own.tools
    if tools is None and agent.tools is not None:
        tools = [pattern for template in agent.tools for pattern in _patterns(turn, template)]
    return Briefing("\n\n".join(filter(None, [text, own.instructions])), tools, own.model)


def preparing(agent: Agent) -> Tool:
    """The function runs as a call, so that a turn which resumes goes on with what it began with."""

    async def prepare(turn: Turn, args: Any) -> Briefing:
        function = _function(agent)
        if inspect.iscoroutinefunction(function):
            made = await function(turn)
        else:
            made = await anyio.to_thread.run_sync(function, turn)
        made = await made if inspect.isawaitable(made) else made
        if not isinstance(made, Briefing | str | None):
            raise InvalidInput(f'"prepare" of agent "{agent.name}" must return text, a Briefing or None: {made!r:.80}')
        return made if isinstance(made, Briefing) else Briefing(made or "")

    return Tool(_call(agent), prepare, "Briefs an agent on its user.", "none", kind="briefing", meta={"local": True})


async def warn_of_unusable_briefings(config: Config, agents: list[Agent]) -> None:
    for agent in agents:
        try:
            field = _FIELD.search(agent.instructions)
            if field:
                raise InvalidInput(f'has {field[0]} in "instructions", which are sent as written: use "briefing"')
            if agent.prepare:
                _function(agent)
        except InvalidInput as error:
            logging.getLogger("quiesce").warning("%s", config.error(f"agents.{agent.name}", str(error)))


def _call(agent: Agent) -> str:
    return f"prepare:{agent.name}"


def _function(agent: Agent) -> Any:
    try:
        function = pkgutil.resolve_name(agent.prepare) if isinstance(agent.prepare, str) else agent.prepare
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidInput(f'"{agent.prepare}" cannot be imported as "module:function": {error}') from None
    if not callable(function):
        raise InvalidInput('"prepare" must be a function, or its name as "module:function"')
    return function


def _value(turn: Turn, field: re.Match[str]) -> Any:
    value: Any = {"context": dict(turn.context), "scope": turn.scope}
    for step in field[1].split("."):
        known = value if isinstance(value, dict) else {}
        value = known.get(step)
        if value is None:
            if field[2] is not None:
                return field[2]
            fix = suggest(step, known.keys() - {step}) or f" Send one, or give a default: {{{field[1]}|TEXT}}."
            raise InvalidInput(f'the agent needs {field[0]}, and this message has no "{step}".{fix}')
    return value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _patterns(turn: Turn, template: str) -> list[str]:
    """A value is a name, and never a pattern. A field that stands alone may hold a list of names."""
    whole = _FIELD.fullmatch(template)
    if whole:
        names = value if isinstance(value := _value(turn, whole), list) else [value]
        return [glob.escape(_text(name)) for name in names if name]
    return [_FIELD.sub(lambda field: glob.escape(_text(_value(turn, field))), template)]
