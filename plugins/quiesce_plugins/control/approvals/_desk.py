"""Open questions and their answers, as keys of the ledger. They are written at once, since the turn has not ended."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from quiesce import InvalidInput, Kernel, Turn
from quiesce.contracts.context import ORIGIN, READING_AHEAD, TOOL_CALL
from quiesce.contracts.control import APPROVAL_REQUESTED, Question, Verdict
from quiesce.contracts.keys import Cleanup, scope_prefix, segment

if TYPE_CHECKING:
    from quiesce.admin import SessionStatus

_BUCKET = 4  # an id starts with this much of a digest of its origin, so that one session's can be listed alone
_OPEN = "approvals/open"  # by bucket and id, the prefix of each open question's scope, under which the rest lies


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def _listing(id: str) -> str:
    return f"{_OPEN}/{segment(id[:_BUCKET])}/{segment(id)}"


def _question(prefix: str, id: str) -> str:
    return f"{prefix}approvals/questions/{id}"


def _answer(prefix: str, id: str) -> str:
    return f"{prefix}approvals/answers/{id}"


class LedgerDesk:
    """The `Approvals` and the `Questions` of every scope."""

    def __init__(self, kernel: Kernel, *, timeout: float = 7 * 86400.0) -> None:
        self._kernel = kernel
        self._timeout = timeout

    async def ask(
        self, turn: Turn, kind: Literal["approval", "question", "unknown"], tool: str, args: dict[str, Any]
    ) -> Verdict:
        if turn.context.get(READING_AHEAD):
            raise turn.refuse_to_act()  # nobody is asked about a call that no model has made
        origin = turn.context.get(ORIGIN, {}).get("session", turn.session)
        prefix = scope_prefix(turn.scope)
        # Other arguments make another id, so an answer is good for this call with these arguments and nothing else.
        id = _digest(origin)[:_BUCKET] + _digest([turn.new_id(), kind, tool, args])[:16]
        now = turn.now()
        call = turn.context.get(TOOL_CALL)
        asker = turn.session, turn.id, origin, turn.scope
        question = Question(id, kind, tool, args, *asker, now + self._timeout, call=call, asked=now)
        answer_key = _answer(prefix, id)
        if await self._kernel.get(answer_key) is None:
            # Listed before the notice goes out, so that whoever hears of it can answer at once.
            await self._kernel.put(_question(prefix, id), question, replace=False)
            await self._kernel.put(_listing(id), prefix, replace=False)
        await turn.send(APPROVAL_REQUESTED, question, key=id, optional=True)
        question = await self._kernel.get(_question(prefix, id), question, type=Question)
        with suppress(TimeoutError):
            left = question.expires - self._kernel.clock()
            reason = ("approval", f'{id}, of "{tool}"')
            verdict: Verdict = await turn.wait(answer_key, timeout=left, type=Verdict, reason=reason)
            return verdict
        await self._close(prefix, id, Verdict("expired", "", self._kernel.clock()))
        winner: Verdict = await self._kernel.get(answer_key, type=Verdict)  # an answer may have come just in time
        return winner

    async def pending(self, origin: str | None = None, *, scope: str | None = None) -> list[Question]:
        """The open questions, the first to expire first: all, or those of one session's family, or of one scope."""
        listed = await self._kernel.scan(_OPEN if origin is None else f"{_OPEN}/{_digest(origin)[:_BUCKET]}")
        wanted = {key: prefix for key, prefix in listed.items() if scope is None or prefix == scope_prefix(scope)}
        found = [await self._open(key.rpartition("/")[2], prefix) for key, prefix in wanted.items()]
        return sorted((each for each in found if each and origin in (None, each.origin)), key=lambda each: each.expires)

    async def asked(self, origin: str, scope: str | None) -> list[tuple[Question, Verdict | None]]:
        """Every question of one session's family, open or not, with its answer if it has one."""
        prefix = scope_prefix(scope)
        bucket = _digest(origin)[:_BUCKET]

        async def read(key: Callable[[str, str], str], kind: type) -> dict[str, Any]:
            span: dict[str, Any] = {"after": key(prefix, bucket), "before": key(prefix, bucket + "g")}  # past any hex
            return await self._kernel.scan(key(prefix, ""), type=kind, **span)

        questions = [each for each in (await read(_question, Question)).values() if each.origin == origin]
        verdicts = await read(_answer, Verdict) if questions else {}
        return [(question, verdicts.get(_answer(prefix, question.id))) for question in questions]

    async def find(self, id: str) -> Question | None:
        """The question, if it is open."""
        prefix = await self._kernel.get(_listing(id))
        return None if prefix is None else await self._open(id, prefix)

    async def answer(self, id: str, approved: bool, *, by: str, answer: Any = None) -> None:
        """Raises `InvalidInput` if the question is unknown, answered or expired."""
        question = await self.find(id)
        if question and approved and question.kind == "question" and answer is None:
            raise InvalidInput(f'"{id}" is a question, so it needs an answer')
        verdict = Verdict("approved" if approved else "denied", by, self._kernel.clock(), answer)
        if not question or not await self._close(scope_prefix(question.scope), id, verdict):
            raise InvalidInput(f'"{id}" is not open: it is unknown, answered or expired, or its turn has ended')

    async def forget(self, session: str, scope: str | None, cleanup: Cleanup) -> None:
        """Remove the questions of a session that is being deleted."""
        prefix = scope_prefix(scope)
        for each in (await self._kernel.scan(_question(prefix, ""), type=Question)).values():
            if each.session == session:
                await cleanup.delete(_listing(each.id), _answer(prefix, each.id), _question(prefix, each.id))

    async def _open(self, id: str, prefix: str) -> Question | None:
        """The question, if an answer could still count. One that is past that is taken off the list."""
        question: Question | None = await self._kernel.get(_question(prefix, id), type=Question)
        if question and await self._kernel.get(_answer(prefix, id)) is None:
            if self._kernel.clock() >= question.expires:
                await self._close(prefix, id, Verdict("expired", "", self._kernel.clock()))
                return None
            status = await self._status_of(question)
            if await self._is_awaited(question, status):
                return None if _has_gone_on(question, status, _answer(prefix, id)) else question
        await self._kernel.delete(_listing(id))
        return None

    async def _status_of(self, question: Question) -> "SessionStatus":
        from quiesce.admin import session_status  # a worker starts without it

        return await session_status(self._kernel, question.session)

    async def _is_awaited(self, question: Question, status: "SessionStatus") -> bool:
        if status.turn == question.turn or status.state == "empty":  # an empty session is one that was deleted
            return status.turn == question.turn
        ended = [turn.status for turn in await self._kernel.history(question.session) if turn.id == question.turn]
        return not ended or ended[-1] == "failed"  # a dead letter may be retried, and still needs its answer

    async def _close(self, prefix: str, id: str, verdict: Verdict) -> bool:
        first = await self._kernel.put(_answer(prefix, id), verdict, replace=False)
        await self._kernel.delete(_listing(id))
        return first


def _has_gone_on(question: Question, status: "SessionStatus", answer_key: str) -> bool:
    """Whether its turn has since been parked without it, as after a time-out around the call."""
    later = [wait for wait in status.waits if wait.key]
    return status.turn == question.turn and bool(later) and all(wait.key != answer_key for wait in later)
