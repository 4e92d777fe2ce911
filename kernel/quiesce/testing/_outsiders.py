"""What people and other systems do to a user's application, and the user's own checks of it."""

import inspect
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from random import Random
from typing import Any, TypeVar

import anyio
import msgspec

from .. import Config, Event, InvalidInput, Kernel, TurnRecord
from .._kernel import core_of
from .._loader import _source
from .._values._config import kernel_keys
from .._values._errors import locate
from ..admin import SessionStatus, SessionWait
from ._application import Feature, action
from ._calls import Calls
from ._mishaps import Mishaps
from ._story import Story
from ._wording import brief

T = TypeVar("T")


class World:
    """What a test can look at. `finished` says that the faults have stopped and that every turn has ended."""

    def __init__(self, story: Story) -> None:
        self.events: list[Event] = []
        self.turns: list[TurnRecord] = []
        self._story = story

    @property
    def kernel(self) -> Kernel:
        """A client of the simulated ledger."""
        return self._story.kernel

    @property
    def finished(self) -> bool:
        return self._story.finished

    @property
    def peaks(self) -> Counter[str]:
        """By tool, the most calls that have run at once."""
        calls = self._story.feature(Calls)
        assert calls
        return calls.peaks

    def __getitem__(self, contract: type[T]) -> T:
        """A fake. It outlives every crash."""
        mishaps = self._story.feature(Mishaps)
        assert mishaps
        if contract not in mishaps.fakes:
            known = ", ".join(each.__name__ for each in mishaps.fakes) or "none"
            raise InvalidInput(
                f"there is no fake of {contract!r}. Name a fake by its key in `fakes`, which has: {known}"
            )
        fake: T = mishaps.fakes[contract]
        return fake


Check = Callable[[World], Any]


class Events(Feature):
    """Events arrive, and arrive again. The turns that they start may be cancelled."""

    def __init__(self, events: Sequence[Event], may_cancel: Callable[[SessionStatus], bool]) -> None:
        self.sent: list[Event] = []
        self._events = events
        self._may_cancel = may_cancel
        self._cancel_during: dict[str, Random] = {}  # by a service's method

    def actions(self) -> dict[str, float]:
        if self._events:
            return super().actions()
        return {"cancel": 1}

    async def begin(self) -> None:
        for number in range(min(len(self._events), 20)):
            self.story.offer("emit", str(number))
        mishaps = self.story.feature(Mishaps)
        assert mishaps
        mishaps.watchers.append(self._cancel_if_due)

    @action(7)
    async def emit(self, chance: Random, target: str) -> None:
        number = int(target or self._draw(chance)) % len(self._events)
        event = msgspec.structs.replace(self._events[number], id=f"event-{len(self.sent) + 1}")
        self.sent.append(event)
        headers = f", with the headers {brief(event.headers)}" if event.headers else ""
        self.story.tell(f"{event.id} arrives: {event.subject} {brief(event.data)}{headers}")
        await self._send(event)

    def _draw(self, chance: Random) -> int:
        """Each subject is as likely as another, however many events it has."""
        numbers: dict[str, list[int]] = {}
        for number, event in enumerate(self._events):
            numbers.setdefault(event.subject, []).append(number)
        if len(numbers) == 1:
            return chance.randrange(len(self._events))
        return chance.choice(chance.choice(list(numbers.values())))

    @action(0.5)
    async def emit_again(self, chance: Random, target: str) -> None:
        for event in self.sent[-1:]:
            if self.story.leapt < kernel_keys(self.story.application.config).worker.retention / 2:
                self.story.tell(f"{event.id} arrives again")
                await self._send(event)

    async def _send(self, event: Event) -> None:
        await self.story.kernel.emit(event.subject, event.data, id=event.id, headers=event.headers)
        await anyio.sleep(0.01)

    @action(1)
    async def cancel(self, chance: Random, target: str) -> None:
        if chance.random() < 0.5:  # by then a turn has had its effects, and may be waiting
            await self.story.rest()
        await self._cancel_one(chance)

    @action(0)
    async def cancel_during(self, chance: Random, target: str) -> None:
        self._cancel_during[target] = chance

    def effect_started(self, session: str, turn: str, tool: str) -> None:
        self.story.offer("cancel", "")

    def _cancel_if_due(self, method: str) -> None:
        self.story.offer("cancel_during", method)
        if method in self._cancel_during:
            self.story.in_background(self._cancel_one, self._cancel_during.pop(method))

    async def _cancel_one(self, chance: Random) -> None:
        found = [status for status in await self.story.unfinished() if self._may_cancel(status)]
        if found:
            status = chance.choice([each for each in found if each.state == "busy"] or found)
            await self.story.cancel(status.name, status.turn or "")


