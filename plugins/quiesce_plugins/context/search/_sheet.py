"""Entries as arrays, and their scores for a query. A sheet never changes, so any number of searches can share it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from ._words import share_not_latin, terms

_K1, _B = 1.2, 0.75  # BM25's usual constants


class Row(NamedTuple):
    vector: Any
    terms: Any


def row_of(vector: Any, text: str) -> Row:
    return Row(numpy.asarray(vector, numpy.float32), numpy.array(terms(text), numpy.uint32))


class Sheet:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.vectors = numpy.array([row.vector for row in rows], numpy.float32)
        self.rows = [Row(vector, row.terms) for vector, row in zip(self.vectors, rows, strict=True)]
        self.lengths = numpy.array([len(row.terms) for row in rows], numpy.int64)
        found = numpy.concatenate([numpy.empty(0, numpy.uint32), *(row.terms for row in rows)]).astype(numpy.uint64)
        places = numpy.repeat(numpy.arange(len(rows), dtype=numpy.uint64), self.lengths)
        pairs, counts = numpy.unique(found << numpy.uint64(32) | places, return_counts=True)
        self._terms = (pairs >> numpy.uint64(32)).astype(numpy.uint32)
        self._places = pairs.astype(numpy.uint32)
        self._counts = counts.astype(numpy.uint32)

    def holding(self, term: int) -> tuple[Any, Any]:
        """The rows that have a term, and how often each does."""
        wanted = numpy.uint32(term)
        span = slice(self._terms.searchsorted(wanted, "left"), self._terms.searchsorted(wanted, "right"))
        return self._places[span].astype(numpy.int64), self._counts[span]


class Scores(NamedTuple):
    """For each row of some sheets, one sheet after another. `Candidate` says what they mean."""

    similarity: Any
    keywords: Any
    exact: Any

    def best(self, count: int) -> Iterator[int]:
        """The rows that are among the first `count` by any score."""
        chosen = set[int]()
        for scores, floor in ((self.similarity, -numpy.inf), (self.keywords, 0), (self.exact, 0)):
            top = numpy.argpartition(-scores, min(count, len(scores)) - 1)[:count]
            chosen.update(top[scores[top] > floor].tolist())
        return iter(sorted(chosen))


def score(sheets: Sequence[Sheet], hidden: Any, query: str, vector: Any) -> Scores:
    """`hidden` marks the rows to pass over. A term's rarity is counted over what this viewer sees, and nothing else."""
    # With `@`, BLAS would start threads that spin.
    similarity = numpy.concatenate([numpy.einsum("ij,j->i", sheet.vectors, vector) for sheet in sheets])
    similarity[hidden] = -numpy.inf
    lengths = numpy.concatenate([sheet.lengths for sheet in sheets])
    starts = numpy.cumsum([0, *(len(sheet.rows) for sheet in sheets)])
    visible = lengths[~hidden]
    damping = _K1 * (1 - _B + _B * lengths / max(visible.mean(), 1))
    keywords = numpy.zeros(len(lengths))
    held = numpy.zeros(len(lengths))
    asked = 0.0
    for term in set(terms(query)):
        found = [sheet.holding(term) for sheet in sheets]
        places = numpy.concatenate([places + start for (places, _), start in zip(found, starts, strict=False)])
        counts = numpy.concatenate([counts for _, counts in found])[~hidden[places]]
        places = places[~hidden[places]]
        rarity = numpy.log(1 + (len(visible) - len(places) + 0.5) / (len(places) + 0.5))
        keywords[places] += rarity * counts * (_K1 + 1) / (counts + damping[places])
        held[places] += rarity
        asked += rarity
    return Scores(similarity, keywords, _exactness(query, held / (asked or 1)))


def _exactness(query: str, share: Any) -> Any:
    """An embedder may know nothing of a rare word, or of a whole script. `share` is how much of the query a row has."""
    exact = share_not_latin(query) * numpy.sqrt(share)
    if len(query.split()) == 1 and (whole := share > 0.9999).any():
        exact = exact + whole / whole.sum()
    return exact
