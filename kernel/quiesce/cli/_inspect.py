"""The commands that show what is there."""

import sys
from typing import Annotated, Any

import msgspec
import typer

from .. import Handler, InvalidInput, LogEntry, Mount, Tool, Trigger, _json, admin
from .._errors import suggest
from ..contracts.messages import MESSAGE, Image, Message, Text, Thinking, ToolCall, ToolResult
from ._command import ConfigOption, JsonOption, harmless, open_kernel, show, show_table, synchronous
from ._screen import Screen

_STYLES = {"user": "bold", "call": "cyan", "result": "dim", "thinking": "dim", "error": "red", "failed": "red"}


@synchronous
async def state_get(key: str, as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Print a committed value. Exits 1 if the key is not set."""
    async with open_kernel(config) as kernel:
        value = await kernel.get(key, msgspec.UNSET)
    if value is msgspec.UNSET:
        typer.echo(f'"{key}" is not set', err=True)
        raise typer.Exit(1)
    show(value, as_json=as_json)


@synchronous
async def state_list(
    collection: Annotated[str, typer.Argument(help="Such as orders. By default, every key.")] = "",
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Print the keys of a collection, with their values."""
    async with open_kernel(config) as kernel:
        values = await kernel.scan(collection)
    rows = [{"key": key, "value": value if as_json else _compact(value)} for key, value in values.items()]
    show_table(rows, ["key", "value"], as_json=as_json)


@synchronous
async def log(
    session: str,
    turns: Annotated[bool, typer.Option("--turns", help="With --json, list whole turns and not entries.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Print a session's history."""
    async with open_kernel(config) as kernel:
        history = await kernel.history(session)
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
    try:
        message = _json.convert(entry.data, Message) if entry.kind == MESSAGE else None
    except InvalidInput:  # a plugin's own entry of the same kind
        message = None
    if message is None:
        return [f"{entry.kind}: {_compact(entry.data)}"]
    return [line for block in message.content if (line := _block(message.role, block))]


def _block(role: str, block: object) -> str | None:
    match block:
        case Text(text):
            return f"{role}: {text.strip()}"
        case Thinking(text):
            return f"thinking: {text}"
        case Image():
            return f"{role}: [image]"
        case ToolCall(_, name, arguments):
            return f"call: {name} {_compact(arguments)}"
        case ToolResult(_, content, is_error):
            parts = [content] if isinstance(content, str) else [getattr(part, "text", "[image]") for part in content]
            return f"{'error' if is_error else 'result'}: {' '.join(parts)}"
    return None


def _compact(value: Any) -> str:
    return _json.dumps(value).decode()


@synchronous
async def mounts(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show the mount table: tools, models, handlers, triggers and services."""
    async with open_kernel(config, role="inspector") as kernel:
        rows = [_describe(mount) for mount in kernel.mounts.mounts if mount.plugin]
    remote = ["workers"] if any("workers" in row for row in rows) else []
    rows.sort(key=lambda row: (row["kind"], row["name"]))
    show_table(rows, ["name", "kind", "plugin", *remote, "effect", "description"], as_json=as_json)


def _describe(mount: Mount) -> dict[str, Any]:
    service = mount.service
    row: dict[str, Any] = {"name": mount.name, "kind": "service", "plugin": mount.plugin, "contract": mount.contract}
    if isinstance(service, Tool):
        row |= {
            name: getattr(service, name) for name in ("kind", "effect", "description", "input_schema", "output_schema")
        }
        return row | ({"workers": service.meta["workers"]} if "workers" in service.meta else {})
    if isinstance(service, Trigger):
        return row | {"kind": "trigger", "description": f"{service.subject} -> {service.handler}"}
    return row | ({"kind": "handler"} if isinstance(service, Handler) else {"description": mount.contract})


@synchronous
async def plugins(context: typer.Context, as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show the plugins that a worker would load here, and why any fails."""
    if context.invoked_subcommand is None:
        async with open_kernel(config, role="inspector") as kernel:
            rows = [msgspec.structs.asdict(status) for status in kernel.plugins]
        show_table(rows, ["name", "state", "source", "error"], as_json=as_json)


@synchronous
async def dead_list(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show the turns that failed for good."""
    async with open_kernel(config) as kernel:
        rows = [msgspec.structs.asdict(letter) for letter in await admin.dead_letters(kernel)]
    show_table(rows, ["id", "session", "handler", "effects", "error"], as_json=as_json)


@synchronous
async def triggers_list(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show the triggers of this config, and those that other workers have recorded."""
    async with open_kernel(config, role="inspector") as kernel:
        recorded = {trigger.name: trigger for trigger in await admin.triggers(kernel)}
        triggers = recorded | dict(kernel.mounts.triggers)
    rows: list[dict[str, Any]] = [
        msgspec.structs.asdict(trigger) | {"recorded": name in recorded} for name, trigger in triggers.items()
    ]
    for row in rows:  # a filtered trigger is mounted as its gate, which carries what the config said
        if entry := row["options"].get("entry"):
            row |= {"session": None, "handler": f"agent:{entry.get('agent', 'default')}", **entry, "options": {}}
    filters = [name for name in ("when", "cooldown", "rule", "debounce") if any(name in row for row in rows)]
    show_table(rows, ["name", "subject", "handler", "session", "recorded", *filters], as_json=as_json)
