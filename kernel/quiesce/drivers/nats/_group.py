"""Writes, and how several become one atomic batch that does what they would do one after another."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from .. import Stored
from ._stream import EXPECT, EXPECT_ON, Outgoing

Value = list[Outgoing]  # the parts of one value, which must be stored in a row
Guards = dict[str, int]  # the last sequence that each subject must have
Update = Callable[[bytes | None], tuple[bytes | None, list[Value]]]  # the new value; it and its wakes, as messages

_MESSAGES = 900
_BYTES = 4 << 20


@dataclass(eq=False, slots=True)
class Write:
    """It lands whole or not at all. `done` gets the last sequence that it stored on each subject."""

    values: list[Value]
    guards: Guards
    puts: Mapping[str, bytes | None] = field(default_factory=dict)  # what those values that are keys hold
    updates: Mapping[str, Update] = field(default_factory=dict)
    bases: dict[str, Stored] = field(default_factory=dict)  # what each updated key was last known to hold
    gated: bool = True  # False for one message with at most one guard, which a plain publish can store
    rivalry: str | None = None  # a name shared by writes that tend to lose together
    on_landing: Callable[[dict[str, int]], None] | None = None  # gets the same, even if `done` is cancelled
    losses: int = 0
    done: asyncio.Future[dict[str, int]] = field(default_factory=asyncio.Future)


class Group:
    def __init__(self) -> None:
        self.writes: list[Write] = []
        self.guards: Guards = {}
        self.keys: dict[str, tuple[bytes | None, Value]] = {}  # only the last value of a key is stored
        self._others: list[tuple[Write, Value]] = []
        self.written: set[str] = set()
        self._messages = self._bytes = 0

    def admit(self, write: Write) -> bool:
        """False if it must wait for another batch. Raises whatever one of its updates does, and is then unchanged."""
        values = write.values
        guards = write.guards
        puts = write.puts
        if not self.written.isdisjoint(guards):
            return False
        for subject, update in write.updates.items():
            if subject in self.keys:
                old = self.keys[subject][0]
            else:
                old = write.bases[subject].value
                guards = {**guards, subject: write.bases[subject].version}
            new, more = update(old)
            values = [*values, *more]
            puts = {**puts, subject: new}
        messages = len(guards) + sum(map(len, values))
        size = sum(len(part.data) for value in values for part in value)
        if self.writes and (self._messages + messages > _MESSAGES or self._bytes + size > _BYTES):
            return False
        if any(self.guards.get(subject, at) != at for subject, at in guards.items()):
            return False
        self._messages = self._messages + messages
        self._bytes = self._bytes + size
        self.writes.append(write)
        self.guards.update(guards)
        for value in values:
            subject = value[0].subject
            self.written.add(subject)
            if subject in puts:
                self.keys[subject] = puts[subject], value
            else:
                self._others.append((write, value))
        return True

    def messages(self) -> list[Outgoing]:
        values = [*(value for _, value in self.keys.values()), *(value for _, value in self._others)]
        return [part for value in values for part in value]

    def ends(self, last: int) -> tuple[dict[str, int], dict[Write, dict[str, int]]]:
        """From the batch's last sequence: the version of each key, and what each write's `done` gets."""
        own: dict[Write, dict[str, int]] = {write: {} for write in self.writes}
        versions = {}
        for write, value in reversed(self._others):
            own[write].setdefault(value[0].subject, last)
            last -= len(value)
        for subject, (_, value) in reversed(self.keys.items()):
            versions[subject] = last
            last -= len(value)
        for write in self.writes:  # one whose value a later write replaced is told no version
            own[write].update((key, versions[key]) for key, data in write.puts.items() if data == self.keys[key][0])
        return versions, own


def guarded(messages: Iterable[Outgoing], guards: Guards, carrier: str) -> list[Outgoing]:
    """A message can check one subject, but none that the batch has already written."""
    checked = []
    left = dict(guards)
    for message in messages:
        if message.subject in left:
            message = Outgoing(
                message.subject, message.data, {**message.headers, EXPECT: str(left.pop(message.subject))}
            )
        checked.append(message)
    return carrying(checked, [{EXPECT: str(at), EXPECT_ON: subject} for subject, at in left.items()], carrier)


def carrying(messages: list[Outgoing], guards: list[dict[str, str]], carrier: str) -> list[Outgoing]:
    """Put guards on the messages that have none, and the rest on empty ones, which go first."""
    loaded = [
        Outgoing(message.subject, message.data, message.headers | guards.pop())
        if guards and EXPECT not in message.headers
        else message
        for message in messages
    ]
    return [*(Outgoing(carrier, b"", guard) for guard in guards), *loaded]
