"""The figures of an audit. docs/reference/composition.md defines each."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

import msgspec

from quiesce import Tool, TurnRecord
from quiesce.contracts.messages import Message, ToolResult
from quiesce.contracts.names import LOAD_HANDLE, PREFETCH, SINGLE_TURN, is_program, model_of
from quiesce.contracts.usage import COST, INPUT_TOKENS, TOKENS
from quiesce.shared.transcripts import BYTES_A_TOKEN, Transcript, exchanges, messages_of

_NOT_STEPS = (SINGLE_TURN, LOAD_HANDLE, PREFETCH)  # the first is counted as the model call that it makes


class Step(msgspec.Struct):
    name: str
    kind: Literal["model", "local", "external", "tool"]
    count: int


class Audit(msgspec.Struct):
    turns: int
    steps: list[Step]
    context_efficiency: float | None
    determinism: float | None
    tokens_per_decision: float | None
    cache_hit_rate: float | None
    tokens: dict[str, float]
    kept_out_tokens: int
    cost: float
    unpriced: list[str]
    estimated: list[str]


def audit_turns(turns: list[TurnRecord], tools: Mapping[str, Tool]) -> Audit:
    counts = Counter[str]()
    kept_out = 0
    for tally in (tally for turn in turns for tally in turn.calls):
        counts[tally.name] += tally.count
        kept_out += tally.result_bytes * (is_program(tally.caller) - is_program(tally.name))
    steps = [Step(name, _kind(name, tools), count) for name, count in sorted(counts.items()) if name not in _NOT_STEPS]
    decisions = sum(s.count for s in steps if s.kind == "model")
    all_steps = sum(step.count for step in steps)

    tokens = Counter[str]()
    unpriced = set[str]()
    cost = float(sum(tools[name].meta.get("price", 0) * count for name, count in counts.items() if name in tools))
    usage = [usage for turn in turns for usage in turn.usage]
    for call in usage:
        tokens.update({name: call.amounts.get(name, 0) for name in TOKENS})
        if COST in call.amounts:
            cost += call.amounts[COST]
        elif model_of(call.call):
            unpriced.add(call.call)

    estimated = ["context_efficiency", "kept_out_tokens"]
    if any(call.call in tools and tools[call.call].meta.get("backend") == "scripted" for call in usage):
        estimated += ["tokens", "tokens_per_decision", "cost"]
    decided, data = _context([Transcript(turn.id, messages_of(turn)) for turn in turns])
    return Audit(
        turns=len(turns),
        steps=steps,
        context_efficiency=_ratio(decided, decided + data),
        determinism=_ratio(all_steps - decisions, all_steps),
        tokens_per_decision=_ratio(tokens.total(), decisions),
        cache_hit_rate=_ratio(tokens["cache_read_tokens"], tokens.total() - tokens["output_tokens"]),
        tokens={name: tokens[name] for name in TOKENS},
        kept_out_tokens=max(kept_out, 0) // BYTES_A_TOKEN,
        cost=round(cost, 6),
        unpriced=sorted(unpriced),
        estimated=estimated,
    )


def _kind(name: str, tools: Mapping[str, Tool]) -> Literal["model", "local", "external"]:
    if model_of(name):
        return "model"
    return "external" if name in tools and tools[name].meta.get("external") else "local"


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


def _context(transcripts: list[Transcript]) -> tuple[int, int]:
    """The bytes of the conversation that people and the model wrote, and those that tools returned."""
    results = [block for t in transcripts for m in t.messages for block in m.content if isinstance(block, ToolResult)]
    data = sum(Transcript("", [Message("user", [*results])]).sizes())
    return sum(sum(each.sizes()) for each in transcripts) - data, data


def audit_transcripts(transcripts: list[Transcript]) -> Audit:
    """For conversations from elsewhere. Each reply was one model call, which was sent all that came before it."""
    counts = Counter(call.name for each in transcripts for message in each.messages for call in message.calls)
    sent = written = decisions = 0
    for transcript in transcripts:
        context = transcript.preamble
        for message, size in zip(transcript.messages, transcript.sizes(), strict=True):
            if message.role == "assistant":
                sent = sent + context
                written = written + size
                decisions = decisions + 1
            context += size
    decided, data = _context(transcripts)
    tokens = {INPUT_TOKENS: sent // BYTES_A_TOKEN, "output_tokens": written // BYTES_A_TOKEN}
    estimated = ["context_efficiency", "tokens", "tokens_per_decision"]
    billed = Counter[str]()
    if all(each.bills for each in transcripts):
        bills = [bill for each in transcripts for bill in each.bills]
        decisions = len(bills)  # a greeting that no model wrote has none
        for bill in bills:
            billed.update(bill)
        tokens = {name: billed[name] for name in TOKENS}
        estimated = ["context_efficiency"]
    return Audit(
        turns=sum(len(exchanges(each.messages)) for each in transcripts),
        steps=[Step("model", "model", decisions), *(Step(name, "tool", n) for name, n in sorted(counts.items()))],
        context_efficiency=_ratio(decided, decided + data),
        determinism=_ratio(counts.total(), counts.total() + decisions),
        tokens_per_decision=_ratio(sum(tokens.values()), decisions),
        cache_hit_rate=None,
        tokens={name: tokens.get(name, 0) for name in TOKENS},
        kept_out_tokens=0,
        cost=round(billed[COST], 6),
        unpriced=[] if billed[COST] else ["model"],
        estimated=estimated,
    )
