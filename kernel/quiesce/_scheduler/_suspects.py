"""Turns that workers keep dying on. They run in smaller and smaller company, so that only the one at fault is blamed.

A worker's death counts against every turn that it was running. After two in a row, a worker runs only a few such turns
at once, and the others give their leases back, so that a third death does not count against them. For its last two
chances a turn has the worker to itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from .._storage._journal import Journal
from .._values._config import WorkerSettings
from .._values._records import Status

_FEW = 8
_MOST_IN_ALL = 20  # for a turn that gets a step further each time


@dataclass
class Suspects:
    settings: WorkerSettings
    count_running: Callable[[], int]  # sessions, of any kind
    is_reserved: bool = False  # a turn runs alone, or waits to
    _admitted: set[object] = field(default_factory=set)

    def count_death(self, journal: Journal) -> None:
        status = journal.status
        if self.must_be_alone(status) and not status.alone:  # it was still waiting for the others to end
            return
        steps = sum(entry.done for entry in journal.entries.values())
        if steps > status.steps_at_death:
            status.deaths = 0
        status.steps_at_death = steps
        status.deaths += 1
        status.takeovers += 1
        status.alone = False

    def fatal_deaths(self, status: Status) -> int:
        """How many, if they are too many."""
        if status.deaths >= self.settings.max_deaths:
            return status.deaths
        return status.takeovers if status.takeovers > max(_MOST_IN_ALL, self.settings.max_deaths) else 0

    def must_be_alone(self, status: Status) -> bool:
        return status.deaths >= max(1, self.settings.max_deaths - 2)

    def is_suspect(self, status: Status) -> bool:
        return status.deaths >= max(1, self.settings.max_deaths - 3) and not self.fatal_deaths(status)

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
