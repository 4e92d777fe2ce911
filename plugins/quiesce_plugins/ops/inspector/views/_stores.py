"""The ledger's keys as folders, and a collection's rows as a table."""

import operator
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any, Literal

import anyio
import msgspec

from quiesce import InvalidInput, Kernel
from quiesce.contracts.keys import scope_prefix, segment

from .._access import Access
from .._routes import PAGE, route

_PAST = "\U0010ffff"  # after a folder's name, it is past all that the folder holds
_LARGEST = 20_000  # bytes of a value in a list
_SEARCHED = 500  # keys, unless the search is `thorough`
_PATIENCE = 20.0
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,6})?")
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class _Keys(msgspec.Struct, forbid_unknown_fields=True):
    collection: str = ""
    after: str = ""
    key: str = ""
    field: str = ""
    op: Literal["contains", "==", "!=", "<", "<=", ">", ">="] = "contains"
    value: str = ""
    thorough: bool = False


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    """A row of a collection, as docs/reference/stores.md gives it."""

    version: int
    key: str
    value: msgspec.Raw


class _Row(msgspec.Struct, omit_defaults=True):
    """A folder has no `value`, and nor has a key whose value is too large for a list."""

    key: str
    name: str
    value: msgspec.Raw | msgspec.UnsetType = msgspec.UNSET
    size: int | None = None
    version: int | None = None


class Stores:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @route("GET", "/page/state", _Keys)
    async def state(self, query: _Keys, access: Access) -> Any:
        prefix = query.collection.strip("/") and f"{query.collection.strip('/')}/"
        own = None if access.scopes is None else tuple(sorted(map(scope_prefix, access.scopes)))
        if own is not None and not prefix.startswith(own):
            folders = [_Row(key, key.removeprefix(prefix)) for key in own if key.startswith(prefix + query.key)]
            return {"rows": folders, "next": None, "searched": len(folders)}
        if query.key:
            return {"rows": await self._look_up(prefix, query.key), "next": None}
        rows, following, searched = await self._list(prefix, query)
        lean = [
            msgspec.structs.replace(row, value=msgspec.UNSET) if (row.size or 0) > _LARGEST else row for row in rows
        ]
        return {"rows": lean, "next": following, "searched": searched}

    async def _look_up(self, prefix: str, name: str) -> list[_Row]:
        """A key as it is stored or as a collection's user writes it, or a folder."""
        rows = []
        for key in dict.fromkeys([prefix + name.strip("/"), prefix + segment(name)]):
            with suppress(InvalidInput):  # no key can be written so
                value = await self._kernel.get(key, type=msgspec.Raw)
                if value is not None:
                    rows.append(_row(prefix, key, value))
                if await self._kernel.scan(key, type=msgspec.Raw, limit=1):
                    rows.append(_Row(f"{key}/", f"{key.removeprefix(prefix)}/"))
        return rows

    async def _list(self, prefix: str, query: _Keys) -> tuple[list[_Row], str | None, int]:
        """The rows, the key to go on after, and how many were searched. A folder costs one key, whatever it holds."""
        passes = _test(query) if query.value else None
        rows = list[_Row]()
        searched = 0
        after = query.after
        size = 2
        deadline = anyio.current_time() + _PATIENCE
        while page := await self._kernel.scan(prefix, type=msgspec.Raw, after=after, limit=size):
            size = min(4 * size, _SEARCHED if passes else max(PAGE + 1 - len(rows) - len(page), 2))
            for key, value in page.items():
                if key <= after:
                    continue
                has_searched_enough = anyio.current_time() > deadline if query.thorough else searched == _SEARCHED
                if len(rows) == PAGE or has_searched_enough:
                    return rows, after, searched
                name, is_folder, _ = key.removeprefix(prefix).partition("/")
                row = _Row(f"{prefix}{name}/", f"{name}/") if is_folder else _row(prefix, key, value)
                after, size = (row.key + _PAST, 2) if is_folder else (key, size)
                searched += 1
                rows += [row] if passes is None or (not is_folder and passes(row)) else []
            await anyio.sleep(0)
        return rows, None, searched


def _row(prefix: str, key: str, value: msgspec.Raw) -> _Row:
    if "stores/" in prefix:
        with suppress(msgspec.ValidationError):
            stored = msgspec.json.decode(value, type=_Stored)
            return _Row(key, stored.key, stored.value, len(stored.value), stored.version)
    return _Row(key, key.removeprefix(prefix), value, len(value))


def _test(query: _Keys) -> Callable[[_Row], bool]:
    """What was typed is text to a field that holds text, and JSON to any other. Two numbers compare as such."""
    typed: Any = query.value
    with suppress(msgspec.DecodeError, RecursionError):
        typed = msgspec.json.decode(query.value)
    number = Decimal(query.value) if _NUMBER.fullmatch(query.value.strip()) else None

    def passes(row: _Row) -> bool:
        found = msgspec.json.decode(row.value) if row.value else None
        for step in query.field.split(".") if query.field else ():
            found = found.get(step) if isinstance(found, dict) else None
        if query.op == "contains":
            text = found if isinstance(found, str) else "" if found is None else msgspec.json.encode(found).decode()
            return any(query.value.casefold() in each.casefold() for each in (text, "" if query.field else row.name))
        wanted = query.value if isinstance(found, str) and not isinstance(typed, str) else typed
        if number is not None and isinstance(found, str) and _NUMBER.fullmatch(found):  # as a Decimal is stored
            return bool(_COMPARISONS[query.op](Decimal(found), number))
        if isinstance(found, bool) != isinstance(wanted, bool):  # to Python, true is 1
            return query.op == "!="
        with suppress(TypeError):
            return bool(_COMPARISONS[query.op](found, wanted))
        return False

    return passes
