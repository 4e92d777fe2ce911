"""The invariants. Each checker yields the ways in which an observation breaks its own."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import Kernel, TurnRecord
from ..admin import DeadLetter
from . import _reference
from ._trees import runs_in
from ._witness import Witness
from ._workload import Job, Probe

MAX_DEPTH = 3
MAX_LOSSES = 12
MAX_OPERATIONS = 40


class Violation(AssertionError):
    """An invariant does not hold. The message starts with its name."""


@dataclass
class Observation:
    """What a simulation has done, what the probe saw, and what the ledger held at one moment."""

    probe: Probe
    witness: Witness
    jobs: dict[str, Job] = field(default_factory=dict)  # in the order in which they were accepted
    outside_writes: list[tuple[int, str, int]] = field(default_factory=list)  # (commits before it, key, value)
    cancelled: set[str] = field(default_factory=set)  # the sessions in which a cancel found a turn
    cancelled_turns: set[str] = field(default_factory=set)
    losses: dict[str, int] = field(default_factory=dict)  # of the jobs that read a key while it was hot
    dearest: int = 0  # the most ledger operations that one attempt has made
    overdue: list[str] = field(default_factory=list)  # what did not happen in time, once faults had stopped
    orphans: list[str] = field(default_factory=list)  # children that outlived a cancel
    leftovers: list[str] = field(default_factory=list)  # of plugin versions that should be gone
    stalled: set[Kernel] = field(default_factory=set)  # workers that the others may have taken for dead
    finished: bool = False

    state: dict[str, Any] = field(default_factory=dict)
    histories: dict[str, list[TurnRecord]] = field(default_factory=dict)
    inboxes: set[str] = field(default_factory=set)  # the turns that are still in one
    commits: list[str] = field(default_factory=list)  # the jobs whose events are published, in that order
    dead_letters: list[DeadLetter] = field(default_factory=list)

    def turns(self, handler: str = "workload.work") -> Iterator[tuple[Job, TurnRecord]]:
        for record in (record for history in self.histories.values() for record in history):
            if record.handler == handler:
                yield self.jobs[record.event.data["id"]], record


def _labels(job: Job) -> list[str]:
    return [f"{job.id}/{index}/{operation}" for index, (operation, _) in enumerate(job.operations)]


def atomic(seen: Observation) -> Iterator[str]:
    """A successful turn's writes, log entries, events and inbox advance appear together or not at all."""
    committed = {job.id: record for job, record in seen.turns() if record.status == "committed"}
    for id, job in seen.jobs.items():
        record = committed.get(id)
        parts = {
            "writes": f"marks/{id}" in seen.state,
            "events": id in seen.commits,
            "log": record is not None and [entry.data for entry in record.log[::2]] == _labels(job),
            "inbox advance": record is not None and record.id not in seen.inboxes,
        }
        if any(parts.values()) != all(parts.values()):
            yield f"only part of {id} is there: {parts}"


def quiescent(seen: Observation) -> Iterator[str]:
    """Nothing that a turn staged is visible outside it while one of its calls is in flight."""
    for key, attempt in seen.state.items():
        if key.startswith("marks/") and seen.probe.in_flight[attempt]:
            yield f"{key} is visible while the attempt that wrote it has a call in flight"


def serializable(seen: Observation) -> Iterator[str]:
    """Turns without effects or waits commit as if in some serial order. No turn or parallel call loses an update."""
    state: dict[str, int] = {}
    results = {job.id: record.result for job, record in seen.turns() if record.status == "committed"}
    for count, id in enumerate([*seen.commits, ""]):
        state.update((key, value) for at, key, value in seen.outside_writes if at == count)
        if id in results and (alone := _reference.apply(state, seen.jobs[id], results[id])) != results[id]:
            yield f"{id} read {results[id]}, and run alone it reads {alone}"
    if state != (real := {key: value for key, value in seen.state.items() if key.startswith("n/")}):
        yield f"the ledger holds {real}, and the reference {state}"


def exactly_once(seen: Observation) -> Iterator[str]:
    """Each accepted event ends in one commit or one dead letter per trigger, across crashes and redelivery."""
    for handler in ("workload.work", "workload.audit"):
        endings = Counter(job.id for job, _ in seen.turns(handler))
        for id in seen.jobs:
            if endings[id] > 1 or (seen.finished and not endings[id]):
                yield f"{id} has ended {endings[id]} times in {handler}"
    failed = [record.id for history in seen.histories.values() for record in history if record.status == "failed"]
    if sorted(failed) != sorted(letter.id for letter in seen.dead_letters):
        yield "the dead letters are not the turns that failed"
    children = Counter(r.event.data for history in seen.histories.values() for r in history if r.handler == "child")
    yield from (f"the child of {label} ran {count} times" for label, count in children.items() if count > 1)


def ordered(seen: Observation) -> Iterator[str]:
    """A session commits its turns one at a time, in inbox order."""
    for session, history in seen.histories.items():
        if [record.number for record in history] != list(range(1, len(history) + 1)):
            yield f"the turns of {session} are not numbered in order"
        ended = [record.event.data["id"] for record in history if record.event.subject == "job"]
        sent = [job.id for job in seen.jobs.values() if session in (job.session, "audit")]
        if ended != sent[: len(ended)]:
            yield f"{session} was sent {sent} and ended {ended}"


