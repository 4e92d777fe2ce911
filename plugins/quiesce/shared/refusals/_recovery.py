"""Finding what a provider refuses, by trial. Its words and its status cannot be trusted to say.

A refused request costs nothing, so the likely causes are guessed first, smallest first, and the first request that is
accepted gives the reply. A *probe* is a request whose reply is thrown away. It is paid for, so probes come last.
Nothing is left out for good unless the request then succeeds.
"""

import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from quiesce import CallError
from quiesce.contracts.compaction import Compaction
from quiesce.contracts.messages import Block, Image, Message, Text, ToolResult
from quiesce.contracts.model import OVERFLOW, SAFETY, Reply

from ..read_ahead import was_read_ahead
from ._leaving_out import STOPPED, LeftOut, Place, is_note, leaving_out, named, places, start_of, without

Send = Callable[[list[Message], bool], Awaitable[Reply]]  # the flag says that it is a probe

_MAY_BE_THE_CONTENT = (CallError.code, "credentials", OVERFLOW)  # some providers refuse content with a 403, or a 413
_FROM_A_PROVIDER = re.compile(r"status|Error code: |in mid-stream")  # as `refusal` and the SDKs put it
_HARMLESS = Text("Reply with the one word: ok")
_TRIED_ALONE = 3  # of the latest attachments
_SEARCHES = 2  # for one old exchange. Then all from the first of them on are left out.


@dataclass
class Conversation:
    """`prompt` is what the running turn was asked. `keep` gets the change with which a request has succeeded.

    A document in the prompt is never left out, since the answer would be made up. With `needs_whole_prompt`, nor is a
    picture. `shrink` compacts the conversation, if its owner can. One that `is_kept` in no log loses only attachments,
    since nobody would be told.
    """

    messages: list[Message]
    prompt: list[Block]
    keep: Callable[[LeftOut | Compaction], None]
    needs_whole_prompt: bool = False
    names_the_cause: bool = True  # if that is in the prompt. Otherwise the error stays as the provider gave it.
    is_kept: bool = True
    shrink: Callable[[], Awaitable[Compaction | None]] | None = None


async def reply_despite_refusals(send: Send, conversation: Conversation) -> Reply:
    """The reply, or else the error of the first request."""
    try:
        reply = await send(conversation.messages, False)
    except CallError as error:
        failure = error
    else:
        if reply.stop != "refusal":
            return reply
        return await _Recovery(send, conversation, reply.message.text or "a safety stop").after_a_stop() or reply
    found = None
    if failure.code == SAFETY:
        found = await _Recovery(send, conversation, str(failure)).after_a_stop()
    elif failure.code in _MAY_BE_THE_CONTENT:
        found = await _Recovery(send, conversation, str(failure)).after(failure)
    if found is None:
        raise failure
    return found


