"""Where in a plugin's code something is asked for."""

import sys
from os.path import basename
from types import FrameType

_KERNEL = __name__.rpartition("._edge")[0] + "._"
_PLUMBING = (_KERNEL, "asyncio.", "anyio.", "contextlib")


def calling_code() -> FrameType | None:
    """The innermost code of the running task that is not the kernel's, asyncio's or anyio's."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if module == "asyncio.events":  # the event loop, so the task's own code has been passed
            return None
        if not module.startswith(_PLUMBING):
            return frame
        frame = frame.f_back
    return None


def calling_line() -> str | None:
    return line_of(calling_code())


def line_of(frame: FrameType | None) -> str | None:
    if frame is None:
        return None
    return f"{basename(frame.f_code.co_filename)}:{frame.f_lineno}"
