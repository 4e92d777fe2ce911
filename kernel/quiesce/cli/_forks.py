"""A child that a tool forks inherits the event loop's signal handlers, and would pass its own signals to the worker."""

import os
import signal
import threading
from functools import cache

_STOPS = (signal.SIGINT, signal.SIGTERM)
_forking = threading.local()


@cache
def keep_signals_apart() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_reset)


def _hold() -> None:
    """A pool may end its child before that has run its first line."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _release()
