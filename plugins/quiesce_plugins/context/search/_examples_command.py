"""`quiesce examples`."""

from fnmatch import fnmatchcase
from typing import Annotated, Any

import anyio
import typer

from quiesce import Committed, InvalidInput, Kernel, admin
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show, synchronous
from quiesce.contracts.names import model_call
from quiesce.contracts.tools import Catalogue, Offer, View
from quiesce.contracts.usage import TOKENS
from quiesce.shared.progress import progress_bar

from ._examples import WRITTEN, Examples, changed
from ._writing import WRITE, Order, digest

_AT_ONCE = 8


def _described(offer: Offer) -> str:
    arguments = ", ".join(offer.spec.input_schema.get("properties", ()))
    return f"{offer.spec.name}({arguments})\n{offer.tool.description[:4000]}"


@synchronous
async def examples(
    tools: Annotated[list[str] | None, typer.Argument(help="Names or patterns. By default, every tool.")] = None,
    model: Annotated[str, typer.Option(help="The model that writes them.")] = "default",
    count: Annotated[int, typer.Option(min=1, max=20, help="For each tool.")] = 5,
    again: Annotated[
        bool, typer.Option("--again", help="Also for the tools that have some and are unchanged.")
    ] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove them.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Have a model write example requests for each tool, which help a search to find it. Exits 1 if some get none."""

    def is_named(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in tools or ["*"])

    async with open_kernel(config, role="caller") as kernel:
        stored = await kernel.scan(WRITTEN, type=Examples)
        if remove:
            gone = {key: each.tool for key, each in stored.items() if is_named(each.tool)}
            for key in gone:
                await kernel.delete(key)
            await kernel.put(changed(WRITTEN), kernel.clock())
            return show({"removed": [*gone.values()]} if as_json else f"removed the examples of {len(gone)} tools")
        if model_call(model) not in kernel.mounts.tools:
            raise InvalidInput(f'there is no model "{model}": add [models.{model}], or give --model')
        offers = [each.offers(View(kernel.mounts)) for each in kernel.mounts.services(Catalogue).values()]
        findable = {name: o for each in offers for name, o in each.items() if not o.tool.meta.get("pinned")}
        described = {name: _described(offer) for name, offer in findable.items() if is_named(name)}
        if not described:
            raise InvalidInput("no tool that a search can find has such a name" if tools else "there are no tools")
        digests = {} if again else {each.tool: each.digest for each in stored.values()}
        orders = [
            Order(name, text, model, count) for name, text in described.items() if digests.get(name) != digest(text)
        ]
        written, failed, tokens = await _write_all(kernel, orders)
    lines = [f"{name}: {text}" for name, texts in sorted(written.items()) for text in texts]
    lines += [f"{name} got none: {problem}" for name, problem in failed.items()]
    lines += [
        f"wrote examples for {len(written)} tools, with {tokens:,} tokens; {len(described) - len(orders)} had them"
    ]
    show({"written": written, "failed": failed, "tokens": tokens} if as_json else "\n".join(lines))
    raise typer.Exit(bool(failed))


async def _write_all(kernel: Kernel, orders: list[Order]) -> tuple[dict[str, Any], dict[str, str], int]:
    """Each tool is a turn of its own, so an interrupted run keeps its work. It stops when the model fails."""
    written = dict[str, Any]()
    failed = dict[str, str]()
    tokens = list[float]()
    queue = iter(orders)

    async def work() -> None:
        for order in queue:
            ending = await kernel.run(WRITE, order, through_waits=True)
            tokens.extend(call.amounts.get(name, 0) for call in getattr(ending, "usage", ()) for name in TOKENS)
            await admin.delete_session(kernel, ending.session)
            if not isinstance(ending, Committed):
                failed[order.tool] = getattr(ending, "error", "")
                return
            if ending.result:
                written[order.tool] = ending.result
            else:
                failed[order.tool] = "the model's reply held no request"
            advance("tools", len(written) + len(failed), len(orders))

    with progress_bar() as advance:
        async with anyio.create_task_group() as tasks:
            for _ in range(_AT_ONCE):
                tasks.start_soon(work)
    return written, failed, int(sum(tokens))
