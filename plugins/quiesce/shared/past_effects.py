"""In a fork from a step, the effects that the original has made are answered from the record.

That is done before any hook, so it costs no approval and no budget.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from quiesce import Tool, Turn, convert
from quiesce.contracts.context import PAST_EFFECTS
from quiesce.contracts.names import agent_of
from quiesce.contracts.tools import Lenience
from quiesce.lowlevel import PastEffect

__all__ = ["PastEffects", "plain_name", "repeated_with"]


class PastEffects:
    """Those of one attempt or program. Each answers one call: whoever has had it, and asks again, means another."""

    def __init__(self, turn: Turn, lenience: Lenience | None) -> None:
        self._unused: list[PastEffect] = convert(turn.context.get(PAST_EFFECTS, []), list[PastEffect])
        self._lenience = lenience

    def of(self, tool: Tool, known_as: str) -> list[PastEffect]:
        names = {plain_name(name) for name in (known_as, tool.name, tool.meta.get("name", tool.name))}
        return [effect for effect in self._unused if plain_name(effect.name) in names]

    def find(self, tool: Tool, known_as: str, arguments: dict[str, Any]) -> PastEffect | None:
        for effect in self.of(tool, known_as):
            if effect.arguments is not None and self._read(effect.arguments, tool) == self._read(arguments, tool):
                return effect
        return None

    def use(self, effect: PastEffect) -> None:
        self._unused.remove(effect)

    def guarding(self, turn: Turn) -> Turn:
        """For a call that runs: its own calls and its children must not make those that are left."""
        return turn.with_context(**{PAST_EFFECTS: msgspec.to_builtins(self._unused)})

    def _read(self, arguments: dict[str, Any], tool: Tool) -> dict[str, Any]:
        """As the tool gets them, so that "4" and 4 are the same, and so are a default and its absence."""
        fields = tool.input_schema.get("properties", {}).items()
        defaults = {name: field["default"] for name, field in fields if isinstance(field, dict) and "default" in field}
        return defaults | (self._lenience.read(tool.input_schema, arguments) if self._lenience else arguments)


def plain_name(name: str) -> str:
    """A model knows a tool by a name without the characters that providers refuse."""
    return re.sub(r"[\W_]+", "_", name, flags=re.ASCII)


def repeated_with(names: Collection[str], effects: Sequence[PastEffect]) -> set[str]:
    """The effects that run again if these are to. One in a program or a subagent is reached only if that runs too."""
    found = [*map(plain_name, names)]
    for name in found:  # grows while it is read
        for effect in effects:
            agent = agent_of(effect.caller)
            caller = plain_name(f"ask_{agent}" if agent else effect.caller)
            if plain_name(effect.name) == name and caller not in found:
                found.append(caller)
    return {effect.name for effect in effects if plain_name(effect.name) in found}
