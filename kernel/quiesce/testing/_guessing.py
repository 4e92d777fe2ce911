"""Events for an application whose author has given none, from what its triggers and its source say of them."""

import ast
import inspect
import re
import textwrap
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from random import Random
from typing import Any, NamedTuple

from .. import Event, Kernel, Trigger, json_schema
from .._kernel import core_of
from .._loader._inject import hints_of
from .._mounts._marked import marks_of
from .._values import _json
from ._samples import Samples

_FIELD = re.compile(r"\bdata((?:\.[A-Za-z_]\w*)+)(\()?")
_HEADER = re.compile(r"""\{headers\.([\w-]+)|\bheaders(?:\.get\(|\[)\\?["']([\w-]+)|\bheaders\.(?!get\b)([\w-]+)""")
_MISFIT = re.compile(
    r"KeyError|TypeError|AttributeError|ValueError|IndexError|does not fit|invalid arguments|has no|overload|must be"
)
_KINDS: list[dict[str, Any]] = [
    {"type": "string"},
    {"type": "integer"},
    {"type": "array", "items": {"type": "string"}},
    {"type": "array", "items": {"type": "integer"}},
    {"type": "boolean"},
]
_EVENTS_A_TRIGGER = 12
_MOST_TRIES = 30
Path = tuple[str, ...]


class Trial(NamedTuple):
    """What became of one event, with no faults."""

    error: str | None
    handlers: set[str]  # that ran


class Clues(NamedTuple):
    trigger: Trigger
    schema: dict[str, Any] | None  # if the handler names a type
    paths: list[Path]  # into the data, that something reads
    headers: list[str]  # that something reads
    subjects: list[str]  # on which events are known to come from outside


def own_functions(kernel: Kernel, is_own: Callable[[str], bool]) -> dict[str, list[Any]]:
    """The handlers and tools of the application's own plugins, by plugin."""
    plugins = core_of(kernel).host.plugins
    return {
        name: each.definition.marked("tool", "handler", "trigger") for name, each in plugins.items() if is_own(name)
    }


def tree_of(function: Any) -> ast.AST:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return ast.Pass()


def samples_for(functions: Iterable[Any], conditions: str) -> Samples:
    """Values that meet the comparisons in these functions, and in the config's `conditions`."""
    numbers = {float(each) for each in re.findall(r"[<>=] *(\d+)", conditions)}
    texts = set(re.findall(r"== *\\?[\"']([\w -]+)", conditions))
    for function in functions:
        names = getattr(inspect.unwrap(function), "__globals__", {})
        for node in ast.walk(tree_of(function)):
            for value in _compared(node, names):
                if isinstance(value, str):
                    texts.add(value)
                elif type(value) in (int, float) and abs(value) < 1e15:
                    numbers.add(value)
    return Samples(numbers, texts)


def _compared(node: ast.AST, names: dict[str, Any]) -> Iterator[Any]:
    operands = []
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
    elif isinstance(node, ast.MatchValue):
        operands = [node.value]
    for operand in operands:
        for each in getattr(operand, "elts", [operand]):
            if isinstance(each, ast.Constant):
                yield each.value
            elif isinstance(each, ast.Name):
                yield names.get(each.id)


def clues_for(trigger: Trigger, functions: dict[str, list[Any]], outside: Sequence[str] = ()) -> Clues:
    """`outside` are the subjects of the application's sources. They may have fields."""
    text = _json.dumps(trigger).decode()
    paths = [tuple(path.split(".")[1 : -1 if call else None]) for path, call in _FIELD.findall(text)]
    schema = None
    headers = _headers_in(text)
    for plugin, marked in functions.items():
        for function in marked:
            if f"{plugin}.{function.__name__}" in text or f'"{function.__name__}"' in text:
                tree = tree_of(function)
                paths += filter(None, map(path_into_data, ast.walk(tree)))
                headers += _headers_in(ast.unparse(tree))
                schema = schema or _declared_schema(function, trigger)
                schema = schema or _named_schema(tree, getattr(inspect.unwrap(function), "__globals__", {}))
    leaves = [path for path in paths if path and not any(other[:-1] == path for other in paths)]
    subjects = [subject for each in outside if (subject := subject_heard(trigger, each))]
    return Clues(trigger, schema, list(dict.fromkeys(leaves)), list(dict.fromkeys(headers)), subjects)


