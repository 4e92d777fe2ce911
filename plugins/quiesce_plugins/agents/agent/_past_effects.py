"""In a fork from a step, the effects that the original has made are not made again.

The log holds a result as its model was given it, and not the tool's own value. So a model's call is answered from the
record, before any hook, and costs no approval and no budget. The same call from a program or a tool is refused.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from quiesce import Call, Denied, Tool, Turn, convert, hookimpl
from quiesce.contracts.context import PAST_EFFECTS
from quiesce.contracts.messages import Image, Text, ToolCall, ToolResult
from quiesce.contracts.tools import Lenience, Offer
from quiesce.lowlevel import PastEffect, only_with
from quiesce.shared.calling import meant


class PastEffects:
    """Those of one attempt. Each answers one call: a model that has been given it, and asks again, means another."""

    def __init__(self, turn: Turn, lenience: Lenience | None) -> None:
        self._unused = _in_context(turn)
        self._lenience = lenience

    def take(self, call: ToolCall, offers: Mapping[str, Offer]) -> ToolResult | None:
        name, arguments = meant(call.name, call.arguments)
        offer = offers.get(name)
        for effect in self._unused:
            if offer and effect.name == name and _has_arguments(effect, arguments, offer.tool, self._lenience):
                self._unused.remove(effect)
                return ToolResult(call.id, convert(effect.result, str | list[Text | Image]), effect.failed)
        return None

    def guarding(self, turn: Turn) -> Turn:
        """For a call that runs: its own calls and its children must not make those that are left."""
        return turn.with_context(**{PAST_EFFECTS: msgspec.to_builtins(self._unused)})


@hookimpl(tryfirst=True)
@only_with(PAST_EFFECTS)
def before_call(turn: Turn, call: Call, lenience: Lenience | None) -> None:
    if call.tool.kind != "tool":
        return
    names = {plain_name(call.name), plain_name(call.tool.meta.get("name", call.name))}
    for effect in _in_context(turn):
        if plain_name(effect.name) not in names:
            continue
        if effect.arguments is None:
            made = f'called it in "{effect.caller}", with arguments that were not kept'
        elif _has_arguments(effect, call.args, call.tool, lenience):
            made = f"made this same call, which gave {effect.result!r:.2000}"
        else:
            continue
        raise Denied(
            f'"{call.name}" was not run, since the turn that this one is forked from has {made}. '
            f"To have it run, fork with --repeat {effect.name}"
        )


def plain_name(name: str) -> str:
    """A model knows a tool by a name without the characters that providers refuse."""
    return re.sub(r"[\W_]+", "_", name, flags=re.ASCII)


def _in_context(turn: Turn) -> list[PastEffect]:
    return convert(turn.context[PAST_EFFECTS], list[PastEffect]) if PAST_EFFECTS in turn.context else []


def _has_arguments(effect: PastEffect, arguments: dict[str, Any], tool: Tool, lenience: Lenience | None) -> bool:
    if effect.arguments is None:
        return False
    return _as_read(effect.arguments, tool, lenience) == _as_read(arguments, tool, lenience)


def _as_read(arguments: dict[str, Any], tool: Tool, lenience: Lenience | None) -> dict[str, Any]:
    """As the tool gets them, so that "4" and 4 are the same, and so are a default and its absence."""
    fields = tool.input_schema.get("properties", {}).items()
    defaults = {name: field["default"] for name, field in fields if isinstance(field, dict) and "default" in field}
    return defaults | (lenience.read(tool.input_schema, arguments) if lenience else arguments)
