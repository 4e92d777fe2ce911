"""How plugins read and write the ledger's keys, wherever their code runs."""

from abc import ABC, abstractmethod
from itertools import islice
from typing import Any, Literal, TypeVar, overload

import msgspec

from .._values import _json
from ._paging import check_span
from ._state import Writes, check_collection, check_key, fold, replaces

T = TypeVar("T")
D = TypeVar("D")


class State(ABC):
    """The ledger's keys: `turn.state`, or a `Transaction`. It sees its writes at once, and others at the commit."""

    @overload
    async def get(self, key: str, default: Any = None) -> Any: ...
    @overload
    async def get(self, key: str, *, type: type[T]) -> T | None: ...
    @overload
    async def get(self, key: str, default: D, *, type: type[T]) -> T | D: ...
    @abstractmethod
    async def get(self, key: str, default: Any = None, *, type: Any = Any) -> Any:
        """A key's value, as `type`, or `default` if it has none."""

    @abstractmethod
    async def scan(
        self,
        collection: str,
        *,
        type: Any = Any,
        after: str = "",
        before: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> dict[str, Any]:
        """The keys under `collection/`, in order. The commit conflicts if one is added, changed or deleted.

        It reads, and conflicts on, only those between the whole keys `after` and `before`, up to `limit`.
        """

    @abstractmethod
    def put(self, key: str, value: Any) -> None:
        """Set a key."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove a key."""

    @abstractmethod
    def add(self, key: str, amount: float = 1) -> None:
        """Add to a number, from 0. It reads nothing, so it never conflicts."""

    @abstractmethod
    def append(self, key: str, item: Any) -> None:
        """Append to a list. It reads nothing, so it never conflicts."""


class StagingState(State):
    """What a turn's state and a transaction have in common. They differ in how they read, and where they stage."""

    @abstractmethod
    async def _value(self, key: str) -> bytes | None:
        """With its own writes applied."""

    @abstractmethod
    async def _page(self, span: str) -> tuple[dict[str, bytes], str | None]:
        """A span's values, with its own writes applied, and the key at which a limit ended it."""

    @abstractmethod
    def _staged(self) -> Writes:
        """Its own writes. Raises if it may no longer be used."""

    async def get(self, key: str, default: Any = None, *, type: Any = Any) -> Any:
        writes = self._staged().get(check_key(key), [])
        if replaces(writes):  # so there is no need to read it
            last = max(at for at, (kind, _) in enumerate(writes) if kind in ("put", "delete"))
            value = fold(key, None, writes[last:])
        else:
            value = await self._value(key)
        if value is None:
            return default
        return _json.decode(value, type, f'"{key}"')

    async def scan(
        self,
        collection: str,
        *,
        type: Any = Any,
        after: str = "",
        before: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> dict[str, Any]:
        self._staged()
        span = check_span(check_collection(collection), after, before, limit, reverse)
        found: dict[str, bytes] = {}
        while span.limit is None or span.limit > 0:
            page, last = await self._page(span.name)
            found |= page
            if span.limit is None or last is None:
                break
            span = span.past(last, span.limit - len(page))  # its own deletes may have left the page short
        return {key: _json.decode(value, type, f'"{key}"') for key, value in islice(found.items(), limit)}

    def put(self, key: str, value: Any) -> None:
        self._stage(key, "put", value)

    def delete(self, key: str) -> None:
        self._stage(key, "delete", None)

    def add(self, key: str, amount: float = 1) -> None:
        fold(key, _json.encode(amount), [("add", msgspec.Raw(b"0"))])  # raises unless it is a number
        self._stage(key, "add", amount)

    def append(self, key: str, item: Any) -> None:
        self._stage(key, "append", item)

    def _stage(self, key: str, kind: Literal["put", "delete", "add", "append"], value: Any) -> None:
        writes = self._staged()
        write = kind, msgspec.Raw(_json.encode(value, f'the value of "{check_key(key)}"'))
        if kind in ("put", "delete"):
            writes[key] = [write]
        else:
            writes.setdefault(key, []).append(write)
