"""Tools as models and programs see them.

These keys of `Tool.meta` have a shared meaning:
- "external": true if it calls an outside service; "price": what one call costs, in dollars.
- "name": what to offer it as, where no mounted tool has that name; "scope": the only scope that is offered it.
- "ask": true if a call needs approval wherever no permission names it.
- "local": true if other workers must not be offered it.
- "pinned": true if it stays in the prompt when other tools are paged out.
- "skill": the skill that it was compiled from, which a search then leaves out.
- "examples": requests that it answers, which help a search to find it.
- "two_forms": true if its result may be fuller for a model than its type says. See `for_model`.
- "source": a kind of search entry. The tool is left out of the prompt while there is none of that kind.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol

from quiesce import Generation, Tool, Turn

from .context import FOR_MODEL
from .model import ToolSpec

__all__ = ["Catalogue", "Curator", "Lenience", "Offer", "Pager", "Schemas", "View", "Viewer", "for_model"]


def for_model(turn: Turn, tool: Tool) -> Turn:
    """The turn on which to call a tool whose result goes straight to a model."""
    return turn.with_context(**{FOR_MODEL: True}) if tool.meta.get("two_forms") else turn


class Schemas(Protocol):
    """For JSON Schemas from elsewhere. No reference is ever fetched, and an invalid schema raises `InvalidInput`."""

    def validator(self, schema: Mapping[str, Any]) -> Callable[[Any], Any]:
        """A function that returns its argument, or raises `InvalidInput` if it does not fit."""

    def tool(
        self, name: str, run: Callable[[Turn, Any], Awaitable[Any]], input_schema: Mapping[str, Any], **fields: Any
    ) -> Tool:
        """A `Tool` whose arguments are checked against its schema. `fields` are the other fields of `Tool`."""


class Lenience(Protocol):
    def read(self, schema: Mapping[str, Any], value: Any) -> Any:
        """A model's value, with each part that the schema refuses read as another type if just one fits, such as "4"
        as 4. It checks nothing: what it cannot mend stays as it is."""


class Offer(Protocol):
    """One tool, under names that providers and Python accept."""

    @property
    def tool(self) -> Tool: ...

    @property
    def alias(self) -> str:
        """Its name in a program."""

    @property
    def spec(self) -> ToolSpec:
        """What a model is sent: a plain object schema whose references all resolve."""

    @property
    def stub(self) -> str:
        """Python source that declares it as an async function, with its types."""

    @property
    def parameters(self) -> Mapping[str, str]:
        """The real name of each of the stub's parameters."""


class Viewer(Protocol):
    """What decides which tools and entries can be seen. A `Turn` is one, and so is a `View`."""

    @property
    def mounts(self) -> Generation: ...

    @property
    def scope(self) -> str | None: ...

    @property
    def context(self) -> Mapping[str, Any]: ...


class View(NamedTuple):
    mounts: Generation
    scope: str | None = None
    context: Mapping[str, Any] = {}


class Catalogue(Protocol):
    def offers(self, viewer: Viewer) -> Mapping[str, Offer]:
        """The tools that the viewer's scope and its `context["tools"]` patterns allow, sorted, by their spec's name."""


class Curator(Protocol):
    async def curate(self, turn: Turn, offers: Mapping[str, Offer]) -> Mapping[str, Offer]:
        """The tools that go in the prompt. The turn's other `offers` can still be called."""


class Pager(Protocol):
    async def store(self, turn: Turn, value: Any, text: str) -> str:
        """Keep a value, however short its `text`, and return its handle."""

    async def page(self, turn: Turn, value: Any, text: str) -> str:
        """What enters the context for a result: its `text`, or if that is long, a handle to its `value`."""
