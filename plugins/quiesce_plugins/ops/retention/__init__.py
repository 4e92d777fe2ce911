"""`[retention]`: removes what is finished once it is old. Nothing is removed unless it is given an age."""

import logging
import math

import anyio
import msgspec

from quiesce import Config, InvalidInput, Kernel, Plugin, QuiesceError, Transaction, provide, settings, suggest
from quiesce.contracts.retention import Expiry, LedgerExpiry
from quiesce.lowlevel import seconds_in

from ._sweep import KINDS, Retention

_SWEPT = "retention/swept"
_SOONEST, _LATEST = 1.0, 3600.0  # between sweeps


@settings(top_level=True)
class Settings(msgspec.Struct):
    retention: dict[str, float | str] = {}


@provide
def retention(
    plugin: Plugin, kernel: Kernel, config: Config, own: Settings, expiries: list[Expiry], wholes: list[LedgerExpiry]
) -> Retention:
    known = [*KINDS, *(each.kind for each in expiries), *(each.kind for each in wholes)]
    ages = {}
    for kind, age in own.retention.items():
        if kind not in known:
            hint = suggest(kind, known) or f" It takes: {', '.join(known)}."
            raise config.error("retention", f'has no key "{kind}".{hint}')
        try:
            ages[kind] = seconds_in(age)
        except InvalidInput as error:
            raise config.error(f"retention.{kind}", str(error)) from None
        if not ages[kind]:
            raise config.error(f"retention.{kind}", "must be more than 0. To keep them for ever, leave the key out.")
    sweeper = Retention(
        kernel, ages, [each for each in expiries if each.kind in ages], [each for each in wholes if each.kind in ages]
    )
    if ages and kernel.role == "worker":
        plugin.spawn(_keep_sweeping, kernel, sweeper, min(max(min(ages.values()) / 10, _SOONEST), _LATEST))
    return sweeper


async def _keep_sweeping(kernel: Kernel, sweeper: Retention, interval: float) -> None:
    logger = logging.getLogger("quiesce")
    pause = min(interval, 10.0)

    async def claim(keys: Transaction) -> bool:
        """One worker is enough. Two at once would only repeat each other."""
        due = not 0 <= kernel.clock() - await keys.get(_SWEPT, -math.inf) < interval * 0.9
        if due:
            keys.put(_SWEPT, kernel.clock())
        return due

    while True:
        await anyio.sleep(pause)
        began = anyio.current_time()
        try:
            if await kernel.transact(claim) and (removed := await sweeper.sweep()):
                logger.info("retention removed %s", ", ".join(f"{kind}: {count}" for kind, count in removed.items()))
        except Exception as error:
            logger.warning("retention will try again: %s", error, exc_info=not isinstance(error, QuiesceError))
        pause = max(interval, anyio.current_time() - began)
