"""How a step gets the id under which the journal knows it.

The id comes from the step's parent, its kind, and its count among the steps of that kind. A call's kind is its name and
its arguments. Since a rerun is handed its outcomes in their first order, it counts as the first run did.

That is not enough where a task does something outside the journal, such as I/O, and so arrives earlier or later than it
did. So once a frame has several tasks, each entry also holds an alias: its count within its own branch.
"""

from typing import TYPE_CHECKING

from .._values import _json
from ._branches import running_task
from ._frame import Frame
from ._step import Step

if TYPE_CHECKING:
    from ._attempt import Attempt


def name_step(attempt: "Attempt", parent: Frame, name: str, identity: bytes) -> Step:
    parent.has_steps = True
    return _name(attempt, parent, _kind(name, identity), parent.step_counts)


def name_observation(attempt: "Attempt", parent: Frame, what: str) -> Step:
    """For a read or a timer."""
    return _name(attempt, parent, _kind("observe", what.encode()), parent.observation_counts)


def next_id(parent: Frame, name: str, identity: bytes) -> str:
    """The id that the count alone would give the next such step."""
    kind = _kind(name, identity)
    return _id(parent.id, parent.step_counts.get(kind, 0) + 1, kind)


def _name(attempt: "Attempt", parent: Frame, kind: bytes, counts: dict[bytes, int]) -> Step:
    task = running_task()
    if task is None or parent.task is None or (task is parent.task and parent.outcomes is None):
        return Step(_count_on(parent, kind, counts), parent)
    outcomes = attempt.outcomes_of(parent)
    step = Step("", parent)
    step.outcomes = outcomes
    branch = outcomes.branches.of(task)
    if branch:
        branch.counts[kind] = branch.counts.get(kind, 0) + 1
        step.branch = branch.name()
        step.place = branch.place
        step.alias = _id(parent.id + step.branch, branch.counts[kind], kind)
    step.id = attempt.replay.aliases.get(step.alias, "")
    while not step.id or step.id in parent.taken_ids:
        step.id = _count_on(parent, kind, counts)
        entry = attempt.journal.entries.get(step.id)
        if entry and entry.branch and outcomes.branches.may_still_come(entry.branch, step.branch):
            step.rivals += (entry,)
            step.id = ""
    parent.taken_ids.add(step.id)
    return step


def _count_on(parent: Frame, kind: bytes, counts: dict[bytes, int]) -> str:
    while True:
        count = counts[kind] = counts.get(kind, 0) + 1
        id = _id(parent.id, count, kind)
        if id not in parent.taken_ids:
            return id


def _id(parent: str, count: int, kind: bytes) -> str:
    return _json.digest(b"%b %d %b" % (parent.encode(), count, kind))


def _kind(name: str, identity: bytes) -> bytes:
    if len(identity) >= 200:
        identity = _json.digest(identity).encode()
    return b"%b %b" % (name.encode(), identity)
