"""Operating on a ledger from outside. Each function takes an open `Kernel`; one with the role "client" will do."""

from .._triggers._workers import Worker
from .._values._records import PastEffect
from ._backup import Restored, backup, restore_backup
from ._browsing import LoggedEvent, causes, events, seek_turn, session_names, watch_endings
from ._census import Census, backlog, census, find_sessions, ready_turns
from ._dead_letters import (
    DeadLetter,
    dead_letter,
    dead_letters,
    discard_dead_letter,
    retry_dead_letter,
    whole_error,
    with_whole_errors,
)
from ._details import CallStatus, PastError, QueuedTurn, SessionDetails, session_details
from ._encrypting import EncryptionStatus, encrypt, encryption_status, rotate_key
from ._erasure import Erased, erase
from ._expiry import expire_session, expire_turns, reclaim
from ._export import export, restore
from ._forking import ForkPlan, fork_session, plan_fork
from ._holding import RestoredSession, cancel_held, held_sessions, release_held
from ._overview import SessionStatus, SessionWait, conflicts, glance, session_status
from ._rehearsal import Rehearsal, rehearse
from ._rerun import Replayed, replay
from ._sessions import delete_session
from ._unfinished import UnfinishedTurn, is_cancelled, unfinished_turns
from ._workers import forget_order, forget_trigger, handlers, kept_orders, tell_workers, triggers, workers

__all__ = [
    "CallStatus", "Census", "DeadLetter", "EncryptionStatus", "Erased", "ForkPlan", "LoggedEvent", "PastEffect",
    "PastError", "QueuedTurn", "Rehearsal", "Replayed", "Restored", "RestoredSession", "SessionDetails",
    "SessionStatus", "SessionWait", "UnfinishedTurn", "Worker", "backlog", "backup", "cancel_held", "causes", "census",
    "conflicts", "dead_letter", "dead_letters", "delete_session", "discard_dead_letter", "encrypt", "encryption_status",
    "erase", "events", "expire_session", "expire_turns", "export", "find_sessions", "forget_order", "forget_trigger",
    "fork_session", "glance", "handlers", "held_sessions", "is_cancelled", "kept_orders", "plan_fork", "ready_turns",
    "reclaim", "rehearse", "release_held", "replay", "restore", "restore_backup", "retry_dead_letter", "rotate_key",
    "seek_turn", "session_details", "session_names", "session_status", "tell_workers", "triggers", "unfinished_turns",
    "watch_endings", "whole_error", "with_whole_errors", "workers",
]  # fmt: skip
