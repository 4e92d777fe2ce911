"""Contextual search, and the paging of tools. Nothing heavy is imported until something is searched."""

from pathlib import Path
from typing import Annotated

import msgspec

from quiesce import Config, Kernel, hookimpl, provide, settings
from quiesce.contracts.compaction import Evictor
from quiesce.contracts.keys import Cleanup
from quiesce.contracts.search import Embedder, Reranker, Search, Source
from quiesce.contracts.tools import Catalogue, Curator
from quiesce.lowlevel import is_encrypted

from ._embedder import DEFAULT_MODEL, OnnxEmbedder
from ._examples import Teacher, forget_session
from ._finder import Finder, Fusion
from ._paging import PageEvictor, PagingCurator, call_tool, contextual_search
from ._tools import ToolSource
from ._writing import write_examples

__all__ = ["call_tool", "contextual_search", "write_examples"]


@settings
class Settings(msgspec.Struct):
    model: str = DEFAULT_MODEL  # on the Hugging Face hub, or a folder
    folder: Path | None = None
    max_tools: Annotated[int, msgspec.Meta(ge=0)] = 20
    pinned: list[str] = []
    min_score: float = 0.2
    learn: bool = True


@provide
def tool_source(catalogue: Catalogue) -> ToolSource:
    return ToolSource(catalogue)


@provide
def teacher(own: Settings, kernel: Kernel, catalogue: Catalogue) -> Teacher:
    return Teacher(kernel, catalogue, learns=own.learn)


@provide
def search(
    own: Settings,
    kernel: Kernel,
    teacher: Teacher,
    config: Config,
    tools: ToolSource,
    sources: list[Source],
    embedder: Embedder | None,
    reranker: Reranker | None,
) -> Search:
    stays_in_memory = config.url == "memory://" or is_encrypted(kernel)  # a text can be guessed from its vector
    folder = own.folder or (None if stays_in_memory else config.root / ".quiesce" / "index")
    embedder = embedder or OnnxEmbedder(own.model, config.root)
    return Finder(kernel, [tools, *sources], teacher, embedder, reranker or Fusion(), folder, own.min_score)


@provide
def curator(own: Settings, catalogue: Catalogue, sources: list[Source]) -> Curator:
    return PagingCurator(catalogue, sources, own.max_tools, own.pinned)


@provide
def page_evictor() -> Evictor:
    return PageEvictor()


@hookimpl
async def delete_session(session: str, scope: str | None, cleanup: Cleanup, kernel: Kernel) -> None:
    await forget_session(kernel, session, scope, cleanup)
