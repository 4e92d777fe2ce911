"""Looks after Django's connections around each plain `def` tool and handler, as Django does around a request."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from quiesce import hookimpl


@hookimpl
def around_thread() -> AbstractContextManager[None] | None:
    if "django.db" in sys.modules and sys.modules["django.conf"].settings.configured:
        return _as_a_request()
    return None


@contextmanager
def _as_a_request() -> Iterator[None]:
    from django.db import close_old_connections, reset_queries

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