def _headers_in(text: str) -> list[str]:
    return ["".join(groups) for groups in _HEADER.findall(text)]


def subject_heard(trigger: Trigger, template: str) -> str | None:
    """A subject that a source's template can give, and that the trigger hears. A field is taken for any text."""
    own = re.sub(r"[*>]", "a", trigger.subject)
    parts = re.split(r"\{[^{}]*\}", template)
    if re.fullmatch(".+".join(map(re.escape, parts)), own):
        return own
    filled = "a".join(parts)
    return filled if trigger.matches(filled) else None


def path_into_data(node: ast.AST) -> Path | None:
    """Of `event.data["a"]["b"]` and `event.data.get("a")`."""
    if isinstance(node, ast.Attribute) and node.attr == "data":
        return ()
    if isinstance(node, ast.Subscript):
        inner = node.value
        key = node.slice
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "get" and node.args:
        inner = node.func.value
        key = node.args[0]
    else:
        return None
    path = path_into_data(inner)
    if path is None or not (isinstance(key, ast.Constant) and isinstance(key.value, str)):
        return None
    return *path, key.value


def declared_types(function: Any) -> dict[str, Any]:
    """The types of a handler's data, by subject. That of an `Event[T]` parameter is under ">"."""
    hints = [hint for hint in hints_of(function).values() if typing.get_origin(hint) is Event]
    if hints and typing.get_args(hints[0])[0] is not Any:
        return {">": typing.get_args(hints[0])[0]}
    triggers = [mark.options for mark in marks_of(function) if mark.kind == "trigger"]
    if any(each["data_type"] is Any for each in triggers):
        return {}
    return {each["subject"]: each["data_type"] for each in triggers}


def _declared_schema(function: Any, trigger: Trigger) -> dict[str, Any] | None:
    """A subject's own type comes first, since the parameter may take any of several."""
    kinds = [mark.options["data_type"] for mark in marks_of(function) if mark.options.get("subject") == trigger.subject]
    kinds.append(declared_types(function).get(">", Any))
    return next((json_schema(kind) for kind in kinds if kind is not Any), None)


def _named_schema(tree: ast.AST, names: dict[str, Any]) -> dict[str, Any] | None:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "data_as" and node.args:
            with suppress(NameError, TypeError):
                return json_schema(eval(ast.unparse(node.args[0]), names))  # as the handler itself would
    return None


def guess_events(
    clues: Sequence[Clues], samples: Samples, try_out: Callable[[Event], Trial]
) -> tuple[list[Event], dict[str, str]]:
    """The events, and the subjects for which no guess would do, each with the error."""
    guessed: dict[str, tuple[list[Event], set[str]]] = {}
    unfit = {}
    for each in clues:
        events, trial = _fit(each, samples, try_out)
        if trial.error:
            unfit[each.trigger.subject] = trial.error
        else:
            guessed[each.trigger.name] = events, trial.handlers
    # What the application sends to itself, as a timer does, would make no sense from outside.
    for each in clues:
        if each.subjects:
            continue
        own = guessed.get(each.trigger.name, ([], set()))[1]
        if any(each.trigger.handler in handlers and not handlers <= own for _, handlers in guessed.values()):
            guessed.pop(each.trigger.name, None)
            unfit.pop(each.trigger.subject, None)
    return [event for events, _ in guessed.values() for event in events], unfit


