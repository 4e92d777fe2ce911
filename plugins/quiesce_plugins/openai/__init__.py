"""Any server that speaks OpenAI's Chat Completions, through OpenAI's SDK."""

from contextlib import aclosing

from quiesce import provide
from quiesce.contracts.model import Backend

from ._model import ChatModel
from ._settings import Settings


@provide
def openai() -> Backend:
    return Backend("openai", Settings, lambda settings: aclosing(ChatModel(settings)))
