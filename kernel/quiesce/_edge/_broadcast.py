"""What an attempt shows to its followers, numbered and kept in memory for one who comes late or loses a notice."""

import threading

from .._storage._runtime import Runtime
from .._values import _json
from .._values._records import LIVE
from .._values._updates import RECAPPED, Started

_LONGEST = 16 << 20  # bytes. What comes after is shown, but not numbered or kept.


class Broadcast:
    def __init__(self, runtime: Runtime, session: str) -> None:
        self.count = 0
        self._runtime = runtime
        self._topic = LIVE + session
        self._attempt_mark = b""  # the start of each update's "at" field, which its own number completes
        self._kept = bytearray()  # the updates so far, each followed by a comma
        self._thread = threading.get_ident()

    def start(self, turn: str, version: int, lease: int, attempt: int) -> None:
        """The session's version orders attempts across workers. With the rest, it tells any two apart."""
        self._attempt_mark = b',"at":[%d,%d,%d,' % (version, lease, attempt)
        self.show(_json.dumps(Started(turn, attempt)))

    def show(self, update: bytes) -> None:
        """`update` is a JSON object. Its number is spliced in before the closing brace, to spare a second encoding."""
        if threading.get_ident() != self._thread:  # a plain `def` tool
            self._runtime.loop.call_soon_threadsafe(self.show, update)
            return
        if len(self._kept) < _LONGEST:
            update = b"%b%b%d]}" % (update[:-1], self._attempt_mark, self.count)
            self._kept += update + b","
        self.count += 1
        self._runtime.bus.publish(self._topic, update)

    def recap(self) -> None:
        """Show again all that is kept, as one notice."""
        self._runtime.bus.publish(self._topic, b"%b[%b]}" % (RECAPPED, bytes(self._kept[:-1])))
