"""Events, their subjects, and the templates that read them."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from . import _json
from ._errors import InvalidInput, suggest

T = TypeVar("T")
if TYPE_CHECKING:
    import typing_extensions

    Data = typing_extensions.TypeVar("Data", default=Any)  # so that a plain `Event` needs no argument
else:
    Data = TypeVar("Data")

_TOKEN = re.compile(r"[^\s.*>]+")
_FIELD = re.compile(r"\{\{|\}\}|\{([A-Za-z_][^{}\s:\"]*)\}")
_ROOTS = ("data", "subject", "tokens", "headers", "id", "scope")


class Event(msgspec.Struct, Generic[Data], frozen=True, omit_defaults=True):
    """Something that happened. `depth` counts the events in the chain that caused it.

    A parameter of the type `Event[Order]` gets the event with its data checked, and made into an `Order`.
    """

    subject: str
    data: Data = None  # type: ignore[assignment]
    id: str = ""
    time: float = 0.0
    cause: str | None = None
    depth: int = 0
    scope: str | None = None
    headers: dict[str, str] = {}

    def data_as(self, kind: type[T]) -> T:
        """The data, checked against a type."""
        try:
            result: T = _json.convert(self.data, kind)
        except InvalidInput as error:
            raise InvalidInput(f'the data of "{self.subject}" does not fit its type: {error}') from None
        return result

    def render(self, template: str, mark: Callable[[str], str] | None = None) -> str:
        """Fill in fields such as `{data.issue.title}`, `{tokens.1}` or `{headers.Name}`. `{{` is a brace.

        `mark` is applied to each field of `data` or `headers` that can hold text.
        """

        def fill(match: re.Match[str]) -> str:
            if match[1]:
                return self._field(match[1], mark)
            return match[0][0]  # one brace for two

        return _FIELD.sub(fill, template)

    def _field(self, path: str, mark: Callable[[str], str] | None) -> str:
        value: Any = {**msgspec.structs.asdict(self), "tokens": self.subject.split(".")}
        for step in _steps(path):
            if isinstance(value, dict) and step in value:
                value = value[step]
            elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            else:
                hint = suggest(step, value) if isinstance(value, dict) else ""
                raise InvalidInput(f'a template needs {{{path}}}, but event "{self.subject}" has no "{step}".{hint}')
        text = value if isinstance(value, str) else _json.dumps(value).decode()
        holds_text = _steps(path)[0] in ("data", "headers") and not isinstance(value, (int, float, type(None)))
        return mark(text) if mark and holds_text else text


def _steps(path: str) -> list[str]:
    return path.replace("[", ".").replace("]", "").split(".")


def template_paths(template: str) -> list[list[str]]:
    return [_steps(path) for path in _FIELD.findall(template) if path]


def check_template(template: str) -> None:
    """Raise `InvalidInput` if a template for `Event.render` has a field that no event can have."""
    for path in filter(None, _FIELD.findall(template)):
        root = _steps(path)[0]
        if root not in _ROOTS:
            hint = suggest(root, _ROOTS)
            raise InvalidInput(f"the template field {{{path}}} must start with {', '.join(_ROOTS)}.{hint}")


def check_subject(subject: str, *, wildcards: bool = False) -> str:
    """Return a subject, or with `wildcards` a pattern, or raise `InvalidInput` if it is not one."""
    tokens = _json.check_name(subject, "a subject").split(".")
    rule = 'no "*" or ">"'
    if wildcards:
        rule = '"*" for one token and ">" only last'
        if tokens[-1] == ">":
            tokens.pop()
        tokens = [token for token in tokens if token != "*"]
    if not all(map(_TOKEN.fullmatch, tokens)):
        raise InvalidInput(f'"{subject}" is not a subject: use tokens joined by dots, with no spaces, and {rule}')
    return subject


def matches(pattern: str, subject: str) -> bool:
    wanted = pattern.split(".")
    tokens = subject.split(".")
    if wanted[-1] == ">" and len(tokens) >= len(wanted):
        wanted.pop()
        del tokens[len(wanted) :]
    if len(wanted) != len(tokens):
        return False
    return all(want in ("*", token) for want, token in zip(wanted, tokens, strict=True))


def snapshot(data: Any) -> msgspec.Raw:
    """An event's data, checked and frozen as it is now."""
    return msgspec.Raw(_json.encode(data, "the event's data"))
