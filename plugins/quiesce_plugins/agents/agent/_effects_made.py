"""Which of a finished turn's calls changed something. Its log has the calls, and its tallies say what each tool did."""

from collections.abc import Sequence
from typing import Any

import msgspec

from quiesce import Kernel, Tally, TurnRecord
from quiesce.contracts.names import CALL_TOOL, agent_of, is_program
from quiesce.lowlevel import PastEffect
from quiesce.shared.calling import meant
from quiesce.shared.steps import Step, StepCall, fork_point, steps_of

from ._past_effects import plain_name

_UNFINISHED = "(unfinished)"  # in a tally, a caller that had not returned when its turn ended


class Made:
    """`record` is the one in the session where the turn ran. If that has gone, it is a copy, which has no tallies."""

    def __init__(self, record: TurnRecord) -> None:
        self.record = record
        self.steps = steps_of(record)
        self.calls = calls_in(self.steps)
        self._point = fork_point(record)
        self._taken = len(calls_in(self.steps[: self._point.step - 1])) if self._point else 0  # from its own original
        self._asked = {plain_name(_name(each)) for each in self.calls}

    def is_effect(self, index: int) -> bool:
        """Tallies go by tool, so if one call of a tool has acted, each is taken to have."""
        each = self.calls[index]
        if self._point and index < self._taken:
            return index in self._point.earlier
        if self._point and any(_is_same(as_effect(each), effect) for effect in self._point.effects):
            return True
        if self.record.copied_from:
            return not each.result.is_error or "unknown" in str(each.result.content)
        tallies = self._tallies(each)
        if each.result.is_error:
            return any(tally.doubts or (tally.effects is None and "unknown" in str(each.result)) for tally in tallies)
        is_committed = self.record.status == "committed"
        return any(tally.effects != 0 or (tally.staged and is_committed) for tally in tallies)

    def has_lost_its_writes(self, index: int) -> bool:
        each = self.calls[index]
        if self.record.status == "committed" or index < self._taken or each.result.is_error:
            return False
        return any(tally.staged for tally in self._tallies(each))

    def _tallies(self, each: StepCall) -> list[Tally]:
        """A tool that the model knew by quite another name is one of those that it seems not to have asked for."""
        direct = [tally for tally in self.record.calls if tally.caller in ("", CALL_TOOL, _UNFINISHED)]
        own = [tally for tally in direct if plain_name(tally.name) == plain_name(_name(each))]
        if own:
            return own
        if each.result.is_error:  # unless it had not returned when the turn ended, it never ran
            unfinished = [tally for tally in direct if tally.caller == _UNFINISHED]
            return [msgspec.structs.replace(tally, doubts=tally.doubts or tally.effects or 0) for tally in unfinished]
        return [tally for tally in direct if plain_name(tally.name) not in self._asked]

    async def effects_from(self, kernel: Kernel, first: int) -> list[PastEffect]:
        """Those of the calls from one on, with what their programs and their subagents made."""
        later = [index for index in range(first, len(self.calls)) if self.is_effect(index)]
        effects = [as_effect(self.calls[index]) for index in later]
        if any(is_program(effect.name) or not self._is_known(effect.name) for effect in effects):
            effects += self._in_programs()
        if effects:
            earlier = _texts(self.calls[:first]) - _texts(self.calls[first:])
            effects += await _in_children(kernel, self.record, earlier)
        return effects + self._inherited(first, effects)

    def _is_known(self, name: str) -> bool:
        return any(plain_name(tally.name) == plain_name(name) for tally in self.record.calls)

    def _in_programs(self) -> list[PastEffect]:
        return [
            PastEffect(tally.name, None, caller=tally.caller)
            for tally in self.record.calls
            if (is_program(tally.caller) or tally.caller == _UNFINISHED) and (tally.effects != 0 or tally.doubts)
        ]

    def _inherited(self, first: int, own: list[PastEffect]) -> list[PastEffect]:
        """In a fork of a fork, what the first original made still stands, though the second never asked for it."""
        left = [*self._point.effects] if self._point else []
        for used in [*map(as_effect, self.calls[self._taken : first]), *own]:
            same = [effect for effect in left if _is_same(effect, used)]
            if same:
                left.remove(same[0])
        return [msgspec.structs.replace(effect, repeated=False) for effect in left]


def calls_in(steps: Sequence[Step]) -> list[StepCall]:
    return [each for step in steps for each in step.calls]


def as_effect(each: StepCall) -> PastEffect:
    name, arguments = meant(each.call.name, each.call.arguments)
    return PastEffect(name, arguments, msgspec.to_builtins(each.result.content), each.result.is_error)


def _name(each: StepCall) -> str:
    return meant(each.call.name, each.call.arguments)[0]


def _is_same(one: PastEffect, other: PastEffect) -> bool:
    return one.name == other.name and one.arguments == other.arguments


def _texts(calls: Sequence[StepCall]) -> set[str]:
    values = [value for each in calls for value in meant(each.call.name, each.call.arguments)[1].values()]
    return {value for value in values if isinstance(value, str)}


async def _in_children(kernel: Kernel, parent: TurnRecord, earlier: set[str]) -> list[PastEffect]:
    """A child whose prompt is one of the `earlier` texts was started before the step."""
    effects = []
    for session, id in parent.children:
        child = await find_turn(kernel, session, id)
        prompt: Any = child and child.event.data
        if child is None or (isinstance(prompt, str) and prompt in earlier):
            continue
        if not agent_of(child.handler):
            effects += await _in_children(kernel, child, earlier)
        elif session.startswith("child-"):  # and not a job's word back to the session that started it
            made = await Made(child).effects_from(kernel, 0)
            effects += [msgspec.structs.replace(each, caller=each.caller or child.handler) for each in made]
    return effects


async def find_turn(kernel: Kernel, session: str, id: str) -> TurnRecord | None:
    """Its last ending, if it has been retried."""
    before = None
    while page := await kernel.history(session, before=before, limit=64, reverse=True):
        for record in page:
            if record.id == id:
                return record
        before = page[-1].position
    return None