def _fit(clues: Clues, samples: Samples, try_out: Callable[[Event], Trial]) -> tuple[list[Event], Trial]:
    """A field is text until the handler fails on that. Then one field at a time tries the other kinds."""

    def attempt(kinds: dict[Path, Any]) -> tuple[list[Event], Trial]:
        events = _events(clues, kinds, samples)
        trials = []
        for event in events[:4]:
            trials.append(try_out(event))
            if _is_a_misfit(trials[-1].error, clues):
                return events, trials[-1]
        return events, Trial(None, set().union(*(trial.handlers for trial in trials)))

    kinds = dict.fromkeys(clues.paths, _KINDS[0])
    events, trial = attempt(kinds)
    errors = {trial.error}
    changes = _changes(kinds)
    for _ in range(_MOST_TRIES):
        if not trial.error or clues.schema:
            break
        missing = re.search(r"KeyError: '(\w+)'", trial.error)
        if missing and (missing[1],) not in kinds:  # the same line may now fail on the field's kind
            kinds[missing[1],] = _KINDS[0]
            events, trial = attempt(kinds)
            errors.add(trial.error)
            changes = _changes(kinds)
            continue
        if not changes:
            break
        path, kind = changes.pop(0)
        other_events, other = attempt({**kinds, path: kind})
        if _is_further(other.error, errors):
            errors.add(other.error)
            kinds[path] = kind
            events = other_events
            trial = other
            changes = [change for change in _changes(kinds) if change[0] != path]
    return events, trial


def _is_a_misfit(error: str | None, clues: Clues) -> bool:
    """Whether the guess is to blame. Otherwise the handler is, and a story must show that."""
    if error is None:
        return False
    if clues.schema and not _leaves_something_open(clues.schema):
        return "does not fit" in error
    if "NoneType" in error and not clues.schema:  # no guess holds a null
        return False
    return _MISFIT.search(error) is not None


def _leaves_something_open(schema: Any) -> bool:
    """As `dict` and `Any` do, where the handler may count on more than its type says."""
    if isinstance(schema, list):
        return any(map(_leaves_something_open, schema))
    if not isinstance(schema, dict):
        return False
    is_any = not schema.keys() - {"title", "description", "default"}
    is_any_object = schema.get("type") == "object" and "properties" not in schema
    is_any_array = schema.get("type") == "array" and not schema.keys() & {"items", "prefixItems"}
    inner = [schema.get(key) for key in ("items", "prefixItems", "anyOf", "oneOf", "allOf")]
    inner += [each for key in ("properties", "$defs") for each in schema.get(key, {}).values()]
    return is_any or is_any_object or is_any_array or _leaves_something_open(inner)


def _changes(kinds: dict[Path, Any]) -> list[tuple[Path, Any]]:
    return [(path, kind) for kind in _KINDS[1:] for path in kinds if kinds[path] is _KINDS[0]]


def _is_further(error: str | None, errors: set[str | None]) -> bool:
    """An error at a later line than any before it shows that the handler has got past those."""
    return error is None or _line_of(error) > max(_line_of(each or "") for each in errors)


def _line_of(error: str) -> int:
    found = re.search(r"\.py:(\d+)", error)
    return int(found[1]) if found else 0


def _events(clues: Clues, kinds: dict[Path, Any], samples: Samples) -> list[Event]:
    chance = Random(0)
    events = []
    for number in range(_EVENTS_A_TRIGGER):
        data = samples.of(clues.schema, chance) if clues.schema else {}
        for path, kind in kinds.items() if isinstance(data, dict) else ():
            inner = data
            for name in path[:-1]:
                inner = inner.setdefault(name, {})
            if isinstance(inner, dict):
                inner.setdefault(path[-1], samples.of(kind, chance))
        if clues.subjects:
            subject = clues.subjects[number % len(clues.subjects)]
        else:
            subject = re.sub(r"[*>]", lambda _: chance.choice("ab"), clues.trigger.subject)
        headers = {name: samples.of(_KINDS[0], chance) for name in clues.headers}
        event = Event(subject, data, headers=headers)
        if event not in events:
            events.append(event)
    return events
