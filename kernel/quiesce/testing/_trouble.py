"""What happens to any application: time passes, and workers die, freeze and lose touch."""

import math
from dataclasses import dataclass
from random import Random

import anyio

from .._values._records import Edge, Progress
from ..drivers import Batch
from ._application import Feature, action
from ._audit import effects_in, records_in
from ._faults import Fault
from ._process import Process
from ._story import LEASE
from ._wording import span

_COMMIT = "the commit"
_POINTS = [_COMMIT, "the result", "the start", "the journal"]
_WHAT_HAPPENS = {"crash": "dies", "stall": "freezes", "error": "loses the ledger for a moment"}


class Time(Feature):
    @action(3)
    async def pause(self, chance: Random, target: str) -> None:
        seconds = chance.choice([0.01, 0.05, 0.15, 0.3, 1.0])
        self.story.tell(f"{span(seconds)} pass")
        await anyio.sleep(seconds)

    @action(3)
    async def let_commits_land(self, chance: Random, target: str) -> None:
        """So that the next step can come between any two commits."""
        for _ in range(chance.randint(1, 6)):
            if not await self.story.until_commit(lambda batch: batch.durable, 0.5):
                break

    @action(2)
    async def rest(self, chance: Random, target: str) -> None:
        await self.story.rest()

    @action(1.5)
    async def reach_a_deadline(self, chance: Random, target: str) -> None:
        """The next timer rings or the next wait times out: now, or in a moment."""
        is_idle = await self.story.rest()
        seconds = self.story.next_alarm()
        if is_idle and seconds is not None:
            await self.story.leap(max(seconds - chance.choice([0, 0, 0.05]), 0))


@dataclass
class _Armed:
    fault: Fault
    point: str  # what the commit saves, or the beginning of that
    skip: int


class Crashes(Feature):
    def __init__(self) -> None:
        self.last_struck = -math.inf  # on the story's clock
        self._armed: list[_Armed] = []

    async def begin(self) -> None:
        self.story.choose_fault = self._fault_for

    def effect_started(self, session: str, turn: str, tool: str) -> None:
        self.story.offer("crash", f'the result of "{tool}"')
        self.story.offer("crash", _COMMIT)

    def excuses(self, session: str | None, error: str) -> bool:
        return "was interrupted" in error and "outcome unknown" in error

    @action(2)
    async def crash(self, chance: Random, target: str) -> None:
        self._arm(chance.choice(["crash before", "crash before", "crash after"]), chance, target)

    @action(0.7)
    async def freeze(self, chance: Random, target: str) -> None:
        self._arm(chance.choice(["stall before", "stall after"]), chance, target)

    @action(0.7)
    async def lose_the_ledger(self, chance: Random, target: str) -> None:
        self._arm(chance.choice(["error before", "error after"]), chance, target)

    @action(0.3)
    async def garble_notices(self, chance: Random, target: str) -> None:
        for name, worker in list(self.story.workers.items())[:1]:
            self.last_struck = self.story.time_awake
            self.story.tell(f"for a while, the notices of {name} are lost, late or repeated")
            worker.link.garble = chance
            self.story.in_background(self._heal, worker)

    def _arm(self, fault: Fault, chance: Random, target: str) -> None:
        self._armed.append(_Armed(fault, target or chance.choice(_POINTS), chance.choice([0, 0, 0, 1, 2, 4])))

    def _fault_for(self, name: str, batch: Batch) -> Fault | None:
        if not self._armed:
            return None
        for session, record in records_in(batch):
            saved = _what_is_saved(record)
            for armed in self._armed:
                if saved.startswith(armed.point):
                    armed.skip -= 1
                if armed.skip < 0:
                    self._strike(armed, name, saved, session)
                    return armed.fault
        return None

    def _strike(self, armed: _Armed, name: str, saved: str, session: str) -> None:
        story = self.story
        self._armed.remove(armed)
        self.last_struck = self.story.time_awake
        kind, side = armed.fault.split()
        story.tell(f'{name} {_WHAT_HAPPENS[kind]} just {side} it saves {saved} in session "{session}"')
        story.reach(armed.fault, saved)
        if kind == "stall":
            story.stalled.add(story.workers[name].kernel)
            story.in_background(self._heal, story.workers[name])

    async def _heal(self, worker: Process) -> None:
        await anyio.sleep(2 * LEASE + 0.5)
        worker.link.heal()


def _what_is_saved(record: Edge | Progress) -> str:
    if isinstance(record, Edge):
        return _COMMIT
    for entry in effects_in(record)[-1:]:
        return f'the {"result" if entry.done else "start"} of "{entry.name}"'
    return "the journal"
