"""One isolated model call that judges many plain-language rules."""

from collections.abc import Sequence

import msgspec

from quiesce import Permanent, Turn, json_schema
from quiesce.contracts.marking import NOTICE, mark
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Reply, Request
from quiesce.contracts.names import model_call

_INSTRUCTIONS = "Decide which of the numbered rules hold for the text. Reply with JSON that lists their numbers."
_LONGEST = 30_000  # characters; the call is meant to be cheap


class _Verdict(msgspec.Struct, forbid_unknown_fields=True):
    holds: list[int]


async def judge(turn: Turn, model: str, rules: Sequence[str], text: str) -> list[bool]:
    """Whether each rule holds. The verdict goes into the session's log."""
    numbered = "\n".join(f"{number}. {rule}" for number, rule in enumerate(rules, 1))
    prompt = Text(f"Rules:\n{numbered}\n\n{mark(text[:_LONGEST])}{NOTICE}")
    request = Request([Message("user", [prompt])], _INSTRUCTIONS, output_schema=json_schema(_Verdict), isolated=True)
    reply = await turn.call(model_call(model), {"request": request}, type=Reply)
    try:
        holds = msgspec.json.decode(reply.message.text, type=_Verdict).holds
    except msgspec.DecodeError as error:
        raise Permanent(f'the model "{model}" gave no usable verdict on the rules: {error}') from None
    verdicts = [number in holds for number in range(1, len(rules) + 1)]
    turn.log("verdict", dict(zip(rules, verdicts, strict=True)))
    return verdicts
