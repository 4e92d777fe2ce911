"""`[[schedules]]`: events at set times. Every worker emits each occurrence under the same id, so it is stored once."""

import logging
from collections import deque
from datetime import UTC, datetime
from itertools import takewhile
from typing import Annotated

import anyio
import msgspec

from quiesce import Config, Kernel, LedgerError, Plugin, lifespan, settings
from quiesce.contracts.keys import segment
from quiesce.lowlevel import NO_SECRETS

from ._schedule import Schedule

_GRACE = 60.0  # an occurrence this late is not yet missed
_CAUGHT_UP = 1000  # at most, for `missed = "all"`
_LOOK = 30.0  # the clock may jump, or the machine sleep, during any wait


@settings(top_level=True)
class Settings(msgspec.Struct):
    schedules: Annotated[list[Schedule], NO_SECRETS] = []


@lifespan
async def start(plugin: Plugin, kernel: Kernel, config: Config, own: Settings) -> None:
    names = [schedule.name for schedule in own.schedules]
    twice = [name for name in names if names.count(name) > 1]
    if twice:
        raise config.error("schedules", f'has two entries named "{twice[0]}"')
    for schedule in own.schedules if kernel.role == "worker" else ():
        await _fire_due(kernel, schedule)  # here, so that `serve --until-idle` handles what was missed
        plugin.spawn(_keep, kernel, schedule)


async def _keep(kernel: Kernel, schedule: Schedule) -> None:
    while True:
        try:
            await _fire_due(kernel, schedule)
        except LedgerError as error:
            logging.getLogger("quiesce").warning('schedule "%s" will be tried again: %s', schedule.name, error)
        now = kernel.clock()
        await anyio.sleep(min(next(schedule.after(now), now + _LOOK) - now, _LOOK))


async def _fire_due(kernel: Kernel, schedule: Schedule) -> None:
    key = f"schedules/{segment(schedule.name)}"
    now = kernel.clock()
    last = await kernel.get(key)
    if last is None:  # a new schedule has no past
        await kernel.put(key, now, replace=False)
        return
    if schedule.every:  # after a long stop, do not count through every second of it
        last = max(last, now - _CAUGHT_UP * schedule.every)
    due = deque(takewhile(lambda at: at <= now, schedule.after(last)), _CAUGHT_UP)
    late = [at for at in due if at < now - _GRACE]
    on_time = list(due)[len(late) :]
    for at in [*{"all": late, "latest": [] if on_time else late[-1:], "skip": []}[schedule.missed], *on_time]:
        time = datetime.fromtimestamp(at, UTC).isoformat()
        await kernel.emit(
            schedule.subject, {**schedule.data, "schedule": schedule.name, "time": time}, id=f"{key}/{time}"
        )
    if due:
        await kernel.put(key, due[-1])
