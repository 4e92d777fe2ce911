"""Services that fail, hang, or fail after they have acted."""

import functools
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from random import Random
from typing import Any

import anyio

from .._edge._frame import Frame
from .._storage._waking import task_owner
from ._application import Feature, action
from ._wording import span

_KINDS = ("fails", "acts, and then fails", "hangs", "is down")
_CALLS_WHILE_DOWN = 20
_inside = ContextVar("inside", default=False)  # a fake that calls itself is not struck again


class SimulatedFailure(ConnectionError):
    """What a fake raises when the simulator makes it fail. Its caller cannot tell whether it has acted."""


@dataclass
class _Armed:
    name: str  # of what it strikes, or empty for anything
    kind: str
    skip: int
    times: int


def is_in_a_turn() -> bool:
    return isinstance(task_owner.get(None), Frame)


class Mishaps(Feature):
    """Gives the workers their fakes, which outlive every crash."""

    def __init__(self, fakes: Mapping[type, Callable[[], Any]], hang: float = 60.0) -> None:
        self._hang = hang  # seconds, after which the connection is given up
        self.fakes: dict[type, Any] = {}
        self.watchers: list[Callable[[str], None]] = []  # told that a service has acted, before its caller is
        self._makers = fakes
        self._armed: list[_Armed] = []
        self._calls = Counter[str]()
        self._undo = ExitStack()  # of what has been done to the fakes
        self._has_hung = False
        self._unannounced: list[str] = []  # plain methods that have acted, perhaps on a thread

    def services(self) -> Mapping[type, Any]:
        for contract, make in self._makers.items():
            if contract not in self.fakes:
                self.fakes[contract] = make()
                self._wrap_methods(contract, self.fakes[contract])
        return self.fakes

    def close(self) -> None:
        self._undo.close()

    def excuses(self, session: str | None, error: str) -> bool:
        has_timed_out = "took longer than" in error or "passed its deadline" in error
        return SimulatedFailure.__name__ in error or (self._has_hung and has_timed_out)

    @action(2)
    async def break_a_service(self, chance: Random, target: str) -> None:
        name, _, kind = target.partition("|")
        skip = chance.choice([0] * (8 if target else 3) + [1, 2])
        kind = kind or chance.choice(_KINDS)
        if kind == "is down":  # for longer than any retries last
            self._armed.append(_Armed(name, "fails", skip, _CALLS_WHILE_DOWN))
        else:
            self._armed.append(_Armed(name, kind, skip, chance.choice([1, 1, 1, 3])))

    def _next(self, name: str) -> str | None:
        """What happens to this call, if anything does."""
        self._calls[name] += 1
        for kind in _KINDS:
            self.story.offer("break_a_service", f"{name}|{kind}")
        for armed in self._armed:
            if armed.name in ("", name):
                armed.skip -= 1
            if armed.name in ("", name) and armed.skip < 0:
                armed.name = name
                armed.times -= 1
                if not armed.times or armed.kind == "hangs":
                    self._armed.remove(armed)
                self.story.reach(name, armed.kind)
                return armed.kind
        return None

    async def call(self, name: str, act: Callable[[], Awaitable[Any]]) -> Any:
        """Make a call to something outside. It takes time, and may go wrong."""
        kind = self._next(name)
        latency = 0.1 * self.story.roll(name, self._calls[name])
        await anyio.sleep(latency)
        if kind == "hangs":
            self._has_hung = True
            self.story.tell(f"{name} acts, and then hangs for {span(self._hang)}")
        elif kind:
            self.story.tell(f"{name} {kind}")
        if kind != "fails":
            result = await act()
            for watch in self.watchers:
                watch(name)
            await anyio.sleep(self._hang if kind == "hangs" else latency)
        if kind:
            raise SimulatedFailure(f"{name} did not answer")
        return result

    def _call_at_once(self, name: str, act: Callable[[], Any]) -> Any:
        kind = self._next(name)
        if kind is None:
            self._unannounced.append(name)
            return act()
        if kind == "fails":
            self.story.tell(f"{name} fails")
        else:  # a plain function cannot hang in virtual time
            self.story.tell(f"{name} acts, and then fails")
            act()
        raise SimulatedFailure(f"{name} did not answer")

    async def announce_plain_calls(self) -> None:
        """Tell the watchers of them now, on the loop, and give those time to act before the tool returns."""
        names = self._unannounced
        self._unannounced = []
        for name in names:
            for watch in self.watchers:
                watch(name)
        if names:
            await anyio.sleep(0.05)

    def _wrap_methods(self, contract: type, fake: Any) -> None:
        """Those that the contract names. They are set on the fake itself, so that it keeps its type."""
        wrappers: dict[str, Any] = {}
        for name, _ in inspect.getmembers_static(contract, inspect.isfunction):
            is_inherited = getattr(contract, name).__module__.partition(".")[0] == "collections"
            is_wrapped = name in getattr(fake, "__dict__", ())
            if not name.startswith("_") and not is_inherited and hasattr(fake, name) and not is_wrapped:
                wrappers[name] = _Wrapper(self._wrapper(f"{contract.__name__}.{name}", getattr(fake, name)))
        if hasattr(fake, "__dict__"):
            vars(fake).update(wrappers)
            self._undo.callback(_remove, vars(fake), [*wrappers])
        elif wrappers:  # it has slots, so it becomes an instance of a subclass
            kind = type(fake)
            members = {name: staticmethod(wrapper) for name, wrapper in wrappers.items()}
            with suppress(TypeError):  # a type that is written in C may refuse
                object.__setattr__(fake, "__class__", type(kind.__name__, (kind,), {"__slots__": (), **members}))
                self._undo.callback(object.__setattr__, fake, "__class__", kind)

    def _wrapper(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        async def awaited(*args: Any, **options: Any) -> Any:
            async def act() -> Any:
                with _Acting(self):
                    return await method(*args, **options)

            if _inside.get() or not is_in_a_turn():
                return await method(*args, **options)
            return await self.call(name, act)

        @functools.wraps(method)
        def plain(*args: Any, **options: Any) -> Any:
            def act() -> Any:
                with _Acting(self):
                    return method(*args, **options)

            if _inside.get() or not is_in_a_turn():
                return method(*args, **options)
            return self._call_at_once(name, act)

        if inspect.iscoroutinefunction(method):
            return awaited
        return plain


class _Wrapper(functools.partial[Any]):
    """Shows the attributes of the method that it stands for, such as a mock's `call_count`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self.func)["__wrapped__"], name)


def _remove(attributes: dict[str, Any], names: list[str]) -> None:
    for name in names:
        attributes.pop(name, None)


class _Acting:
    """An assertion in a fake is the test's, so the application may not catch it."""

    def __init__(self, mishaps: Mishaps) -> None:
        self._story = mishaps.story

    def __enter__(self) -> None:
        self._token = _inside.set(True)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        _inside.reset(self._token)
        if isinstance(error, AssertionError):
            self._story.fail("an assertion in a fake", str(error))
