"""Wakes and leases are stamped by the wall clock, which alone outlasts a reboot. This rides out its being set."""

import math
import time
from collections.abc import Callable
from sqlite3 import Connection

from ..._storage._runtime import logger

# The latest time that was stamped is noted as a lease on a name that no session can have, so any file can hold it.
LATEST = "SELECT until FROM leases WHERE session = ''"
_NOTE_LATEST = "REPLACE INTO leases VALUES ('', 0, ?)"
# With no note of the time yet, this shows how late it has been: no back-off is longer than two minutes.
_LATEST_BY_WAKES = "SELECT max(due) FROM wakes WHERE NOT idle AND due > ? + 120"
_STEP = 0.5  # smaller changes are let be


class Clock:
    def __init__(self, wall: Callable[[], float]) -> None:
        self.wall = wall
        self._steady = time.monotonic if wall is time.time else wall  # a clock that is given is trusted
        self._ahead = wall() - self._steady()
        self._leap = 0.0
        self._leapt_at = -math.inf

    def is_behind(self, latest: float) -> bool:
        return self.wall() < latest - _STEP

    def stamp(self, db: Connection) -> float:
        """The time, for a transaction. If it has gone back, so does all that was stamped, which then is not late."""
        now = self.wall()
        noted = db.execute(LATEST).fetchone()
        row = noted or db.execute(_LATEST_BY_WAKES, (now,)).fetchone()
        latest = row[0] or now
        back = latest - now
        if back > _STEP:
            logger.warning("the clock has been set back by %.0f s, so wakes and leases are moved with it", back)
            db.execute("UPDATE wakes SET due = due - ?", (back + _STEP,))  # the note may be that much older than they
            db.execute("UPDATE leases SET until = until - ?", (back,))
        if not noted or abs(back) > _STEP:
            db.execute(_NOTE_LATEST, (now,))
        return now

    def for_leases(self, ttl: float) -> float:
        """The time by which a lease has run out. A leap forward counts only once its holder could have renewed it."""
        now = self.wall()
        steady = self._steady()
        leap = now - steady - self._ahead
        self._ahead = now - steady
        if leap > _STEP:
            logger.warning("the clock has leapt %.0f s forward, so leases get %g s to be renewed", leap, ttl)
            self._leap = leap
            self._leapt_at = steady
        if leap < -_STEP or steady - self._leapt_at > ttl:
            self._leap = 0.0
        return now - self._leap
