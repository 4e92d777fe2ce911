"""Each agent's evidence: one key in the ledger, which every worker adds to, and a copy in memory.

It is saved apart from the turns, which would otherwise all conflict on it. A killed worker loses its latest counts.
"""

import logging
import math
from dataclasses import dataclass, field
from functools import partial

import anyio

from quiesce import InvalidInput, Kernel, LedgerError, Transaction, convert
from quiesce.contracts.keys import segment

from ._evidence import Evidence, Stored
from ._rules import Rule

_COLLECTION = "prefetch"
_PAUSE = 2.0  # seconds between saves
_STALE_AFTER = 10.0
_LAST_PATIENCE = 2.0


@dataclass
class Learnt:
    """`private` rules have a key that one scope's result had, and that may be its data. They stay in this process."""

    evidence: Evidence = field(default_factory=Evidence)
    unsaved: Evidence | None = None
    private: dict[Rule, str] = field(default_factory=dict)
    read_at: float = -math.inf

    def adopt(self, stored: Evidence) -> None:
        kept = Evidence()
        self.private = {rule: scope for rule, scope in self.private.items() if rule in self.evidence.rules}
        kept.rules = {rule: self.evidence.rules[rule] for rule in self.private}
        stored.add(kept)
        if self.unsaved:
            stored.add(self.unsaved)
        self.evidence = stored
        self.read_at = anyio.current_time()


class Store:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._agents: dict[str, Learnt] = {}
        self._changed = anyio.Event()
        self._lock = anyio.Lock()  # so that no count is both in what is read and in what is unsaved, or in neither

    async def of(self, agent: str) -> Learnt:
        learnt = self._agents.setdefault(agent, Learnt())
        if anyio.current_time() > learnt.read_at + _STALE_AFTER:
            async with self._lock:
                if anyio.current_time() > learnt.read_at + _STALE_AFTER:
                    learnt.adopt(_evidence_in(await self._kernel.get(_key(agent))))
        return learnt

    async def everything(self) -> dict[str, Evidence]:
        await self._save()
        stored = await self._kernel.scan(_COLLECTION)
        return {
            each["agent"]: _evidence_in(each) for each in stored.values() if isinstance(each, dict) and "agent" in each
        }

    def add(self, learnt: Learnt, lesson: Evidence) -> None:
        learnt.evidence.add(lesson)
        lesson.rules = {rule: tally for rule, tally in lesson.rules.items() if rule not in learnt.private}
        learnt.unsaved = learnt.unsaved or Evidence()
        learnt.unsaved.add(lesson)
        self._changed.set()

    def publish(self, learnt: Learnt, rule: Rule) -> None:
        """Another scope's results have its keys too."""
        del learnt.private[rule]
        if rule in learnt.evidence.rules:
            so_far = Evidence()
            so_far.rules[rule] = learnt.evidence.rules[rule]
            learnt.unsaved = learnt.unsaved or Evidence()
            learnt.unsaved.add(so_far)

    async def keep_saving(self) -> None:
        while True:
            await self._changed.wait()
            self._changed = anyio.Event()
            await self._try_to_save()
            await anyio.sleep(_PAUSE)

    async def save_at_last(self) -> None:
        if any(learnt.unsaved for learnt in self._agents.values()):
            with anyio.move_on_after(_LAST_PATIENCE, shield=True):
                await self._try_to_save()

    async def _try_to_save(self) -> None:
        try:
            await self._save()
        except LedgerError as error:
            logging.getLogger("quiesce").info("some of what prefetching has learnt is lost: %s", error)

    async def _save(self) -> None:
        for agent, learnt in [*self._agents.items()]:
            async with self._lock:
                lesson = learnt.unsaved
                learnt.unsaved = None
                if lesson:
                    with anyio.move_on_after(_LAST_PATIENCE, shield=True):  # a reload must not cut it short
                        learnt.adopt(await self._kernel.transact(partial(_add_to_stored, agent, lesson)))


def _key(agent: str) -> str:
    return f"{_COLLECTION}/{segment(agent)}"


def _evidence_in(value: object) -> Evidence:
    """Whatever cannot be read is learnt again."""
    try:
        return Evidence(convert(value, Stored))
    except InvalidInput:
        return Evidence()


async def _add_to_stored(agent: str, lesson: Evidence, transaction: Transaction) -> Evidence:
    evidence = _evidence_in(await transaction.get(_key(agent)))
    evidence.add(lesson)
    transaction.put(_key(agent), evidence.stored(agent))
    return evidence
