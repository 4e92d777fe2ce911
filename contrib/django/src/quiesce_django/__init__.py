"""quiesce in a Django project. Add "quiesce_django" to INSTALLED_APPS."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from quiesce import postgres

from ._connections import drop_broken_connections
from ._settings import client, config, database_alias

__all__ = ["client", "config", "emit", "send", "transactional"]


def emit(subject: str, data: Any = None, **options: Any) -> str:
    """As `Kernel.emit`. Inside `transaction.atomic()`, the event exists only if that commits."""
    return client().emit(subject, data, connection=_shared_connection(), **options)


def send(handler: str, data: Any = None, **options: Any) -> tuple[str, str]:
    """As `Kernel.send`. Inside `transaction.atomic()`, the message exists only if that commits."""
    return client().send(handler, data, connection=_shared_connection(), **options)


def transactional(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """In place of `@tool`: what it does through the ORM commits with its result, exactly once."""
    decorate = postgres.transactional(begin=_atomic, **options)
    if function is None:
        return decorate
    return decorate(function)


def _shared_connection() -> Any:
    from django.db import connections

    return connections[database_alias()]


@contextmanager
def _atomic() -> Iterator[Any]:
    from django.db import transaction

    drop_broken_connections()
    with transaction.atomic(using=database_alias(), durable=True):
        yield _shared_connection()