class Keys(Feature):
    """Someone sets a key that a turn waits for. `answers` has the values for each pattern of keys."""

    def __init__(self, answers: Mapping[str, Sequence[Any]]) -> None:
        self._answers = answers
        self._next: list[int | None] = []  # which value the next keys get, or None if they get none in time
        self._withheld: set[tuple[str, float | None]] = set()  # each key, with the deadline of its wait

    def actions(self) -> dict[str, float]:
        return super().actions() if self._answers else {}

    @action(2)
    async def set_a_key(self, chance: Random, target: str) -> None:
        await self.story.rest()
        awaited = self._awaited(await self.story.unfinished())
        if awaited:
            wait, values = chance.choice(awaited)
            await self._set(wait.key or "", chance.choice(values))
        else:
            self._next.append(chance.randrange(100))

    @action(0.5)
    async def withhold_a_key(self, chance: Random, target: str) -> None:
        self._next.append(None)

    async def help_along(self, unfinished: list[SessionStatus], *, is_last_chance: bool) -> bool:
        for wait, values in self._awaited(unfinished):
            key = wait.key or ""
            self.story.offer("set_a_key", "")
            self.story.offer("withhold_a_key", "")
            if (key, wait.until) in self._withheld:
                continue
            number = self._next.pop(0) if self._next else 0
            if number is None and wait.until is not None:
                self._withheld.add((key, wait.until))
            elif await self._set(key, values[(number or 0) % len(values)]):
                return True
        return False

    def _awaited(self, unfinished: list[SessionStatus]) -> list[tuple[SessionWait, Sequence[Any]]]:
        waits = [wait for status in unfinished for wait in status.waits if wait.kind == "key"]
        answers = self._answers.items()
        return [(wait, values) for wait in waits for pattern, values in answers if fnmatchcase(wait.key or "", pattern)]

    async def _set(self, key: str, value: Any) -> bool:
        if await self.story.kernel.get(key, type=msgspec.Raw) is not None:
            return False
        self.story.tell(f'the key "{key}" is set to {brief(value)}')
        return await self.story.kernel.put(key, value, replace=False)


def own_sources(config: Config, plugins: Sequence[Any]) -> list[_source.Source]:
    """The application's own plugins, without those that are only installed."""
    targets = [*kernel_keys(config).plugins, *plugins]
    return [source for target in targets for source in _source.resolve(target, config.root)]


class Deploys(Feature):
    """The application's plugins are reloaded, or replaced by their next version."""

    def __init__(self, upgrade: tuple[Config, Sequence[Any]] | None) -> None:
        self._upgrade = upgrade

    def actions(self) -> dict[str, float]:
        return super().actions() if self._upgrade else {"reload": 0.3}

    @action(0.3)
    async def reload(self, chance: Random, target: str) -> None:
        self.story.tell("the plugins are reloaded")
        await self._change(self.story.application.config, self.story.application.plugins)

    @action(2)
    async def upgrade(self, chance: Random, target: str) -> None:
        if self._upgrade:
            self.story.tell("the plugin is upgraded")
            await self._change(*self._upgrade)
            self._upgrade = None

    async def _change(self, config: Config, plugins: Sequence[Any]) -> None:
        application = self.story.application
        new = own_sources(config, plugins)
        gone = {each.name for each in own_sources(application.config, application.plugins)}
        gone -= {each.name for each in new}
        async with self.story.workers_up() as kernels:
            application.config = config
            application.plugins = plugins
            for kernel in kernels:
                await core_of(kernel).change(new, sorted(gone), config)


class Expectations(Feature):
    """The test's invariant, what it wants to see sometimes, and the dead letters that it allows."""

    def __init__(self, invariant: Check | None, sometimes: Mapping[str, Check], allow: Collection[str]) -> None:
        self._invariant = invariant
        self._sometimes = sometimes
        self._allow = allow

    async def begin(self) -> None:
        self.world = World(self.story)
        events = self.story.feature(Events)
        if events:
            self.world.events = events.sent

    def turn_ended(self, session: str, record: TurnRecord) -> None:
        if hasattr(self, "world"):
            self.world.turns.append(record)

    def excuses(self, session: str | None, error: str) -> bool:
        return any(text in error for text in self._allow)

    async def check(self) -> None:
        try:
            if self._invariant and await self._ask(self._invariant) is False:
                self.story.fail("the invariant breaks", "it returned False")
        except AssertionError as error:
            failed = traceback.extract_tb(error.__traceback__)[-1]
            self.story.fail(f"the invariant breaks at line {failed.lineno}", str(error) or failed.line or "")
        except InvalidInput:
            raise
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "Failed":  # which `pytest.fail` raises
                raise
            self.story.fail(f"the invariant raises {type(error).__name__}", locate(error))
        for name, happens in self._sometimes.items():
            if ("sometimes", name) not in self.story.outcome.reached and await self._ask(happens):
                self.story.reach("sometimes", name)

    async def _ask(self, check: Check) -> Any:
        verdict = check(self.world)
        if inspect.isawaitable(verdict):
            return await verdict
        return verdict
