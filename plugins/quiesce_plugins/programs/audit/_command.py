"""`quiesce audit`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from quiesce import InvalidInput, Kernel
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show, show_table, synchronous
from quiesce.contracts.compiler import Mined, Miner, Recurrence, Replay
from quiesce.shared.transcripts import Transcript, read_transcripts, transcripts_of

from ._figures import Audit, audit_transcripts, audit_turns
from ._prefetching import forecast_of, rules_of, show_prefetching

_SHOWN = 10
_UNKNOWN = ("cache hit rate", "kept out tokens", "cost")  # of conversations from elsewhere


@synchronous
async def audit(
    session: Annotated[
        str | None, typer.Argument(help="A session, or a file of conversations. By default, every session.")
    ] = None,
    verify: Annotated[Path | None, typer.Option(help="Replay the programs on the conversations in this file.")] = None,
    reads: Annotated[
        list[str] | None,
        typer.Option(help="A pattern of a file's tools that only read. By default, get* and such."),
    ] = None,
    price: Annotated[
        str | None, typer.Option(help="For a file: dollars for a million tokens, as INPUT,CACHE_READ,OUTPUT.")
    ] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show how much work stayed out of the model, what it all cost, and which routines need no model."""
    tried = read_transcripts(verify) if verify else None
    if session and os.path.isfile(session) and not await _is_session(session, config):
        transcripts = read_transcripts(Path(session))
        result = audit_transcripts(transcripts)
        async with Kernel({"url": "memory://"}, role="inspector") as kernel:  # it needs no project, and leaves none
            mined = await _mine(kernel, transcripts, tried, own=False)
            prefetching = await forecast_of(kernel, transcripts, tried, reads, price)
    else:
        async with open_kernel(config, role="inspector") as kernel:
            histories = {
                name: await kernel.history(name) for name in ([session] if session else await kernel.sessions())
            }
            if session and not histories[session]:
                raise InvalidInput(f'session "{session}" has no finished turn, and there is no file of that name')
            result = audit_turns([turn for turns in histories.values() for turn in turns], kernel.mounts.tools)
            transcripts = [each for name, turns in histories.items() for each in transcripts_of(turns, name)]
            mined = await _mine(kernel, transcripts, tried, own=True)
            prefetching = await rules_of(kernel)
    whole = audit_transcripts(tried or transcripts)
    billed = (whole if tried else result).tokens
    replayed = {"held_out": bool(tried), "model_calls": whole.steps[0].count, "tokens": int(sum(billed.values()))}
    if as_json:
        found = msgspec.structs.asdict(mined) | {"replayed": replayed} if mined else {"recurring": []}
        return show(msgspec.structs.asdict(result) | found | {"prefetch": prefetching}, as_json=True)
    show_table([msgspec.structs.asdict(step) for step in result.steps], ["name", "kind", "count"])
    print()
    is_own = "kept_out_tokens" in result.estimated
    unknown = () if is_own else _UNKNOWN if result.unpriced else _UNKNOWN[:-1]
    show_table([row for row in _rows(result) if row["figure"] not in unknown], ["figure", "value", "note"])
    show_prefetching(prefetching)
    if mined and mined.recurring:
        hint = " `quiesce skills compile --from-audit ID` makes a tool of one." if is_own else ""
        print(f"\nThese sequences recur.{hint}")
        rows = [msgspec.structs.asdict(each) for each in mined.recurring[:_SHOWN]]
        show_table(rows, ["id", "turns", "model_calls", "saves_tokens", "tools", "flow"])
        show("\n".join(_findings(mined, replayed)))


async def _is_session(name: str, config: Path | None) -> bool:
    """A session goes before a file of the same name. A folder that has no ledger is not given one to find that out."""
    kernel = open_kernel(config)
    is_usual = kernel.config.url == Kernel().config.url
    if os.path.isabs(name) or (is_usual and not (kernel.config.root / ".quiesce").exists()):
        return False
    async with kernel:
        return bool(await kernel.history(name))


async def _mine(
    kernel: Kernel, transcripts: list[Transcript], tried: list[Transcript] | None, *, own: bool
) -> Mined | None:
    miner = kernel.mounts.services(Miner).get("miner")
    return await miner.mine(transcripts, tried or transcripts, kernel.mounts if own else None) if miner else None


def _findings(mined: Mined, replayed: dict[str, Any]) -> Iterator[str]:
    blocked = [each for each in mined.recurring[:_SHOWN] if each.obstacle]
    if blocked:
        yield ""
        yield from (f"{each.id} has no program: {each.obstacle}" for each in blocked)
    for each in (each for each in mined.recurring if each.program):
        yield from _program(each, mined.replays[each.id])
    if mined.replays:
        where = (
            "the conversations of --verify" if replayed["held_out"] else "the conversations that they were mined from"
        )
        calls = replayed["model_calls"]
        tokens = replayed["tokens"]
        saved = mined.saving
        yield f"\nReplayed on {where}, the programs save"
        yield f"  {saved.model_calls:,} of {calls:,} model calls ({saved.model_calls / max(calls, 1):.1%})"
        yield f"  about {saved.tokens:,} of {tokens:,} billed tokens ({saved.tokens / max(tokens, 1):.1%})"


def _program(recurrence: Recurrence, replay: Replay) -> Iterator[str]:
    yield f"\n{recurrence.id} needs no model:"
    yield from (f"    {line}" for line in (recurrence.program or "").rpartition("\n\n")[2].splitlines())
    saves = "would cost more to offer than it saves"
    if replay.saving:
        saves = f"saves {replay.saving.model_calls} model calls and about {replay.saving.tokens:,} tokens"
    yield f"  It reproduces {replay.reproduced} of {replay.turns} turns, and {saves}."
    yield from (f"  In {count}, {reason}." for reason, count in replay.differences.items())


def _rows(result: Audit) -> list[dict[str, str]]:
    def row(name: str, value: float | None, form: str, note: str = "") -> dict[str, str]:
        notes = filter(None, ["estimate" if name in result.estimated else "", note])
        return {
            "figure": name.replace("_", " "),
            "value": "-" if value is None else form.format(value),
            "note": "; ".join(notes),
        }

    return [
        row("context_efficiency", result.context_efficiency, "{:.0%}"),
        row("determinism", result.determinism, "{:.0%}"),
        row("tokens", sum(result.tokens.values()), "{:,.0f}"),
        row("tokens_per_decision", result.tokens_per_decision, "{:,.0f}"),
        row("cache_hit_rate", result.cache_hit_rate, "{:.0%}"),
        row("kept_out_tokens", result.kept_out_tokens, "{:,}"),
        row("cost", result.cost, "${:.4f}", f"no price for {', '.join(result.unpriced)}" if result.unpriced else ""),
    ]
