"""Where memories lie, and how a search sees them."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from quiesce import InvalidInput, Kernel
from quiesce.contracts.context import AGENT
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.contracts.search import Entry, Shelf
from quiesce.contracts.tools import Catalogue, Viewer

_FORMAT = 1


class Origin(msgspec.Struct, frozen=True):
    session: str
    turn: int
    agent: str | None
    time: float


class Memory(msgspec.Struct, frozen=True):
    text: str
    origins: list[Origin]  # oldest first; a merged memory has several
    format: int = _FORMAT

    def __post_init__(self) -> None:
        if self.format > _FORMAT:
            raise InvalidInput("a newer quiesce stored this memory: upgrade this one")

    @property
    def date(self) -> str:
        return datetime.fromtimestamp(self.origins[-1].time, UTC).isoformat(timespec="seconds")


def id_of(text: str) -> str:
    """The same words give the same id, so saying a fact twice keeps it once."""
    return "m" + hashlib.sha256(" ".join(text.casefold().split()).rstrip(".").encode()).hexdigest()[:10]


class Memories:
    kind = "memory"

    def __init__(self, kernel: Kernel, catalogue: Catalogue, *, enabled: bool, shared: bool) -> None:
        self._kernel = kernel
        self._catalogue = catalogue
        self._enabled = enabled
        self._shared = shared

    def collection(self, viewer: Viewer) -> str:
        owner = "shared" if self._shared else f"agents/{segment(viewer.context.get(AGENT, 'default'))}"
        return f"{scope_prefix(viewer.scope)}memory/{owner}"

    def key(self, viewer: Viewer, id: str) -> str:
        return f"{self.collection(viewer)}/{segment(id)}"

    async def committed(self, viewer: Viewer) -> dict[str, Memory]:
        """Read past the turn, or each turn that searches would conflict with each that remembers."""
        found = await self._kernel.scan(self.collection(viewer), type=Memory)
        return {key.rpartition("/")[2]: memory for key, memory in found.items()}

    async def shelves(self, viewer: Viewer) -> Sequence[Shelf]:
        if not self._enabled or "recall" not in self._catalogue.offers(viewer):
            return []
        entries = [Entry(id, memory.text, memory) for id, memory in (await self.committed(viewer)).items()]
        return [Shelf(self.collection(viewer), entries, viewer.scope)]

    def page(self, entry: Entry, room: int) -> str:
        memory: Memory = entry.value
        last = memory.origins[-1]
        return f"{memory.text} (session {last.session}, turn {last.turn}, {memory.date})"
