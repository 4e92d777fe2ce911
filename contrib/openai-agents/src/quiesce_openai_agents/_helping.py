"""The models that a hosted agent's code asks, by themselves or through an agent in a tool or a guardrail."""

from functools import cache
from typing import Any

from agents import Model

from quiesce.adapters import Run, wrap_subclasses

from ._models import JournalledModel


@cache
def count_every_model() -> None:
    wrap_subclasses(Model, {"get_response": _whole, "stream_response": _streamed})


def _whole(get_response: Any) -> Any:
    async def get_response_in_a_turn(model: Model, *args: Any, **kwargs: Any) -> Any:
        if Run.helped() is None:
            return await get_response(model, *args, **kwargs)
        return await JournalledModel(model, is_aside=True).get_response(*args, **kwargs)

    return get_response_in_a_turn


def _streamed(stream_response: Any) -> Any:
    def stream_response_in_a_turn(model: Model, *args: Any, **kwargs: Any) -> Any:
        if Run.helped() is None:
            return stream_response(model, *args, **kwargs)
        return JournalledModel(model, is_aside=True).stream_response(*args, **kwargs)

    return stream_response_in_a_turn
