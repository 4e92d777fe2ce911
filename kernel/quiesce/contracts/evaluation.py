"""Evaluation: what a scorer is shown of a case's run, and what stands in for the result of an effect."""

from collections.abc import Awaitable, Mapping
from typing import Any, Protocol

import msgspec

from .messages import Message
from .schemas import resolve

__all__ = ["Made", "Run", "Score", "Scorer", "placeholder"]

_SAMPLES = {"string": "dry-run", "integer": 0, "number": 0, "boolean": True, "array": []}


class Made(msgspec.Struct):
    """A call to a tool, by the agent, a program, another tool or a subagent."""

    name: str
    arguments: dict[str, Any]
    effect: bool = False
    refused: str | None = None  # why it was stopped before the tool, or its stand-in, could run
    failed: bool = False


class Run(msgspec.Struct):
    """What an agent did. `text` and `output` are its last answer's, and `state` has every key of the ledger."""

    messages: list[Message]
    calls: list[Made]
    text: str
    output: Any
    state: Mapping[str, Any]


class Score(msgspec.Struct, frozen=True):
    passed: bool
    reason: str = ""


class Scorer(Protocol):
    """Provide one, and a case names it by the function that provides it: `"scorers": {NAME: SETTINGS}`."""

    def score(self, run: Run, settings: Any) -> Score | Awaitable[Score]: ...


def placeholder(schema: Mapping[str, Any]) -> Any:
    """What a dry run returns: the least that fits a tool's result type."""
    return _sample(schema, schema, 0)


def _sample(schema: Any, root: Mapping[str, Any], depth: int) -> Any:
    if not isinstance(schema, Mapping) or depth > 8:
        return None
    if "$ref" in schema or schema.get("anyOf"):
        inner = resolve(root, schema["$ref"]) if "$ref" in schema else schema["anyOf"][0]
        return _sample(inner, root, depth + 1)
    if schema.get("type") == "object":
        return {name: _sample(inner, root, depth + 1) for name, inner in schema.get("properties", {}).items()}
    return schema["enum"][0] if schema.get("enum") else _SAMPLES.get(str(schema.get("type")))
