"""One answer as it grows, through whatever its turn goes through."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from msgspec.structs import replace

from .. import Kernel, Output, Started, Stream, TurnRecord
from .._storage._waking import Signal, background
from ..admin import UnfinishedTurn, unfinished_turns
from ..contracts import outputs
from ..contracts.names import agent_of
from ._desk import Desk
from ._exchanges import answer_of, exchange_of, find_turn
from ._index import Conversation, NotFound
from ._messages import AgentMessage, Asked, Draft, growth, with_questions

# How long the turn may be quiet before the ledger is asked whether it waits for a person. It doubles.
_IN_A_CALL, _IN_A_REPLY, _LONGEST = 0.025, 1.0, 2.0


@asynccontextmanager
async def following(
    kernel: Kernel, scope: str | None, conversation: Conversation, turn: str
) -> AsyncIterator["Following"]:
    async with kernel.follow(conversation.session, turn, through_waits=True) as stream, background() as tasks:
        answer = Following(kernel, scope, conversation, stream)
        if not (await answer.load()).ended:
            tasks.start_soon(answer.listen)
        yield answer


class Following:
    """One task takes in the turn's output as it comes, and the reader gets whatever the answer is by then. So a slow
    reader holds nothing up, and what waits for it is never larger than the answer."""

    def __init__(self, kernel: Kernel, scope: str | None, conversation: Conversation, stream: Stream) -> None:
        self._kernel = kernel
        self._scope = scope
        self._conversation = conversation
        self._stream = stream
        self._asked: Asked = []
        self._agent = conversation.agent
        self._message = AgentMessage(stream.turn, "queued", conversation.agent)
        self._given: AgentMessage | None = None
        self._changed = Signal()
        self._patience = _IN_A_CALL
        self._last = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AgentMessage:
        while self._message is self._given:
            if self._last:
                raise StopAsyncIteration
            if not await self._changed.next.wait(self._patience):
                self._patience = min(2 * self._patience, _LONGEST)
                await self._stop_if_a_person_is_needed()
        self._given = self._message
        return self._message

    async def load(self) -> AgentMessage:
        if not (turn := await find_turn(self._kernel, self._conversation.session, self._stream.turn)):
            raise NotFound(f'there is no answer "{self._stream.turn:.80}" in this conversation')
        self._agent = agent_of(turn.handler) or self._agent
        message = await self._stored(turn)
        self._show(message, last=message.ended or (message.status == "waiting" and bool(message.questions)))
        return message

    async def listen(self) -> None:
        draft, catching_up = Draft(self._agent), True
        async for update in self._stream:
            if isinstance(update, Started):
                draft, catching_up = Draft(self._agent), True
                if update.attempt > 1:
                    await self._read_questions()
                self._show(replace(self._message, status="running"))
            elif isinstance(update, Output):
                draft.show(update.kind, update.data)
                self._patience = _IN_A_REPLY if update.kind in (outputs.TEXT, outputs.THINKING) else _IN_A_CALL
                message = with_questions(AgentMessage(update.turn, "running", draft.agent, draft.steps), self._asked)
                catching_up = catching_up and _is_behind(message, self._message)
                if not catching_up:
                    self._show(message)
            else:
                await self._end()

    def _show(self, message: AgentMessage, *, last: bool = False) -> None:
        if not self._last:
            self._message, self._last = message, last
            self._changed.fire()

    async def _end(self) -> None:
        """The ledger has the last word: output may have been lost, or a hook may have changed the reply."""
        turn = await find_turn(self._kernel, self._conversation.session, self._stream.turn, ended=True)
        gone = AgentMessage(self._stream.turn, "failed", self._agent, error="the conversation was deleted")
        self._show(await self._stored(turn) if turn else gone, last=True)

    async def _stop_if_a_person_is_needed(self) -> None:
        if not await self._stream.waiting_for():
            return
        await self._read_questions()
        if all(verdict for _, verdict in self._asked):
            return
        for turn in (await unfinished_turns(self._kernel, self._conversation.session))[:1]:
            if turn.state == "waiting" and (ahead := await self._stored(turn)).questions:
                self._show(ahead if ahead.id == self._stream.turn else self._message, last=True)

    async def _stored(self, turn: TurnRecord | UnfinishedTurn) -> AgentMessage:
        exchange = exchange_of(self._conversation, turn)
        message = answer_of(turn, agent_of(turn.handler) or self._agent, exchange.prompt if exchange else [])
        if message.status == "waiting" or any(step.tools for step in message.steps):
            await self._read_questions()
        return with_questions(message, self._asked)

    async def _read_questions(self) -> None:
        self._asked = await Desk(self._kernel).asked(self._conversation.session, self._scope)


def _is_behind(message: AgentMessage, shown: AgentMessage) -> bool:
    """While an attempt only says again what has been shown, nothing is taken back."""
    return growth(message.steps, shown.steps) is not None and not growth(shown.steps, message.steps)
