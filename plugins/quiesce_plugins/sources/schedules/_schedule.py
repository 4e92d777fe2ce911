"""One schedule, and when it is due."""

import math
from collections.abc import Iterator
from datetime import datetime, tzinfo
from itertools import count
from typing import Annotated, Any, Literal

import msgspec

from quiesce import check_subject

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Schedule(msgspec.Struct):
    name: str
    subject: str
    cron: str | None = None
    every: Annotated[float, msgspec.Meta(ge=0.1)] | None = None
    timezone: str = "UTC"
    missed: Literal["latest", "all", "skip"] = "latest"
    data: dict[str, Any] = {}

    def __post_init__(self) -> None:
        check_subject(self.subject)
        if (self.cron is None) == (self.every is None):
            raise ValueError('needs either "cron" or "every"')
        self.zone()
        next(self.after(0), None)

    def zone(self) -> tzinfo:
        from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

        try:
            return ZoneInfo(self.timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f'has the unknown timezone "{self.timezone}". Write it like "Europe/Berlin".') from None

    def after(self, time: float) -> Iterator[float]:
        """The occurrences after a time, each strictly later than the one before. Intervals count from the epoch."""
        if self.every:
            every = self.every
            yield from (at for number in count(math.floor(time / every)) if (at := number * every) > time)
            return
        from cronsim import CronSim, CronSimError

        assert self.cron
        expression = _NICKNAMES.get(self.cron.strip().lower(), self.cron)
        if expression.startswith("@"):
            raise ValueError(f'has the cron expression "{self.cron}": use one of {", ".join(_NICKNAMES)}')
        try:
            moments = CronSim(expression, datetime.fromtimestamp(time, self.zone()))
        except CronSimError as error:
            raise ValueError(f'has the cron expression "{self.cron}": {error}') from None
        for moment in moments:
            if moment.timestamp() > time:
                yield (time := moment.timestamp())
