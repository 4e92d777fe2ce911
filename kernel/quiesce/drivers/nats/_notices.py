"""The kernel's notices, given from what the stream stores. So none is lost with a process that died as it committed."""

from anyio.abc import TaskGroup

from ..._values._records import ACCEPTED, CHANGED, EVENTS, STATE, TRIGGERS, WOKEN
from ._bell import Bell
from ._bus import NatsBus
from ._names import Names
from ._stream import Stream


class Notices:
    def __init__(self, tasks: TaskGroup, stream: Stream, names: Names, bus: NatsBus) -> None:
        self._bus = bus
        self._names = names
        self._events = names.logs.subject(EVENTS)
        changed = [names.keys.subject(TRIGGERS), names.keys.subject(STATE.rstrip("/")) + ".*.changed"]
        self.bell = Bell(tasks, stream, [f"{names.queue}.*.wake", self._events, *changed], self._ring)

    def wrote(self, key: str) -> None:
        """This process knows of its own change before the server tells it."""
        if key.endswith("/changed"):
            self._bus.publish_here(CHANGED)

    def _ring(self, subject: str | None) -> None:
        if subject is None:
            topics = [WOKEN, ACCEPTED, CHANGED]
        elif subject.startswith(self._names.queue):
            topics = [WOKEN]
        else:
            topics = [ACCEPTED if subject == self._events else CHANGED]
        for topic in topics:
            self._bus.publish_here(topic)
