"""A hook's arguments on their way to a guest, and its answer on the way back."""

from collections.abc import Awaitable, Callable, Mapping
from inspect import isawaitable
from typing import Any, NoReturn

import msgspec

from quiesce import Call, CallError, Event, InvalidInput, Trace, Turn, TurnRecord, convert
from quiesce.contracts.model import Request
from quiesce.lowlevel import copy_json, decode_json, dump_json, pack_error, unpack_error
from quiesce.shared.crossing import CROSSING
from quiesce.shared.offers import Offer, offer_of

_TYPES = {"event": Event, "record": TurnRecord, "trace": Trace}


class _Call(msgspec.Struct):
    id: str
    name: str
    args: dict[str, Any]
    tool: Offer
    parent: str | None
    has_request: bool  # as an object, and not as plain data


def pack_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    packed = {name: value for name, value in given.items() if name not in ("turn", "cleanup")}
    if call := given.get("call"):
        has_request = isinstance(call.args.get("request"), Request)
        packed["call"] = _Call(call.id, call.name, call.args, offer_of(call.tool), call.parent, has_request)
    if given.get("error"):
        cause = given["error"].__cause__
        packed["error"] = [pack_error(given["error"]), pack_error(cause) if cause else None]
    if "context" in given:
        packed["context"] = dict(given["context"])
    return packed


def unpack_answer(hook: str, data: msgspec.Raw) -> Any:
    answer = decode_json(data, list[msgspec.Raw])
    if not answer:
        return None
    if hook == "settle_call":
        return answer[0]
    return decode_json(answer[0], Event if hook == "before_turn" else Any, "what it returned")


async def run_hook(
    name: str, run: Callable[..., Any], packed: dict[str, msgspec.Raw], turn: Turn | None, cleanup: Any
) -> bytes:
    given: dict[str, Any] = dict.fromkeys(CROSSING[name])
    given |= {key: _unpack(key, value) for key, value in packed.items()}
    given |= {key: value for key, value in (("turn", turn), ("cleanup", cleanup)) if key in given}
    editable = _editable(name, given)
    before = dump_json(editable)
    answer = run(**given)
    if isawaitable(answer):
        answer = await answer
    if answer is None and dump_json(editable) != before:  # it has changed them in place
        answer = editable
    if name == "before_turn" and not isinstance(answer, Event | None):
        raise InvalidInput("it must return an Event or None, or raise")
    return dump_json([] if answer is None else [copy_json(answer, "what it returned")])


def _editable(name: str, given: Mapping[str, Any]) -> Any:
    if name == "before_call":
        return given["call"] and given["call"].args
    if name == "before_turn":
        return given["event"]
    return given["result"] if name == "after_call" else None


def _unpack(key: str, data: msgspec.Raw) -> Any:
    if key == "call":
        call: _Call = decode_json(data, _Call)
        if call.has_request:
            call.args["request"] = convert(call.args["request"], Request)
        return Call(call.id, call.name, call.args, call.tool.as_tool(_cannot_run), call.parent)
    value = decode_json(data, _TYPES.get(key, Any))
    if key != "error" or not value:
        return value
    error = unpack_error(value[0])
    error.__cause__ = unpack_error(value[1]) if value[1] else None
    return error


def _cannot_run(turn: Turn, args: Any) -> Awaitable[Any]:
    refuse("Tool.run")


def refuse(what: str) -> NoReturn:
    raise CallError(f"{what} cannot be used in an isolated plugin", code="remote", retry=False)
