"""A session's history, for a person or a pipe."""

import sys
from typing import Annotated

import typer

from quiesce import InvalidInput, LogEntry, admin, suggest
from quiesce.cli import ConfigOption, JsonOption, compact, harmless, open_kernel, show, synchronous
from quiesce.contracts.messages import Image, Text, Thinking, ToolCall, ToolResult
from quiesce.shared.conversation import logged_message
from quiesce.shared.terminal import Screen

_STYLES = {"user": "bold", "call": "cyan", "result": "dim", "thinking": "dim", "error": "red", "failed": "red"}


@synchronous
async def log(
    session: str,
    turns: Annotated[bool, typer.Option("--turns", help="With --json, list whole turns and not entries.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Print a session's history."""
    async with open_kernel(config) as kernel:
        history = await admin.with_whole_errors(kernel, await kernel.history(session))
        if not history and session not in (known := await kernel.sessions()):
            raise InvalidInput(f'there is no session "{session}".{suggest(session, known)}')
    if as_json:
        entries = [{"turn": turn.number, "kind": e.kind, "data": e.data} for turn in history for e in turn.log]
        return show(history if turns else entries, as_json=True)
    screen = Screen() if sys.stdout.isatty() else None
    for turn in history:
        ending = [turn.status + (f": {turn.error}" if turn.error else ""), *(f"wrote {key}" for key in turn.wrote)]
        lines = [line for entry in turn.log for line in _lines(entry)]
        print(harmless(f"turn {turn.number}: {turn.event.subject} -> {turn.handler}"))
        for line in [*lines, ", ".join(ending)]:
            label, _, text = line.partition(": ")
            if not screen:
                print("  " + harmless(line).replace("\n", "\n    "))
            elif label == "assistant":
                screen.line("  assistant:", "bold")
                screen.markdown(text)
            else:
                screen.line("  " + line.replace("\n", "\n    "), _STYLES.get(label, ""))


def _lines(entry: LogEntry) -> list[str]:
    message = logged_message(entry)
    if message is None:
        return [f"{entry.kind}: {compact(entry.data)}"]
    return [line for block in message.content if (line := _block(message.role, block))]


def _block(role: str, block: object) -> str | None:
    match block:
        case Text(text):
            return f"{role}: {text.strip()}"
        case Thinking(text):
            return f"thinking: {text}"
        case Image(name=name):
            return f"{role}: [{name or 'image'}]"
        case ToolCall(_, name, arguments):
            return f"call: {name} {compact(arguments)}"
        case ToolResult(is_error=is_error):
            parts = [part.text if isinstance(part, Text) else f"[{part.name or 'image'}]" for part in block.parts]
            return f"{'error' if is_error else 'result'}: {' '.join(parts)}"
    return None
