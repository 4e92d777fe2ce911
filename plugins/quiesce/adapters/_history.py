"""The conversation in the framework's own form, in the session's log. Each turn stores only what it changed."""

from typing import Any, Generic

import msgspec

from quiesce import Tool, Turn, TurnRecord, convert
from quiesce.contracts.messages import Message
from quiesce.contracts.names import STEP_KIND
from quiesce.shared.conversation import Edits, extend, retellings
from quiesce.shared.prompts import Revision, is_revision

from ._dialect import Dialect, M, from_ours


class Change(msgspec.Struct, omit_defaults=True):
    """A turn's entry in the log. The messages that it adds follow, in an entry each, since a file makes one large."""

    keep: int | None = None  # how many earlier messages stand, if the framework has rewritten the rest
    state: dict[str, Any] = {}


class _Dumped(msgspec.Struct):
    change: Change
    added: list[Any]


class History(Generic[M]):
    def __init__(self, dialect: Dialect[M], turn: Turn) -> None:
        self._dialect = dialect
        self._turn = turn
        self._added = f"{dialect.name} message"
        self.messages: list[M] = []
        self.state: dict[str, Any] = {}

    async def load(self, revision: Revision | None) -> None:
        records = await self._turn.history() if self._turn.number > 1 else []
        stored: list[Any] = []
        for record in self._standing(records, revision):
            change = self._change_in(record)
            if change is None:  # it failed, was imported or is another agent's
                said: list[Message] = []
                extend(said, record.log, compactions=False, retracted=False)
                stored += self._dialect.dump(from_ours(self._dialect, said))
                continue
            if change.keep is not None:
                del stored[change.keep :]
            stored += [entry.data for entry in record.log if entry.kind == self._added]
            self.state |= change.state
        self.messages = self._dialect.load(stored)

    async def save(self, messages: list[M], state: dict[str, Any]) -> None:
        keep, added = self._difference(messages)
        changed = {key: value for key, value in state.items() if key not in self.state or self.state[key] != value}

        async def dump(turn: Turn, args: Any) -> _Dumped:
            return _Dumped(Change(keep, changed), self._dialect.dump(added))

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
