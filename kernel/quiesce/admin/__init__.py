"""Operating on a ledger from outside. Each function takes an open `Kernel`; one with the role "client" will do."""

from .._triggers._workers import Worker
from ._backup import export, restore
from ._dead_letters import DeadLetter, dead_letters, discard_dead_letter, retry_dead_letter
from ._erasure import Erased, erase
from ._overview import SessionStatus, backlog, causes, conflicts, session_status
from ._rerun import Replayed, replay
from ._sessions import delete_session, fork_session
from ._unfinished import UnfinishedTurn, unfinished_turns
from ._workers import forget_trigger, handlers, tell_workers, triggers, workers

__all__ = [
    "DeadLetter", "Erased", "Replayed", "SessionStatus", "UnfinishedTurn", "Worker", "backlog", "causes", "conflicts",
    "dead_letters", "delete_session", "discard_dead_letter", "erase", "export", "forget_trigger", "fork_session",
    "handlers", "replay", "restore", "retry_dead_letter", "session_status", "tell_workers", "triggers",
    "unfinished_turns", "workers",
]  # fmt: skip
