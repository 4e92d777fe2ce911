"""Once the steps are over, every turn must end. Time leaps from one deadline to the next until it has."""

from collections import Counter
from typing import TYPE_CHECKING

import anyio

from .._kernel import core_of
from .._values._config import kernel_keys
from .._values._records import CURSOR, EVENTS, OUTBOX
from ..admin import SessionStatus
from ..drivers import Span
from ._wording import what_holds

if TYPE_CHECKING:
    from ._story import Story

_LATE_WAKE = 5.0  # a lost notice, or a dead worker's lease, holds a session up for less than this
_LONGEST_LEASE = 35.0  # a worker that dies as it removes an old session leaves the longest
_EXACT_LEAPS = 25  # later ones grow, so that a short period does not keep a long wait from ending
_ALL_LEAPS = 36  # by then a leap is longer than a month
_MOST_WAKES = 200  # of one turn. It is polling for what never comes.
_MOST_ROUNDS = 2000
_MONTH = 31 * 86400.0


async def run_to_the_end(story: "Story") -> None:
    await _Ending(story).run()
    await story.check()


class _Ending:
    def __init__(self, story: "Story") -> None:
        self._story = story
        self._leaps = 0
        self._outlasted = Counter[str | None]()  # leaps, by turn
        self._last_leap = 0.0  # on the kernel's clock
        self._records = -1
        self._turns = -1
        self._last_record = 0.0
        self._last_ending = 0.0
        self._had_last_chance = False

    async def run(self) -> None:
        story = self._story
        unfinished: list[SessionStatus] = []
        for _ in range(_MOST_ROUNDS):
            is_idle = await story.rest()
            await story.check()
            self._note_progress()
            unfinished = await story.unfinished()
            if is_idle and not await self._is_routed():
                await anyio.sleep(0.5)
            elif is_idle and self._is_over(unfinished) and not story.is_busy and self._records == story.audit.records:
                story.audit.check_nothing_is_lost({status.name for status in unfinished})
                return
            elif not await self._move_on(unfinished, is_idle):
                break
        story.fail("a session can never finish", "; ".join(map(what_holds, unfinished[:5])) or "events keep coming")

    def _note_progress(self) -> None:
        story = self._story
        if self._records != story.audit.records:
            self._records = story.audit.records
            self._last_record = story.time_awake
        if self._turns != story.outcome.turns:
            self._turns = story.outcome.turns
            self._last_ending = story.time_awake

    async def _is_routed(self) -> bool:
        ledger = core_of(self._story.kernel).runtime.ledger
        if await ledger.scan_page(Span(OUTBOX, limit=1)):
            return False
        last = await ledger.last(EVENTS)
        return last is None or last.position <= int((await ledger.get(CURSOR)).value or 0)

    def _is_over(self, unfinished: list[SessionStatus]) -> bool:
        """A reminder that sets itself again leaves a new turn after each leap, and is not stuck."""
        if self._leaps < _ALL_LEAPS or self._story.application.is_finite:
            return not unfinished
        return all(
            (status.time or 0) >= self._last_leap and [wait.kind for wait in status.waits] == ["time"]
            for status in unfinished
        )

    async def _move_on(self, unfinished: list[SessionStatus], is_idle: bool) -> bool:
        """False if nothing is left that could."""
        story = self._story
        if not is_idle or not unfinished:
            settings = kernel_keys(story.application.config).worker
            patience = settings.deadline * (settings.retries + 1) + 60
            return story.time_awake - self._last_ending < patience
        if await self._help_along(unfinished, is_last_chance=False):
            return True
        quiet = story.time_awake - self._last_record
        alarm = story.next_alarm()
        if alarm is None and quiet >= _LONGEST_LEASE:
            was_first = not self._had_last_chance
            self._had_last_chance = True
            return was_first and await self._help_along(unfinished, is_last_chance=True)
        if alarm is None or alarm < 0.5 or (quiet < _LATE_WAKE and await self._has_pending_wakes(unfinished)):
            await anyio.sleep(0.4)
            return True
        return await self._leap(alarm, unfinished)

    async def _help_along(self, unfinished: list[SessionStatus], *, is_last_chance: bool) -> bool:
        for feature in self._story.application.features:
            if await feature.help_along(unfinished, is_last_chance=is_last_chance):
                return True
        return False

    async def _has_pending_wakes(self, unfinished: list[SessionStatus]) -> bool:
        handlers = {"", *(status.handler or "" for status in unfinished)}
        return await core_of(self._story.kernel).runtime.ledger.pending(handlers)

    async def _leap(self, seconds: float, unfinished: list[SessionStatus]) -> bool:
        story = self._story
        if story.is_busy:
            return True
        self._outlasted.update(status.turn for status in unfinished)
        for status in unfinished:
            is_held = any(wait.kind == "limit" for wait in status.waits)
            if self._outlasted[status.turn] > (2 * _ALL_LEAPS if is_held else _MOST_WAKES):
                return False
        self._leaps += 1
        if self._leaps > _EXACT_LEAPS:
            seconds = max(seconds, min(4.0 ** min(self._leaps - _EXACT_LEAPS, 20), _MONTH))
        await story.leap(seconds)
        self._last_record = story.time_awake
        self._last_leap = story.kernel.clock() - 1
        return True
