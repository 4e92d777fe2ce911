"""Gemini, Bedrock, Vertex, Azure, Mistral and every other provider that Pydantic AI reaches."""

from contextlib import AbstractAsyncContextManager, aclosing

from quiesce import provide
from quiesce.contracts.model import Backend, Model

from ._settings import Settings


def _open(settings: Settings) -> AbstractAsyncContextManager[Model]:
    from ._model import LazyModel

    return aclosing(LazyModel(settings))


@provide
def pydantic_ai() -> Backend:
    return Backend("pydantic-ai", Settings, _open)
