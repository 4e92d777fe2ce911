"""`quiesce sessions fork`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from quiesce import Committed, Failed, InvalidInput, Kernel, admin
from quiesce.cli import ConfigOption, JsonOption, compact, harmless, open_kernel, show, synchronous


@synchronous
async def fork(
    session: str,
    new: str,
    turn: Annotated[
        int | None, typer.Option(help="The last turn to copy, or that of --step. By default, the last.")
    ] = None,
    step: Annotated[int | None, typer.Option(help="Go on live from this call to the model, counted from 1.")] = None,
    result: Annotated[
        list[str] | None,
        typer.Option(help="Correct the result of an earlier call, named by its id or tool.", metavar="CALL=TEXT"),
    ] = None,
    repeat: Annotated[list[str] | None, typer.Option(help="Let this tool's effects run again.", metavar="TOOL")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the effects from that step on.")] = False,
    run: Annotated[bool | None, typer.Option(help="Run the new turn here. By default, if no worker runs.")] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Start a new session from a copy of another's history, or go on from a step of one of its turns."""
    choices: dict[str, Any] = {
        "turn": turn,
        "step": step,
        "results": _corrections(result or []),
        "repeat": repeat or (),
    }
    if step is None:
        if dry_run or run:
            raise InvalidInput("--dry-run and --run go with --step")
        return await _copy(config, session, new, choices, as_json)
    async with open_kernel(config) as kernel:
        runs_here = not dry_run and (not await admin.workers(kernel) if run is None else run)
    async with open_kernel(config, role="caller" if runs_here else "inspector") as kernel:
        plan = await admin.plan_fork(kernel, session, **choices)
        report: dict[str, Any] = {"session": new, "step": step, "effects": plan.effects}
        if not as_json:
            _show_effects(plan.effects, step)
        if not dry_run:
            report["turns"] = await admin.fork_session(kernel, session, new, **choices)
        if not (dry_run or as_json):
            show(f'"{new}" goes on from step {step} of {f"turn {turn}" if turn else "the last turn"} of "{session}"')
        ending = await _ending(kernel, new) if runs_here else None
    if as_json:
        show(report | {"ending": ending}, as_json=True)
    elif isinstance(ending, Committed):
        show(ending.result["text"])
    elif ending:
        show(ending.error if isinstance(ending, Failed) else f"It waits: see `quiesce sessions show {new}`")
    if isinstance(ending, Failed):
        raise typer.Exit(1)


async def _copy(config: Path | None, session: str, new: str, choices: dict[str, Any], as_json: bool) -> None:
    async with open_kernel(config) as kernel:
        turns = await admin.fork_session(kernel, session, new, **choices)
    last = choices["turn"] or turns
    show({"session": new, "turns": turns} if as_json else f'"{new}" goes on from turn {last} of "{session}"')


def _corrections(given: list[str]) -> dict[str, str]:
    results = {}
    for each in given:
        call, equals, text = each.partition("=")
        if not (call and equals):
            raise InvalidInput(f"--result takes a call's id or its tool's name, \"=\" and the text, not {each!r:.80}")
        results[call] = text
    return results


def _show_effects(effects: list[admin.PastEffect], step: int) -> None:
    show(f"From step {step} on, the session made {'these effects:' if effects else 'no effect.'}")
    for effect in effects:
        arguments = "(arguments not kept)" if effect.arguments is None else compact(effect.arguments)
        caller = f", in {effect.caller}" if effect.caller else ""
        later = ", in a later turn" if effect.is_later else ""
        doubt = ", outcome unknown" if effect.failed else ""
        fate = "refused" if effect.arguments is None else "answered from the record"
        if effect.repeated:
            fate = "repeated"
        print(harmless(f"  {effect.name} {arguments}{later}{caller}{doubt}: {fate} if asked for again"), flush=True)


async def _ending(kernel: Kernel, session: str) -> Any:
    """The turn may have ended already."""
    unfinished = await admin.unfinished_turns(kernel, session, limit=1)
    [turn] = unfinished or await kernel.history(session, limit=1, reverse=True)
    async with kernel.follow(session, turn.id) as stream:
        return await stream.ending()
