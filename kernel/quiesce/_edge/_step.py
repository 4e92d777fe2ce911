"""A step is one thing that a frame's code asks of the kernel: such as a call, a wait, a read, a timer or an id."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from .._values._records import Entry
from ._frame import Frame
from ._places import Place

if TYPE_CHECKING:
    from ._order import Outcomes


class Step(msgspec.Struct, eq=False):  # a turn makes many steps, and a struct is quick to make
    id: str
    parent: Frame
    outcomes: "Outcomes | None" = None  # None while its frame has only one task, and so needs no order kept
    branch: str = ""  # the name of the task that asked
    alias: str = ""  # its id among that branch's steps alone
    place: Place | None = None  # of the code that asked
    rivals: tuple[Entry, ...] = ()  # entries that may be its own, unless another branch comes for them
    order: int = 0  # its place among the turn's outcomes
    before: int = 0  # the order of the recorded outcome that it came ahead of, if a rerun had to put it in
    is_looking: bool = False  # it is a wait that may turn out to have ended long ago
    is_timer: bool = False
    is_given_up: bool = False  # its caller was cancelled
    on_turn: Callable[[], None] | None = None  # while its outcome is ready, and waits to be handed over
    at_work: Frame | None = None  # the frame that a cancel of its caller must reach
    delivered: "asyncio.Future[None]" = None  # type: ignore[assignment]  # what its caller awaits, if it has `outcomes`

    def entry(self, name: str, **fields: Any) -> Entry:
        path = (*self.parent.path, self.parent.id)
        entry = Entry(self.id, name, path, order=self.order, **fields)
        if self.outcomes or self.before:
            self.stamp(entry)
        return entry

    def line(self) -> str | None:
        return self.place.line() if self.place else None

    def stamp(self, entry: Entry) -> None:
        entry.order = self.order
        entry.before = self.before
        entry.branch = self.branch
        entry.alias = self.alias

    def give_up(self) -> None:
        self.is_given_up = True
        if self.at_work:
            self.at_work.cancel_scope.cancel()
