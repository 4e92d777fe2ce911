"""Turns that workers keep dying on. They run in smaller and smaller company, so that only the one at fault is blamed.

A worker's death counts against every turn that it was running. After two in a row, a worker runs only a few such turns
at once, and the others give their leases back, so that a third death does not count against them. For its last two
chances a turn has the worker to itself.

That tells it from its neighbours, but not from a cause outside, such as a node that keeps killing workers. So each of
those chances waits for a calm: a time in which this worker has lived without the turn, and has seen no other die.
"""

from collections.abc import Callable

from .._storage._journal import Journal
from .._storage._runtime import Runtime
from .._values._records import Status

_FEW = 8
_MOST_IN_ALL = 20  # for a turn that gets a step further each time
_CALM = 6  # leases, and twice as many before the last chance
_LONGEST_WAIT = 3600.0  # seconds, for where no worker ever lives through a calm


class Suspects:
    def __init__(self, runtime: Runtime, count_running: Callable[[], int]) -> None:
        self.settings = runtime.settings
        self.count_running = count_running  # sessions, of any kind
        self.is_reserved = False  # a turn runs alone, or waits to
        self._runtime = runtime
        self._admitted: set[object] = set()
        self._most_in_all = max(_MOST_IN_ALL, self.settings.max_deaths)
        self._calm_since = runtime.loop.time()

    def count_death(self, journal: Journal) -> None:
        status = journal.status
        self._calm_since = self._runtime.loop.time()
        if self.must_be_alone(status) and not status.alone:  # it was still waiting for its chance
            return
        steps = sum(entry.done for entry in journal.entries.values())
        if steps > status.steps_at_death:
            status.deaths = 0
        status.steps_at_death = steps
        status.deaths += 1
        if status.alone or status.takeovers < self._most_in_all - 1:  # the last two are always last chances
            status.takeovers += 1
        status.died_at = self._runtime.clock()
        status.alone = False

    def fatal_deaths(self, status: Status) -> int:
        """How many, if they are too many."""
        if status.deaths >= self.settings.max_deaths:
            return status.deaths
        return status.takeovers if status.takeovers > self._most_in_all else 0

    def must_be_alone(self, status: Status) -> bool:
        return status.deaths > 0 and self._chances_left(status) <= 2

    def _chances_left(self, status: Status) -> int:
        return min(self.settings.max_deaths - status.deaths, self._most_in_all + 1 - status.takeovers)

    def until_calm(self, status: Status) -> float:
        """The seconds for which a turn that must run alone has yet to stand aside."""
        calm = self.settings.lease * _CALM * (2 if self._chances_left(status) == 1 else 1)
        waited = abs(self._runtime.clock() - status.died_at)
        calm_so_far = min(waited, self._runtime.loop.time() - self._calm_since)
        return max(0, min(calm - calm_so_far, _LONGEST_WAIT - waited))

    def is_suspect(self, status: Status) -> bool:
        return status.deaths > 0 and 0 < self._chances_left(status) <= 3

    def admit(self, runner: object, status: Status) -> bool:
        is_alone = self.must_be_alone(status)
        if self.is_reserved or (len(self._admitted) >= _FEW and not is_alone):
            return False
        self.is_reserved = is_alone
        self._admitted.add(runner)
        return True

    def dismiss(self, runner: object, *, was_alone: bool) -> None:
        self._admitted.discard(runner)
        if was_alone:
            self.is_reserved = False
