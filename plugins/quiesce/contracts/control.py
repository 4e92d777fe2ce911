"""Waking agents and holding them back: approvals, timers, children, steering and predicates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

import msgspec

from quiesce import InvalidInput, Turn

__all__ = [
    "APPROVAL_REQUESTED",
    "JOB_FINISHED",
    "Approvals",
    "Children",
    "Expressions",
    "MissingField",
    "Question",
    "Questions",
    "Steering",
    "Timers",
    "Verdict",
]

APPROVAL_REQUESTED = "approvals.requested"  # the subject of an event that holds a `Question`
JOB_FINISHED = "jobs.finished"  # the subject of an event that holds "job", "session", and "result" or "error"
DELIVER = "steering.deliver"  # the handler that takes a `Joining`. If no turn took the message, it runs the agent.
JUDGE = "triggers.judge"  # the handler that judges a trigger's rules. Its data is an `OnBehalf`, and more.


class Question(msgspec.Struct, frozen=True):
    """What a turn waits for a person to answer. `origin` is the session that its family of turns began in."""

    id: str
    kind: Literal["approval", "question", "unknown"]
    tool: str
    args: dict[str, Any]
    session: str
    turn: str
    origin: str
    scope: str | None
    expires: float
    format: int = 1
    call: tuple[str, str] | None = None  # the ids of the turn in `origin`, and of its model's call, that wait for it
    asked: float | None = None  # when. One from an earlier release does not say.


class Verdict(msgspec.Struct, frozen=True):
    """`answer` is the reason for a denial, the reply to a question, or the result of a call that is settled."""

    outcome: Literal["approved", "denied", "expired"]
    by: str
    time: float
    answer: Any = None
    format: int = 1


class Approvals(Protocol):
    async def ask(
        self, turn: Turn, kind: Literal["approval", "question", "unknown"], tool: str, args: dict[str, Any]
    ) -> Verdict:
        """Publish a notice and park the turn until a person answers or the question expires."""

    async def pending(self, origin: str | None = None) -> list[Question]:
        """The open questions, the first to expire first. With an `origin`, the cost is that of its questions alone."""

    async def answer(self, id: str, approved: bool, *, by: str, answer: Any = None) -> None:
        """Raises `InvalidInput` if the question is unknown, answered or expired."""


class Questions(Protocol):
    """The side of approvals that an app sees, through `quiesce.chat.Desk`."""

    async def pending(self, origin: str | None = None, *, scope: str | None = None) -> list[Question]:
        """The open questions, the first to expire first: all, or those of one session's family, or of one scope."""

    async def asked(self, origin: str, scope: str | None) -> list[tuple[Question, Verdict | None]]:
        """Every question of one session's family, open or not, with its answer if it has one."""

    async def find(self, id: str) -> Question | None:
        """The question, if it is open."""

    async def answer(self, id: str, approved: bool, *, by: str, answer: Any = None) -> None:
        """Raises `InvalidInput` if the question is unknown, answered or expired."""


class Timers(Protocol):
    """A timer is set and cancelled with the turn's commit. Its name is unique within the turn's scope."""

    async def set(self, turn: Turn, name: str, subject: str, data: Any = None, *, after: float) -> None:
        """Emit an event in `after` seconds. It replaces a timer of the same name."""

    async def cancel(self, turn: Turn, name: str) -> bool: ...


class Children(Protocol):
    """Each child is a turn in a new session, on any worker. A parent that waits for one holds no slot."""

    async def run(self, turn: Turn, handler: str, data: Any, *, type: Any = Any) -> Any:
        """The handler's result, or an agent's typed output or text. A failed child raises `CallError`."""

    async def map(
        self,
        turn: Turn,
        handler: str,
        inputs: Sequence[Any],
        *,
        type: Any = Any,
        limit: int | None = None,
        stop: bool = False,
        partial: bool = False,
    ) -> list[Any]:
        """A child for each input, at most `limit` at once. It returns or raises only when none is running.

        With `stop`, the first failure cancels the rest. With `partial`, a failure is a `CallError` in the list.
        """

    async def reduce(self, turn: Turn, handler: str, inputs: Sequence[Any], *, fan_in: int = 8, type: Any = Any) -> Any:
        """Give the handler lists of up to `fan_in` values, round after round, until one result is left."""

    async def start(self, turn: Turn, handler: str, data: Any) -> str:
        """Start a background job and return its id. Its outcome comes back as a `jobs.finished` event."""


class Joining(msgspec.Struct, frozen=True):
    """A message that may join a running turn. Its text is in the ledger, at `key`."""

    agent: str
    key: str


class OnBehalf(msgspec.Struct, frozen=True):
    """The session and the handler that some work is done for, and whose budgets it draws on."""

    session: str
    handler: str


class Steering(Protocol):
    async def send(
        self,
        agent: str,
        text: str,
        *,
        session: str,
        scope: str | None = None,
        when_busy: Literal["queue", "join", "interrupt"] = "queue",
        context: Mapping[str, Any] | None = None,
    ) -> str:
        """Send a message to a session that may be in the middle of a turn. Returns the id of the message's turn.

        A message that joins a turn is answered in that turn's context, and not in its own.
        """


class MissingField(InvalidInput):
    """A predicate reads a field that its variables lack, and nothing else is wrong with it."""


class Expressions(Protocol):
    def predicate(self, source: str) -> Callable[[Mapping[str, Any]], bool]:
        """Compile a CEL expression. Both this and the function that it returns raise `InvalidInput`."""