class _Recovery:
    def __init__(self, send: Send, conversation: Conversation, reason: str) -> None:
        self._send = send
        self._conversation = conversation
        self._messages = messages = conversation.messages
        self._reason = reason
        self._is_stopped = False
        self._start = start = start_of(messages, conversation.prompt)
        self._blocks = {place: block for place, block in places(messages) if not is_note(block)}
        self._prompt = [place for place in self._blocks if place.message == start.message and place >= start]
        self._earlier = [place for place in self._blocks if place < start]
        self._later = [place for place in self._blocks if place.message > start.message]
        self._unanswered = self._since_the_last_reply(self._earlier)  # of earlier turns, which failed
        self._attachments = [place for place, block in self._blocks.items() if isinstance(block, Image)]
        self._needed = [place for place in self._attachments if self._is_needed(place)]

    async def after(self, error: CallError) -> Reply | None:
        if error.code == OVERFLOW:
            return await self._after_overflow(error)
        if not (self._conversation.is_kept or self._attachments):
            return None
        if error.retry or error.code == "credentials" or not _FROM_A_PROVIDER.search(str(error)):
            # It looks like an outage. It is none if a harmless request succeeds, and this one then fails again.
            has_suspects = self._attachments or self._unanswered
            if not (has_suspects and await self._accepts([Message("user", [_HARMLESS])])):
                return None
            reply = await self._ask(self._messages)
            if reply:
                return reply
        reply = await self._guess(with_text=self._conversation.is_kept)
        if reply:
            return reply
        prompt = [Message("user", [self._blocks[place] for place in self._prompt] or [_HARMLESS])]
        is_all = len(self._prompt) == len(self._blocks)
        if is_all or not (self._needed or self._conversation.is_kept) or not await self._accepts(prompt):
            await self._name_what_is_needed(prompt, error)
            return None
        if not self._conversation.is_kept:
            return None
        return await self._compacted() or await self._leave_out(self._latest_results()) or await self._search()

    async def after_a_stop(self) -> Reply | None:
        """A safety stop is final. Only where the turn before had no answer either may its cause be in the history."""
        before = (block for place, block in places(self._messages, reverse=True) if place < self._start)
        last = next(before, None)
        was_stopped = last == Text(STOPPED) or (isinstance(last, ToolResult) and last.parts == [Text(STOPPED)])
        if not (self._conversation.is_kept and self._earlier and (was_stopped or self._unanswered)):
            return None
        self._is_stopped = True
        return await self._search()

    async def _after_overflow(self, error: CallError) -> Reply | None:
        """Its owner compacts it, if it can. That is no cure for one file which is too large to send."""
        if self._conversation.shrink and "status 413" not in str(error):
            return None
        return await self._guess(with_text=self._conversation.is_kept)

    async def _guess(self, *, with_text: bool) -> Reply | None:
        tried: list[set[Place]] = []
        for guess in map(set, self._guesses(with_text)):
            if guess not in tried:
                tried.append(guess)
                reply = await self._leave_out(guess)
                if reply:
                    return reply
        return None

    def _guesses(self, with_text: bool) -> Iterator[list[Place]]:
        spare = [place for place in self._attachments if place not in self._needed]
        links = [place for place in spare if not getattr(self._blocks[place], "data", "")]  # which expire
        never_accepted = self._since_the_last_reply([*self._blocks])
        new = [place for place in spare if place in never_accepted]
        yield self._new_reads()
        for place in reversed(spare[-_TRIED_ALONE:]):
            yield [place]
        yield new
        yield links
        if with_text:
            yield self._unanswered
        yield [*new, *links]
        yield spare
        if with_text:
            yield [*self._unanswered, *spare]

    async def _name_what_is_needed(self, prompt: list[Message], error: CallError) -> None:
        needed = [self._blocks[place] for place in self._needed]
        rest = [block for block in prompt[0].content if block not in needed]
        if (
            needed
            and self._conversation.names_the_cause
            and await self._accepts([Message("user", rest or [_HARMLESS])])
        ):
            raise CallError(f"the model cannot read {' or '.join(map(named, needed))}: {error}", retry=False)

    async def _compacted(self) -> Reply | None:
        """For an overflow in words that we do not know."""
        try:
            compaction = self._conversation.shrink and await self._conversation.shrink()
        except CallError as error:
            if error.code not in _MAY_BE_THE_CONTENT:
                raise
            return None  # the summariser refuses the same text
        if not compaction:
            return None
        reply = await self._ask(compaction.apply(self._messages))
        if reply:
            self._conversation.keep(compaction)
        return reply

    async def _search(self) -> Reply | None:
        """For old text that was once accepted. Probes halve the exchanges in which it may be."""
        exchanges = self._exchanges()
        found: list[int] = []

        async def accepts_first(count: int) -> bool:
            hidden = [*exchanges[count:], *(exchanges[at] for at in found)]
            probe = without(self._messages, {place for exchange in hidden for place in exchange})
            asking = Message("user", [*probe[self._start.message].content[: self._start.block], _HARMLESS])
            later = [] if self._is_stopped else probe[self._start.message + 1 :]
            return await self._accepts([*probe[: self._start.message], asking, *later])

        accepted = 0
        while len(found) < _SEARCHES:
            refused = len(exchanges)
            if await accepts_first(refused) or not (found or await accepts_first(0)):
                return None
            while refused - accepted > 1:
                middle = (accepted + refused) // 2
                if await accepts_first(middle):
                    accepted = middle
                else:
                    refused = middle
            found.append(refused - 1)
            reply = await self._leave_out({place for at in found for place in exchanges[at]})
            if reply:
                return reply
        return await self._leave_out({place for exchange in exchanges[found[0] :] for place in exchange})

    def _exchanges(self) -> list[list[Place]]:
        """The earlier prompts, each with all that answered it. What this turn has added is one more."""
        exchanges: list[list[Place]] = []
        for _, run in groupby(self._earlier, lambda place: place.message):
            together = list(run)
            is_user = self._messages[together[0].message].role == "user"
            if not exchanges or (is_user and not isinstance(self._blocks[together[0]], ToolResult)):
                exchanges.append([])
            exchanges[-1] += together
        return exchanges if self._is_stopped or not self._later else [*exchanges, self._later]

    async def _leave_out(self, chosen: set[Place]) -> Reply | None:
        if not chosen:
            return None
        reply = await self._ask(without(self._messages, chosen))
        if reply:
            self._conversation.keep(leaving_out(self._messages, chosen, self._reason))
        return reply

    async def _accepts(self, probe: list[Message]) -> bool:
        reply = await self._ask(probe, is_probe=True)
        return reply is not None and reply.stop != "refusal"

    async def _ask(self, messages: list[Message], *, is_probe: bool = False) -> Reply | None:
        """None if it is refused too."""
        try:
            reply = await self._send(messages, is_probe)
        except CallError as error:
            if error.code in _MAY_BE_THE_CONTENT or (error.code == SAFETY and self._is_stopped):
                return None
            raise
        return None if reply.stop == "refusal" and self._is_stopped else reply

    def _is_needed(self, attachment: Place) -> bool:
        block = self._blocks[attachment]
        is_document = isinstance(block, Image) and block.is_document
        return (
            attachment in self._prompt
            and attachment.part < 0
            and (is_document or self._conversation.needs_whole_prompt)
        )

    def _new_reads(self) -> list[Place]:
        latest = self._since_the_last_reply(self._later)
        return [place for place in latest if place.part >= 0 and was_read_ahead(self._blocks[place])]

    def _latest_results(self) -> set[Place]:
        latest = self._since_the_last_reply(self._later)
        return {place for place in latest if isinstance(self._blocks[place], ToolResult)}

    def _since_the_last_reply(self, among: list[Place]) -> list[Place]:
        replies = [place for place in among if self._messages[place.message].role == "assistant"]
        return [place for place in among if not replies or place > replies[-1]]
