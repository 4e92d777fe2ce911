"""`quiesce audit`."""

from typing import Annotated

import msgspec
import typer

from quiesce import InvalidInput
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show, show_table, synchronous
from quiesce.contracts.compiler import Compiler

from ._figures import Audit, audit_turns


@synchronous
async def audit(
    session: Annotated[str | None, typer.Argument(help="By default, every session.")] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show how much work stayed out of the model, and what it all cost."""
    async with open_kernel(config, role="inspector") as kernel:
        turns = [
            turn for name in ([session] if session else await kernel.sessions()) for turn in await kernel.history(name)
        ]
        if session and not turns:
            raise InvalidInput(f'session "{session}" has no finished turn')
        result = audit_turns(turns, kernel.mounts.tools)
        finder = kernel.mounts.services(Compiler).get("compiler")
        recurring = finder.recurring(turns, kernel.mounts) if finder else []
    if as_json:
        return show(msgspec.structs.asdict(result) | {"recurring": recurring}, as_json=True)
    show_table([msgspec.structs.asdict(step) for step in result.steps], ["name", "kind", "count"])
    print()
    show_table(_rows(result), ["figure", "value", "note"])
    if recurring:
        print("\nThese sequences recur. `quiesce skills compile --from-audit ID` makes a tool of one.")
        show_table(
            [msgspec.structs.asdict(each) for each in recurring[:10]], ["id", "turns", "saves_tokens", "tools", "flow"]
        )


def _rows(result: Audit) -> list[dict[str, str]]:
    def row(name: str, value: float | None, form: str, note: str = "") -> dict[str, str]:
        notes = filter(None, ["estimate" if name in result.estimated else "", note])
        return {
            "figure": name.replace("_", " "),
            "value": "-" if value is None else form.format(value),
            "note": "; ".join(notes),
        }

    return [
        row("context_efficiency", result.context_efficiency, "{:.0%}", "target above 70%"),
        row("determinism", result.determinism, "{:.0%}", "target above 80%"),
        row("tokens", sum(result.tokens.values()), "{:,.0f}"),
        row("tokens_per_decision", result.tokens_per_decision, "{:,.0f}"),
        row("cache_hit_rate", result.cache_hit_rate, "{:.0%}"),
        row("kept_out_tokens", result.kept_out_tokens, "{:,}"),
        row("cost", result.cost, "${:.4f}", f"no price for {', '.join(result.unpriced)}" if result.unpriced else ""),
    ]
