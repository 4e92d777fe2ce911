"""Turning any async object into one that blocks, so that no method is written a second time."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial, wraps
from typing import Any

from quiesce import Kernel

from ._loop import Loop

Find = Callable[[Kernel], Any]
_END = object()


class Blocking:
    """An async object's attributes. A method blocks, `async with` becomes `with`, and `async for` becomes `for`."""

    def __init__(self, loop: Loop, find: Find) -> None:
        self._loop = loop
        self._find = find  # at each use, since a forked process has another kernel

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = self._attribute(name)
        if not inspect.isroutine(found):
            return found

        @wraps(found)
        def method(*args: Any, **options: Any) -> Any:
            result = self._loop.call(lambda kernel: getattr(self._find(kernel), name)(*args, **options))
            return blocking(self._loop, result)

        return method

    def __dir__(self) -> list[str]:
        with self._loop.in_use() as (kernel, _):
            return [*super().__dir__(), *(name for name in dir(self._find(kernel)) if not name.startswith("_"))]

    def _attribute(self, name: str) -> Any:
        with self._loop.in_use() as (kernel, _):
            return getattr(self._find(kernel), name)


class _Iterating(Blocking):
    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        item = self._loop.call(lambda kernel: anext(self._find(kernel), _END))
        if item is _END:
            raise StopIteration
        return item


def blocking(loop: Loop, value: Any) -> Any:
    if isinstance(value, AbstractAsyncContextManager):
        return _entered(loop, value)
    if isinstance(value, AsyncIterator):
        return _Iterating(loop, partial(_itself, value))
    return value


def _itself(value: Any, _: Kernel) -> Any:
    return value


@contextmanager
def _entered(loop: Loop, context: AbstractAsyncContextManager[Any]) -> Iterator[Any]:
    with loop.enter(context) as value:
        yield blocking(loop, value)
