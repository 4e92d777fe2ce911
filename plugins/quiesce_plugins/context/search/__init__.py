"""Contextual search, and the paging of tools. Nothing heavy is imported until something is searched."""

from pathlib import Path
from typing import Annotated

import msgspec

from quiesce import Config, provide, settings
from quiesce.contracts.compaction import Evictor
from quiesce.contracts.search import Embedder, Reranker, Search, Source
from quiesce.contracts.tools import Catalogue, Curator

from ._embedder import OnnxEmbedder
from ._finder import Finder, Fusion
from ._paging import PageEvictor, PagingCurator, call_tool, contextual_search
from ._tools import ToolSource

__all__ = ["call_tool", "contextual_search"]


@settings
class Settings(msgspec.Struct):
    model: str = "Xenova/all-MiniLM-L6-v2"  # on the Hugging Face hub, or a folder
    folder: Path | None = None
    max_tools: Annotated[int, msgspec.Meta(ge=0)] = 20
    pinned: list[str] = []
    min_score: float = 0.2


@provide
def tool_source(catalogue: Catalogue) -> ToolSource:
    return ToolSource(catalogue)


@provide
def search(
    own: Settings,
    config: Config,
    tools: ToolSource,
    sources: list[Source],
    embedder: Embedder | None,
    reranker: Reranker | None,
) -> Search:
    folder = own.folder or (None if config.url == "memory://" else config.root / ".quiesce" / "index")
    embedder = embedder or OnnxEmbedder(own.model, config.root)
    return Finder([tools, *sources], embedder, reranker or Fusion(), folder, own.min_score)


@provide
def curator(own: Settings, catalogue: Catalogue, sources: list[Source]) -> Curator:
    return PagingCurator(catalogue, sources, own.max_tools, own.pinned)


@provide
def page_evictor() -> Evictor:
    return PageEvictor()
