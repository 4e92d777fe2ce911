"""Conversations that were recorded here or elsewhere, as messages and as the calls in them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from quiesce import InvalidInput, TurnRecord
from quiesce.contracts.messages import Message, Text, ToolResult
from quiesce.contracts.names import model_of
from quiesce.contracts.transcripts import Transcript
from quiesce.contracts.usage import PROMPT_TOKENS

from ..conversation import messages_in
from ..records import decode
from ._files import BYTES_A_TOKEN, read_transcripts
from ._forms import has_results

__all__ = [
    "BYTES_A_TOKEN",
    "Performed",
    "Transcript",
    "exchanges",
    "messages_of",
    "performed",
    "read_transcripts",
    "transcripts_of",
]


class Performed(NamedTuple):
    """A call and what came of it. `at` is the index of the message that asked for it."""

    at: int
    name: str
    arguments: dict[str, Any]
    text: str
    failed: bool
    is_answered: bool = True

    @property
    def value(self) -> Any:
        """The result as data, if it is JSON."""
        with suppress(InvalidInput):
            return decode(self.text)
        return self.text


def messages_of(turn: TurnRecord) -> list[Message]:
    return messages_in(turn.log)


def transcripts_of(turns: Sequence[TurnRecord], session: str | None = None) -> list[Transcript]:
    """The committed turns: as one conversation if they are one session's, and otherwise each alone."""
    committed = [turn for turn in turns if turn.status == "committed"]
    groups = [committed] if session and committed else [[turn] for turn in committed]
    return [_stored(session or group[0].id, group) for group in groups]


def _stored(name: str, turns: Sequence[TurnRecord]) -> Transcript:
    """A log holds neither the instructions nor the tools. The first request's bill shows how large they were."""
    messages = [each for turn in turns for each in messages_of(turn)]
    prompt = takewhile(lambda message: message.role == "user", messages)
    bills = (call.amounts for call in turns[0].usage if model_of(call.call))
    first_bill: Mapping[str, float] = next(bills, {})
    billed = sum(first_bill.get(kind, 0) for kind in PROMPT_TOKENS) * BYTES_A_TOKEN
    unrecorded = int(billed) - sum(Transcript(name, list(prompt)).sizes())
    return Transcript(name, messages, scope=turns[0].scope, unrecorded=max(unrecorded, 0))


def performed(messages: Sequence[Message]) -> list[Performed]:
    """A call that got no result counts as failed. Ids need be unique only within a message."""
    found = []
    for at, message in enumerate(messages):
        results = [
            block for each in messages[at + 1 : at + 2] for block in each.content if isinstance(block, ToolResult)
        ]
        for call in message.calls:
            result = ToolResult(call.id, "", is_error=True)
            answering = [each for each in results if each.call_id == call.id]
            if answering:
                results.remove(result := answering[0])
            text = "".join(part.text for part in result.parts if isinstance(part, Text))
            failed = result.is_error or bool(call.error)
            found.append(Performed(at, call.name, call.arguments, text, failed, bool(answering)))
    return found


def exchanges(messages: Sequence[Message]) -> list[list[Message]]:
    """The turns of a conversation: each is what the user said, and all that followed until they spoke again."""
    found: list[list[Message]] = []
    for message in messages:
        speaks = message.role == "user" and not has_results(message)
        if not found or (speaks and any(each.role == "assistant" for each in found[-1])):
            found.append([])
        found[-1].append(message)
    return found
