"""Which of a finished turn's calls changed something. Its log has the calls, and its tallies say what each tool did."""

from collections.abc import Sequence
from typing import Any

import msgspec

from quiesce import Kernel, Tally, TurnRecord, admin
from quiesce.contracts.names import CALL_TOOL, agent_of, is_program, model_of
from quiesce.lowlevel import PastEffect
from quiesce.shared.calling import meant
from quiesce.shared.past_effects import names_of_caller, plain_name
from quiesce.shared.steps import Step, StepCall, fork_point, steps_of

_UNFINISHED = "(unfinished)"  # in a tally, a caller that had not returned when its turn ended
_NO_PROMPT = object()  # equal to no argument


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
        effects = [as_effect(self.calls[index]) for index in range(first, len(self.calls)) if self.is_effect(index)]
        effects += [effect for place, effect in await self.inside(kernel) if place >= first]
        return effects + self._inherited(first, effects)

    async def inside(self, kernel: Kernel) -> list[tuple[int, PastEffect]]:
        """What programs and subagents made, each with the place of the last call that may have led to it."""
        found = [*self._point.inside] if self._point else []
        acted = {at: self.calls[at] for at in range(self._taken, len(self.calls)) if self.is_effect(at)}
        last = max(acted, default=len(self.calls))
        for label, effect in self.record.kept_calls:
            if effect.caller == CALL_TOOL:  # the model's own call, which the log has
                continue
            named = [at for at, each in acted.items() if label in ("", each.call.id)]  # a model may use an id again
            calling = [at for at in named if plain_name(_name(acted[at])) in names_of_caller(effect)]
            found.append((max(calling or named, default=last), effect))
        programs = [at for at, each in acted.items() if is_program(_name(each)) or not self._is_known(_name(each))]
        if programs:
            found += [(programs[-1], effect) for effect in self._not_kept()]
        asking = [*((at, as_effect(each)) for at, each in acted.items()), *found]
        for session, id in self.record.children if acted else ():
            prompt, effects = await _in_child(kernel, session, id)
            place = max((at for at, each in asking if prompt in (each.arguments or {}).values()), default=last)
            found += [(place, effect) for effect in effects]
        return found

    def _is_known(self, name: str) -> bool:
        return any(plain_name(tally.name) == plain_name(name) for tally in self.record.calls)

    def _not_kept(self) -> list[PastEffect]:
        """Those in an earlier release's programs, and in a tool that had not returned when the turn ended."""
        kept = {effect.name for _, effect in self.record.kept_calls if not effect.digest}
        return [
            PastEffect(tally.name, None, caller=tally.caller)
            for tally in self.record.calls
            if (is_program(tally.caller) or tally.caller == _UNFINISHED) and (tally.effects != 0 or tally.doubts)
            if tally.name not in kept
        ]

    @property
    def was_undone(self) -> bool:
        return any(session.startswith("undo-") for session, _ in self.record.children)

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
    return (one.name, one.arguments, one.digest) == (other.name, other.arguments, other.digest)


async def _in_child(kernel: Kernel, session: str, id: str) -> tuple[Any, list[PastEffect]]:
    """Its prompt, and what it has made. A background job's are those of the subagent that it runs."""
    if not session.startswith("child-"):  # such as a job's word back to the session that started it
        return _NO_PROMPT, []
    unfinished = [turn for turn in await admin.unfinished_turns(kernel, session) if turn.id == id]
    child = unfinished[0] if unfinished else await find_turn(kernel, session, id)
    if child is None:
        return _NO_PROMPT, []
    if not agent_of(child.handler):
        below = [await _in_child(kernel, *each) for each in child.children]
        return below[0][0] if len(below) == 1 else _NO_PROMPT, [effect for _, made in below for effect in made]
    effects = await effects_of(kernel, session, child)
    return child.event.data, [msgspec.structs.replace(each, caller=each.caller or child.handler) for each in effects]


async def effects_of(kernel: Kernel, session: str, turn: TurnRecord | admin.UnfinishedTurn) -> list[PastEffect]:
    """All that a turn has made, whatever its handler, and whether or not it has ended."""
    if isinstance(turn, admin.UnfinishedTurn):
        return await _so_far(kernel, session, turn)
    if not agent_of(turn.handler):
        names = [tally.name for tally in turn.calls if tally.effects or tally.doubts]
        return _without_arguments(names, turn.handler)
    made = Made(turn)
    effects = await made.effects_from(kernel, 0)
    if not made.was_undone:
        return effects
    doubt = "this call was made in a turn that was then undone, so its outcome is unknown"
    return [msgspec.structs.replace(effect, result=doubt, failed=True) for effect in effects]


async def _so_far(kernel: Kernel, session: str, turn: admin.UnfinishedTurn) -> list[PastEffect]:
    """Its journal has each effect, but only its log has arguments, and that is as of its last wait."""
    if turn.state == "queued":
        return []
    journalled = (await admin.session_details(kernel, session)).calls
    names = [call.name for call in journalled if call.effect != "none" and call.state != "failed"]
    effects = []
    for each in calls_in(steps_of(turn)):
        same = [name for name in names if plain_name(name) == plain_name(_name(each))]
        if same and not each.result.is_error:
            names.remove(same[0])
            effects.append(as_effect(each))
    for child in turn.children:
        effects += (await _in_child(kernel, *child))[1]
    return effects + _without_arguments(names, turn.handler)


def _without_arguments(names: list[str], handler: str) -> list[PastEffect]:
    tools = [name for name in dict.fromkeys(names) if not model_of(name) and not name.endswith(")")]
    return [PastEffect(name, None, caller=handler) for name in tools]


async def find_turn(kernel: Kernel, session: str, id: str) -> TurnRecord | None:
    """Its last ending, if it has been retried."""
    before = None
    while page := await kernel.history(session, before=before, limit=64, reverse=True):
        for record in page:
            if record.id == id:
                return record
        before = page[-1].position
    return None
