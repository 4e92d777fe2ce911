"""Looks after Django's connections around each tool and handler, as Django does around a request."""

import sys
from contextlib import AbstractContextManager

from quiesce import hookimpl

from ._connections import as_a_request, check_others_at_next_use


@hookimpl
def around_thread() -> AbstractContextManager[None] | None:
    if "django.db" in sys.modules and sys.modules["django.conf"].settings.configured:
        return as_a_request()
    return None


@hookimpl
def around_turn() -> None:
    check_others_at_next_use()


@hookimpl
def around_call() -> None:
    check_others_at_next_use()
