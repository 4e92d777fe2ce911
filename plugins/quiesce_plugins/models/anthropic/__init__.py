"""Claude, through Anthropic's SDK."""

from contextlib import aclosing

from quiesce import provide
from quiesce.contracts.model import Backend

from ._model import Claude
from ._settings import Settings


@provide
def anthropic() -> Backend:
    return Backend("anthropic", Settings, lambda settings: aclosing(Claude(settings)))
