"""How a tool call ended, and its form in the journal."""

from typing import Any, NamedTuple

import msgspec

from quiesce.contracts.messages import ToolResult

_MORE = "quiesce.outcome"


class Outcome(NamedTuple):
    """`value` is JSON: the result as hooks and people see it, or if the call `failed`, what the model is told.

    `native` is JSON too, for what only the framework understands.
    `live` is the framework's own object. It is not stored, so it is None when the journal or a hook answers.
    """

    value: Any
    failed: bool = False
    native: Any = None
    live: Any = None
    is_final: bool = True  # False if the framework will make the call again, after an approval say
    code: str | None = None  # of the `CallError`, if that is why it failed

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else msgspec.json.encode(self.value).decode()

    def shown(self, call_id: str) -> ToolResult:
        return ToolResult(call_id, self.text, self.failed)


def pack(outcome: Outcome, changes: Any) -> Any:
    """Most results are stored bare, so that a hook, a stand-in or an operator deals with the value alone."""
    if outcome.native is None and outcome.is_final and not (outcome.failed or changes or _is_packed(outcome.value)):
        return outcome.value
    more = {"failed": outcome.failed, "native": outcome.native, "is_final": outcome.is_final, "changes": changes}
    return {"value": outcome.value, _MORE: more}


def unpack(result: Any) -> tuple[Outcome, Any]:
    if not _is_packed(result):
        return Outcome(result), None
    more = result[_MORE]
    return Outcome(result["value"], more["failed"], more["native"], is_final=more["is_final"]), more["changes"]


def _is_packed(result: Any) -> bool:
    return isinstance(result, dict) and _MORE in result
