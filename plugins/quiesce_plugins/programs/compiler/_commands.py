"""The compiler's verbs of `quiesce skills`."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from quiesce import InvalidInput, Kernel, convert
from quiesce.cli import ConfigOption, JsonOption, open_kernel, read_json, show, show_table, synchronous
from quiesce.contracts.compiler import Compiler
from quiesce.contracts.names import model_call
from quiesce.contracts.programs import Programs
from quiesce.shared.terminal import follow_turn

from . import _folder, _installed
from ._compile import Order, Report, Savings
from ._names import COMPILE
from ._replay import Differs, replay


def _service(kernel: Kernel, contract: Any) -> Any:
    for service in kernel.mounts.services(contract).values():
        return service
    raise InvalidInput('this command needs the plugins "compiler" and "compose": see `quiesce plugins`')


@synchronous
async def compile_(
    name: Annotated[str | None, typer.Argument(help="The skill.")] = None,
    out: Annotated[Path | None, typer.Option(help="The plugin folder to write. By default, compiled/TOOL.")] = None,
    example: Annotated[list[str] | None, typer.Option(help="Inputs, as a JSON object or @FILE. Repeatable.")] = None,
    approve: Annotated[bool, typer.Option("--approve", help="Ask to perform each effect, not dry-run it.")] = False,
    from_audit: Annotated[str | None, typer.Option(help="Compile a sequence that `quiesce audit` lists.")] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Turn a skill into a tool that does the same job as code, and install it for every worker."""
    if (name is None) == (from_audit is None):
        raise InvalidInput("give either a skill's name or --from-audit")
    examples = convert([read_json(each, "--example") for each in example or ()], list[dict[str, Any]])
    if out:
        _folder.check_writable(out)
    async with open_kernel(config, role="caller") as kernel:
        _service(kernel, Compiler)
        report = convert(
            (await follow_turn(kernel, COMPILE, Order(name, from_audit, examples, approve))).result, Report
        )
    made = report.compiled.provenance
    _folder.check_writable(folder := out or kernel.config.root / "compiled" / made.tool)
    _folder.write(folder, report.compiled)
    if as_json:
        return show(
            {"folder": folder, "provenance": made, "rejected": report.rejected, "savings": report.savings}, as_json=True
        )
    for number, problem in enumerate(report.rejected, 1):
        show(f"program {number} was rejected: {problem}")
    how = ", one of them unseen" if made.model else ", and was written with no model"
    show(f"{made.tool} passed {len(report.compiled.cases)} cases{how}. It is installed, and in {folder}.")
    for branch in made.unreached:
        show(f"no demonstration reached {branch}")
    if report.savings:
        _show_savings(report.savings)
    model = kernel.mounts.tools.get(model_call(made.model))
    if model and model.meta.get("backend") == "scripted":
        show("The model is scripted, and its tokens are bytes over four.")


def _show_savings(each: Savings) -> None:
    tokens = {"a use": "tokens", "interpreted": each.interpreted_tokens, "compiled": each.compiled_tokens}
    calls = {"a use": "model calls", "interpreted": each.interpreted_model_calls, "compiled": each.compiled_model_calls}
    show("")
    show_table([tokens, calls], list(tokens))
    fewer = 1 - each.compiled_tokens / max(each.interpreted_tokens, 1)
    pays = f"pays after {each.pays_after_uses} uses" if each.pays_after_uses else "saves none"
    show(f"\n{fewer:.1%} fewer tokens a use; {each.determinism:.0%} of the steps are deterministic.")
    show(f"Compiling took {each.compiling_tokens:,} tokens, and {pays}.")


@synchronous
async def verify(folder: Path, config: ConfigOption = None) -> None:
    """Replay a compiled skill's cases, with no real call. Exits 1 on a difference."""
    compiled = _folder.read(folder)
    failed = False
    if not compiled.cases:
        raise InvalidInput(f"{folder} has no cases")
    async with open_kernel(config, role="inspector") as kernel:
        programs: Programs = _service(kernel, Programs)
        for number, case in enumerate(compiled.cases, 1):
            try:
                await replay(programs, compiled.code, compiled.provenance.tool, case, [*compiled.provenance.contracts])
                show(f"case {number}: the same")
            except Differs as difference:
                show(f"case {number}: {difference}")
                failed = True
    raise typer.Exit(failed)


@synchronous
async def compiled(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show the compiled skills, and why any is stale."""
    async with open_kernel(config, role="inspector") as kernel:
        installed: _installed.Installed = _service(kernel, Compiler)
        rows = [
            {
                "name": name,
                "stale": await installed.staleness(each, kernel.mounts),
                **msgspec.structs.asdict(each.provenance),
            }
            for name, each in installed.all().items()
        ]
    show_table(rows, ["name", "skill", "compiled_at", "stale"], as_json=as_json)


@synchronous
async def uninstall(tool: str, config: ConfigOption = None) -> None:
    """Remove a compiled skill from every worker. Its folder stays."""
    async with open_kernel(config) as kernel:
        if not await _installed.uninstall(kernel, tool):
            raise InvalidInput(f'no compiled skill "{tool}" is installed')
