"""A turn's attempts as one list of frames, and what filled its context."""

from collections import Counter
from typing import Any

import msgspec

from quiesce import Tally, Trace
from quiesce.contracts.names import MODEL_KIND, is_program

_BYTES_A_TOKEN = 4
_BLOCKS = {"tool_call": "tool calls", "tool_result": "tool results"}


def frames(traces: list[Trace]) -> list[dict[str, Any]]:
    """Each call as it last ran. One that the journal answered keeps the times and arguments of its real run."""
    found: dict[str, dict[str, Any]] = {}
    for attempt, trace in enumerate(traces, 1):
        for call in trace.calls:
            if call.start is not None or call.id not in found:
                found[call.id] = msgspec.structs.asdict(call) | {"attempt": attempt, "done": False}
        for entry in trace.journal:
            if entry.name != "now()":
                plain = {"id": entry.id, "parent": entry.path[-1], "name": entry.name, "effect": entry.effect}
                frame = found.setdefault(entry.id, plain | {"kind": "kernel", "attempt": attempt})
                frame.update(done=entry.done, result=entry.result, error=entry.error, child=entry.child)
                frame.update(writes=entry.writes)
    return list(found.values())


def context(traces: list[Trace], calls: list[Tally]) -> dict[str, Any]:
    """Estimated tokens: those of each model request by kind, and those that programs kept out of them."""
    requests = {call.id: call for trace in traces for call in trace.calls if call.kind == MODEL_KIND}
    kept_out = sum(call.result_bytes * (is_program(call.caller) - is_program(call.name)) for call in calls)
    return {
        "requests": [{"frame": id, "tokens": _tokens(call.args)} for id, call in requests.items()],
        "kept_out": max(kept_out, 0) // _BYTES_A_TOKEN,
    }


def _tokens(args: msgspec.Raw) -> dict[str, int]:
    request, sizes = msgspec.json.decode(args).get("request") or {}, Counter[str]()
    sizes["instructions"] = len(request.get("instructions", "").encode())
    sizes["tools"] = sum(len(msgspec.json.encode(tool)) for tool in request.get("tools", ()))
    for message in request.get("messages", ()):
        for block in message["content"]:
            sizes[_BLOCKS.get(block["type"], message["role"])] += len(msgspec.json.encode(block))
    return {kind: size // _BYTES_A_TOKEN for kind, size in sizes.items()}
