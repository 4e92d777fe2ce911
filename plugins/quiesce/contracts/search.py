"""Contextual search. Sources say what there is; the index is derived from them, and can be deleted at any time."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import msgspec

from .tools import Viewer

__all__ = ["Candidate", "Embedder", "Entry", "Hit", "Progress", "Reranker", "Search", "Shelf", "Source"]

Progress = Callable[[int, int], None]  # entries embedded, and how many there are to embed


class Entry(msgspec.Struct, frozen=True):
    """`text` is what is searched. `value` is the source's own, and comes back to it in `page`."""

    name: str
    text: str
    value: Any = None


class Shelf(msgspec.Struct, frozen=True, eq=False, weakref=True):
    """Entries that a viewer may find. Give the same object again while they are unchanged, and a search skips them.

    A shelf with a `scope` is never written to disk. A `partial` one holds only some of the entries under its name.
    A scope's `large` shelf keeps its vectors in the ledger, with the scope, so that each worker need not embed it.
    """

    name: str
    entries: Sequence[Entry]
    scope: str | None = None
    partial: bool = False
    large: bool = False


class Source(Protocol):
    """Provide one to make things searchable."""

    @property
    def kind(self) -> str: ...

    async def shelves(self, viewer: Viewer) -> Sequence[Shelf]:
        """What the viewer may find now. It is asked at the start of each agent's turn, so it should be quick."""

    def page(self, entry: Entry, room: int) -> str:
        """What a hit puts in the context, in about `room` characters at most."""


class Embedder(Protocol):
    @property
    def name(self) -> str:
        """Another name means other vectors, so the index is built again."""

    def embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """A vector of length 1 for each text. It runs on a thread, and on several at once if searches overlap."""


class Candidate(msgspec.Struct, frozen=True):
    text: str
    similarity: float  # the cosine of its vector and the query's
    keywords: float  # its BM25 score
    exact: float = 0.0  # above 0 if it has a query of one word, or words in a script that the embedder may not read


class Reranker(Protocol):
    def rerank(self, query: str, candidates: Sequence[Candidate]) -> Sequence[float]:
        """A score for each, higher for a better one. It runs on a thread, as an embedder does."""


class Hit(msgspec.Struct, frozen=True):
    name: str
    kind: str
    score: float
    text: str


class Search(Protocol):
    async def search(self, viewer: Viewer, query: str, limit: int = 5, kinds: Collection[str] = ()) -> list[Hit]:
        """The best entries of the given kinds, by default all. Empty if even the best is a poor match."""

    async def prepare(self, viewer: Viewer, progress: Progress | None = None) -> None:
        """Bring the index up to date now, and not at the next search."""
