"""A step is one thing that a frame's code asks of the kernel: such as a call, a wait, a read, a timer or an id."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._values._records import Entry
from ._frame import Frame

if TYPE_CHECKING:
    from ._order import Outcomes


class Step:
    # A turn makes many steps, and most change few of these, so the class holds the defaults.
    outcomes: "Outcomes | None" = None  # None while its frame has only one task, and so needs no order kept
    branch = ""  # the name of the task that asked
    alias = ""  # its id among that branch's steps alone
    line: str | None = None  # that asked
    rivals: tuple[Entry, ...] = ()  # entries that may be its own, unless another branch comes for them
    order = 0  # its place among the turn's outcomes
    before = 0  # the order of the recorded outcome that it came ahead of, if a rerun had to put it in
    is_looking = False  # it is a wait that may turn out to have ended long ago
    is_timer = False
    is_given_up = False  # its caller was cancelled
    on_turn: Callable[[], None] | None = None  # while its outcome is ready, and waits to be handed over
    at_work: Frame | None = None  # the frame that a cancel of its caller must reach
    delivered: "asyncio.Future[None]"  # what its caller awaits

    def __init__(self, id: str, parent: Frame) -> None:
        self.id = id
        self.parent = parent

    def entry(self, name: str, **fields: Any) -> Entry:
        path = (*self.parent.path, self.parent.id)
        return Entry(
            self.id, name, path, order=self.order, before=self.before, branch=self.branch, alias=self.alias, **fields
        )

    def stamp(self, entry: Entry) -> None:
        entry.order = self.order
        entry.before = self.before
        entry.branch = self.branch
        entry.alias = self.alias

    def give_up(self) -> None:
        self.is_given_up = True
        if self.at_work:
            self.at_work.cancel_scope.cancel()
