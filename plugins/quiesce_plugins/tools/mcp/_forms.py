"""Putting a server's question to a person, and reading their answer as the form that the server sent."""

from contextlib import suppress
from typing import Any

import msgspec
from mcp import types

from quiesce import CallError, InvalidInput, Turn, convert
from quiesce.contracts.control import Approvals, Verdict
from quiesce.contracts.tools import Lenience, Schemas

_YES_OR_NO = {"yes": True, "y": True, "no": False, "n": False}
_Content = dict[str, str | int | float | bool | list[str]]


async def ask(turn: Turn, server: str, tool: str, question: dict[str, Any]) -> types.ElicitResult:
    """One with nothing to fill in is an approval. An answer that does not fit is asked for again, with the reason."""
    desk = turn.mounts.services(Approvals).get("approvals")
    if not desk:
        raise CallError(f'MCP server "{server}" has a question, and the plugin "approvals" is not active', retry=False)
    name = _mounted_name(turn, server, tool)
    form = question.get("requested_schema", {})
    shown = {"question": question["message"], "server": server}
    if not form.get("properties"):
        verdict = await desk.ask(
            turn, "approval", name, shown | ({"url": question["url"]} if "url" in question else {})
        )
        return _unanswered(verdict) or types.ElicitResult(action="accept", content=None if "url" in question else {})
    fields = form["properties"]
    if len(fields) > 1:  # for those who are shown only the text
        named = (f"{name} (needed)" if name in form.get("required", ()) else name for name in fields)
        shown["question"] += f"\nFields: {', '.join(named)}"
    asked = shown["question"]
    while True:
        verdict = await desk.ask(turn, "question", name, shown | {"form": form})
        try:
            return _unanswered(verdict) or types.ElicitResult(action="accept", content=_filled(turn, form, verdict))
        except InvalidInput as error:
            shown["question"] = f"{asked}\nThe last answer does not fit: {error}"


def _mounted_name(turn: Turn, server: str, tool: str) -> str:
    origin = {"server": server, "tool": tool}
    return next((name for name, each in turn.mounts.tools.items() if each.meta.get("mcp") == origin), tool)


def _unanswered(verdict: Verdict) -> types.ElicitResult | None:
    if verdict.outcome == "approved":
        return None
    return types.ElicitResult(action="decline" if verdict.outcome == "denied" else "cancel")


def _filled(turn: Turn, form: dict[str, Any], verdict: Verdict) -> Any:
    """An object, as data or as JSON. Where only one field needs a value, that value alone will do."""
    fields = {name: field for name, field in form["properties"].items() if isinstance(field, dict)}
    defaults = {name: field["default"] for name, field in fields.items() if field.get("default") is not None}
    answer = verdict.answer
    if isinstance(answer, str) and answer.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            answer = msgspec.json.decode(answer)
    if not isinstance(answer, dict):
        needed = [name for name in form.get("required", ()) if name not in defaults] or [*fields]
        if len(needed) != 1:
            raise InvalidInput(f"give a JSON object with {', '.join(needed)}")
        answer = {needed[0]: answer}
    unknown = answer.keys() - fields.keys()
    if unknown:
        raise InvalidInput(f'there is no field "{min(unknown)}"')
    content = defaults | {name: _as_typed(value, fields[name]) for name, value in answer.items() if value is not None}
    for lenience in turn.mounts.services(Lenience).values():
        content = lenience.read(form, content)
    for schemas in turn.mounts.services(Schemas).values():
        try:
            validate = schemas.validator(form)
        except InvalidInput:  # no answer could mend that, and the server checks for itself
            continue
        validate(content)
    return convert(content, _Content)


def _as_typed(value: Any, field: dict[str, Any]) -> Any:
    if field.get("type") == "boolean" and isinstance(value, str):
        return _YES_OR_NO.get(value.strip().lower(), value)
    return value
