"""Where in a plugin's code something is asked for."""

import sys
from os.path import basename
from types import CodeType, FrameType
from typing import NamedTuple

_KERNEL = __name__.rpartition("._edge")[0] + "._"
_PLUMBING = (_KERNEL, "asyncio.", "anyio.", "contextlib")


class Place(NamedTuple):
    """To find the line of an instruction takes long, and it is seldom needed."""

    code: CodeType | str  # or the line itself, as another process has found it
    instruction: int

    def line(self) -> str:
        if isinstance(self.code, str):
            return self.code
        file = basename(self.code.co_filename)
        for start, end, number in self.code.co_lines():
            if start <= self.instruction < end:
                return f"{file}:{number}"
        return file


def calling_place() -> Place | None:
    frame = calling_code()
    if frame is None:
        return None
    return Place(frame.f_code, frame.f_lasti)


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


def line_of(frame: FrameType | None) -> str | None:
    if frame is None:
        return None
    return f"{basename(frame.f_code.co_filename)}:{frame.f_lineno}"
