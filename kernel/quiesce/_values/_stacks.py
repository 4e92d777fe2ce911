"""Looking at what another thread is running."""

import gc
import sys
import traceback


def stack_of(thread: int) -> traceback.StackSummary:
    """The stack of a running thread, by its id."""
    # Python 3.11 may collect garbage in the middle of reading a frame. A finalizer then lets the other thread run and
    # leave that frame, and the process crashes.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return traceback.extract_stack(sys._current_frames().get(thread))  # noqa: SLF001
    finally:
        if was_collecting:
            gc.enable()
