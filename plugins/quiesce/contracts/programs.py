"""Running model-written Python in the sandbox. A refusal or a failure is a `CallError` that names the line."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

import msgspec

from quiesce import Turn

__all__ = ["Programs", "Signature"]


class Signature(msgspec.Struct):
    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]


class Programs(Protocol):
    def signature(self, code: str) -> Signature:
        """The contract of the typed `async def` that the code ends with."""

    async def run(self, turn: Turn, code: str) -> Any:
        """Check a program against the tools that the turn is offered, run it, and return its last expression."""

    async def check(self, turn: Turn, code: str) -> str:
        """Check a program and run none of it. Returns a digest of it and of the contracts of the tools that it uses."""

    async def call(self, turn: Turn, code: str, function: str, args: Mapping[str, Any], checked: str = "") -> Any:
        """Await a function that the code defines. It is checked first, unless its digest is still `checked`."""

    async def rehearse(
        self, code: str, functions: Mapping[str, Callable[..., Awaitable[Any]]], inputs: Mapping[str, Any]
    ) -> Any:
        """Run code with the given functions in place of tools. Nothing is checked, and nothing else is reached."""
