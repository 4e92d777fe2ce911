"""A search: ask the sources what may be found, look in the index, rerank, and page in the best."""

import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread

from quiesce import InvalidInput, Kernel
from quiesce.contracts.search import Candidate, Embedder, Entry, Hit, Progress, Reranker, Shelf, Source
from quiesce.contracts.tools import Viewer

from ._examples import Teacher
from ._extra import lacking

if TYPE_CHECKING:
    from ._index import Index

_CANDIDATES = 30
_ROOM = 12_000  # characters for the pages of one search, so that they stay under the size of a handle
_LEAST_ROOM = 800
_LONGEST_QUERY = 2000
_THREADS = 16


class Fusion:
    """The default reranker. It adds the scores, where fusing ranks would forget how strong each match is.

    BM25 has no upper bound and grows with the number of entries, so its share levels off.
    """

    def __init__(self, weight: float = 0.4, half: float = 15.0) -> None:
        self._weight = weight
        self._half = half

    def rerank(self, query: str, candidates: Sequence[Candidate]) -> Sequence[float]:
        return [
            each.similarity + self._weight * each.keywords / (each.keywords + self._half) + each.exact
            for each in candidates
        ]


class Finder:
    def __init__(
        self,
        kernel: Kernel,
        sources: list[Source],
        teacher: Teacher,
        embedder: Embedder,
        reranker: Reranker,
        folder: Path | None,
        min_score: float,
    ) -> None:
        self._kernel = kernel
        self._sources = sources
        self._teacher = teacher
        self._embedder = embedder
        self._reranker = reranker
        self._folder = folder
        self._min_score = min_score
        self._index: Index | None = None
        self._opening = threading.Lock()
        self._threads = anyio.CapacityLimiter(_THREADS)

    async def prepare(self, viewer: Viewer, progress: Progress | None = None) -> None:
        await self._rank(viewer, await self._shelves(viewer, ()), "", 0, progress)

    async def search(self, viewer: Viewer, query: str, limit: int = 5, kinds: Collection[str] = ()) -> list[Hit]:
        if not query.strip():
            raise InvalidInput("the query is empty")
        shelves = await self._shelves(viewer, kinds)
        ranked = (await self._rank(viewer, shelves, query[:_LONGEST_QUERY], max(limit, _CANDIDATES), None))[:limit]
        if not ranked or ranked[0][0] < self._min_score:
            return []
        hits = list[Hit]()
        room = _ROOM
        for score, shelf, entry in ranked:
            # Only the best of each kind may take much, and never what the hits after it need.
            first = all(hit.kind != shelves[shelf].kind for hit in hits)
            share = room - _LEAST_ROOM * (len(ranked) - len(hits) - 1) if first else room // (len(ranked) - len(hits))
            text = shelves[shelf].page(entry, max(share if first else min(share, 2 * _LEAST_ROOM), _LEAST_ROOM))
            hits.append(Hit(entry.name, shelves[shelf].kind, round(score, 3), text))
            room -= len(text)
        return hits

    async def _shelves(self, viewer: Viewer, kinds: Collection[str]) -> dict[Shelf, Source]:
        problem = lacking()
        if problem:
            raise InvalidInput(problem)
        known = sorted({source.kind for source in self._sources})
        unknown = [kind for kind in kinds if kind not in known]
        if unknown:
            raise InvalidInput(f'there is no kind "{unknown[0]}": use one of {", ".join(known)}')
        sources = [source for source in self._sources if not kinds or source.kind in kinds]
        return {shelf: source for source in sources for shelf in await source.shelves(viewer)}

    async def _rank(
        self, viewer: Viewer, shelves: dict[Shelf, Source], query: str, count: int, progress: Progress | None
    ) -> list[tuple[float, Shelf, Entry]]:
        from anyio.from_thread import check_cancelled

        def advance(done: int, total: int) -> None:
            check_cancelled()  # a first build can take minutes
            if progress:
                progress(done, total)

        def rank() -> list[tuple[float, Shelf, Entry]]:
            from ._index import Index  # on this thread, since NumPy is slow to import

            with self._opening:
                self._index = self._index or Index(self._kernel, self._folder, self._embedder)
            found = self._index.find(with_examples, query, count, advance)
            scores = self._reranker.rerank(query, [candidate for _, _, candidate in found]) if found else []
            ranked = [(float(score), shelf, entry) for score, (shelf, entry, _) in zip(scores, found, strict=True)]
            return sorted(ranked, key=lambda each: (-each[0], each[2].name))

        if query and not any(shelf.entries for shelf in shelves):
            return []
        of_tools = [shelf for shelf, source in shelves.items() if source.kind == "tool"]
        examples = await self._teacher.shelves(viewer) if of_tools else []
        with_examples = {shelf: examples if shelf in of_tools else [] for shelf in shelves}
        return await anyio.to_thread.run_sync(rank, limiter=self._threads)
