"""Open questions and their answers, as keys of the ledger. They are written at once, since the turn has not ended."""

import hashlib
from contextlib import suppress
from typing import Any, Literal

import msgspec

from quiesce import InvalidInput, Kernel, Turn
from quiesce.contracts.control import Question, Verdict
from quiesce.contracts.keys import scope_prefix, segment

_OPEN = "questions-open"  # by id, the prefix of each open question's scope, under which all else about it lies


class Desk:
    def __init__(self, kernel: Kernel, expires: float = 0.0) -> None:
        self._kernel = kernel
        self._expires = expires

    async def ask(
        self, turn: Turn, kind: Literal["approval", "question", "unknown"], tool: str, args: dict[str, Any]
    ) -> Verdict:
        # Other arguments make another id, so an answer is good for this call with these arguments and nothing else.
        id = hashlib.sha256(msgspec.json.encode([turn.new_id(), kind, tool, args], order="sorted")).hexdigest()[:16]
        origin, prefix = turn.context.get("origin", {}).get("session", turn.session), scope_prefix(turn.scope)
        question = Question(id, kind, tool, args, turn.session, turn.id, origin, turn.scope, turn.now() + self._expires)
        answer_key = f"{prefix}answers/{id}"
        if await self._kernel.get(answer_key) is None:
            # Listed before the notice goes out, so that whoever hears of it can answer at once.
            await self._kernel.put(f"{prefix}questions/{id}", question, replace=False)
            await self._kernel.put(f"{_OPEN}/{id}", prefix, replace=False)
        await turn.send("approvals.requested", question, key=id, optional=True)
        question = await self._kernel.get(f"{prefix}questions/{id}", question, type=Question)
        with suppress(TimeoutError):
            verdict: Verdict = await turn.wait(
                answer_key, timeout=question.expires - self._kernel.clock(), type=Verdict
            )
            return verdict
        await self._close(prefix, id, Verdict("expired", "", self._kernel.clock()))
        winner: Verdict = await self._kernel.get(answer_key, type=Verdict)  # an answer may have come just in time
        return winner

    async def pending(self) -> list[Question]:
        found = [
            await self._open(key.rpartition("/")[2], prefix) for key, prefix in (await self._kernel.scan(_OPEN)).items()
        ]
        return sorted(filter(None, found), key=lambda question: question.expires)

    async def answer(self, id: str, approved: bool, *, by: str, answer: Any = None) -> None:
        prefix = await self._kernel.get(f"{_OPEN}/{segment(id)}")
        question = None if prefix is None else await self._open(id, prefix)
        if question and approved and question.kind == "question" and answer is None:
            raise InvalidInput(f'"{id}" is a question, so it needs an answer')
        verdict = Verdict("approved" if approved else "denied", by, self._kernel.clock(), answer)
        if not question or not await self._close(prefix, id, verdict):
            raise InvalidInput(f'"{id}" is not open: it is unknown, answered or expired, or its turn has ended')

    async def _open(self, id: str, prefix: str) -> Question | None:
        """The question, if an answer could still count. One that is past that is taken off the list."""
        question: Question | None = await self._kernel.get(f"{prefix}questions/{id}", type=Question)
        if question and await self._kernel.get(f"{prefix}answers/{id}") is None:
            if self._kernel.clock() >= question.expires:
                await self._close(prefix, id, Verdict("expired", "", self._kernel.clock()))
                return None
            ended = [turn.status for turn in await self._kernel.history(question.session) if turn.id == question.turn]
            if not ended or ended[-1] == "failed":  # a dead letter may be retried, and still needs its answer
                return question
        await self._kernel.delete(f"{_OPEN}/{id}")
        return None

    async def _close(self, prefix: str, id: str, verdict: Verdict) -> bool:
        first = await self._kernel.put(f"{prefix}answers/{id}", verdict, replace=False)
        await self._kernel.delete(f"{_OPEN}/{id}")
        return first
