"""A fork's model is answered from the record. A tool that makes such a call itself is refused."""

from collections.abc import Mapping

from quiesce import Call, Denied, Turn, convert, hookimpl
from quiesce.contracts.context import PAST_EFFECTS
from quiesce.contracts.messages import Image, Text, ToolCall, ToolResult
from quiesce.contracts.names import is_program
from quiesce.contracts.tools import Lenience, Offer
from quiesce.lowlevel import only_with
from quiesce.shared.calling import content_of, meant
from quiesce.shared.past_effects import PastEffects


def take_recorded(past: PastEffects, call: ToolCall, offers: Mapping[str, Offer]) -> ToolResult | None:
    """The record of a program's call has the tool's value. That of a model's has what the model was given."""
    name, arguments = meant(call.name, call.arguments)
    effect = past.find(offers[name].tool, name, arguments) if name in offers else None
    if effect is None:
        return None
    past.use(effect)
    if is_program(effect.caller):
        return ToolResult(call.id, content_of(effect.result), effect.failed)
    return ToolResult(call.id, convert(effect.result, str | list[Text | Image]), effect.failed)


@hookimpl(tryfirst=True)
@only_with(PAST_EFFECTS)
def before_call(turn: Turn, call: Call, lenience: Lenience | None) -> None:
    if call.tool.kind != "tool":
        return
    past = PastEffects(turn, lenience)
    effect = past.find(call.tool, call.name, call.args)
    if effect:
        made = f"made this same call, which gave {effect.result!r:.2000}"
    else:
        effect = past.find_unkept(call.tool, call.args)
        if effect is None:
            return
        arguments = "these same arguments" if effect.digest else "arguments that were not kept"
        made = f'called it in "{effect.caller}", with {arguments}'
    raise Denied(
        f'"{call.name}" was not run, since the session that this one is forked from has {made}. '
        f"To have it run, fork with --repeat {effect.name}"
    )
