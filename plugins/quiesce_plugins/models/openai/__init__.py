"""Any server that speaks OpenAI's Responses API or Chat Completions, through OpenAI's SDK."""

from contextlib import AbstractAsyncContextManager, aclosing

from quiesce import provide
from quiesce.contracts.model import Backend, Model

from ._settings import Settings


def _open(settings: Settings) -> AbstractAsyncContextManager[Model]:
    from ._model import OpenAIModel

    return aclosing(OpenAIModel(settings))


@provide
def openai() -> Backend:
    return Backend("openai", Settings, _open)
