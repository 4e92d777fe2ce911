"""A mark for the time of a request whose sender counts its tokens.

An adapter counts what any model of a framework is asked in a hosted agent's turn. The mark keeps it from counting a
request twice, where one model passes it to another or to an SDK, or where the model is one of our own backends.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_counted = ContextVar("quiesce.counted", default=False)


@contextmanager
def counted_request(is_counted: bool = True) -> Iterator[None]:
    """Put it around a request whose usage you record yourself, in a hosted agent's turn.

    With False, it lifts the mark for code of the user's that runs within such a request.
    """
    token = _is_counted.set(is_counted)
    try:
        yield
    finally:
        _is_counted.reset(token)


def is_counted() -> bool:
    return _is_counted.get()
