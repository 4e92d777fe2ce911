"""The two things that run: tools, which calls reach, and handlers, which events reach."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from .._values._errors import InvalidInput
from .._values._event import Event
from .._values._json import check_name
from .._values._records import Effect

if TYPE_CHECKING:
    from .._edge._turn import Turn


@dataclass(frozen=True, eq=False)
class Tool:
    """Something that a turn can call. `@tool` builds one from a function; build it yourself to mount one at run time.

    `validate` turns the arguments into what `run` receives, or raises `ValueError`. A `kind` other than "tool" marks
    one that a plugin calls for its own purposes. `meta` is for plugins; the kernel does not read it.

    An `unpredictable` tool may answer the same arguments differently each time. So `deploy check` never runs it, and
    a trace holds its arguments as the hooks left them, which therefore must hold no secret.

    `describe_error` makes JSON of an exception that `run` raises, and must not raise. That is journalled with the
    failure, with known secrets redacted, and the caller finds it in `CallError.data`.
    """

    name: str
    run: Callable[["Turn", Any], Awaitable[Any]]
    description: str = ""
    effect: Effect = "once"
    _: KW_ONLY
    input_schema: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    output_schema: Mapping[str, Any] = field(default_factory=dict)
    validate: Callable[[dict[str, Any]], Any] = dict
    timeout: float | None = None
    retries: int | None = None
    kind: str = "tool"
    meta: Mapping[str, Any] = field(default_factory=dict)
    unpredictable: bool = False
    describe_error: Callable[[Exception], Any] | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "a tool's name")
        if self.effect not in ("none", "idempotent", "once"):
            raise InvalidInput(f'tool "{self.name}" has effect="{self.effect}": use "none", "idempotent" or "once"')
        if self.retries is not None and not (type(self.retries) is int and self.retries >= 0):
            raise InvalidInput(f'tool "{self.name}" has retries={self.retries!r:.80}: use a whole number, from 0')
        if self.retries and self.effect == "once":
            raise InvalidInput(f'tool "{self.name}" has retries, so it needs effect="idempotent" or effect="none"')


@dataclass(frozen=True, eq=False)
class Handler:
    """What a turn runs. `deadline` and `retries` replace the worker's own.

    `data_type` is the type that it takes an event's data for, or its JSON Schema. The templates of its triggers are
    checked against it. `subjects` has the same for each `Subject` that it hears, by pattern.
    """

    name: str
    run: Callable[["Turn", Event], Awaitable[Any]]
    _: KW_ONLY
    deadline: float | None = None
    retries: int | None = None
    data_type: Any = Any
    subjects: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_name(self.name, "a handler's name")
