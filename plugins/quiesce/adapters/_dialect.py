"""A framework's messages beside ours. Hooks, people and other agents see ours, and its model gets its own."""

from itertools import groupby
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from quiesce.contracts.messages import Message

M = TypeVar("M")


class Dialect(Protocol[M]):
    name: str  # begins the kinds of its log entries, so it never changes

    def to_ours(self, message: M) -> Message | None:
        """None for one that is neither the user's side nor the model's, such as a system message."""

    def from_ours(self, message: Message, called: dict[str, str]) -> list[M]:
        """`called` has the name of each earlier call, by its id."""

    def system_part(self, message: M) -> M | None:
        """What `to_ours` leaves out, and the model must still get if a hook rewrites the rest."""

    def dump(self, messages: list[M]) -> list[Any]:
        """As JSON."""

    def load(self, data: list[Any]) -> list[M]: ...


def from_ours(dialect: Dialect[M], messages: list[Message]) -> list[M]:
    theirs: list[M] = []
    called: dict[str, str] = {}
    for message in messages:
        theirs += dialect.from_ours(message, called)
        called |= {call.id: call.name for call in message.calls}
    return theirs


class Translator(Generic[M]):
    """For the requests of one turn. Each repeats the last, so only what is new in it is translated."""

    def __init__(self, dialect: Dialect[M]) -> None:
        self._dialect = dialect
        self._pairs: list[tuple[M, Message | None]] = []  # of the last request
        self._groups: list[tuple[Message | None, list[M]]] = []  # the same, joined

    def to_ours(self, messages: list[M]) -> list[Message]:
        last = self._pairs
        pairs = []
        unchanged = 0  # from the start
        for at, message in enumerate(messages):
            if at < len(last) and (last[at][0] is message or _is_copy(last[at][0], message)):
                pairs.append(last[at])
                unchanged += unchanged == at
            else:
                pairs.append((message, self._dialect.to_ours(message)))
        joined = len(last)
        while self._groups and joined >= unchanged:  # the last that is unchanged may join those after it
            _, group = self._groups.pop()
            joined -= len(group)
        self._groups += _joined(pairs[joined:])
        self._pairs = pairs
        return [ours for ours, _ in self._groups if ours]

    def rewritten(self, theirs: list[M], changed: list[Message]) -> list[M]:
        """Their messages as a hook left ours. One that it did not touch keeps its signatures and the like."""
        dialect = self._dialect
        kept = {msgspec.json.encode(message) for message in changed}
        untouched: dict[bytes, list[list[M]]] = {}
        result: list[M] = []
        for ours, group in _joined([(message, dialect.to_ours(message)) for message in theirs]):
            if ours and (key := msgspec.json.encode(ours)) in kept:
                untouched.setdefault(key, []).append(group)
            else:
                result += [part for message in group if (part := dialect.system_part(message)) is not None]
        called: dict[str, str] = {}
        for message in changed:
            groups = untouched.get(msgspec.json.encode(message))
            result += groups.pop(0) if groups else dialect.from_ours(message, called)
            called |= {call.id: call.name for call in message.calls}
        return result


def _is_copy(one: object, other: object) -> bool:
    """Only of plain JSON, which is quick to compare."""
    return type(one) is dict and one == other


def _joined(pairs: list[tuple[M, Message | None]]) -> list[tuple[Message | None, list[M]]]:
    """Some frameworks have a message for each call and each result. We have one for each side's go."""
    joined: list[tuple[Message | None, list[M]]] = []
    for role, run in groupby(pairs, lambda pair: pair[1] and pair[1].role):
        group = list(run)
        ours = group[0][1]
        if role and len(group) > 1:
            ours = Message(role, [block for _, message in group if message for block in message.content])
        joined.append((ours, [theirs for theirs, _ in group]))
    return joined
