"""A conversation as the calls in it, whether the model asked for them or they were read ahead."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from quiesce import InvalidInput
from quiesce.contracts.messages import Message, Text, ToolResult
from quiesce.contracts.prefetch import Read
from quiesce.shared.calling import meant
from quiesce.shared.read_ahead import split_reads
from quiesce.shared.records import decode

IsRead = Callable[[str], bool]
_LATEST = 120  # messages, so that a step's cost does not grow with the conversation
_LONGEST_PARSED = 100_000  # characters


def identity_of(name: str, arguments: dict[str, Any]) -> bytes:
    return msgspec.json.encode((name, arguments), order="sorted")


@dataclass(eq=False)
class Call:
    name: str
    arguments: dict[str, Any]
    text: str
    is_read: bool
    is_ahead: bool = False
    has_failed: bool = False

    @cached_property
    def identity(self) -> bytes:
        return identity_of(self.name, self.arguments)

    @property
    def number(self) -> int | None:
        """A result of 7 and one of "7" reach a model as the same text."""
        return int(self.text) if self.text.isdecimal() and len(self.text) < 19 else None

    @cached_property
    def result(self) -> Any:
        if not self.text.lstrip().startswith(("{", "[")) or len(self.text) > _LONGEST_PARSED:
            return self.text
        try:
            return decode(self.text)
        except InvalidInput:
            return self.text


@dataclass
class Round:
    """The calls of one reply, and those that were read ahead after them."""

    at: int  # the reply's index among the messages
    asked: list[Call]
    ahead: list[Call]


def ahead_call(read: Read) -> Call:
    return Call(read.name, read.arguments, read.text, is_read=True, is_ahead=True)


def rounds_in(messages: Sequence[Message], is_read: IsRead) -> Iterator[Round]:
    for at in range(max(len(messages) - _LATEST, 0), len(messages) - 1):
        results = [block for block in messages[at + 1].content if isinstance(block, ToolResult)]
        if not results:
            continue
        round = Round(at, [], [])
        for call in messages[at].calls:
            result = next((each for each in results if each.call_id == call.id), None)
            if result is None:
                continue
            results.remove(result)
            parts, reads = split_reads(result)
            text = "".join(part.text for part in parts if isinstance(part, Text))
            name, arguments = meant(call.name, call.arguments)
            round.asked.append(Call(name, arguments, text, is_read(name), has_failed=result.is_error))
            round.ahead += map(ahead_call, reads)
        yield round


class Known:
    """What the model has been given, up to some point of a conversation."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.fresh: dict[bytes, Call] = {}  # the reads that no effect has followed, by their identity

    def is_repeat(self, together: Sequence[Call]) -> bool:
        """A model that asks again for what it has asked for takes all that it was given to be out of date."""
        earlier = (self.fresh.get(call.identity) for call in together)
        return any(call and not (call.is_ahead or call.has_failed) for call in earlier)

    def add(self, together: Sequence[Call]) -> None:
        """A read that ran beside an effect may have come before it."""
        self.calls += together
        if self.is_repeat(together):
            self.fresh.clear()
        if all(call.is_read for call in together):
            self.fresh.update((call.identity, call) for call in together)
        else:
            self.fresh.clear()
