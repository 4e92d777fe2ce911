"""What a guest prints, as lines of the worker's log. A flood is slowed down, and most of it is left out."""

import asyncio
import logging
import re
from contextlib import suppress
from contextvars import Context

import msgspec

MARK = "\x1e"  # on each side of the labels with which a guest begins a line
_LABELS = re.compile(rb"\x1e(\{[^\x1e]*\})\x1e")
_LONGEST_LABELS = 8000
_LINES_A_SECOND = 100
_LONGEST_LINE = 2000
_BYTES_A_SECOND = 8 << 20
_logger = logging.getLogger("quiesce")


class _Labels(msgspec.Struct):
    level: int | None = None
    session: str | None = None
    turn: str | None = None
    handler: str | None = None


def _labels_of(line: bytes) -> _Labels:
    found = _LABELS.search(line)
    with suppress(ValueError):
        return msgspec.json.decode(found[1] if found else b"{}", type=_Labels)
    return _Labels()


class Printed:
    def __init__(self, plugin: str, level: int) -> None:
        self._plugin = plugin
        self._level = level
        self._loop = asyncio.get_running_loop()
        self._unfinished = b""
        self._second = 0
        self._logged = 0  # in that second

    def take(self, data: bytes, pipe: asyncio.ReadTransport) -> None:
        pipe.pause_reading()
        self._loop.call_later(len(data) / _BYTES_A_SECOND, pipe.resume_reading)
        if int(self._loop.time()) != self._second:
            self._second = int(self._loop.time())
            self._logged = 0
        whole, found, rest = (self._unfinished + data).rpartition(b"\n")
        self._unfinished = rest[: _LONGEST_LABELS + _LONGEST_LINE + 1]
        room = _LINES_A_SECOND + 1 - self._logged
        for line in whole.split(b"\n", room)[:room] if found else ():
            self._log(line)

    def end(self) -> None:
        if self._unfinished:
            self._log(self._unfinished)

    def _log(self, line: bytes) -> None:
        labels = _labels_of(line)
        line = _LABELS.sub(b"", line)
        self._logged += 1
        if self._logged > _LINES_A_SECOND:
            line = b"(more than %d lines a second, so some are left out)" % _LINES_A_SECOND
        elif len(line) > _LONGEST_LINE:  # at a space, since half of a secret would not be redacted
            line = line[:_LONGEST_LINE].rpartition(b" ")[0] + b" ..."
        level = labels.level or self._level
        text = line.decode(errors="replace").rstrip()
        fields = {name: getattr(labels, name) for name in ("session", "turn", "handler") if labels.turn}
        # In no context, or it would be put down to whichever turn had started the process.
        Context().run(_logger.log, level, 'plugin "%s": %s', self._plugin, text, extra={"fields": fields})
