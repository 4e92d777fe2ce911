"""What code gets as its `Turn` when the turn itself is in another process.

A member that is not awaited cannot wait for the near end to refuse its arguments, so it checks them here.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import msgspec

from .._edge._children import run_child
from .._edge._replay import version_id
from .._edge._turn import Turn, check_latest, check_timeout, seconds_to_sleep
from .._mounts._marked import call_by_function, call_by_name, handler_name
from .._mounts._mount import Generation
from .._mounts._tool import Tool
from .._storage._state import Writes, check_key
from .._storage._state_protocol import StagingState
from .._values import _json
from .._values._errors import CallError, Denied, Diverged, InvalidInput
from .._values._event import Event, check_subject, snapshot
from .._values._identity import with_sets_sorted
from .._values._records import TurnRecord, Usage
from .._values._subject import Subject
from .._values._trigger import Trigger

if TYPE_CHECKING:
    from ._far import Code


class FarTurn:
    paused = None  # it cannot pause

    def __init__(self, code: "Code", more_context: Mapping[str, Any], counts: Counter[str] | None = None) -> None:
        opening = code.opening
        self.id = opening.id
        self.session = opening.session
        self.scope = opening.scope
        self.number = opening.number
        self.handler = opening.handler
        self.options = opening.options
        self.context = {**opening.context, **more_context}
        self.idempotency_key = opening.idempotency_key
        self.state = _FarState(code)
        self._code = code
        self._more_context = more_context
        self._counts = Counter[str]() if counts is None else counts

    def with_context(self, **values: Any) -> "FarTurn":
        return FarTurn(self._code, {**self._more_context, **values}, self._counts)

    @cached_property
    def event(self) -> Event:
        event: Event = _json.decode(self._code.opening.event, Event)
        return event

    @property
    def mounts(self) -> Generation:
        return self._code.mounts or _refuse("mounts")

    @property
    def in_thread(self) -> bool:
        return self._code.frame.in_thread

    @property
    def divergence(self) -> Diverged | None:
        divergence = self._code.opening.divergence
        return Diverged(*divergence) if divergence else None

    def acknowledge(self) -> None:
        self._code.act("acknowledge")

    def refuse_to_act(self) -> Denied:
        self._code.act("refuse")
        return Denied("this call may only read")

    def _next_alias(self, kind: str) -> str:
        name = f"{kind} {self._code.branch()}"
        self._counts[name] += 1
        return _json.digest(f"{self._code.opening.seed} {name} {self._counts[name]}".encode())

    def now(self) -> float:
        alias = self._next_alias("now")
        time: float = self._code.opening.times.get(alias, self._code.clock())
        self._code.act("now", alias=alias, time=time)
        return time

    def new_id(self) -> str:
        return self._next_alias("id")

    def version(self, change: str, latest: int = 1) -> int:
        check_latest(latest)
        opening = self._code.opening
        id = version_id(self.idempotency_key, _json.check_name(change, "a change"))
        followed: int = opening.versions.setdefault(id, 0 if opening.has_passed else int(latest))
        self._code.act("version", change=change, latest=int(latest), followed=followed)
        return followed

    async def call(self, /, *given: Any, **keywords: Any) -> Any:
        read = call_by_function if given and callable(given[0]) else call_by_name
        name, args, key, type = read(*given, **keywords)
        try:
            plain = _plain_object(args)
        except InvalidInput as error:
            raise CallError(f'"{name}" was not called: {error}', code="invalid", retry=False) from None
        result = await self._code.ask("call", name=name, args=plain, key=key, context=self._more_context)
        return _json.decode(result, type, f'the result of "{name}"')

    async def invoke(self, tool: Tool, args: Mapping[str, Any], **options: Any) -> Any:
        _refuse("invoke")

    async def send(self, subject: str | Subject[Any], data: Any = None, **options: Any) -> str:
        if isinstance(subject, Subject):
            subject = subject.name_for(data)
        if callable(options.get("handler")):
            options["handler"] = handler_name(options["handler"])
        plain = with_sets_sorted(data, _json.copy(data, "the event's data"))
        id: str = _json.decode(
            await self._code.ask("send", subject=subject, data=plain, context=self._more_context, **options)
        )
        return id

    async def run(self, handler: Callable[..., Any], data: Any = None, *, session: str | None = None) -> Any:
        return await run_child(self, handler, data, session)

    async def wait(
        self, key: str, *, timeout: float | None = None, type: Any = Any, reason: tuple[str, str] = ("key", "")
    ) -> Any:
        value = await self._code.ask("wait", key=check_key(key), timeout=check_timeout(timeout), reason=reason)
        return _json.decode(value, type, f'"{key}"')

    async def sleep(self, seconds: float | timedelta) -> None:
        await self._code.ask("sleep", seconds=seconds_to_sleep(seconds))

    async def hold(self, key: str, *, timeout: float, reason: tuple[str, str] = ("key", "")) -> None:
        await self._code.ask("hold", key=key, timeout=timeout, reason=reason)

    async def history(self, **span: Any) -> list[TurnRecord]:
        turns: list[TurnRecord] = _json.decode(await self._code.ask("history", **span), list[TurnRecord])
        return turns

    def emit(self, subject: str | Subject[Any], data: Any = None) -> None:
        if isinstance(subject, Subject):
            subject = subject.name_for(data)
        self._code.act("emit", subject=check_subject(subject), data=snapshot(data))

    def log(self, kind: str, data: Any) -> None:
        self._code.act("log", kind=_json.check_name(kind, "a kind"), data=_json.copy(data, "a log entry"))

    def undo(self, /, *given: Any, **keywords: Any) -> None:
        read = call_by_function if given and callable(given[0]) else call_by_name
        name, args, _, _ = read(*given, **keywords)
        self._code.act("undo", name=_json.check_name(name, "the name of a tool"), args=_plain_object(args))

    def deliver(self, trigger: Trigger, event: Event | None = None) -> None:
        self._code.act("deliver", trigger=trigger, event=_json.copy(event, "the delivery"))

    def output(self, kind: str, data: Any) -> None:
        self._code.show("output", _json.encode({"kind": _json.check_name(kind, "a kind"), "data": data}, "the output"))

    def record_usage(self, **amounts: float) -> None:
        _json.decode(_json.encode({"call": "", "amounts": amounts}, "the usage"), Usage, "the usage")
        self._code.show("usage", _json.dumps(amounts))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Turn, name):
            raise AttributeError(f"'Turn' object has no attribute {name!r}")
        _refuse(name)


def _refuse(member: str) -> NoReturn:
    raise CallError(f"turn.{member} cannot be used in another process than the turn's own", code="remote", retry=False)


def _plain_object(args: Mapping[str, Any] | None) -> Any:
    given = {} if args is None else args
    return with_sets_sorted(given, _json.copy_object(given, "the argument object"))


class _FarState(StagingState):
    """Its writes are staged at the near end, in their order among its reads."""

    def __init__(self, code: "Code") -> None:
        self._code = code

    def _staged(self) -> Writes:
        self._code.check_open()
        return {}

    async def _value(self, key: str) -> bytes | None:
        value: bytes | None = _json.decode(await self._code.ask("value", key=key), bytes | None)
        return value

    async def _page(self, span: str) -> tuple[dict[str, bytes], str | None]:
        page: tuple[dict[str, bytes], str | None] = _json.decode(
            await self._code.ask("page", span=span), tuple[dict[str, bytes], str | None]
        )
        return page

    def _stage(self, key: str, kind: Literal["put", "delete", "add", "append"], value: Any) -> None:
        data = _json.encode(value, f'the value of "{check_key(key)}"')
        self._code.act("stage", key=key, kind=kind, value=msgspec.Raw(data))
