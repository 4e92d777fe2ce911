"""Tools, as things to search for."""

import re
from collections.abc import Mapping, Sequence

import msgspec

from quiesce import Generation
from quiesce.contracts.context import TOOLS
from quiesce.contracts.search import Entry, Shelf
from quiesce.contracts.tools import Catalogue, Offer, Viewer

_WORD_BREAK = r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
_CACHED = 64


class ToolSource:
    kind = "tool"

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._mounts: Generation | None = None
        self._cached: dict[int, tuple[Mapping[str, Offer], list[Shelf]]] = {}

    async def shelves(self, viewer: Viewer) -> Sequence[Shelf]:
        offers = self._catalogue.offers(viewer)
        if id(offers) not in self._cached:
            if len(self._cached) >= _CACHED or viewer.mounts is not self._mounts:
                self._mounts = viewer.mounts
                self._cached = {}
            partial = viewer.context.get(TOOLS) is not None
            by_scope: dict[str | None, list[Entry]] = {None: []}
            for name, offer in offers.items():
                if not offer.tool.meta.get("pinned"):  # those are in the prompt already
                    by_scope.setdefault(offer.tool.meta.get("scope"), []).append(Entry(name, _text(offer), offer))
            self._cached[id(offers)] = offers, [Shelf("tools", each, at, partial) for at, each in by_scope.items()]
        return self._cached[id(offers)][1]

    def page(self, entry: Entry, room: int) -> str:
        """The signature is never cut, since the tool cannot be called without it."""
        offer: Offer = entry.value
        spec = offer.spec
        schema = f"Arguments: {msgspec.json.encode(spec.input_schema).decode()}"
        return f"{spec.description[: max(room - len(schema), room // 2)]}\n{schema}".lstrip()


def _text(offer: Offer) -> str:
    meta = offer.tool.meta
    properties = offer.tool.input_schema.get("properties")
    name = re.sub(_WORD_BREAK, " ", meta.get("name", offer.tool.name)).strip()
    arguments = re.sub(_WORD_BREAK, " ", ", ".join(properties)) if isinstance(properties, Mapping) else ""
    return "\n".join(filter(None, [f"{name}: {offer.tool.description}", *meta.get("examples", ()), arguments]))
