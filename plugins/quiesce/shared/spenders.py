"""Whose a turn's usage is. It is its handler's until a hand-off."""

from collections.abc import Iterable

from quiesce import Usage
from quiesce.contracts.usage import SPENDER

__all__ = ["by_spender", "last_spender"]


def by_spender(handler: str, usage: Iterable[Usage]) -> dict[str, list[Usage]]:
    found: dict[str, list[Usage]] = {}
    for each in usage:
        successor = _spender_in(each)
        if successor:
            handler = successor
        else:
            found.setdefault(handler, []).append(each)
    return found


def last_spender(handler: str, usage: Iterable[Usage]) -> str:
    for each in usage:
        handler = _spender_in(each) or handler
    return handler


def _spender_in(usage: Usage) -> str | None:
    return next((name.removeprefix(SPENDER) for name in usage.amounts if name.startswith(SPENDER)), None)
