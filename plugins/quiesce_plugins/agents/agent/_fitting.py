"""Asking the model with a conversation that fits its context, and that its provider accepts."""

import logging
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from quiesce import CallError, Event, Turn
from quiesce.contracts import outputs
from quiesce.contracts.compaction import COMPACTION, Cause, Compaction, Compactor
from quiesce.contracts.context import HANDLES_REFUSALS, MODEL
from quiesce.contracts.messages import Message, Text, Thinking
from quiesce.contracts.model import OVERFLOW, SAFETY, Reply, Request
from quiesce.contracts.names import model_call
from quiesce.shared.refusals import Conversation, LeftOut, after_a_stop, log_left_out, reply_despite_refusals, start_of

from ._history import Histories

_OVERFLOWS = 4  # each halves the conversation
_SMALLEST_WINDOW = 8192  # bytes. No model finds a shorter request too long.


class Asker:
    """Asks for each step of one turn. `messages` is the turn's own list, which a compaction or a refusal changes."""

    def __init__(self, turn: Turn, compactor: Compactor | None, messages: list[Message], prompt: Message) -> None:
        self._turn = turn
        self._compactor = compactor
        self._messages = messages
        self._prompt = prompt.content
        self._summary_failure: CallError | None = None
        self.notices: list[str] = []  # of what has been left out

    async def ask(self, turn: Turn, request: Request, step: int) -> Reply:
        """`turn` is in the speaker's context. What the request has after the turn's messages is for this step alone."""
        added = request.messages[len(self._messages) :]
        # Keyed by step, so that a reply which led to an effect stands even if the prompt has changed since.
        key = f"step {step}"
        overflows = 0
        compaction = await self._compact(turn, request, "budget", key)
        can_compact = self._compactor is not None
        while True:
            if compaction:
                self._keep(compaction)
                request = replace(request, messages=[*self._messages, *added])
            try:
                shown = turn.shown
                first: Reply | CallError
                try:
                    first = await _reply(_asking(turn), request, key)
                    if first.stop != "refusal":
                        return first
                except CallError as error:
                    first = error
                return await self._despite_refusals(turn, request, key, can_compact, first, shown)
            except CallError as error:
                if error.code == SAFETY:
                    self.note_stop()
                overflows += 1
                key = f"step {step}.{overflows}"
                if error.code != OVERFLOW or overflows > _OVERFLOWS:
                    raise
                if not can_compact:
                    raise self._summary_failure or error from None
                compaction = await self._compact(turn, request, "overflow", key)
                if not (compaction or self._summary_failure):
                    raise
                can_compact = compaction is not None

    def note_stop(self) -> None:
        """The provider has stopped this turn, so nothing of it may be sent again."""
        self._keep(after_a_stop(len(self._messages) - start_of(self._messages, self._prompt).message))

    async def _compact(self, turn: Turn, request: Request, cause: Cause, key: str) -> Compaction | None:
        if self._compactor is None:
            return None
        if len(request.messages) > len(self._messages):
            request = replace(request, messages=[*self._messages])
        try:
            return await self._compactor.compact(turn, request, cause, key)
        except CallError as error:
            if error.code != CallError.code:
                raise
            # The summariser may have refused something in the conversation, which only the request itself can find.
            logging.getLogger("quiesce").warning("the conversation is not compacted: %s", error)
            self._summary_failure = error
            return None

    async def _despite_refusals(
        self, turn: Turn, request: Request, key: str, can_compact: bool, first: Reply | CallError, shown: int
    ) -> Reply:
        """`first` is how the request has fared, and `shown` is how much the turn had shown before it."""
        trials = 0

        async def send(messages: list[Message], is_probe: bool) -> Reply:
            nonlocal trials, shown
            trials += 1
            if trials == 1:
                if isinstance(first, CallError):
                    raise first
                return first
            trial = replace(request, messages=messages, isolated=is_probe)
            if turn.shown != shown and not is_probe:
                turn.output(outputs.RETRACT, "the model is asked again")
                shown = turn.shown
            return await _reply(_asking(turn), trial, f"{key} trial {trials}")

        async def shrink() -> Compaction | None:
            is_long = len(msgspec.json.encode(request)) >= _SMALLEST_WINDOW
            is_plain = len(request.messages) == len(self._messages)
            return await self._compact(turn, request, "overflow", f"{key} refused") if is_long and is_plain else None

        conversation = Conversation(
            request.messages,
            self._prompt,
            self._keep,
            needs_whole_prompt=request.output_schema is not None,
            shrink=shrink if can_compact else None,
        )
        return await reply_despite_refusals(send, conversation)

    def _keep(self, change: Compaction | LeftOut) -> None:
        self._messages[:] = change.apply(self._messages)
        if isinstance(change, Compaction):
            self._turn.log(COMPACTION, change)
        else:
            log_left_out(self._turn, change)
            self.notices.append(change.notice)


def _asking(turn: Turn) -> Turn:
    return turn.with_context(**{HANDLES_REFUSALS: True})


async def _reply(turn: Turn, request: Request, key: str) -> Reply:
    shown = turn.shown
    reply = await turn.call(model_call(turn.context[MODEL]), {"request": request}, key=key, type=Reply)
    if turn.shown == shown and not request.isolated:
        # the journal answered, and followers have dropped what an earlier attempt showed
        thinking = ""
        text = ""
        for block in reply.message.content:
            if isinstance(block, Thinking):
                thinking += block.text
            elif isinstance(block, Text):
                text += block.text
        if thinking:
            turn.output(outputs.THINKING, thinking)
        if text:
            turn.output(outputs.TEXT, text)
    return reply


async def compact_session(
    compactor: Compactor, histories: Histories, models: Mapping[str, str], turn: Turn, event: Event
) -> dict[str, int]:
    """The handler `compact`. It returns the number of messages before and after."""
    before = after = await histories.load(turn)
    turn = turn.with_context(**{MODEL: await _last_model(turn, models)})
    compaction = await compactor.compact(turn, Request(before), "asked", "asked")
    if compaction:
        turn.log(COMPACTION, compaction)
        after = compaction.apply(before)
    return {"before": len(before), "after": len(after)}


async def _last_model(turn: Turn, models: Mapping[str, str]) -> str:
    position = None
    while page := await turn.history(before=position, limit=16, reverse=True):
        for record in page:
            if record.handler in models:
                return models[record.handler]
        position = page[-1].position
    return "default"
