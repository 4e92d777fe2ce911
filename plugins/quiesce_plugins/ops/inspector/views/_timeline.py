"""A turn's attempts as one list of calls."""

from typing import Any

import msgspec

from quiesce import Trace

_PARKING = ("wait()", "sleep()")
_UNSHOWN = ("now()", "version()")


def attempts(traces: list[Trace]) -> list[dict[str, Any]]:
    return [{"start": each.start, "end": each.end, "error": each.error, "waits": _waits(each)} for each in traces]


def _waits(trace: Trace) -> list[dict[str, Any]]:
    if trace.waits or trace.error:
        return [msgspec.structs.asdict(wait) for wait in trace.waits]
    # An earlier release recorded only that it waited.
    return [{"kind": "unknown"} for entry in trace.journal if entry.name in _PARKING and not entry.done][:1]


def frames(traces: list[Trace]) -> list[dict[str, Any]]:
    """Each call as it last ran. One that was parked, and went on in a later attempt, runs from its first start."""
    found: dict[str, dict[str, Any]] = {}
    for attempt, trace in enumerate(traces, 1):
        for call in trace.calls:
            earlier = found.get(call.id)
            if earlier is None or call.start is not None:
                frame = found[call.id] = msgspec.structs.asdict(call) | {"attempt": attempt, "done": False}
                if earlier and not earlier["done"] and earlier.get("start") is not None:
                    frame["start"] = earlier["start"]
        for entry in (entry for entry in trace.journal if entry.name not in _UNSHOWN and entry.path):
            plain = {"id": entry.id, "parent": entry.path[-1], "name": entry.name, "effect": entry.effect}
            frame = found.setdefault(entry.id, plain | {"kind": "kernel", "attempt": attempt})
            if entry.name in _PARKING and not entry.done:
                frame.setdefault("start", trace.end)
            elif entry.name in _PARKING and "start" in frame:
                frame.setdefault("end", trace.start)
            error = entry.error and msgspec.structs.replace(entry.error, message=entry.error.whole)
            frame.update(done=entry.done, result=entry.result, error=error, child=entry.child)
            frame.update(writes=entry.writes, log=entry.log)
    return list(found.values())
