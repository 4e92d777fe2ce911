"""The log of `serve --json`: every record of the process, as one object a line."""

import json
import logging
import sysconfig
from datetime import UTC, datetime

from .._remote._running import running_turn
from .._storage._runtime import logger

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": super().format(record)}
        fields = getattr(record, "fields", {}) if record.name == logger.name else {}
        # A record is formatted in the task or thread that logs it.
        return json.dumps(line | {"logger": record.name} | running_turn() | fields, default=str)


def _is_wanted(record: logging.LogRecord) -> bool:
    """A library's notes, such as one for each HTTP request, are left out unless its logger has been given a level."""
    if record.levelno >= logging.WARNING or not record.pathname.startswith(_INSTALLED):
        return True
    source: logging.Logger | None = logging.getLogger(record.name)
    while source and not source.level:
        source = source.parent
    return source is not logging.root


def log_json_lines(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    handler.addFilter(_is_wanted)
    logger.handlers.clear()  # its records go on to the root's
    logging.root.addHandler(handler)
    logging.root.setLevel(level)
    logging.captureWarnings(True)
