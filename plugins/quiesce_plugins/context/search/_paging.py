"""Paging. The prompt's list of tools never changes, so a provider's cache holds: a page is a result of a search."""

import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

import msgspec

from quiesce import CallError, Generation, Turn, tool
from quiesce.contracts.context import FOR_MODEL, TOOLS
from quiesce.contracts.messages import ToolCall
from quiesce.contracts.names import COMPOSE, CONTEXTUAL_SEARCH
from quiesce.contracts.search import Search, Source
from quiesce.contracts.tools import Catalogue, Lenience, Offer, View, for_model

from ._examples import Teacher
from ._extra import lacking

_OWN = ["call_tool", CONTEXTUAL_SEARCH]
_MISS = "Nothing matches. Try other words, or go on without it."
_WEAK = "These match poorly: there may be nothing that fits."
_CONFIDENT = 0.35
_EVICTED = "Pages that went unused were evicted. Search again if you need one."


class Page(msgspec.Struct):
    name: str
    kind: str
    text: str


class Pages(msgspec.Struct, omit_defaults=True):
    hits: list[Page]
    note: str = ""


@tool(name=CONTEXTUAL_SEARCH, effect="none", meta={"local": True, "pinned": True})
async def contextual_search(
    turn: Turn,
    search: Search,
    catalogue: Catalogue,
    teacher: Teacher,
    query: str,
    limit: Annotated[int, msgspec.Meta(ge=1, le=20)] = 5,
) -> Pages:
    """Find more tools, skills (instructions for a kind of task), documents and memories. Search before you start a
    task, and say in a sentence what you need. Follow a skill that fits. Cite a document by its name."""
    # An agent that has this tool only because its own are paged must not reach documents and skills by it.
    kinds = () if CONTEXTUAL_SEARCH in catalogue.offers(turn) else ["tool"]
    hits = await search.search(turn, query, limit, kinds)
    teacher.note(turn, query, hits)
    note = _MISS if not hits else _WEAK if hits[0].score < _CONFIDENT else ""
    return Pages([Page(hit.name, hit.kind, hit.text) for hit in hits], note)


@tool(effect="none", meta={"local": True, "pinned": True, "two_forms": True})
async def call_tool(
    turn: Turn, catalogue: Catalogue, lenience: Lenience | None, name: str, arguments: dict[str, Any] | None = None
) -> Any:
    """Call a tool that contextual_search has found."""
    offer = catalogue.offers(turn).get(name)
    if not offer:
        raise CallError(f'there is no tool "{name}": find one with contextual_search', code="not_found", retry=False)
    if lenience:
        arguments = lenience.read(offer.tool.input_schema, arguments)
    if turn.context.get(FOR_MODEL):  # the calls that the found tool makes are not for a model
        turn = for_model(turn.with_context(**{FOR_MODEL: False}), offer.tool)
    return await turn.call(offer.tool.name, arguments)


class PagingCurator:
    def __init__(self, catalogue: Catalogue, sources: list[Source], most: int, pinned: list[str]) -> None:
        self._catalogue = catalogue
        self._sources = sources
        self._most = most
        self._pinned = pinned
        self._warned = False
        self._mounts: Generation | None = None
        self._cached: dict[object, tuple[Mapping[str, Offer], Mapping[str, Offer]]] = {}

    async def curate(self, turn: Turn, offers: Mapping[str, Offer]) -> Mapping[str, Offer]:
        stocked = [s.kind for s in self._sources if any(shelf.entries for shelf in await s.shelves(turn))]
        key = (id(offers), *stocked)
        if key not in self._cached:
            if len(self._cached) > 256 or turn.mounts is not self._mounts:  # or it keeps replaced plugins alive
                self._mounts = turn.mounts
                self._cached = {}
            self._cached[key] = offers, self._choose(turn, offers, stocked)  # holding `offers` keeps its id taken
        return self._cached[key][1]

    def _choose(self, turn: Turn, offers: Mapping[str, Offer], stocked: list[str]) -> Mapping[str, Offer]:
        shown = {
            name: offer
            for name, offer in offers.items()
            if name not in _OWN and offer.tool.meta.get("source") in (None, *stocked)
        }
        loose = [name for name, offer in shown.items() if not self._is_pinned(name, offer)]
        paged = len(loose) > self._most
        searches = bool(stocked) and CONTEXTUAL_SEARCH in offers
        if paged and (problem := lacking()):
            if not self._warned:
                logging.getLogger("quiesce").warning("all %d tools go in each request, as %s", len(shown), problem)
            paged = False
            self._warned = True
        own = self._catalogue.offers(View(turn.mounts, turn.scope, {TOOLS: [*_OWN, *_composing(offers)]}))
        if paged:
            shown = {name: shown[name] for name in shown.keys() - loose} | {name: own[name] for name in _OWN}
        elif searches:
            shown[CONTEXTUAL_SEARCH] = own[CONTEXTUAL_SEARCH]
        return dict(sorted(shown.items()))

    def _is_pinned(self, name: str, offer: Offer) -> bool:
        names = name, offer.tool.name
        return bool(offer.tool.meta.get("pinned")) or any(fnmatchcase(n, p) for p in self._pinned for n in names)


def _composing(offers: Mapping[str, Offer]) -> list[str]:
    """With it in the list, the catalogue describes what each tool returns."""
    return [COMPOSE] if COMPOSE in offers else []


class PageEvictor:
    def evict(self, call: ToolCall, result: str, later: Sequence[ToolCall]) -> str | None:
        """A page stays if a later call names it. So does a skill that was the best hit: its use leaves no call."""
        if call.name != CONTEXTUAL_SEARCH:
            return None
        try:
            pages = msgspec.json.decode(result, type=Pages)
        except msgspec.DecodeError:
            return None
        named = msgspec.json.encode([(each.name, each.arguments) for each in later if each.name != call.name]).decode()
        used = [
            page
            for at, page in enumerate(pages.hits)
            if page.name in named or page.name.replace("-", "_") in named or (page.kind, at) == ("skill", 0)
        ]
        return result if used == pages.hits else msgspec.json.encode(Pages(used, _EVICTED)).decode()
