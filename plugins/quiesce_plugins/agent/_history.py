"""A session's conversation, read from its log. Recent ones are cached, so a turn reads only what is new."""

from collections import OrderedDict
from dataclasses import dataclass, field

from quiesce import Turn, TurnRecord, convert
from quiesce.contracts.messages import MESSAGE, Message

_CACHED_SESSIONS = 256


@dataclass
class _History:
    last: tuple[int, str] = (0, "")  # the position and id of the last turn read
    messages: list[Message] = field(default_factory=list)
    failed: dict[str, list[Message]] = field(default_factory=dict)

    def without(self, turn: str) -> list[Message]:
        """A dead letter that is retried says the same things again, so its first telling is left out."""
        if not (told := {id(message) for message in self.failed.get(turn, ())}):
            return list(self.messages)
        return [message for message in self.messages if id(message) not in told]

    def add(self, record: TurnRecord) -> None:
        if record.id in self.failed:
            self.messages = self.without(record.id)
            del self.failed[record.id]
        said = convert([entry.data for entry in record.log if entry.kind == MESSAGE], list[Message])
        self.messages += said
        if record.status == "failed":
            self.failed[record.id] = said
        self.last = record.position, record.id


class Histories:
    def __init__(self) -> None:
        self._cached: OrderedDict[str, _History] = OrderedDict()

    async def load(self, turn: Turn) -> list[Message]:
        if turn.number == 1:
            return []
        history = self._cached.pop(turn.session, None) or _History()
        # Reading the last known turn again shows whether the session is still the one that was cached.
        records = await turn.history(max(history.last[0] - 1, 0))
        if records and (records[0].position, records[0].id) == history.last:
            records = records[1:]
        elif history.last[0]:
            history, records = _History(), await turn.history()
        for record in records:
            history.add(record)
        self._cached[turn.session] = history
        if len(self._cached) > _CACHED_SESSIONS:
            self._cached.popitem(last=False)
        return history.without(turn.id)
