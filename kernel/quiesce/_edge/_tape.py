"""What an attempt has shown, numbered and kept in memory, for a follower that comes late or loses a notice."""

import threading

from .._storage._runtime import Runtime
from .._values import _json
from .._values._updates import RECAPPED, Started

_LONGEST = 16 << 20  # bytes. What comes after is shown, but not numbered or kept.


class Tape:
    def __init__(self, runtime: Runtime, session: str) -> None:
        self.count = 0
        self._runtime = runtime
        self._session = session
        self._mark = b""
        self._kept = bytearray()
        self._thread = threading.get_ident()

    def start(self, turn: str, version: int, lease: int, attempt: int) -> None:
        """The session's version orders attempts across workers. With the rest, it tells any two apart."""
        self._mark = b',"at":[%d,%d,%d,' % (version, lease, attempt)
        self.show(_json.dumps(Started(turn, attempt)))

    def show(self, update: bytes) -> None:
        if threading.get_ident() != self._thread:  # a plain `def` tool
            self._runtime.loop.call_soon_threadsafe(self.show, update)
            return
        if len(self._kept) < _LONGEST:
            update = b"%b%b%d]}" % (update[:-1], self._mark, self.count)
            self._kept += update + b","
        self.count += 1
        self._runtime.show(self._session, update)

    def recap(self) -> None:
        self._runtime.show(self._session, b"%b[%b]}" % (RECAPPED, bytes(self._kept[:-1])))
