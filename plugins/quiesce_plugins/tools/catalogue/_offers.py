"""Which tools a turn is offered, and under which names."""

import builtins
import logging
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property

from quiesce import Generation, Tool
from quiesce.contracts.context import AGENT, TOOLS
from quiesce.contracts.model import ToolSpec
from quiesce.contracts.names import COMPOSE
from quiesce.contracts.tools import Viewer
from quiesce.shared.schemas import plain_object

from . import _stubs
from ._docstrings import move_descriptions
from ._names import FOR_PROVIDERS, aliases

# A program needs these names for itself, and so do the stubs.
_RESERVED = {*dir(builtins), "Any", "Literal", "NotRequired", "TypedDict", "asyncio", "json"} - {"help", "exit", "quit"}
_CACHED = 256


class _Offer:
    def __init__(self, tool: Tool, name: str, alias: str, for_programs: bool) -> None:
        self.tool = tool
        self.alias = alias
        self.name = name if FOR_PROVIDERS.fullmatch(name) else alias
        self._for_programs = for_programs

    @cached_property
    def spec(self) -> ToolSpec:
        description, schema = move_descriptions(self.tool.description, plain_object(self.tool.input_schema))
        notes = [description]
        if self._for_programs:  # providers have no field for these, and a program cannot be written without them
            renamed = [
                f"{key} for {name}" for key, name in {self.alias: self.name, **self.parameters}.items() if key != name
            ]
            returns = _stubs.sketch(self.tool.output_schema)
            notes += [f"Returns {returns}."] if returns not in ("Any", "None") else []
            notes += [f"In programs write {', '.join(renamed)}."] if renamed else []
        return ToolSpec(self.name, "\n".join(filter(None, notes)), schema)

    @cached_property
    def stub(self) -> str:
        return _stubs.stub(self.alias, self.tool, self.spec.input_schema)

    @cached_property
    def parameters(self) -> Mapping[str, str]:
        return _stubs.parameters(self.tool)


class Offers:
    def __init__(self) -> None:
        self._mounts: Generation | None = None
        self._scopes: set[str | None] = set()  # those with tools of their own; all others share one list
        self._cached: dict[object, dict[str, _Offer]] = {}

    def offers(self, viewer: Viewer) -> Mapping[str, _Offer]:
        if viewer.mounts is not self._mounts or len(self._cached) > _CACHED:
            self._mounts = viewer.mounts
            self._cached = {}
            self._scopes = {tool.meta["scope"] for tool in viewer.mounts.tools.values() if "scope" in tool.meta}
        patterns = viewer.context.get(TOOLS)
        key = None if patterns is None else tuple(patterns), viewer.scope if viewer.scope in self._scopes else False
        if key not in self._cached:
            self._cached[key] = _build(viewer, key[0])
        return self._cached[key]


def _build(viewer: Viewer, patterns: tuple[str, ...] | None) -> dict[str, _Offer]:
    mounted = viewer.mounts.tools
    tools = dict[str, Tool]()
    for tool in mounted.values():
        if tool.kind == "tool" and tool.meta.get("scope", viewer.scope) == viewer.scope:
            wanted = tool.meta.get("name", tool.name)
            tools[tool.name if wanted in mounted else wanted] = tool
    alias = aliases(tools, _RESERVED)  # over all of them, so that a tool has one alias for every agent
    if patterns is not None:
        matched = {
            p: [n for n, tool in tools.items() if fnmatchcase(n, p) or fnmatchcase(tool.name, p)] for p in patterns
        }
        tools = {name: tools[name] for names in matched.values() for name in names}
        for pattern in (pattern for pattern, names in matched.items() if not names and "*" not in pattern):
            logging.getLogger("quiesce").warning(
                'agent "%s" lists "%s", which is no tool', viewer.context.get(AGENT), pattern
            )
    offers = [_Offer(tool, name, alias[name], COMPOSE in tools) for name, tool in sorted(tools.items())]
    return {offer.name: offer for offer in offers}
