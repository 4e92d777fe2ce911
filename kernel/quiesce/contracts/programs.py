"""Running model-written Python in the sandbox. A refusal or a failure is a `CallError` that names the line."""

from collections.abc import Mapping
from typing import Any, Protocol

from quiesce import Turn

__all__ = ["Programs"]


class Programs(Protocol):
    async def run(self, turn: Turn, code: str) -> Any:
        """Check a program against the tools that the turn is offered, run it, and return its last expression."""

    async def check(self, turn: Turn, code: str) -> str:
        """Check a program and run none of it. Returns a digest of it and of the contracts of the tools that it uses."""

    async def call(self, turn: Turn, code: str, function: str, args: Mapping[str, Any], checked: str = "") -> Any:
        """Await a function that the code defines. It is checked first, unless its digest is still `checked`."""
