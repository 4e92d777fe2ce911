"""Code changes while turns wait. This tells a call that is only spelt another way from one that differs, and how."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from .._values import _json
from .._values._records import Entry

_MOST_DEFAULTS = 10  # each doubles the spellings


def spellings(args: Mapping[str, Any], schema: Mapping[str, Any]) -> Iterator[bytes]:
    """The same arguments, with each default either written out or left out."""
    described = schema.get("properties", {}).items()
    defaults = {name: each["default"] for name, each in described if isinstance(each, dict) and "default" in each}
    free = [name for name, value in defaults.items() if _json.dumps(args.get(name, value)) == _json.dumps(value)]
    free = sorted(free, key=lambda name: name not in args)[:_MOST_DEFAULTS]
    fixed = {name: value for name, value in args.items() if name not in free}
    for written in product((False, True), repeat=len(free)):
        yield _json.canonical(fixed | {name: defaults[name] for name, on in zip(free, written, strict=True) if on})


def sketch(value: Any) -> Any:
    """What a journal keeps of an effect's arguments. Text may be long or secret, so it is kept as a digest."""
    if isinstance(value, dict):
        return {name: sketch(each) for name, each in value.items()}
    return _json.digest(_json.canonical(value))[:8] if isinstance(value, (str, list)) else value


def explain(missing: list[Entry], instead: Entry | None, args: Any) -> str:
    """Why a run diverges that has not repeated the `missing` effects, and now ends or starts another `instead`."""
    if instead is None:
        return f"this run of the turn did not repeat its earlier call to {_named(missing[0])}"
    same = [entry for entry in missing if (entry.name, entry.path) == (instead.name, instead.path)]
    if not same:
        given = f" with {short(args)}" if args else ""
        new = f'this run of the turn makes a new call to "{instead.name}"{given}'
        return f"{_at(instead)}{new}, where it used to call {_named(missing[0])}. Put a new step behind turn.version()"
    changes = [list(_changes(entry.sketch, args, "")) for entry in same if entry.sketch is not None]
    how = "; ".join(min(changes, key=len, default=[])[:5]) or f"they are now {short(args)}"
    departs = f'this run of the turn departs from its earlier call to "{instead.name}" in the arguments'
    return f"{_at(instead)}{departs}: {how}"


def _at(entry: Entry) -> str:
    return f"{entry.line}: " if entry.line else ""


def _named(entry: Entry) -> str:
    return f'"{entry.name}" (at {entry.line})' if entry.line else f'"{entry.name}"'


def _changes(before: Any, now: Any, path: str) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for name in {**before, **now}:
            inner = f"{path}.{name}".lstrip(".")
            if name not in before:
                yield f"{inner} is new, and is {short(now[name])}"
            elif name not in now:
                yield f"{inner} is gone"
            else:
                yield from _changes(before[name], now[name], inner)
    elif _json.dumps(before) != _json.dumps(sketch(now)):
        was = "has changed" if isinstance(before, (str, dict)) else f"was {short(before)}"
        yield f"{path or 'the data'} {was}, and is now {short(now)}"


def short(value: Any) -> str:
    text = _json.dumps(value).decode()
    return text if len(text) <= 200 else f"{text[:200]}..."
