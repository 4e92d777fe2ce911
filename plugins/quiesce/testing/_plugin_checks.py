"""`check_plugin`: the search for a story that breaks an invariant, with every model scripted."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from random import Random
from typing import Any

import msgspec
from hypothesis import strategies as st

from quiesce import Event
from quiesce.contracts.messages import ToolCall
from quiesce.contracts.model import Request

from ._stories import World, search_stories


def check_plugin(
    plugin: Any,
    events: Sequence[Event] | st.SearchStrategy[Event],
    invariant: Callable[[World], Any],
    *,
    fakes: Mapping[type, Callable[[], Any]] | None = None,
    model: Callable[[Request, Random], Any] | None = None,
    upgrade: Any = None,
    config: Mapping[str, Any] | None = None,
    examples: int = 100,
) -> None:
    """Search for a story that breaks an invariant, and raise `Violation` with the shortest. Call it from a plain `def`.

    `invariant(world)` asserts, and may be async. `fakes` make the services of each run. `model(request, random)` is the
    default model, and should vary its words by chance. `upgrade` is the plugin's next version.
    """
    search_stories(
        plugin,
        events,
        invariant,
        fakes=fakes or {},
        upgrade=upgrade,
        make_config=lambda: _with_scripted_models(config or {}, model),
        examples=examples,
    )


def _with_scripted_models(given: Mapping[str, Any], model: Callable[[Request, Random], Any] | None) -> dict[str, Any]:
    chance, ids = Random(0), count()

    def reply(request: Request) -> Any:
        said = model(request, chance) if model else "ok"
        fresh = (msgspec.structs.replace(b, id=f"call_{next(ids)}") if isinstance(b, ToolCall) else b for b in said)
        return list(fresh) if isinstance(said, list) else said

    models = {name: {"backend": "scripted", "function": reply} for name in ["default", *given.get("models", ())]}
    return {**given, "models": models}
