"""In a fork from a step, a program's call is answered from the record, as a model's is."""

import re
from typing import Any

import msgspec

from quiesce import CallError, Tool, Turn
from quiesce.contracts.forks import FROM_RECORD
from quiesce.contracts.names import is_program
from quiesce.contracts.tools import Offer
from quiesce.lowlevel import PastEffect
from quiesce.shared.past_effects import PastEffects

_HANDLE = re.compile(r"result_[0-9a-f]{16}")


async def call_in_fork(turn: Turn, past: PastEffects, offer: Offer, args: dict[str, Any]) -> Any:
    effect = past.find(offer.tool, offer.spec.name, args)
    if effect is None or not _has_value(effect, offer.tool):  # if it lacks one, the agent's guard refuses the call
        return await past.guarding(turn).call(offer.tool.name, args)
    past.use(effect)

    async def answer(turn: Turn, _: dict[str, Any]) -> Any:
        if effect.failed:
            raise CallError(str(effect.result), retry=False)
        return _value(effect, offer.tool)

    # A call of its own, so that a rerun of the program gets its outcomes in the same order.
    recorded = Tool(FROM_RECORD, answer, effect="none", kind=FROM_RECORD)
    return await turn.invoke(recorded, {"tool": offer.tool.name, "args": args})


def _has_value(effect: PastEffect, tool: Tool) -> bool:
    """Of a model's call the log has only what the model was given, which may be a handle or a fuller form."""
    if effect.failed or is_program(effect.caller):
        return True
    is_paged = isinstance(effect.result, str) and _HANDLE.search(effect.result[:40])
    return not is_paged and not tool.meta.get("two_forms")


def _value(effect: PastEffect, tool: Tool) -> Any:
    if is_program(effect.caller) or not isinstance(effect.result, str) or tool.output_schema.get("type") == "string":
        return effect.result
    try:
        return msgspec.json.decode(effect.result)
    except msgspec.DecodeError:
        return effect.result