def effects_once(seen: Observation) -> Iterator[str]:
    """A "once" call starts at most once. An "idempotent" call keeps its key."""
    for label, keys in seen.probe.effect_keys.items():
        if len(set(keys) if label.endswith("/idempotent") else keys) > 1:
            yield f"{label} started with the keys {keys}"


def paired(seen: Observation) -> Iterator[str]:
    """Each call has one result and each turn one ending, after a cancel or a crash too."""
    yield from (f"{label} had the results {got}" for label, got in seen.probe.results.items() if len(got) > 1)
    for job, record in seen.turns():
        log = [(entry.kind, entry.data) for entry in record.log]
        calls = _labels(job)[: (len(log) + 1) // 2]
        if log != [(kind, label) for label in calls for kind in ("call", "result")]:
            yield f"the log of {job.id} is {log}"
        elif record.status == "cancelled" and not calls and any(map(seen.probe.effect_keys.get, _labels(job))):
            yield f"{job.id} started an effect, and its log has no call"
    endings = Counter(record.id for history in seen.histories.values() for record in history)
    yield from (f"turn {id} has {count} endings" for id, count in endings.items() if count > 1)


def pinned(seen: Observation) -> Iterator[str]:
    """Each attempt at a turn sees one generation, and what it pinned stays open until it ends."""
    yield from (f"one attempt saw {generations}" for generations in seen.probe.attempts if len(generations) > 1)
    if seen.probe.used_closed:
        yield "an attempt used a service that had been closed"


def clean_unload(seen: Observation) -> Iterator[str]:
    """After an unload, or a failed load, no mount, hook, trigger, task or module of the plugin is left."""
    yield from (f"{what} is left" for what in seen.leftovers)


def gated(seen: Observation) -> Iterator[str]:
    """Every route to a tool passes the same hooks. A guard that raises denies."""
    yield from seen.probe.ungated


def bounded(seen: Observation) -> Iterator[str]:
    """Chains of events end. A cancel stops its turn, and reaches every descendant."""
    for job, record in seen.turns():
        if record.id in seen.cancelled_turns and record.status != "cancelled":
            yield f"{job.id} was cancelled, and ended as {record.status}"
    for record in seen.histories.get("chain", ()):
        if record.event.depth > MAX_DEPTH + (record.status != "committed"):
            yield f"a chain has reached depth {record.event.depth}"
    yield from (f"{session} outlived the cancel of its parent" for session in seen.orphans)


def live(seen: Observation) -> Iterator[str]:
    """Once faults stop, every accepted event is handled. A slow session or a reload starves no other."""
    yield from (f"gave up waiting for {what}" for what in seen.overdue)
    for job, record in seen.turns():
        if record.status == "failed" and not _reference.may_fail(job, record.error or ""):
            yield f"{job.id} failed through no fault of its own: {record.error}"
        if record.status == "cancelled" and job.session not in seen.cancelled:
            yield f"{job.id} was cancelled by nobody"


def fair(seen: Observation) -> Iterator[str]:
    """No turn loses without bound while others commit."""
    yield from (f"{id} lost {count} times to a busy key" for id, count in seen.losses.items() if count > MAX_LOSSES)


def frugal(seen: Observation) -> Iterator[str]:
    """The ledger operations of an attempt and its edge follow what it touches, and not the number of its rivals."""
    if seen.dearest > MAX_OPERATIONS:
        yield f"one attempt made {seen.dearest} ledger operations"


def limited(seen: Observation) -> Iterator[str]:
    """No more calls run at once than a limit allows, but for those of a worker that stalled and was taken for dead."""
    for workers in seen.probe.overlaps:
        if seen.stalled.isdisjoint(workers):
            yield f"{len(workers)} limited calls ran at once"


def repeatable(seen: Observation) -> Iterator[str]:
    """What a turn's code saw before an effect or a wait, it sees again on every later attempt."""
    for session, history in seen.histories.items():
        for record in history:
            if record.handler == "tree" and record.status != "committed":
                yield f"{session} did not commit: {record.error}"
            for run in runs_in(record):
                seen.witness.note_committed(run)
    yield from seen.witness.differences[:1]


def undone(seen: Observation) -> Iterator[str]:
    """A turn that fails or is cancelled first makes its undo calls, once each and in reverse. No other turn does."""
    unknown = {letter.event.data["args"]["label"] for letter in seen.dead_letters if letter.event.subject == "undo"}
    for job, record in seen.turns():
        labels = _labels(job)[::-1]
        ran = [label for label in seen.probe.undone if label in labels]
        due = {label for label in labels if label.endswith("/undo") and seen.probe.effect_keys.get(label)}
        if record.status == "committed" and ran:
            yield f"{job.id} committed, and was undone"
        if record.status != "committed" and (left := due - unknown - {*ran}):
            yield f"{job.id} ended as {record.status}, and {sorted(left)} were not undone"
        if ran != [label for label in labels if label in ran]:
            yield f"{job.id} was undone in the order {ran}"


INVARIANTS: dict[str, Callable[[Observation], Iterator[str]]] = {
    checker.__name__: checker
    for checker in (
        atomic, quiescent, serializable, exactly_once, ordered, effects_once, paired, pinned, clean_unload, gated,
        bounded, live, limited, undone, repeatable, fair, frugal,
    )
}  # fmt: skip
