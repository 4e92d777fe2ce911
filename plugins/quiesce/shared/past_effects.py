"""In a fork from a step, the effects that the original has made are answered from the record.

That is done before any hook, so it costs no approval and no budget.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from quiesce import Tool, Turn, convert
from quiesce.contracts.context import PAST_EFFECTS
from quiesce.contracts.names import agent_of, is_program
from quiesce.contracts.tools import Lenience
from quiesce.lowlevel import PastEffect, argument_digests

__all__ = ["PastEffects", "names_of_caller", "plain_name", "repeated_with"]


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

    def find_unkept(self, tool: Tool, arguments: dict[str, Any]) -> PastEffect | None:
        """One that may be this call, and cannot answer it."""
        unkept = [effect for effect in self.of(tool, tool.name) if effect.arguments is None]
        digests = argument_digests(arguments, tool.input_schema) if unkept else set()
        return next((effect for effect in unkept if not effect.digest or effect.digest in digests), None)

    def use(self, effect: PastEffect) -> None:
        """Once all of a tool's have been given, the calls that it made itself have been accounted for too."""
        self._unused.remove(effect)
        if all(each.name != effect.name for each in self._unused):
            self._unused = [each for each in self._unused if not _is_inside(each, [effect.name])]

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


def names_of_caller(effect: PastEffect) -> set[str]:
    """The plain names by which a model or a program may have asked for whatever made an effect."""
    agent = agent_of(effect.caller)
    names = {f"ask_{agent}" if agent else effect.caller}
    if is_program(effect.caller):
        names.add(effect.caller.rpartition(":")[2].partition("@")[0])  # as in "saved:NAME@SCOPE"
    return {*map(plain_name, names)}


def repeated_with(names: Collection[str], effects: Sequence[PastEffect]) -> set[str]:
    """The effects that run again if these are to.

    One in a program or a subagent is reached only if that runs too. A tool cannot run without its own calls.
    """
    found = [*map(plain_name, names)]
    for name in found:  # grows while it is read
        for effect in effects:
            if plain_name(effect.name) == name and not effect.digest:
                found += names_of_caller(effect).difference(found)
    return {effect.name for effect in effects if plain_name(effect.name) in found or _is_inside(effect, names)}


def _is_inside(effect: PastEffect, tools: Collection[str]) -> bool:
    return bool(effect.digest) and plain_name(effect.caller) in map(plain_name, tools)
