"""Follows every commit of a simulated application, and checks the invariants that commits alone can show."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from .._values import _json
from .._values._decoding import decode_delivery, decode_session
from .._values._records import (
    CURSOR,
    DEAD,
    EVENTS,
    INBOX,
    SESSION,
    UNDO,
    Dead,
    Delivery,
    Edge,
    Entry,
    Progress,
    TurnRecord,
    Wait,
)
from ..drivers import Batch

Records = list[tuple[str, Edge | Progress]]  # each with its session


class Listener(NamedTuple):
    broken: Callable[[str, str], None]  # an invariant's name, and how
    effect_started: Callable[[str, str, Entry], None]  # with the session and the turn
    turn_ended: Callable[[str, TurnRecord], None]


def records_in(batch: Batch) -> Records:
    return [(log[len(SESSION) :], decode_session(value)) for log, value in batch.appends if log.startswith(SESSION)]


def effects_in(record: Progress) -> list[Entry]:
    """The starts and the results of tools' effects. A send is none."""
    return [entry for entry in record.entries if entry.effect != "none" and not entry.child]


class Audit:
    def __init__(self, listener: Listener) -> None:
        self.records = 0  # of sessions, inboxes and events
        self.queued: dict[str, dict[str, Delivery]] = {}  # by session and id, in order
        self.waits: dict[str, list[Wait]] = {}  # by session, as of its last record
        self.dead: dict[str, Dead] = {}
        self.routed: set[tuple[str, float, str | None]] = set()  # an event's id and time, and a trigger
        self.removed: set[str] = set()  # turns that a deletion or an erasure may have taken from their inbox
        self.cancelled: set[str] = set()  # turns whose cancel has returned True
        self.begun: set[str] = set()  # sessions whose unfinished turn has a journal
        self._listener = listener
        self._started: defaultdict[str, set[str]] = defaultdict(set)  # effects, by turn
        self._undos: defaultdict[str, set[str]] = defaultdict(set)  # registered, by turn
        self._undone: set[str] = set()  # sessions whose current turn has sent its undo calls

    def note_commit(self, batch: Batch) -> None:
        for key, value in batch.puts.items():
            if value and key.startswith(DEAD):
                self.dead[key.removeprefix(DEAD)] = _json.decode(value, Dead)
        for log, value in batch.appends:
            self.records += 1
            if log.startswith(INBOX):
                self._note_delivery(log.removeprefix(INBOX), decode_delivery(value), is_routed=CURSOR in batch.puts)
        ending = set()
        for session, record in records_in(batch):
            if isinstance(record, Edge):
                ending.add(INBOX + session)
                self._note_edge(session, record.turn, batch)
            else:
                self._note_progress(session, record)
        for log, _, _ in batch.trims:
            if log.startswith(INBOX) and log not in ending:
                self.removed.update(self.queued.get(log.removeprefix(INBOX), ()))

    def _note_delivery(self, session: str, delivery: Delivery, *, is_routed: bool) -> None:
        self.queued.setdefault(session, {})[delivery.id] = delivery
        if delivery.undoes:
            self._undone.add(delivery.undoes)
        if is_routed:
            routing = delivery.event.id, delivery.event.time, delivery.trigger
            if routing in self.routed:
                self._listener.broken("exactly_once", f'{delivery.event.id} was routed twice to "{delivery.trigger}"')
            self.routed.add(routing)

    def _note_progress(self, session: str, record: Progress) -> None:
        self.waits[session] = record.status.waits
        if record.turn in self.queued.get(session, ()) and record.turn not in self.dead:
            self.begun.add(session)
        else:  # the session has been emptied, or has passed over a message
            self.begun.discard(session)
            self._undone.discard(session)
        undos = self._undos[record.turn]
        undos.update(entry.id for entry in record.entries if entry.name == UNDO and entry.binding)
        undos.difference_update(record.forget)
        for entry in effects_in(record):
            if entry.done or entry.id in self._started[record.turn]:
                continue
            self._started[record.turn].add(entry.id)
            if record.turn in self.cancelled:
                self._listener.broken("bounded", f'session "{session}" started "{entry.name}" after its cancel')
            self._listener.effect_started(session, record.turn, entry)

    def _note_edge(self, session: str, turn: TurnRecord, batch: Batch) -> None:
        broken = self._listener.broken
        self.waits.pop(session, None)
        self.begun.discard(session)
        self._started.pop(turn.id, None)
        self._take_from_inbox(session, turn.id)
        if len(turn.emitted) > sum(log == EVENTS for log, _ in batch.appends):
            broken("atomic", f'a turn of session "{session}" committed without its events')
        if turn.status == "failed" and DEAD + turn.id not in batch.puts:
            broken("exactly_once", f'a turn of session "{session}" failed, and left no dead letter')
        if turn.status == "committed" and turn.id in self.cancelled:
            broken("bounded", f'a turn of session "{session}" committed after its cancel')
        self.cancelled.discard(turn.id)
        has_undos = bool(self._undos.pop(turn.id, None))
        if turn.status == "committed" and session in self._undone:
            broken("undone", f'a turn of session "{session}" committed, and was undone')
        if turn.status != "committed" and has_undos and session not in self._undone:
            broken("undone", f'a turn of session "{session}" ended as {turn.status}, and made no undo call')
        self._undone.discard(session)
        self._listener.turn_ended(session, turn)

    def _take_from_inbox(self, session: str, turn: str) -> None:
        inbox = self.queued.get(session, {})
        if turn not in inbox:
            self._listener.broken("exactly_once", f'a turn of session "{session}" has ended twice')
            return
        for ahead in list(inbox):
            del inbox[ahead]
            if ahead == turn:
                break
            if not self._may_be_gone(ahead):
                self._listener.broken("ordered", f'session "{session}" ended a turn before one that was ahead of it')
        if not inbox:
            del self.queued[session]

    def _may_be_gone(self, turn: str) -> bool:
        return turn in self.removed or turn in self.dead

    def note_empty(self, session: str, before: list[str]) -> None:
        """The ledger has no unfinished turn in this session. `before` is what was queued when it was asked."""
        inbox = self.queued.get(session, {})
        for turn in before:
            if turn in inbox and self._may_be_gone(turn):
                del inbox[turn]
                self._undone.discard(session)
        if not inbox:
            self.queued.pop(session, None)
            self.waits.pop(session, None)

    def check_nothing_is_lost(self, unfinished: set[str]) -> None:
        for session in self.queued.keys() - unfinished:
            self._listener.broken("exactly_once", f'a message to session "{session}" has gone, and had no turn')
