"""The conversation in the framework's own form, in the session's log. Each turn stores only what it changed."""

from dataclasses import dataclass, field
from typing import Any, Generic

import msgspec

from quiesce import Tool, Turn, TurnRecord, convert
from quiesce.contracts.messages import Message
from quiesce.contracts.names import STEP_KIND
from quiesce.lowlevel import dump_json
from quiesce.shared.conversation import Edits, extend, retellings
from quiesce.shared.prompts import Revision, is_revision
from quiesce.shared.recent import Reading, Readings

from ._dialect import Dialect, M, from_ours


class Change(msgspec.Struct, omit_defaults=True):
    """A turn's entry in the log. The messages that it adds follow, in an entry each, since a file makes one large."""

    keep: int | None = None  # how many earlier messages stand, if the framework has rewritten the rest
    state: dict[str, Any] = {}
    dropped: int | None = None  # how many those were. Unlike `keep`, it stays true when retention removes old turns.

    def standing(self, earlier: int) -> int:
        if self.keep and self.dropped is not None:
            return max(earlier - self.dropped, 0)
        return earlier if self.keep is None else self.keep


class _Dumped(msgspec.Struct):
    change: Change
    added: list[Any]


@dataclass
class Stored(Reading):
    """As JSON, since a framework may change the messages and the state that it is given."""

    messages: list[msgspec.Raw] = field(default_factory=list)
    state: dict[str, msgspec.Raw] = field(default_factory=dict)
    failed: set[str] = field(default_factory=set)  # the turns that a retry would tell again


class History(Generic[M]):
    def __init__(self, dialect: Dialect[M], turn: Turn) -> None:
        self._dialect = dialect
        self._turn = turn
        self._added = f"{dialect.name} message"
        self.messages: list[M] = []
        self.state: dict[str, Any] = {}

    async def load(self, revision: Revision | None, cached: Readings[Stored]) -> None:
        turn = self._turn
        stored = cached.take(turn.session)
        if turn.number == 1:
            return
        if revision or stored is None or not await self._extend(stored):
            stored = await self._read_all(revision)
        if not revision and turn.id not in stored.failed:  # or it holds for this turn alone
            cached.keep(turn.session, stored)
        self.messages = self._dialect.load(msgspec.json.decode(dump_json(stored.messages)))
        self.state = msgspec.json.decode(dump_json(stored.state))

    async def _extend(self, stored: Stored) -> bool:
        """Add the new turns. False if one of them drops or retells an earlier one."""
        records = await stored.turns_since(self._turn)
        if records is None:
            return False
        for record in records:
            if record.id in stored.failed or is_revision(record.event.data):
                return False
            self._add(stored, record)
            _note(stored, record)
        return self._turn.id not in stored.failed

    async def _read_all(self, revision: Revision | None) -> Stored:
        records = await self._turn.history()
        stored = Stored()
        for record in self._standing(records, revision):
            self._add(stored, record)
        for record in records:
            _note(stored, record)
        return stored

    def _add(self, stored: Stored, record: TurnRecord) -> None:
        change = self._change_in(record)
        if change is None:  # it failed, was imported or is another agent's
            said: list[Message] = []
            extend(said, record.log, compactions=False, retracted=False)
            added = self._dialect.dump(from_ours(self._dialect, said))
        else:
            standing = change.standing(len(stored.messages))
            stored.size -= sum(map(len, stored.messages[standing:]))
            del stored.messages[standing:]
            added = [entry.data for entry in record.log if entry.kind == self._added]
            for key, value in change.state.items():
                stored.size -= len(stored.state.get(key, b""))
                stored.state[key] = msgspec.Raw(dump_json(value))
                stored.size += len(stored.state[key])
        for message in added:
            stored.messages.append(msgspec.Raw(dump_json(message)))
            stored.size += len(stored.messages[-1])

    async def save(self, messages: list[M], state: dict[str, Any]) -> None:
        keep, added = self._difference(messages)
        dropped = None if keep is None else len(self.messages) - keep
        changed = {key: value for key, value in state.items() if key not in self.state or self.state[key] != value}

        async def dump(turn: Turn, args: Any) -> _Dumped:
            return _Dumped(Change(keep, changed, dropped), self._dialect.dump(added))

        # As a call, so that hooks keep secrets out of it, and a replay gets the same times and ids.
        tool = Tool("conversation:save", dump, effect="none", kind=STEP_KIND)
        said = {"messages": [*map(self._dialect.to_ours, added)]}
        dumped: _Dumped = await self._turn.invoke(tool, said, key="save", type=_Dumped)
        self._turn.log(self._dialect.name, dumped.change)
        for message in dumped.added:
            self._turn.log(self._added, message)

    def _difference(self, messages: list[M]) -> tuple[int | None, list[M]]:
        """A framework may join or number the old messages. That is no rewrite, since they still say the same."""
        old = self.messages
        same = 0
        while same < min(len(old), len(messages)) and (old[same] is messages[same] or old[same] == messages[same]):
            same += 1
        wanted = self._blocks(old[same:])
        found = list[Any]()
        end = same
        while len(found) < len(wanted) and end < len(messages):
            found += self._blocks([messages[end]])
            end += 1
        is_retelling = same == len(old) or (bool(wanted) and found == wanted)
        return (None, messages[end:]) if is_retelling else (same, messages[same:])

    def _blocks(self, messages: list[M]) -> list[Any]:
        return [block for ours in map(self._dialect.to_ours, messages) if ours for block in ours.content]

    def _change_in(self, record: TurnRecord) -> Change | None:
        found = (entry.data for entry in record.log if entry.kind == self._dialect.name)
        return next((convert(data, Change) for data in found), None)

    def _standing(self, records: list[TurnRecord], revision: Revision | None) -> list[TurnRecord]:
        """Without the turns that an edit has dropped, or that are told again, unless a rewrite counts on that one."""
        first_told = {record.id: record.position for record in reversed(records)}
        edits = Edits()
        edits.stands("", revision.replaces if revision and revision.replaces in first_told else None)
        kept: list[TurnRecord] = []
        for record in reversed(records):
            replaces = record.event.data["replaces"] if is_revision(record.event.data) and record.log else None
            is_earlier = replaces in first_told and first_told[replaces] < record.position
            if edits.stands(record.id, replaces if is_earlier else None):
                kept.append(record)
        kept.reverse()
        retold = retellings(records, self._turn.id)
        if not retold:
            return kept
        rewrites = [each.position for each in kept if (change := self._change_in(each)) and change.keep is not None]
        dropped = {first for first, again in retold.items() if not any(first <= at < again for at in rewrites)}
        return [record for record in kept if record.position not in dropped]


def _note(stored: Stored, record: TurnRecord) -> None:
    stored.note_read(record)
    if record.status == "failed":
        stored.failed.add(record.id)
