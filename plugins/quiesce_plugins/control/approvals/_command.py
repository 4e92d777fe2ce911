"""`quiesce approvals`."""

import getpass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from quiesce import InvalidInput
from quiesce.chat import Desk
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show_table, synchronous

approvals = typer.Typer(help="List and answer what turns are waiting for a person to decide.", rich_markup_mode=None)
By = Annotated[str | None, typer.Option(help="Who answers. By default, your login name.")]
_KINDS = {
    "approval": ("a call that awaits approval", "approve"),
    "question": ("a question", "answer"),
    "unknown": ("an interrupted call", "settle"),
}


@approvals.command("list")
@synchronous
async def list_(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show the open approvals, questions and unknown outcomes."""
    async with open_kernel(config) as kernel:
        rows = [msgspec.structs.asdict(question) for question in await Desk(kernel).pending()]
    for row in () if as_json else rows:
        row["expires"] = datetime.fromtimestamp(row["expires"], UTC).isoformat(timespec="minutes")
        row["args"] = msgspec.json.encode(row["args"]).decode()
    show_table(rows, ["id", "kind", "session", "expires", "tool", "args"], as_json=as_json)


@approvals.command()
def approve(id: str, by: By = None, config: ConfigOption = None) -> None:
    """Let a call run."""
    _answer(config, id, "approve", by, None)


@approvals.command()
def deny(
    id: str,
    reason: Annotated[str | None, typer.Option(help="What the caller is told.")] = None,
    by: By = None,
    config: ConfigOption = None,
) -> None:
    """Refuse a call, decline a question, or say that an interrupted call did not happen."""
    _answer(config, id, "deny", by, reason)


@approvals.command()
def answer(id: str, text: str, by: By = None, config: ConfigOption = None) -> None:
    """Answer a question."""
    _answer(config, id, "answer", by, text)


@approvals.command()
def settle(
    id: str, result: Annotated[str, typer.Argument(help="JSON.")] = "null", by: By = None, config: ConfigOption = None
) -> None:
    """Say that an interrupted call did happen, and give its result."""
    try:
        value = msgspec.json.decode(result)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(f"RESULT is not valid JSON: {error}") from None
    _answer(config, id, "settle", by, value)


@synchronous
async def _answer(config: Path | None, id: str, verb: str, by: str | None, value: Any) -> None:
    async with open_kernel(config) as kernel:
        desk = Desk(kernel)
        question = await desk.find(id)
        if question:
            what, fitting = _KINDS[question.kind]
            if verb not in (fitting, "deny"):  # or `answer ID no` would approve a call
                raise InvalidInput(f'"{id}" is {what}: use `quiesce approvals {fitting}` or `deny`')
        await desk.answer(id, verb != "deny", by=by or getpass.getuser(), answer=value)
