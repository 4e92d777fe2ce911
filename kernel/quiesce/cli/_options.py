"""The options of commands that send a message."""

from typing import Annotated, Any

import typer

from .._values._context import check_context
from ._input import read_json


def _read_context(text: str) -> dict[str, Any]:
    return check_context(read_json(text, "--context"))


SessionOption = Annotated[str | None, typer.Option(help="The session to continue. By default, a new one.")]
ScopeOption = Annotated[str | None, typer.Option(help="Whom the session serves.")]
ContextOption = Annotated[
    dict[str, Any] | None,
    typer.Option(help='The message\'s context: a JSON object, or "@FILE".', metavar="JSON", parser=_read_context),
]
