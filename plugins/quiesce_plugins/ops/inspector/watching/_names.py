"""Finding names by any part, in any case."""

from collections.abc import Iterable, Iterator

_CHUNK = 256


class Names:
    """Each chunk of names is also one text, so that a search passes over most of them at the speed of `in`."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._chunks: list[tuple[str, list[str]]] = []
        self._last: list[str] = []
        for name in names:
            self.add(name)

    def add(self, name: str) -> None:
        self._last.append(name)
        if len(self._last) == _CHUNK:
            self._chunks.append(("\n".join(self._last).casefold(), self._last))
            self._last = []

    def holding(self, folded: str) -> Iterator[str]:
        for names in (self._last, *(names for text, names in self._chunks if folded in text)):
            yield from (name for name in names if folded in name.casefold())
