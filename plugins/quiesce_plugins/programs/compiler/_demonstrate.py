"""Running a skill as a model interprets it, in a child session, and recording each call."""

from collections.abc import Mapping
from typing import Any

import msgspec

from quiesce import CallError, Event, Kernel, Permanent, Turn, Usage, convert
from quiesce.contracts.context import MODEL
from quiesce.contracts.control import Approvals
from quiesce.contracts.messages import Message, Text, ToolCall, ToolResult
from quiesce.contracts.model import Reply, Request
from quiesce.contracts.names import SINGLE_TURN, model_call
from quiesce.contracts.tools import Catalogue, Offer
from quiesce.shared.placeholders import placeholder

from ._folder import Case, Recorded
from ._names import PERFORM, PROBE

JUDGEMENT = SINGLE_TURN
_MAX_STEPS = 50
_INSTRUCTIONS = """Follow this skill for the inputs that you are given. Make every judgement, and write any free text,
by calling single_turn, and use what it returns unchanged. Reply with only the skill's result.

"""


class Script(msgspec.Struct):
    text: str
    inputs: dict[str, Any]
    tools: list[str]
    model: str
    approve: bool


class Demonstration(msgspec.Struct):
    case: Case
    usage: list[Usage]
    judged: int  # the tokens of its judgements, which a program spends too


def tokens(usage: list[Usage]) -> int:
    return int(sum(amount for call in usage for name, amount in call.amounts.items() if name.endswith("_tokens")))


def defaults(offer: Offer) -> dict[str, Any]:
    schemas = offer.spec.input_schema["properties"]
    found = {key: schemas.get(name) for key, name in offer.parameters.items()}
    return {key: schema["default"] for key, schema in found.items() if isinstance(schema, dict) and "default" in schema}


def as_written(offer: Offer, arguments: Mapping[str, Any]) -> dict[str, Any]:
    keys = {name: key for key, name in offer.parameters.items()}
    return {keys.get(name, name): value for name, value in arguments.items()}


class Demonstrator:
    def __init__(self, kernel: Kernel, catalogue: Catalogue, approvals: Approvals) -> None:
        self._kernel = kernel
        self._catalogue = catalogue
        self._approvals = approvals

    async def demonstrate(self, turn: Turn, event: Event) -> Demonstration:
        try:
            await turn.call(PERFORM, event.data)
        except CallError as error:
            if error.code != "demonstrated":
                raise
        recorded = await turn.state.get(_key(turn), type=tuple[Case, int])
        assert recorded
        case, judged = recorded
        turn.state.delete(_key(turn))
        for call in case.calls:
            turn.log("call", call)
        return Demonstration(case, turn.usage, judged)

    async def perform(self, turn: Turn, args: dict[str, Any]) -> None:
        """It ends in an error, so that whatever its tools staged is dropped. The record goes round by the ledger."""
        script = convert(args, Script)
        turn = turn.with_context(**{MODEL: script.model})
        offers = {name: o for name, o in self._catalogue.offers(turn).items() if o.alias in (*script.tools, JUDGEMENT)}
        messages = [Message("user", [Text(f"Inputs: {msgspec.json.encode(script.inputs).decode()}")])]
        calls = list[Recorded]()
        judged = 0
        for step in range(_MAX_STEPS):
            request = Request([*messages], _INSTRUCTIONS + script.text, [offer.spec for offer in offers.values()])
            reply = await turn.call(model_call(script.model), {"request": request}, key=f"step {step}", type=Reply)
            if reply.stop != "tool_calls":
                used = {offer.alias: defaults(offer) for offer in offers.values() if defaults(offer)}
                await self._kernel.put(
                    _key(turn), (Case(script.inputs, calls, _data(reply.message.text), used), judged)
                )
                raise CallError("the demonstration is over", code="demonstrated", retry=False)
            results = []
            for call in reply.message.calls:
                if call.name not in offers or call.error:
                    results.append(ToolResult(call.id, call.error or f'there is no tool "{call.name}"', True))
                    continue
                before = tokens(turn.usage)
                calls.append(made := await self._call(turn, offers[call.name], call, step, script.approve))
                judged += tokens(turn.usage) - before
                text = made.result if isinstance(made.result, str) else msgspec.json.encode(made.result).decode()
                results.append(ToolResult(call.id, made.error or text, made.error is not None))
            messages += [reply.message, Message("user", [*results])]
        raise Permanent(f"the demonstration did not finish within {_MAX_STEPS} steps")

    async def _call(self, turn: Turn, offer: Offer, call: ToolCall, step: int, approve: bool) -> Recorded:
        tool = offer.tool
        made = Recorded(step, offer.alias, as_written(offer, call.arguments))
        try:
            tool.validate(call.arguments)
            if tool.effect == "none":
                made.result, made.effect = await turn.with_context(demonstrating=True).call(
                    PROBE, {"tool": tool.name, "args": call.arguments}
                )
            elif (
                approve
                and (await self._approvals.ask(turn, "approval", tool.name, call.arguments)).outcome == "approved"
            ):
                made.result = await turn.call(tool.name, call.arguments)
                made.effect = True
            else:
                made.result = placeholder(tool.output_schema)
                made.effect = True
        except (CallError, ValueError) as error:
            made.error = str(error)
        return made


def _key(turn: Turn) -> str:
    return f"compiler/demonstrations/{turn.id}"


def _data(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text
