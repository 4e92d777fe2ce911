"""A tool that declares text may give a model a document. A program was checked against the declared type."""

from typing import Any

from quiesce import CallError, Turn
from quiesce.contracts.context import PROGRAM_DEPTH
from quiesce.contracts.messages import Image


def for_a_model(turn: Turn, document: Image) -> Any:
    if turn.context.get(PROGRAM_DEPTH):
        problem = f'"{document.name}" is a document, which a program cannot read: call this tool outside a program'
        raise CallError(problem, code="invalid", retry=False)
    return document
