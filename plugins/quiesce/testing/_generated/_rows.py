"""A query, or a run of pages, equals a plain scan, for any keys and values."""

import operator
from contextlib import suppress
from random import Random
from typing import Any

import msgspec

from quiesce import InvalidInput
from quiesce.contracts.stores import Collection, Filter, Store, Stores
from quiesce.lowlevel import scope_prefix, segment

from .._application import action
from ._jobs import SCOPES, Doing, Part, operation

_LONG = "k" * 140
_TEXTS = [
    "",
    "a",
    "a\t",
    "a\tb",
    "a b",
    "a/b",
    "%",
    "B",
    "é",
    "😀",
    _LONG + "a",
    _LONG + "b",
    _LONG * 2,
    _LONG * 2 + "z",
]
_VALUES: dict[str, list[Any]] = {
    "number": [0, 1, 1, -1, 2, 10, 2**53 + 1, -(2**63)],
    "ratio": [None, 0.0, -0.5, 1e-9, 1e300],
    "text": _TEXTS,
    "blob": [b"", b"\x00", b"a", b"\xff", b"\xfb\xff", b"\xd0"],
}
_COMPARE = {"==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Row(msgspec.Struct):
    number: int
    ratio: float | None
    text: str
    blob: bytes


class Rows(Part):
    needs = ("stores",)

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        indexes = chance.sample(list(_VALUES), chance.randint(1, 2))
        self._collection = Collection("rows", Row, scoped=chance.random() < 0.3, indexes=indexes)
        # With few keys and values, writers meet and rows are put back as they were. With many, pages are long.
        few = chance.choice([2, 3, len(_TEXTS)])
        self._keys = chance.sample(_TEXTS, few)
        if chance.random() < 0.3:  # beside a long key, pages by key come from a scan
            self._keys = [text for text in _TEXTS if len(text) < len(_LONG)]
        self._values = {field: chance.sample(values, min(few, len(values))) for field, values in _VALUES.items()}

    def _open(self, doing: Doing) -> Store[Row]:
        return doing.service(Stores).open(doing.turn, self._collection)

    def _row(self, chance: Random) -> Row:
        return Row(**{field: chance.choice(values) for field, values in self._values.items()})

    def _condition(self, chance: Random) -> Filter:
        field = chance.choice(self._collection.indexes)
        value = chance.choice([each for each in self._values[field] if each is not None])
        comparison: Any = chance.choice(["==", *_COMPARE])
        return Filter(field, comparison, value)

    @operation(6)
    async def put_rows(self, doing: Doing) -> None:
        for _ in range(doing.chance.randint(1, len(self._keys) // 2)):
            self._open(doing).put(doing.chance.choice(self._keys), self._row(doing.chance))

    @operation(0.7)
    async def delete_row(self, doing: Doing) -> None:
        self._open(doing).delete(doing.chance.choice(self._keys))

    @operation(3)
    async def query(self, doing: Doing) -> None:
        """With no scan beside it, which would make the turn run again at any change."""
        await self._open(doing).query(self._condition(doing.chance))
        await doing.turn.call("act_again", doing.args)

    @operation(0)
    async def compare(self, doing: Doing) -> Any:
        """Its job has no effect and no wait, so all that it reads is of one moment."""
        chance = doing.chance
        store = self._open(doing)
        rows = await store.scan()
        for field in self._collection.indexes:
            for where in ([], [self._condition(chance)]):
                wanted = {key: row for key, row in rows.items() if all(_meets(row, each) for each in where)}
                if await store.query(*where) != wanted:
                    return {"wrong": ["queries", f"a query for {where} does not give the {len(wanted)} rows of a scan"]}
                descending = chance.random() < 0.5
                paged = await _pages(store, where, field, descending, chance.randint(1, 3), len(rows))
                if not _is_in_order(paged, wanted, field, descending):
                    how = f"pages by {field}{', descending,' * descending} give {len(paged)} of {len(wanted)} rows"
                    return {"wrong": ["pages", f"{how}, or give them out of order"]}
        for descending in (False, True):
            paged = await _pages(store, [], None, descending, chance.randint(1, 3), len(rows))
            if [key for key, _ in paged] != sorted(rows, reverse=descending):
                return {"wrong": ["pages", f"pages by key give {len(paged)} of {len(rows)} rows, or out of order"]}
        with suppress(InvalidInput):  # a limit may be refused, but clearly
            if await store.query(limit=chance.choice([2**31, 2**63 - 1, 2**63])) != rows:
                return {"wrong": ["queries", "a query with a vast limit does not give every row"]}
        return None

    @action(2)
    async def compare_queries(self, chance: Random, target: str) -> None:
        await self.jobs.send(self.jobs.new_job(chance, ["compare"]))

    @action(0.3)
    async def set_a_row(self, chance: Random, target: str) -> None:
        """As `quiesce state set` does."""
        key = chance.choice(self._keys)
        prefix = scope_prefix(chance.choice(SCOPES)) if self._collection.scoped else ""
        self.story.tell(f"an operator sets the row {key!r:.20}")
        with suppress(InvalidInput):
            stored = {"version": 1, "key": key, "value": self._row(chance)}
            await self.story.kernel.put(f"{prefix}stores/rows/{segment(key)}", stored)

    async def finish(self) -> None:
        for number in range(2):
            await self.compare_queries(Random(self.story.roll("compare", number)), "")


def _meets(row: Row, condition: Filter) -> bool:
    value = getattr(row, condition.field)
    return value is not None and _COMPARE[condition.op](value, condition.value)


async def _pages(
    store: Store[Row], where: list[Filter], field: str | None, descending: bool, size: int, most: int
) -> list[tuple[str, Row]]:
    found: list[tuple[str, Row]] = []
    while len(found) <= most:
        after = found[-1] if found else None
        page = await store.query(*where, order_by=field, descending=descending, limit=size, after=after)
        found += page.items()
        if len(page) < size:
            break
    return found


def _is_in_order(paged: list[tuple[str, Row]], wanted: dict[str, Row], field: str, descending: bool) -> bool:
    values = [getattr(row, field) for _, row in paged if getattr(row, field) is not None]
    return len(paged) == len(wanted) and dict(paged) == wanted and values == sorted(values, reverse=descending)
