"""Keeping a dropped connection from failing a call.

A plain `def` has its own thread's connections. All async code shares those of one thread of asgiref's, where a slow
query may be running. So nothing waits for that thread: its connections are only told to test themselves.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

_thread = threading.local()
_others: WeakSet[Any] = WeakSet()  # the connections of threads that run no plain `def`
_others_lock = threading.Lock()
_watching = threading.Event()


@contextmanager
def as_a_request() -> Iterator[None]:
    from django.db import close_old_connections, reset_queries

    _thread.is_looked_after = True
    reset_queries()  # with DEBUG, they would pile up
    drop_broken_connections()
    try:
        yield
    finally:
        close_old_connections()


def drop_broken_connections() -> None:
    """Django checks a lasting connection only if CONN_HEALTH_CHECKS is set. Without that a tool would fail on it."""
    from django.db import connections

    for connection in connections.all(initialized_only=True):
        if connection.connection is not None and not connection.is_usable():
            connection.close()


def check_others_at_next_use() -> None:
    _watch_for_connections()
    with _others_lock:
        for connection in _others:
            if not connection.in_atomic_block:  # where the test could fail on a sound connection
                _check_at_next_use(connection)


def _check_at_next_use(connection: Any) -> None:
    from django.db.backends.base.base import BaseDatabaseWrapper

    connection.health_check_enabled = True
    connection.health_check_done = False
    # With a pool, Django's PostgreSQL backend leaves the test out, since it expects each request to take a new one.
    connection.close_if_health_check_failed = partial(BaseDatabaseWrapper.close_if_health_check_failed, connection)


def _watch_for_connections() -> None:
    if "django" in sys.modules and not _watching.is_set():
        from django.db.backends.signals import connection_created

        connection_created.connect(_note_connection)
        _watching.set()


def _note_connection(connection: Any, **_: Any) -> None:
    if not hasattr(_thread, "is_looked_after"):
        with _others_lock:
            _others.add(connection)


_watch_for_connections()  # a plugin may connect as it starts, before any turn
