"""The commands that show what is there."""

from typing import Annotated, Any

import msgspec
import typer

from .. import Handler, Mount, Tool, Trigger, admin
from ._command import ConfigOption, JsonOption, compact, open_kernel, show, show_table, synchronous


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
    rows = [{"key": key, "value": value if as_json else compact(value)} for key, value in values.items()]
    show_table(rows, ["key", "value"], as_json=as_json)


@synchronous
async def mounts(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show the mount table: tools, handlers, triggers and services."""
    async with open_kernel(config, role="inspector") as kernel:
        rows = [_describe(mount) for mount in kernel.mounts.all if mount.plugin]
    remote = ["workers"] if any("workers" in row for row in rows) else []
    rows.sort(key=lambda row: (row["kind"], row["name"]))
    show_table(rows, ["name", "kind", "plugin", *remote, "effect", "description"], as_json=as_json)


def _describe(mount: Mount) -> dict[str, Any]:
    service = mount.service
    row: dict[str, Any] = {"name": mount.name, "kind": "service", "plugin": mount.plugin, "contract": mount.contract}
    if isinstance(service, Tool):
        for name in ("kind", "effect", "description", "input_schema", "output_schema"):
            row[name] = getattr(service, name)
        if "workers" in service.meta:
            row["workers"] = service.meta["workers"]
    elif isinstance(service, Trigger):
        row["kind"] = "trigger"
        row["description"] = f"{service.subject} -> {service.handler}"
    elif isinstance(service, Handler):
        row["kind"] = "handler"
    else:
        row["description"] = mount.contract
    return row


@synchronous
async def plugins(context: typer.Context, as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show the plugins that a worker would load here, and why any fails here or on a running worker."""
    if context.invoked_subcommand is None:
        async with open_kernel(config, role="inspector") as kernel:
            rows = {status.name: msgspec.structs.asdict(status) for status in kernel.plugins}
            for name, is_loaded in (await admin.kept_orders(kernel)).items():
                if not (is_loaded and name in rows):
                    order = f"plugins {'load' if is_loaded else 'unload'} --keep"
                    rows[name] = {"name": name, "state": "absent", "source": order, "error": None}
            for worker in await admin.workers(kernel):
                _add_troubles(rows, worker)
        show_table([*rows.values()], ["name", "state", "source", "error"], as_json=as_json)


def _add_troubles(rows: dict[str, dict[str, Any]], worker: admin.Worker) -> None:
    for name, error in worker.errors.items():
        row = rows.setdefault(name, {"name": name, "state": "active", "source": "", "error": None})
        if row["state"] == "active":
            row["state"] = worker.plugins[name]
        told = f"on worker {worker.id}: {error}"
        row["error"] = f"{row['error']}; {told}" if row["error"] else told
