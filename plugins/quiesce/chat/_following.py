"""One answer as it grows, through whatever its turn goes through."""

from collections import deque
from typing import Self

from msgspec.structs import replace

from quiesce import Kernel, Output, Started, Stream, TurnRecord, Update
from quiesce.admin import UnfinishedTurn, unfinished_turns
from quiesce.contracts import outputs
from quiesce.contracts.client_tools import ClientCall
from quiesce.contracts.names import agent_of
from quiesce.shared.client_calls import ClientCalls

from ._desk import Desk
from ._exchanges import answer_of, exchange_of, find_turn
from ._index import Conversation, NotFound
from ._messages import AgentMessage, Asked, Draft, growth, with_client_calls, with_questions

# How long the turn may be quiet before the ledger is asked whether it waits for a person. It doubles.
_IN_A_CALL = 0.025
_IN_A_REPLY = 1.0
_LONGEST = 2.0


class Following:
    """Each value is the answer with all that has come since the last, so a reader that is slow gets fewer of them."""

    def __init__(self, kernel: Kernel, scope: str | None, conversation: Conversation, stream: Stream) -> None:
        self._kernel = kernel
        self._scope = scope
        self._conversation = conversation
        self._stream = stream
        self._updates = deque[Update]()
        self._asked: Asked = []
        self._client_calls: list[ClientCall] = []
        self._agent = conversation.agent
        self._draft = Draft(self._agent)
        self._catching_up = True
        self._message = AgentMessage(stream.turn, "queued", self._agent)
        self._given: AgentMessage | None = None
        self._patience = _IN_A_CALL
        self._last = False

    async def load(self) -> Self:
        turn = await find_turn(self._kernel, self._conversation.session, self._stream.turn)
        if not turn:
            raise NotFound(f'there is no answer "{self._stream.turn:.80}" in this conversation')
        self._agent = agent_of(turn.handler) or self._agent
        message = self._message = await self._stored(turn)
        self._last = message.ended or message.needs_input
        self._patience = _IN_A_CALL if message.steps or message.status == "queued" else _IN_A_REPLY
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AgentMessage:
        updates = self._updates
        while updates or self._message is self._given:
            if self._last:
                raise StopAsyncIteration
            if not updates:
                updates += await self._stream.take(self._patience)
            if not updates:
                self._patience = min(2 * self._patience, _LONGEST)
                await self._stop_if_a_person_is_needed()
            while updates:
                update = updates[0]
                if isinstance(update, Output):
                    self._hear(update)
                else:
                    await self._start_or_end(update)
                updates.popleft()  # only now, since a reader may give up waiting and ask again
        self._given = self._message
        return self._message

    def _hear(self, output: Output) -> None:
        draft = self._draft
        draft.show(output.kind, output.data)
        self._patience = _IN_A_REPLY if output.kind in (outputs.TEXT, outputs.THINKING) else _IN_A_CALL
        message = AgentMessage(output.turn, "running", draft.agent, draft.steps)
        message = with_questions(message, self._asked) if self._asked else message
        message = with_client_calls(message, self._client_calls)
        self._catching_up = self._catching_up and _is_behind(message, self._message)
        if not self._catching_up:
            self._message = message

    async def _start_or_end(self, update: Update) -> None:
        if isinstance(update, Started):
            self._draft = Draft(self._agent)
            self._catching_up = True
            self._message = replace(self._message, status="running")
            if update.attempt > 1:
                await self._read_questions()
            return
        # The ledger has the last word: output may have been lost, or a hook may have changed the reply.
        turn = await find_turn(self._kernel, self._conversation.session, update.turn, ended=True)
        gone = AgentMessage(update.turn, "failed", self._agent, error="the conversation was deleted")
        self._message = await self._stored(turn) if turn else gone
        self._last = True

    async def _stop_if_a_person_is_needed(self) -> None:
        if not await self._stream.waiting_for():
            return
        await self._read_questions()
        if all(verdict for _, verdict in self._asked) and not self._client_calls:
            return
        for turn in (await unfinished_turns(self._kernel, self._conversation.session))[:1]:
            if turn.state == "waiting" and (ahead := await self._stored(turn)).needs_input:
                self._message = ahead if ahead.id == self._stream.turn else self._message
                self._last = True

    async def _stored(self, turn: TurnRecord | UnfinishedTurn) -> AgentMessage:
        exchange = exchange_of(self._conversation, turn)
        message = answer_of(turn, agent_of(turn.handler) or self._agent, exchange.prompt if exchange else [])
        if message.status == "waiting" or any(step.tools for step in message.steps):
            await self._read_questions(has_ended=message.ended)
        return with_client_calls(with_questions(message, self._asked), self._client_calls)

    async def _read_questions(self, *, has_ended: bool = False) -> None:
        session = self._conversation.session
        self._asked = await Desk(self._kernel).asked(session, self._scope)
        if not has_ended:
            self._client_calls = await ClientCalls(self._kernel, self._scope, session).list_open()


def _is_behind(message: AgentMessage, shown: AgentMessage) -> bool:
    """While an attempt only says again what has been shown, nothing is taken back."""
    return growth(message.steps, shown.steps) is not None and not growth(shown.steps, message.steps)
