"""One pass over the dead letters and the sessions, a page at a time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio

from quiesce import InvalidInput, Kernel
from quiesce.contracts.names import TIMER, is_child_session
from quiesce.contracts.retention import Expiry, LedgerExpiry

if TYPE_CHECKING:
    from quiesce.admin import SessionStatus

KINDS = ("sessions", "children", "timers", "turns", "dead_letters")
_PAGE = 32  # their commits share the disk's time


class Retention:
    def __init__(
        self, kernel: Kernel, ages: Mapping[str, float], expiries: list[Expiry], wholes: Sequence[LedgerExpiry] = ()
    ) -> None:
        self.ages = ages
        self._kernel = kernel
        self._expiries = expiries
        self._wholes = wholes

    async def sweep(self, *, thorough: bool = False) -> Counter[str]:
        """Returns how many of each kind it removed, and the "bytes" that it gave back."""
        from quiesce import admin

        removed = Counter[str]()
        now = self._kernel.clock()
        before = {kind: now - age for kind, age in self.ages.items()}
        spared = await self._expire_dead_letters(before.get("dead_letters"), removed)
        for each in self._wholes:
            removed[each.kind] = await each.expire_all(before.pop(each.kind))
        after = ""
        kept: list[SessionStatus] = []
        while before.keys() - {"dead_letters"}:
            page = await admin.find_sessions(self._kernel, after=after, limit=_PAGE)
            if not page:
                break
            await self._expire_page(page, before, spared, removed, kept)
            after = page[-1].name
        await self._expire_parents(kept, removed)
        removed["bytes"] = await admin.reclaim(self._kernel, thorough=thorough)
        return +removed

    async def _expire_parents(self, kept: list["SessionStatus"], removed: Counter[str]) -> None:
        """A child's session stays until those that it leads to have gone, which this sweep may have seen to since."""
        from quiesce import admin

        kept.sort(key=lambda status: (len(status.name), status.name), reverse=True)  # numbered ones go last first
        while kept:
            left = [status for status in kept if not await admin.expire_session(self._kernel, status)]
            if len(left) == len(kept):
                return
            removed["children"] += len(kept) - len(left)
            kept = left

    async def _expire_dead_letters(self, before: float | None, removed: Counter[str]) -> set[str | None]:
        """Returns the sessions of those that are left, which a retry will need."""
        from quiesce import admin

        spared = set[str | None]()
        after = ""
        while self.ages and (page := await admin.dead_letters(self._kernel, after=after, limit=100)):
            for letter in page:
                if before is None or letter.time >= before:
                    spared.add(letter.session)
                    continue
                with suppress(InvalidInput):  # it has just been retried
                    await admin.discard_dead_letter(self._kernel, letter.id)
                    removed["dead_letters"] += 1
            after = page[-1].id
        return spared

    async def _expire_page(
        self,
        page: list["SessionStatus"],
        before: Mapping[str, float],
        spared: set[str | None],
        removed: Counter[str],
        kept: list["SessionStatus"],
    ) -> None:
        errors: list[Exception] = []

        async def expire(status: "SessionStatus") -> None:
            try:
                counts = await self._expire(status, before, spared=status.name in spared)
                removed.update(counts)
                if counts.get("children") == 0:
                    kept.append(status)
            except Exception as error:
                errors.append(error)

        async with anyio.create_task_group() as tasks:
            for status in page:
                if self._expiries or _is_old(status, before) or ("turns" in before and status.turns > 1):
                    tasks.start_soon(expire, status)
        if errors:
            raise errors[0]

    async def _expire(self, status: "SessionStatus", before: Mapping[str, float], *, spared: bool) -> dict[str, int]:
        from quiesce import admin

        removed = {
            each.kind: await each.expire(status.name, status.scope, before[each.kind]) for each in self._expiries
        }
        if _is_old(status, before) and not spared:
            kind = _kind_of(status)
            removed[kind] = int(await admin.expire_session(self._kernel, status))  # or the log may count "True"
            if removed[kind]:
                return removed
        if "turns" in before and status.turns > 1:
            removed["turns"] = await admin.expire_turns(self._kernel, status.name, before=before["turns"])
        return removed


def _kind_of(status: "SessionStatus") -> str:
    if status.handler == TIMER:
        return "timers"
    if is_child_session(status.name):
        return "children"
    return "sessions"


def _is_old(status: "SessionStatus", before: Mapping[str, float]) -> bool:
    oldest = before.get(_kind_of(status), before.get("sessions"))
    return oldest is not None and status.turn is None and (status.time or 0) < oldest
