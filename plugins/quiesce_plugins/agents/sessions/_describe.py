"""A session's status, in words."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

from quiesce.admin import CallStatus, SessionDetails, SessionStatus, SessionWait

_SHOWN = 20
_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def stamp(time: float | None) -> str | None:
    try:
        return None if time is None else datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds")
    except (OverflowError, ValueError, OSError):
        return "never"


def _moment(time: float, now: float) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS if abs(time - now) >= 2 * size), ("s", 1))
    span = f"{abs(time - now) / size:.0f} {unit}"
    return f"{stamp(time)} ({f'in {span}' if time > now else f'{span} ago'})"


def awaited(wait: SessionWait) -> str:
    match wait.kind:
        case "key":
            return f'the key "{wait.key}"'
        case "time":
            return wait.about or "a time"
        case "limit":
            return f'the limit "{wait.about}"'
        case "batch":
            return f'a batch of the model "{wait.about}"'
        case "budget":
            return f"room in the {wait.about} budget"
        case "handler":
            return f'a worker with the handler "{wait.about}"'
        case "child":
            return f'the child "{wait.about}"'
        case "children":
            return f"its children ({wait.about})"
        case "retry":
            return "a retry"
        case "calm":
            return f"a calm, as {wait.about}"
        case "undo":
            return f'its undo calls, in session "{wait.about}"'
    return f"{wait.kind} {wait.about}".strip()


def describe(details: SessionDetails, now: float) -> Iterator[str]:
    for label, lines in _sections(details, now).items():
        more = [f"and {len(lines) - _SHOWN:,} more"] * (len(lines) > _SHOWN)
        for number, line in enumerate([*lines[:_SHOWN], *more]):
            yield f"{'' if number else label:10}{line.partition(chr(10))[0]}"


def _sections(details: SessionDetails, now: float) -> dict[str, list[str]]:
    status = details.status
    states = Counter(child.state for child in details.children)
    turn = f"{status.turn} ({status.handler})" if status.turn else f"the last was {status.handler}'s"
    queue = [f"{each.subject} for {each.handler}, from {_moment(each.time, now)}" for each in details.queue[:5]]
    children = [_child(child) for child in details.children if child.state != "committed"]
    calls = sorted(details.calls, key=lambda call: len(details.calls) > _SHOWN and call.state == "done")
    return {
        "session": [status.name + (f", of the scope {status.scope}" if status.scope else "")],
        "state": [f"{status.state}, after {_turns(status.turns)}"],
        "turn": [turn + (f", {_moment(status.time, now)}" if status.time else "")] if status.handler else [],
        "waits for": [_wait(wait, now) for wait in details.waits],
        "queue": [f"{_turns(details.queued)} more", *queue] if details.queued else [],
        "calls": [_call(call, now) for call in calls],
        "undo": details.undos,
        "children": [", ".join(f"{count:,} {state}" for state, count in states.items()), *children] if states else [],
        "errors": [f"{_moment(each.time, now)}: {each.error}" for each in details.errors],
    }


def _turns(count: int) -> str:
    return "1 turn" if count == 1 else f"{count:,} turns"


def _call(call: CallStatus, now: float) -> str:
    since = f" since {_moment(call.since, now)}" if call.since else ""
    return f"{call.name}: {call.state}{since}" + (f": {call.error}" if call.error else "")


def _child(child: SessionStatus) -> str:
    return f"{child.name}: {child.state}" + (f", for {awaited(child.waits[0])}" if child.waits else "")


def _wait(wait: SessionWait, now: float) -> str:
    since = f", since {_moment(wait.since, now)}" if wait.since else ""
    return awaited(wait) + since + (f", until {_moment(wait.until, now)}" if wait.until else "")
